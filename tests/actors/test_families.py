"""Experts, recurrent state and drafts, token for token through faults in a real server."""

import json

import pytest

from contracts.requests import Sampling
from tests.support import drafters, models
from tests.support.local_engine import LocalEngine
from tests.support.server import Server

pytestmark = pytest.mark.slow

PROMPTS = [models.random_tokens(20 + 30 * n, n) for n in range(2)]
ANSWER = 120


def test_a_killed_worker_changes_no_token(tmp_path):
    folder = models.write_model(tmp_path, "qwen3-moe")
    flags = ["-tp", 2, "--enable-expert-parallel", "--no-standby", "--step-timeout", 4]
    with Server(folder, *flags) as server:
        streams = [server.stream(prompt=p, temperature=0, max_tokens=ANSWER) for p in PROMPTS]
        streams[0].reach(3)
        server.signal("worker", "SIGKILL")
        assert streams[0].is_alive()
        for stream, prompt in zip(streams, PROMPTS, strict=True):
            assert stream.result() == models.reference_answer(folder, prompt, ANSWER)
        assert len(server.status()["incidents"]) == 1


def test_recurrent_state_outlives_a_killed_and_a_hung_worker(tmp_path):
    folder, length = models.write_model(tmp_path, "qwen3.5"), 300
    with Server(folder, "--step-timeout", 4) as server:
        server.until_ready()
        streams = [server.stream(prompt=p, temperature=0, max_tokens=length) for p in PROMPTS]
        for reached, signal in (60, "SIGKILL"), (150, "SIGSTOP"):
            streams[0].reach(reached)
            server.signal("worker", signal)
            assert streams[0].is_alive()
        for stream, prompt in zip(streams, PROMPTS, strict=True):
            tokens = stream.result()
            logits = models.reference_logits(folder, prompt + tokens[:-1])[len(prompt) - 1 :]
            assert len(tokens) == length and tokens == logits.argmax(1).tolist()
        assert len(server.until_idle()["incidents"]) == 2
        # The answer's last snapshot is at 320, and the faults left it in the prefix cache.
        reply = server.complete(prompt=prompt + tokens, max_tokens=1).json()
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 320


def test_drafts_change_no_token_through_a_killed_worker(tmp_path):
    folder, config = drafters.write_pair(tmp_path, "mtp")
    body = {"prompt": PROMPTS[0], "temperature": 2, "seed": 7, "max_tokens": 300}
    with Server(folder, "-sc", json.dumps(drafters.fixed(3, **config))) as server:
        server.until_ready()
        stream = server.stream(**body)
        stream.reach(80)
        server.signal("worker", "SIGKILL")
        assert stream.is_alive()
        sampling = Sampling(temperature=2, seed=7)
        assert [stream.result()] == LocalEngine(folder).generate([PROMPTS[0]], 300, [sampling])
        status, metrics = server.until_idle(), server.metrics()
        counts = status["drafts"]
        assert len(status["incidents"]) == 1
        assert 0 < counts["accepted"] < counts["verified"] <= 3 * counts["rounds"]
        assert metrics["vllm:spec_decode_num_draft_tokens_total"] == [counts["verified"]]
        by_position = metrics["vllm:spec_decode_num_accepted_tokens_per_pos_total"]
        assert len(by_position) == 3 and sum(by_position) == counts["accepted"]
