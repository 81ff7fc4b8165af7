"""Kill `stillup run-batch` half-way, run it again, and check that each `custom_id` has one row.

python -m benchmarks.killed_batch [--lines 10000] MODEL [the flags of stillup run-batch]
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from tests.support.server import Server, wait_for


def write_requests(path, count):
    with path.open("w") as file:
        for number in range(count):
            body = {"prompt": f"Line {number}", "max_tokens": 2}
            request = {"custom_id": str(number), "url": "/v1/completions", "body": body}
            print(json.dumps(request), file=file)


def run_until(command, target, rows):
    """SIGKILL it once it has written that many rows. Returns the whole ones."""
    target.touch()
    run = Server(command=command)

    def written():
        return target.read_bytes().split(b"\n")[:-1]

    try:
        wait_for(lambda: run.process.poll() is not None or len(written()) >= rows, 3600, 0.2)
        run.process.kill()
        assert run.process.wait() in (0, -9), run.log
        wait_for(lambda: not run.family(), 120, 0.5)
    finally:
        run.__exit__()
    return written()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=10_000)
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        source, target = Path(scratch, "in.jsonl"), Path(scratch, "out.jsonl")
        write_requests(source, args.lines)
        command = [sys.executable, "-m", "serve_app", "run-batch", "-i", source, "-o", target]
        before = run_until([*command, *flags], target, args.lines // 2)
        after = run_until([*command, *flags], target, float("inf"))
    rows = list(map(json.loads, after))
    assert len(before) < args.lines and after[: len(before)] == before
    assert sorted(int(row["custom_id"]) for row in rows) == list(range(args.lines))
    assert not any(row["error"] for row in rows)
    print(f"Killed after {len(before)} rows. All {len(rows)} now have one each, and none an error.")


if __name__ == "__main__":
    main()
