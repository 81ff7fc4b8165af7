"""An ingress's dealings with encoders that come and go, without Ray or a model."""

import asyncio

import numpy as np
import pytest
from ray.exceptions import ActorDiedError

from contracts.errors import RequestError
from contracts.settings import Settings
from serve_app.deployment_names import ENGINE
from serve_app.embeddings.jobs import Encoded
from serve_app.fleet.peers import Peer
from serve_app.fleet.reports import EncoderReport
from tests.support.local_fleet import LocalFleet
from tests.support.local_handle import LocalHandle

SETTINGS = Settings(model="encoder", runner="pooling", recovery_timeout=1)


class Encoders:
    """`outcomes` say what happens to the next jobs: a death, a wait, or a version's answer."""

    async def start(self, *outcomes):
        self.outcomes, self.replicas, local = list(outcomes), 0, LocalFleet()
        models = {"Stillup-encoder": SETTINGS, ENGINE: local.settings}
        self.ingress = await local.add_ingress(models, LocalHandle(self))
        self.fleet = self.ingress.fleet
        await local.add_engine()
        assert not self.fleet.unavailable_reason()  # It may have been scaled to zero.
        self.fleet.on_report(Peer("encoder1", "Stillup-encoder", report=EncoderReport(SETTINGS)))
        assert "No replica has loaded" in self.fleet.unavailable_reason()
        self.add_replica()
        return self

    def add_replica(self):
        self.replicas += 1
        report, process = EncoderReport(SETTINGS, 256), self.fleet.peers.process
        self.replica = Peer(f"encoder{self.replicas}", "Stillup-encoder", process, report)
        self.fleet.on_report(self.replica)

    async def hold(self):
        pass

    async def encode(self, job):
        outcome = self.outcomes.pop(0) if self.outcomes else "version"
        if outcome == "wait":
            await asyncio.Event().wait()
        if outcome in ("die", "die for good"):
            self.fleet.on_gone(self.replica, "died")
            if outcome == "die":
                self.add_replica()
            raise ActorDiedError()
        return Encoded(np.array(job.inputs, np.float32), len(job.inputs), outcome)

    async def ask(self, count=1):
        return await self.fleet.encoder(None).encode([[number] for number in range(count)], None)


def test_jobs_are_sent_again_after_a_death_which_is_an_incident():
    async def scenario():
        encoders = await Encoders().start("version", "die", "die")
        assert (await encoders.ask(100)).values.ravel().tolist() == list(range(100))
        status = await encoders.ingress.monitor.status()
        assert status["state"] == "serving" and len(status["incidents"]) == 2
        assert [actor["role"] for actor in status["actors"]].count("encoder") == 1

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("outcomes", "count", "words"),
    [
        (["die"] * 3, 1, "lost 3 times"),
        (["die for good", "wait"], 1, "No replica was ready within 1 s"),
        (["old", "new"], 40, "replaced by another version"),
    ],
)
def test_a_request_that_cannot_be_answered_is_told_why(outcomes, count, words):
    async def scenario():
        encoders = await Encoders().start(*outcomes)
        with pytest.raises(RequestError, match=words):
            await encoders.ask(count)
        assert not encoders.fleet.open_requests

    asyncio.run(scenario())


def test_each_route_has_its_own_kind_of_model():
    async def scenario():
        fleet = (await Encoders().start()).fleet
        assert (fleet.model(None).names, fleet.encoder(None).names) == (["none"], ["encoder"])
        with pytest.raises(RequestError, match="only for /v1/embeddings"):
            fleet.model("encoder")
        with pytest.raises(RequestError, match="generates text"):
            fleet.encoder("none")

    asyncio.run(scenario())
