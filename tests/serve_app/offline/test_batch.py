"""`stillup run-batch`, on a scripted engine."""

import fcntl
import json

import pytest

from contracts.errors import RequestError
from serve_app.cli import main

CHAT = {"url": "/v1/chat/completions", "body": {"messages": [{"role": "user", "content": "Hi"}]}}


def line(custom_id, **changes):
    request = {"custom_id": custom_id, "method": "POST", "url": "/v1/completions"}
    return json.dumps(request | {"body": {"prompt": "Hi"}} | changes)


class Batch:
    def __init__(self, model, folder):
        self.model, self.source, self.target = model, folder / "in.jsonl", folder / "out.jsonl"

    def run(self, *flags):
        words = ["run-batch", self.model, "-i", self.source, "-o", self.target, *flags]
        main(list(map(str, words)))
        return [json.loads(row) for row in self.target.read_text("utf-8-sig").splitlines()]


@pytest.fixture
def batch(tiny, tmp_path, engine):
    return Batch(tiny, tmp_path)


def test_a_bad_line_gets_an_error_row_and_the_rest_run(batch):
    lines = [line("text"), "{broken", "", line("chat", **CHAT), line("text"), "[1]", "x" * 2**21]
    lines += [line("hot", body={"prompt": "Hi", "temperature": -1}), line("lost", url="/v1/other")]
    lines.append(line("deep", body={"a": 0}).replace("0", "[" * 600 + "]" * 600))
    batch.source.write_text("\r\n".join(lines), encoding="utf-8-sig")
    rows = batch.run("--max-body-mib", 1)
    responses = {row["custom_id"]: row["response"] for row in rows if row["custom_id"]}
    statuses = {name: response["status_code"] for name, response in responses.items()}
    assert statuses == {"text": 200, "chat": 200, "hot": 400, "lost": 404, "deep": 400}
    assert responses["text"]["body"]["choices"][0]["text"] == "Hello."
    assert responses["chat"]["body"]["choices"][0]["message"]["content"] == "Hello."
    assert responses["hot"]["body"]["error"]["param"] == "temperature"
    bad = [row["error"]["message"][:14] for row in rows if row["custom_id"] is None]
    assert bad == ["Line 2 is not ", "Line 5 repeats", "Line 6 needs t", "Line 7 is long"]


@pytest.mark.parametrize("kept_bytes", [0, 5, 100, -2])
def test_a_run_after_a_kill_does_only_what_is_missing(batch, engine, kept_bytes):
    batch.source.write_text("\n".join(["{broken", *(line(str(n)) for n in range(20))]))
    batch.run("--max-num-seqs", 2)
    written = batch.target.read_bytes().splitlines(keepends=True)
    batch.target.write_bytes(b"".join(written[:11]) + written[11][:kept_bytes])
    rows = batch.run()
    assert [row["custom_id"] for row in rows].count(None) == 1
    assert sorted(int(row["custom_id"]) for row in rows if row["custom_id"]) == list(range(20))
    assert len(engine.submissions) == 20 + 10
    assert batch.run() == rows and engine.starts == 2


def test_files_that_an_editor_has_saved_cost_no_row(batch, engine):
    batch.source.write_text(f"\n{line('a')}\n{line('b')}\n", encoding="utf-8-sig")
    batch.target.write_text("", encoding="utf-8-sig")
    rows = batch.run()
    assert sorted(row["custom_id"] for row in rows) == ["a", "b"]
    batch.target.write_bytes(batch.target.read_bytes().rstrip())
    assert batch.run() == rows and len(engine.submissions) == 2
    batch.target.write_bytes(batch.target.read_bytes() + b'{"id":"batch_req_1","cus\n')
    with pytest.raises(SystemExit, match="Line 3 of"):
        batch.run()


def test_with_a_seed_a_line_gets_the_same_one_whichever_run_does_it(batch, engine):
    batch.source.write_text("\n".join(line(str(n), body={"prompt": [n]}) for n in range(3)))
    batch.run("--seed", 1)
    batch.target.write_text(batch.target.read_text().partition("\n")[0])
    batch.run("--seed", 1)
    seeds = [(each.prompt[0], each.sampling.seed) for each in engine.submissions]
    assert len(seeds) == 5 and len(set(seeds)) == len({seed for _, seed in seeds}) == 3


def test_an_outage_leaves_its_requests_to_the_next_run(batch, engine):
    batch.source.write_text(line("a"))
    engine.scripts.append([RequestError("The engine did not recover.", 503)])
    with pytest.raises(SystemExit, match="did not recover"):
        batch.run()
    [row] = batch.run()
    assert row["error"] is None


def test_files_that_cannot_be_used_are_refused_before_the_engine_starts(batch, engine):
    def refusal():
        with pytest.raises(SystemExit) as caught:
            batch.run()
        return str(caught.value)

    assert "No such file" in refusal()
    batch.source.write_text(line("a"), encoding="utf-16")
    assert "UTF-16" in refusal()
    batch.source.write_text(line("a"))
    batch.target.write_text("Notes")
    assert "other things" in refusal() and batch.target.read_text() == "Notes"
    with batch.target.open("w") as other_run:
        fcntl.flock(other_run, fcntl.LOCK_EX)
        assert "Another run" in refusal()
    batch.target = batch.source
    assert "not the input" in refusal() and not engine.starts
