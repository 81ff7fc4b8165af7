"""Each row of the recovery table, on real actors with real signals."""

import itertools
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file, save_file

from tests.support import models, tool_loops
from tests.support.adapters import is_pefts_answer, write_adapter
from tests.support.server import FAULTY, Server, alive, wait_for

ANSWER = 150
BODIES = [
    {"prompt": models.random_tokens(30 + 17 * n, n), "temperature": n % 2, "top_p": 0.9, "seed": n}
    for n in range(4)
]
BODIES[2] |= {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "logit_bias": {"9": 3}}
BODIES[3] |= {"guided_regex": "([a-f]{3}-[0-9]{2} ){100}"}
POISON_AT = 700  # only the poisonous requests get this long
FLAGS = ["--attention-backend", FAULTY, "--max-num-batched-tokens", 128, "--step-timeout", 1.5]
salts = map(str, itertools.count())


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    return {name: write_adapter(tiny, tmp_path_factory.mktemp(name), ord(name)) for name in "ab"}


@pytest.fixture(scope="module")
def shared(tiny, adapters, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("served") / "tiny")
    lora = ["--enable-lora", "--max-loras", 2, "--lora-modules"]
    lora += [f"{name}={path}" for name, path in adapters.items()]
    with Server(folder, *FLAGS, *lora, "--num-gpu-blocks-override", 400) as server:
        yield server, [stream.result() for stream in start(server)]


def start(server, **changes):
    return [server.stream(**body | {"max_tokens": ANSWER} | changes) for body in BODIES]


class Drill:
    def __init__(self, server, expected):
        self.server, self.expected = server, expected
        self.before = server.until_ready()

    def decoding(self):
        """Streams that are well into their answers, and will stay open for a moment."""
        streams = start(self.server)
        for stream in streams:
            stream.reach(20)
        return streams

    def check(self, streams):
        """Every stream is as if undisturbed. Returns the new incidents."""
        assert [stream.result() for stream in streams] == self.expected
        self.server.until(lambda status: status["state"] == "serving")
        incidents = self.server.until_idle()["incidents"][len(self.before["incidents"]) :]
        assert all(incident["pause_ms"] is not None for incident in incidents)
        return incidents


@pytest.fixture
def drill(shared):
    server, expected = shared
    logged = len(server.log)
    yield Drill(server, expected)
    for order in server.faults.iterdir():
        order.unlink()
    print(server.log[logged:])


def test_the_undisturbed_greedy_stream_is_right(shared, tiny):
    assert shared[1][0] == models.reference_answer(tiny, BODIES[0]["prompt"], ANSWER)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("SIGKILL", "died"), pytest.param("SIGSTOP", "was stopped", marks=pytest.mark.slow)],
)
@pytest.mark.parametrize(
    "moment",
    [
        "decode",
        pytest.param("prefill", marks=pytest.mark.slow),
        pytest.param("idle", marks=pytest.mark.slow),
    ],
)
def test_a_worker_is_signalled(drill, moment, name, cause):
    server, streams = drill.server, None
    [standby] = server.pids("standby")
    if moment == "decode":
        streams = drill.decoding()
    elif moment == "prefill":
        order = server.order(server.pids("worker")[0], "dawdle")
        streams = start(server, cache_salt=next(salts))
        wait_for(lambda: not order.exists())
    worker = server.signal("worker", name)
    if moment == "idle":
        server.until(lambda status: status["epoch"] > drill.before["epoch"])
    [incident] = drill.check(streams or start(server))
    assert incident["cause"].startswith(f"worker 0 {cause}")
    assert incident["action"] == "promoted the standby"
    assert server.pids("worker") == [standby]
    assert not alive(worker)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGKILL", "SIGSTOP"])
def test_the_standby_is_signalled(drill, name):
    streams = drill.decoding()
    standby = drill.server.signal("standby", name)
    wait_for(lambda: drill.server.pids("standby") not in ([], [standby.pid]))
    [incident] = drill.check(streams)
    assert incident["cause"].startswith("standby 0") and incident["pause_ms"] == 0
    assert drill.server.status()["epoch"] == drill.before["epoch"]
    assert not alive(standby)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGKILL", "SIGSTOP"])
@pytest.mark.parametrize("role", ["scheduler", "kv_manager", "supervisor"])
def test_another_actor_is_signalled(drill, role, name):
    server = drill.server
    [worker], [manager] = server.pids("worker"), server.pids("kv_manager")
    worker, counted = psutil.Process(worker), server.metrics()
    streams = drill.decoding()
    victim = server.signal(role, name)
    server.until(lambda status: status["epoch"] > drill.before["epoch"])
    [incident] = drill.check(streams)
    assert role.replace("kv_", "KV ") in incident["cause"]
    assert not alive(victim) and not alive(worker)
    grown = {"vllm:generation_tokens_total": 4 * ANSWER, "stillup:faults_total": 1}
    assert {name: server.metrics()[name][0] - counted[name][0] for name in grown} == grown
    assert (server.pids("kv_manager") == [manager]) == (role == "scheduler")
    assert [stream.result() for stream in start(server)] == drill.expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGKILL", "SIGSTOP"])
def test_a_fault_during_a_recovery(drill, name):
    server = drill.server
    streams = drill.decoding()
    [worker], [standby] = server.pids("worker"), server.pids("standby")
    os.kill(standby, signal.SIGSTOP)
    os.kill(worker, signal.SIGKILL)
    server.until(lambda status: status["state"] == "recovering")
    late = start(server)
    assert server.http.get("/health").status_code == 200
    os.kill(standby, getattr(signal, name))
    assert len(drill.check(streams)) == 2
    drill.check(late)


@pytest.mark.slow
@pytest.mark.parametrize("role", ["worker", "kv_manager"])
def test_two_adapters_and_the_base_match_peft_through_a_kill(drill, tiny, adapters, role):
    server, body = drill.server, BODIES[0] | {"max_tokens": ANSWER}
    slowly = server.order("always", "dawdle")
    streams = {name: server.stream(**body, model=name) for name in [*adapters, None]}
    for stream in streams.values():
        stream.reach(3)
    server.signal(role, "SIGKILL")
    assert all(len(stream.tokens) < ANSWER for stream in streams.values())
    slowly.unlink()
    for name, stream in streams.items():
        assert is_pefts_answer(tiny, adapters.get(name), body["prompt"], stream.result())
    assert server.status()["epoch"] > drill.before["epoch"]


@pytest.mark.slow
def test_repeated_kills_from_outside_fail_nobody(drill):
    server, killed = drill.server, []
    streams = start(server, cache_salt=next(salts))
    while len(killed) < 4:
        [worker] = wait_for(lambda: set(server.pids("worker")) - set(killed))
        os.kill(worker, signal.SIGKILL)
        killed.append(worker)
    server.until(lambda status: len(status["incidents"]) == len(drill.before["incidents"]) + 4)
    drill.check(streams)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("action", "cause", "remedy", "logged"),
    [
        ("raise", "raised ValueError: the faulty backend", "", "in raise_error"),
        ("illegal", "died of SIGSEGV", "", "in access_illegally"),
        ("hang", "missed its deadline", "", "in hang"),
        ("scribble-kv", "missed its deadline", "dropped the damaged KV", "in scribble_on_kv"),
        (
            "scribble-weights",
            "missed its deadline",
            "reloaded the damaged weights",
            "in scribble_on_w",
        ),
    ],
)
def test_a_backend_misbehaves_once(drill, action, cause, remedy, logged):
    server = drill.server
    earlier = len(server.log)
    streams = drill.decoding()
    server.order(server.pids("worker")[0], action)
    [incident] = drill.check(streams)
    assert cause in incident["cause"] and remedy in incident["action"]
    assert ("damaged" in incident["action"]) == bool(remedy)
    wait_for(lambda: logged in server.log[earlier:], 120)


@pytest.mark.slow
@pytest.mark.parametrize(("action", "length"), [("hang", 690), ("exit", 801)])
def test_a_poisonous_request_fails_alone(drill, action, length):
    server = drill.server
    server.order(f"at-{POISON_AT}", action)
    streams = drill.decoding()
    poison = {"prompt": models.random_tokens(length), "max_tokens": 30}
    assert server.stream(**poison).ending()["code"] == "request_faulted"
    incidents = drill.check(streams)
    assert len(incidents) == 3
    assert "failed the request that caused it" in incidents[-1]["action"]
    assert server.complete(**poison).status_code == 422


@pytest.mark.slow
def test_out_of_memory_costs_no_request(drill):
    server = drill.server
    streams = drill.decoding()
    server.order(f"at-{POISON_AT}", "oom-if-large")
    large = server.stream(prompt=models.random_tokens(900), max_tokens=5)
    assert len(large.result()) == 5
    assert all("halved the step size" in incident["action"] for incident in drill.check(streams))


@pytest.mark.slow
def test_a_device_that_faults_on_every_step_is_blamed_and_no_request_is(drill):
    server = drill.server
    streams = drill.decoding()
    order = server.order("always", "raise")
    status = server.until(lambda status: status["state"] == "failed")
    assert "every step faults, whatever the request" in status["reason"]
    assert server.http.get("/health").status_code == 503
    order.unlink()
    incidents = drill.check(streams)
    assert "a test prompt faulted too, rebuilding" in incidents[3]["action"]


@pytest.mark.slow
def test_weights_that_changed_on_disk_are_refused_until_they_are_put_back(drill):
    server = drill.server
    path = Path(drill.before["model"], "model.safetensors")
    original, tensors = path.read_bytes(), load_file(path)
    tensors["model.norm.weight"] = -tensors["model.norm.weight"]
    save_file(tensors, path.with_suffix(".new"))
    path.with_suffix(".new").replace(path)
    try:
        streams = drill.decoding()
        server.signal("kv_manager", "SIGKILL")
        for stream, expected in zip(streams, drill.expected, strict=True):
            assert "have changed since this engine started" in stream.ending()["message"]
            assert stream.tokens == expected[: len(stream.tokens)]
        status, refusal = server.status(), server.complete(prompt=[5])
        assert status["state"] == "failed" and "Put the original files back" in status["reason"]
        assert refusal.status_code == 503 and "have changed" in refusal.text
    finally:
        path.with_suffix(".new").write_bytes(original)
        path.with_suffix(".new").replace(path)
    server.until_ready()
    drill.check(start(server))


@pytest.mark.slow
def test_the_official_clients_finish_their_tool_loops_through_a_killed_worker(drill):
    server, loops = drill.server, tool_loops.LOOPS
    midway = [threading.Event() for _ in loops]
    slowly = server.order("always", "dawdle")  # so that none is done before another has begun
    with ThreadPoolExecutor(len(loops)) as clients:
        running = [
            clients.submit(loop, server, drill.before["model"], reached.set)
            for loop, reached in zip(loops, midway, strict=True)
        ]
        server.until(lambda status: status["requests"]["running"] == len(loops), 200)
        slowly.unlink()
        assert all(reached.wait(200) for reached in midway)
        server.signal("worker", "SIGKILL")
        assert not any(loop.done() for loop in running)
        assert {loop.result() for loop in running} == {(tool_loops.CITY, tool_loops.ANSWER)}
    [incident] = drill.check(start(server))
    assert incident["cause"].startswith("worker 0 died")


@pytest.mark.slow
def test_nothing_is_left_over_from_all_these_faults(drill):
    replicas = ("ingress", "engine")
    listed = sorted(a["pid"] for a in drill.before["actors"] if a["role"] not in replicas)
    names = ("ray::Worker", "ray::KVManager", "ray::Scheduler", "ray::Supervisor")
    found = [p.pid for p in drill.server.family() if " ".join(p.cmdline()).startswith(names)]
    assert sorted(found) == listed


@pytest.mark.slow
def test_without_a_standby_and_past_the_recovery_timeout(tiny, shared):
    flags = [*FLAGS, "--no-standby", "--recovery-timeout", 15, "--num-scheduler-steps", 4]
    flags += ["--api-server-count", 1]  # Several would each see the timeout at another moment.
    with Server(tiny, *flags, process_group=0) as server:
        streams = start(server)
        streams[0].reach(20)
        server.signal("worker", "SIGKILL")
        assert [stream.result() for stream in streams] == shared[1]
        assert server.status()["incidents"][0]["action"] == "started new workers"
        assert not server.pids("standby")

        stream = server.stream(prompt=[5], max_tokens=4000)
        stream.reach(5)
        refusal = server.order("no-start", "")
        server.signal("worker", "SIGKILL")
        began = time.monotonic()
        assert server.complete(prompt=[5]).status_code == 503
        assert time.monotonic() - began > 14
        assert "did not recover within 15 s" in stream.ending()["message"]
        health = server.http.get("/health")
        assert health.status_code == 503 and "told not to start" in health.text
        assert server.status()["state"] == "failed"

        refusal.unlink()
        server.until_ready(standby=False)
        slowly = server.order("always", "dawdle")
        streams = start(server)
        server.until(lambda status: status["requests"]["running"] == len(streams))
        os.killpg(server.process.pid, signal.SIGTERM)  # as `timeout` does
        server.until(lambda status: status["state"] == "draining")
        assert server.complete(prompt=[5]).status_code == 503
        slowly.unlink()
        assert [stream.result() for stream in streams] == shared[1]
        logged = len(server.log)
        assert server.process.wait(400) == 0 and "Traceback" not in server.log[logged:]
        wait_for(lambda: not server.family(), 120)


@pytest.mark.slow
def test_a_backend_that_keeps_faulting_gives_way_and_a_poisonous_request_does_not(tiny, shared):
    backends = f"absent:Backend,{FAULTY},{FAULTY}Spare"
    with Server(tiny, *FLAGS, "--attention-backend", backends) as server:
        assert "absent:Backend doesn't work here" in server.log
        drill = Drill(server, shared[1])
        order = server.order(f"at-{POISON_AT}", "illegal")
        streams = drill.decoding()
        assert server.stream(prompt=[7] * 800).ending()["code"] == "request_faulted"
        *_, moved, back = drill.check(streams)
        assert "moved rank 0" in moved["action"] and "went back" in back["action"]
        order.unlink()

        drill = Drill(server, shared[1])
        streams = drill.decoding()
        server.order("always", "raise")
        assert f"moved rank 0 to {FAULTY}Spare" in drill.check(streams)[-1]["action"]
