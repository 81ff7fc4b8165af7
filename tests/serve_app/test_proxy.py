"""The proxy's middleware, in front of a stand-in for Serve that takes requests when it is told."""

import asyncio
from types import SimpleNamespace

import httpx
import pytest

from serve_app import proxy
from serve_app.proxy import BATCH_SIZE, AdmitInBatches, RefuseWhileLoading


class FakeServe:
    """Answers /health once `ready` is set, and other requests once `finished` is set too."""

    def __init__(self):
        self.paths, self.hung_up = [], []
        self.ready, self.finished = asyncio.Event(), asyncio.Event()

    async def __call__(self, scope, receive, send):
        self.paths.append(scope["path"])
        while (await receive()).get("more_body"):
            pass
        answerable = self.ready if scope["path"].endswith("/health") else self.finished
        answer, disconnect = asyncio.create_task(answerable.wait()), asyncio.create_task(receive())
        await asyncio.wait([answer, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if disconnect.done():
            self.hung_up.append(scope["path"])
            return
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": b"from the replica"})


def client_of(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://stand-in")


async def settle():
    for _ in range(50):
        await asyncio.sleep(0.001)


@pytest.fixture
def deploy(monkeypatch):
    """Set what Serve's controller reports of one application."""

    def report(status, **replica_states):
        deployments = {
            "Stillup": SimpleNamespace(replica_states=replica_states),
            "StillupIngress": SimpleNamespace(replica_states={"RUNNING": 1}),
        }
        applications = {"app": SimpleNamespace(status=status, deployments=deployments)}
        answer = SimpleNamespace(applications=applications if status else {})
        monkeypatch.setattr(proxy.serve, "status", lambda: answer)

    return report


@pytest.mark.parametrize(
    ("status", "replicas", "expected"),
    [
        (None, {}, 503),
        ("DEPLOYING", {}, 503),
        ("DEPLOYING", {"STARTING": 1}, 503),
        ("DEPLOYING", {"STARTING": 1, "RUNNING": 1}, 200),
        ("RUNNING", {}, 200),  # scaled to zero: a request must get through to wake it
    ],
)
def test_requests_get_a_503_until_the_first_replica_runs(deploy, status, replicas, expected):
    async def run():
        serve = FakeServe()
        serve.ready.set()
        serve.finished.set()
        client = client_of(RefuseWhileLoading(serve))
        assert (await client.get("/-/healthz")).status_code == 200
        for response in (await client.post("/v1/completions"), await client.get("/health")):
            assert response.status_code == expected
            assert expected == 200 or response.json()["error"]["code"] == "model_loading"

    deploy(status, **replicas)
    asyncio.run(run())


def test_while_a_later_replica_loads_health_is_503_and_requests_wait(deploy):
    async def run():
        serve = FakeServe()
        client = client_of(RefuseWhileLoading(serve))
        deploy("RUNNING", RUNNING=1)
        serve.ready.set()
        assert (await client.get("/health")).text == "from the replica"
        deploy("UNHEALTHY", STARTING=1)
        serve.ready.clear()
        waiting = asyncio.create_task(client.post("/v1/completions"))
        assert (await client.get("/llm/health")).status_code == 503
        assert serve.hung_up == ["/llm/health"]
        serve.finished.set()
        assert (await waiting).status_code == 200

    asyncio.run(run())


def test_health_overtakes_a_burst_which_is_admitted_in_order(monkeypatch):
    async def run():
        serve = FakeServe()
        client = client_of(AdmitInBatches(serve))
        paths = [f"/{number}/v1/completions" for number in range(3 * BATCH_SIZE)]
        burst = asyncio.gather(*map(client.post, paths))
        await settle()
        health = asyncio.create_task(client.get("/health"))
        await settle()
        assert serve.paths == [*paths[:BATCH_SIZE], f"/{BATCH_SIZE}/health", "/health"]
        serve.ready.set()
        assert (await health).status_code == 200
        while paths[-1] not in serve.paths:  # although none of them has been answered
            await settle()
        assert [path for path in serve.paths if "/v1/" in path] == paths
        serve.finished.set()
        assert {response.status_code for response in await burst} == {200}

    monkeypatch.setattr(proxy, "_PROBE_SECONDS", 1000)
    asyncio.run(run())


def test_a_frozen_replica_does_not_stop_admission(monkeypatch):
    async def run():
        serve = FakeServe()
        client = client_of(AdmitInBatches(serve))
        burst = asyncio.gather(*(client.post("/v1/completions") for _ in range(BATCH_SIZE + 1)))
        while serve.paths.count("/v1/completions") <= BATCH_SIZE:
            await settle()
        serve.finished.set()
        await burst
        assert serve.hung_up == ["/health"]

    monkeypatch.setattr(proxy, "_PROBE_SECONDS", 0.01)
    asyncio.run(run())


def test_requests_that_have_been_answered_cost_no_probe():
    async def run():
        serve = FakeServe()
        serve.finished.set()
        client = client_of(AdmitInBatches(serve))
        for _ in range(2 * BATCH_SIZE):
            await client.post("/v1/chat/completions")
        assert set(serve.paths) == {"/v1/chat/completions"}

    asyncio.run(run())
