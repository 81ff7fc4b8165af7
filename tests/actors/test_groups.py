"""Faults in a group of several ranks."""

import pytest

from tests.support import models
from tests.support.server import Server, alive

BODIES = [{"prompt": models.random_tokens(20 + 9 * n, n), "temperature": 0} for n in range(3)]


@pytest.fixture(scope="module")
def server(tiny):
    with Server(
        tiny, "-tp", 2, "-pp", 2, "--step-timeout", 4, "--num-scheduler-steps", 4
    ) as server:
        yield server


@pytest.mark.parametrize(
    ("rank", "name"), [(0, "SIGSTOP"), (1, "SIGKILL"), (2, "SIGKILL"), (3, "SIGSTOP")]
)
def test_a_fault_in_any_rank_changes_no_output(server, tiny, rank, name):
    before, standbys = server.until_ready(), server.pids("standby")
    streams = [server.stream(**body, max_tokens=60) for body in BODIES]
    streams[0].reach(5)
    victim = server.signal("worker", name, rank)
    assert streams[0].is_alive()
    for stream, body in zip(streams, BODIES, strict=True):
        assert stream.result() == models.reference_answer(tiny, body["prompt"], 60)
    [incident] = server.status()["incidents"][len(before["incidents"]) :]
    assert incident["cause"].startswith(f"worker {rank} "), "the first cause, not a peer's error"
    assert server.pids("worker") == standbys and not alive(victim)
