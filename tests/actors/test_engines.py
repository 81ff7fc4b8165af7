"""Two engines and two ingresses behind one port, with real signals."""

import itertools
import os
import signal

import psutil
import pytest

from tests.support import models
from tests.support.adapters import write_adapter
from tests.support.seeded_chats import SEEDED, ask
from tests.support.server import FAULTY, Server, alive, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    flags = ["-dp", 2, "--api-server-count", 2, "--no-standby", "--attention-backend", FAULTY]
    flags += ["--enable-lora", "--allow-runtime-lora-updating"]
    adapter = write_adapter(tiny, tmp_path_factory.mktemp("adapter"))
    with Server(tiny, *flags, "--num-gpu-blocks-override", 400) as server:
        body = {"lora_name": "tuned", "lora_path": str(adapter)}
        server.http.post("/v1/load_lora_adapter", json=body).raise_for_status()
        yield server


@pytest.fixture(scope="module")
def undisturbed(server):
    return [answer.result() for answer in ask(server, "tuned")]


@pytest.fixture
def whole(server):
    """The status, once every replica is there."""

    def is_whole(status):
        roles = [actor["role"] for actor in status["actors"]]
        return roles.count("ingress") == roles.count("worker") == 2

    logged = len(server.log)
    yield server.until(is_whole)
    print(server.log[logged:])


def processes_of(status, replica):
    return [psutil.Process(a["pid"]) for a in status["actors"] if a["replica"] == replica]


def test_conversations_are_spread_and_later_turns_find_their_cache(server, whole):
    prompts = [models.random_tokens(64, seed) for seed in range(6)]
    for turn in range(2):
        for prompt in prompts:
            reply = server.complete(prompt=prompt + [7] * 20 * turn, max_tokens=1).json()
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 64 * turn
    counts = server.metrics()["vllm:generation_tokens_total"]
    assert len(counts) == 2 and all(counts) and sum(counts) == 12


@pytest.mark.parametrize("signals", [["SIGKILL"], ["SIGSTOP", "SIGKILL"]], ids=["one", "both"])
def test_answers_outlive_engines(server, undisturbed, whole, signals):
    slowly = server.order("always", "dawdle")
    answers = ask(server, "tuned")
    status = server.until(
        lambda status: (
            status["requests"]["running"] == 5
            and status["tokens"]["generated"] > whole["tokens"]["generated"] + 20
        )
    )
    engines = sorted(status["engines"], key=lambda engine: -engine["requests"]["running"])
    victims = [processes_of(status, engine["replica"]) for engine in engines[: len(signals)]]
    for [replica, *_], name in zip(victims, signals, strict=True):
        replica.send_signal(getattr(signal, name))
    known = len(whole["incidents"])
    server.until(lambda status: len(status["incidents"]) == known + len(signals))
    assert not any(answer.done() for answer in answers)
    slowly.unlink()

    assert [answer.result() for answer in answers] == undisturbed
    status = server.until(lambda s: all(i["pause_ms"] is not None for i in s["incidents"]))
    causes = {"SIGKILL": "died", "SIGSTOP": "was stopped by a signal"}
    assert {incident["cause"] for incident in status["incidents"][known:]} == {
        f"engine replica {engine['replica']} {causes[name]}"
        for engine, name in zip(engines, signals, strict=False)
    }
    wait_for(lambda: not any(alive(process) for victim in victims for process in victim), 120)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_dead_ingresses_reload_no_weights_and_leave_no_request(server, undisturbed, whole):
    workers, counted = server.pids("worker"), server.metrics()
    slowly = server.order("always", "dawdle")
    stream = server.stream(prompt=[5], max_tokens=4000)
    stream.reach(2)
    for pid in server.pids("ingress"):
        os.kill(pid, signal.SIGKILL)
    stream.join()
    # This connection waits for a successor, which learns of both losses from the engines.
    wait_for(server.healthy)
    status = server.until(lambda s: len(s["incidents"]) == len(whole["incidents"]) + 2)
    assert all(incident["cause"].startswith("ingress") for incident in status["incidents"][-2:])
    server.until_idle()
    slowly.unlink()
    assert [answer.result() for answer in ask(server, "tuned")] == undisturbed
    assert sorted(server.pids("worker")) == sorted(workers)
    metrics, tokens = server.metrics(), "vllm:generation_tokens_total"
    assert metrics["stillup:replicas_lost_total"] == [counted["stillup:replicas_lost_total"][0], 2]
    assert sum(metrics[tokens]) == sum(counted[tokens]) + 5 * SEEDED["max_tokens"]


def test_a_background_response_is_resumed_after_every_ingress_is_killed(server, whole):
    fields = {"guided_regex": "[a-z]{90}", "seed": 1, "thinking_token_budget": 0}
    asked = {"model": whole["model"], "input": "Hello", "extra_body": fields}
    responses = server.openai.responses
    slowly = server.order("always", "dawdle")
    with responses.create(**asked, background=True, stream=True) as stream:
        before = list(itertools.islice(stream, 12))
        assert responses.retrieve(before[0].response.id).status == "in_progress"
        for pid in server.pids("ingress"):
            os.kill(pid, signal.SIGKILL)
    slowly.unlink()
    wait_for(server.healthy)
    events = [*before, *responses.retrieve(before[0].response.id, stream=True, starting_after=11)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    assert text == events[-1].response.output_text == responses.create(**asked).output_text
    assert len(text) == 90
    server.until(lambda status: len(status["incidents"]) == len(whole["incidents"]) + 2)


def test_shutdown_finishes_the_streams_and_reports_no_incident(server, whole):
    wait_for(lambda: "curl " in server.log)
    logged, slowly = len(server.log), server.order("always", "dawdle")
    streams = [server.stream(prompt=[number], max_tokens=200) for number in range(4)]
    server.until(lambda status: status["requests"]["running"] == len(streams))
    server.process.terminate()
    server.until(lambda status: status["state"] == "draining")
    slowly.unlink()
    assert all(len(stream.result()) == 200 for stream in streams)
    assert server.process.wait(400) == 0 and "ERROR" not in server.log[logged:]
    wait_for(lambda: not server.family(), 120)
