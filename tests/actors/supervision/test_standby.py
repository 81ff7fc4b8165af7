"""A standby's warm-up causes no false hang, and hides no real one. It runs without Ray."""

import asyncio
from types import SimpleNamespace

import pytest

from actors.group_call import GroupCall
from actors.supervision import standby as supervising
from actors.supervision.child import ActorDown
from contracts.faults import Fault, FaultKind
from contracts.settings import Settings
from tests.support.local_handle import LocalHandle, until
from tests.support.local_scheduler import EchoWorker, start_scheduler, submission


@pytest.mark.parametrize(
    ("settings", "is_warming", "deadline"),
    [
        ({"device": "cuda", "tensor_parallel_size": 2}, True, 11.0),
        ({"device": "cuda", "tensor_parallel_size": 2}, False, 1.0),
        ({"device": "cuda", "tensor_parallel_size": 2, "standby": False}, True, 1.0),
        ({"device": "cuda"}, True, 1.4),
        ({"device": "cuda"}, False, 0.4),
        ({"device": "cuda", "standby": False}, False, 1.0),
        ({"device": "cpu", "tensor_parallel_size": 2}, True, 5.0),
    ],
)
def test_a_group_gets_longer_while_it_shares_its_gpus(monkeypatch, settings, is_warming, deadline):
    async def never_in_time(call, seconds):
        return Fault(FaultKind.DEADLINE, "late", unnoticed=seconds)

    async def scenario():
        scheduler = await start_scheduler(**settings)
        ranks = Settings(model="none", **settings).ranks
        await scheduler.resume(1, [LocalHandle(EchoWorker()) for _ in range(ranks)], True)
        if not is_warming:
            await scheduler.set_standby_warming(False)
        await scheduler.submit(1, [submission(0, 5)], [])
        return await scheduler.await_fault()

    monkeypatch.setattr(GroupCall, "outcome", never_in_time)
    fault = asyncio.run(scenario())
    assert (fault.kind, fault.unnoticed) == (FaultKind.DEADLINE, deadline)


def test_the_scheduler_hears_of_each_warm_up_before_it_starts_and_after_it_ends(monkeypatch):
    events, groups = [], []

    class Group:
        is_warm = True

        def __init__(self, memory):
            self.workers = [SimpleNamespace(lost=asyncio.Future())]
            groups.append(self)

        async def until_warm(self):
            events.append("warms up")

        async def fence(self, fault):
            return fault

    async def set_warming(is_warming):
        events.append(is_warming)

    async def scenario():
        incidents = SimpleNamespace(record=lambda *details, pauses: None)
        standby = supervising.Standby(None, incidents, lambda: None)
        maintaining = asyncio.create_task(standby.maintain(set_warming))
        await until(lambda: len(events) == 2)
        death = ActorDown("standby", 0, Fault(FaultKind.DEATH, "standby 0 died"))
        groups[0].workers[0].lost.set_result(death)
        await until(lambda: len(events) == 5)
        maintaining.cancel()

    monkeypatch.setattr(supervising, "WorkerGroup", Group)
    asyncio.run(scenario())
    assert events == ["warms up", False, True, "warms up", False]
