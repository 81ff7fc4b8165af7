"""Several nodes and several replicas, deployed from Serve configs."""

import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from serve_app.ray_cluster import SERVE_ON_SHARED_CLUSTER
from tests.support import models
from tests.support.cluster import Cluster
from tests.support.hardware import needs_gpu
from tests.support.seeded_chats import ask
from tests.support.server import FAULTY, Server, alive, wait_for

pytestmark = pytest.mark.slow

PROMPT = models.random_tokens(30)


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        for _ in range(3):
            cluster.add_node()
        yield cluster


@pytest.fixture
def args(tiny):
    return {"model": str(tiny), "device": "cpu", "standby": False}


def test_nodes_may_join_late_and_a_stage_across_them_is_warned_of():
    """It comes first, so that its cluster is gone before the shared one starts."""
    code = """
import asyncio, logging, sys
from actors.supervision.placement import reserve
from contracts.settings import parse_settings
logging.getLogger("stillup").addHandler(logging.StreamHandler(sys.stdout))
settings = parse_settings({"model": "any", "device": "cuda", "tensor_parallel_size": 2})
asyncio.run(reserve(settings, timeout=600))
"""
    pending = "print([g['state'] for g in ray.util.placement_group_table().values()])"
    with Cluster() as cluster, ThreadPoolExecutor(1) as background:
        reserving = background.submit(cluster.python, code)
        wait_for(lambda: reserving.done() or "PENDING" in cluster.python(pending))
        for _ in range(2):
            cluster.add_node(cpus=0, gpus=1)  # made-up GPUs
        assert "2 tensor-parallel ranks of stage 0 are on several nodes" in reserving.result()


def test_a_cluster_that_is_too_small_says_so(cluster, args):
    outcome = cluster.deploy(args | {"tensor-parallel-size": 4})
    assert outcome.startswith("DEPLOY_FAILED")
    assert "needs 4 CPUs" in outcome and "The cluster has 3" in outcome


def test_joining_with_another_port_than_serves_is_refused(cluster, tiny):
    cluster.deploy({"model": str(tiny), "tensor_parallel_size": 9})
    server = Server(tiny, "--ray-address", cluster.address, env=cluster.env)
    assert server.process.wait(400) == 1
    assert f"already listens on 127.0.0.1:{cluster.api.port}" in server.log


def test_three_ranks_lose_a_node_go_on_as_two_and_grow_back(cluster, args):
    args |= {"tensor_parallel_size": 3, "min_gpus": 2, "regrow_delay": 0}
    assert cluster.deploy(args | {"attention_backend": FAULTY}).startswith("RUNNING")
    api = cluster.api
    undisturbed = [answer.result() for answer in ask(api, max_tokens=120)]

    def answers_go_on_with(gpus):
        def has_them(status):
            return status["state"] == "serving" and status["engines"][0]["gpus"]["used"] == gpus

        tokens = api.until(has_them)["tokens"]["generated"]
        api.until(lambda s: s["requests"]["running"] == 5 and s["tokens"]["generated"] > tokens + 9)
        assert len(api.pids("worker")) == gpus and api.metrics()["stillup:gpus_used"] == [gpus]

    slowly = api.order("always", "dawdle")
    answers = ask(api, max_tokens=120)
    answers_go_on_with(3)
    cluster.kill(cluster.processes(cluster.node_of(api.pids("worker")[0])))
    answers_go_on_with(2)
    cluster.add_node()
    answers_go_on_with(3)
    slowly.unlink()
    assert [answer.result() for answer in answers] == undisturbed
    incidents = api.status()["incidents"]
    assert [incident["action"] for incident in incidents[-2:]] == [
        "going on as TP 2, with 2 of 3 GPUs",
        "growing from TP 2 to TP 3",
    ]
    assert all(incident["pause_ms"] for incident in incidents)


def test_a_stream_survives_the_loss_of_each_worker_node(cluster, args, tiny):
    assert cluster.deploy(args | {"pipeline_parallel_size": 2}).startswith("RUNNING")
    api = cluster.api
    for rank in range(2):
        nodes = [cluster.node_of(pid) for pid in api.pids("worker")]
        assert (
            len(set(nodes)) == 2 and cluster.node_of(api.pids("scheduler")[0]) == cluster.nodes[0]
        )
        doomed = cluster.processes(nodes[rank])
        stream = api.stream(prompt=PROMPT, max_tokens=200, temperature=0)
        stream.reach(5)
        cluster.kill(doomed)
        if rank == 1:  # no spare is left, so the engine waits for the node to return
            api.until(lambda status: "KV manager" in (status["reason"] or ""))
            assert api.http.get("/health").status_code == 503 and stream.is_alive()
            cluster.add_node()
        assert stream.result() == models.reference_answer(tiny, PROMPT, 200)
        assert api.until_ready(standby=False)["epoch"] == rank + 2


def test_two_replicas_through_a_redeploy_and_a_death(cluster, args, tiny):
    api, expected = cluster.api, models.reference_answer(tiny, PROMPT, 30)
    assert cluster.deploy(args).startswith("RUNNING"), "an update on a full cluster"
    assert cluster.deploy(args, num_replicas=2).startswith("RUNNING")

    engines = set(api.pids("engine"))
    outcome = cluster.deploy(args, num_replicas=2, user_config={"max_model_len": 9})
    wait_for(lambda: cluster.actor_logs().count("user_config has no effect") >= 2)
    assert outcome.startswith("RUNNING") and set(api.pids("engine")) == engines

    earlier_incidents = api.status()["incidents"]
    old, answers, done = {*api.pids("engine"), *api.pids("ingress")}, [], threading.Event()

    def keep_asking():
        while not done.wait(0.2):
            stream = api.stream(prompt=PROMPT, max_tokens=30, temperature=0)
            stream.join()
            answers.append((stream.tokens, stream.endings))

    asking = threading.Thread(target=keep_asking, daemon=True)
    asking.start()
    outcome = cluster.deploy(args | {"max_num_seqs": 9}, num_replicas=2)
    done.set()
    asking.join()
    assert outcome.startswith("RUNNING")
    assert len(answers) > 10 and all(answer == (expected, ["length"]) for answer in answers)
    status = api.until(lambda status: not old & {actor["pid"] for actor in status["actors"]})
    assert len(old) == 3 and status["incidents"] == earlier_incidents

    assert api.metrics()["stillup:healthy"] == [1, 1], "one scrape shows both"

    doomed = status["engines"][0]["replica"]
    replica, *children = [actor["pid"] for actor in status["actors"] if actor["replica"] == doomed]
    os.kill(replica, signal.SIGKILL)
    wait_for(lambda: not any(os.path.exists(f"/proc/{pid}") for pid in children), 120)  # noqa: PTH110
    assert api.stream(prompt=PROMPT, max_tokens=30, temperature=0).result() == expected
    wait_for(lambda: len(api.pids("engine")) == 2)
    groups = (
        "print(sum(g['state'] != 'REMOVED' for g in ray.util.placement_group_table().values()))"
    )
    assert cluster.python(groups) == "2"


def test_two_models_of_which_one_scales_from_zero_and_back(cluster, args, tiny):
    entries = [{"model": str(tiny), "served_model_name": name} for name in ("first", "org/second")]
    entries[1]["max_model_len"] = 100
    scaling = {"min_replicas": 0, "initial_replicas": 0, "max_replicas": 1}
    scaling |= {"metrics_interval_s": 1, "look_back_period_s": 2, "downscale_delay_s": 3}
    listed = args | {"model": None, "models": entries}
    outcome = cluster.deploy(listed, name="Stillup-org-second", autoscaling_config=scaling)
    assert outcome.startswith("RUNNING"), outcome
    api = cluster.api

    def engines(status):
        return {model["model"]: model["engines"] for model in status["models"]}

    api.until(lambda status: engines(status) == {"first": 1, "org/second": 0})
    assert api.healthy() and [m.id for m in api.openai.models.list()] == ["first", "org/second"]
    body = {"prompt": PROMPT, "max_tokens": 80, "temperature": 0}
    streams = [api.stream(model=name, **body) for name in ("first", "org/second")]
    expected = models.reference_answer(tiny, PROMPT, 80)
    assert [stream.result() for stream in streams] == [expected, expected[:70]]
    assert api.complete(model="third", **body).status_code == 404
    api.until(lambda status: engines(status)["org/second"] == 0)


def test_the_command_serves_on_a_cluster_and_leaves_it_clean(cluster, tiny):
    cluster.python("from ray import serve; serve.shutdown()")
    with Server(tiny, "--ray-address", cluster.address, "--no-standby", env=cluster.env) as server:
        stream = server.stream(prompt=PROMPT, max_tokens=200, temperature=0)
        stream.reach(5)
        actors = [psutil.Process(actor["pid"]) for actor in server.status()["actors"]]
        assert SERVE_ON_SHARED_CLUSTER.items() <= actors[0].environ().items()
        wait_for(lambda: "curl " in server.log)
        server.process.terminate()
        assert stream.result() == models.reference_answer(tiny, PROMPT, 200)
        assert server.process.wait(400) == 0
        wait_for(lambda: not any(map(alive, actors)), 120)


def test_a_failing_gpu_is_kept_out_of_use(cluster):
    cluster.add_node(cpus=0, gpus=3)  # made-up GPUs
    code = """
import asyncio
from actors.supervision.placement import quarantine
node = next(n["NodeID"] for n in ray.nodes() if n["Resources"].get("GPU"))
held = asyncio.run(quarantine(node, "cuda:1"))
user = ray.remote(num_gpus=2, num_cpus=0)(lambda: sorted(map(int, ray.get_gpu_ids())))
print(ray.get(user.remote()))
"""
    assert cluster.python(code) == "[0, 2]"


UNLIKE_BACKENDS = "tests.support.unlike_backends:FirstNodeOnly,torch"


@needs_gpu
@pytest.mark.parametrize(
    ("tp_size", "stages", "backends", "all_reduce"),
    [
        (4, 1, "triton", "the one-shot kernel"),
        (2, 2, "triton", "the one-shot kernel"),
        (2, 1, UNLIKE_BACKENDS, "NCCL"),
    ],
    ids=["tp4", "tp2-pp2", "two-backends"],
)
def test_ranks_on_one_gpu_through_a_kill(tiny, tp_size, stages, backends, all_reduce):
    """Streams go on, with the default deadline, until the next standby has warmed up."""
    args = {"model": str(tiny), "dtype": "half", "num_gpu_blocks_override": 100}
    args |= {"tensor_parallel_size": tp_size, "pipeline_parallel_size": stages}
    args |= {"attention_backend": backends, "disable_custom_all_reduce": all_reduce == "NCCL"}
    with Cluster() as cluster:
        api = cluster.api
        for _ in range(tp_size * stages):
            cluster.add_node(gpus=1)
        outcome = cluster.deploy(args | {"max_num_batched_tokens": 32})
        assert outcome.startswith("RUNNING"), outcome
        in_use = {actor.get("attention") for actor in api.until_ready()["actors"]} - {None}
        assert in_use == set(backends.split(","))
        assert "CUDA graphs" in cluster.actor_logs() or len(in_use) > 1

        victim = api.pids("worker")[1]
        stream = api.stream(prompt=PROMPT, max_tokens=40, temperature=0)
        stream.reach(5)
        os.kill(victim, signal.SIGKILL)
        assert stream.is_alive()
        assert_greedy(tiny, stream.result())
        while not api.pids("standby"):
            assert_greedy(tiny, api.stream(prompt=PROMPT, max_tokens=20, temperature=0).result())
        assert [incident["cause"] for incident in api.status()["incidents"]] == ["worker 1 died"]
        [choice] = re.findall("All-reduce: (.*)", cluster.actor_logs())
        assert choice.startswith(all_reduce)


def assert_greedy(model, answer):
    """Each token is the reference's best, within the tolerance of 16 bits."""
    logits = models.reference_logits(model, PROMPT + answer)[len(PROMPT) - 1 : -1]
    assert (logits.max(1).values - logits[range(len(answer)), answer]).max() < 0.05
