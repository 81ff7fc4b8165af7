"""An ingress's link to a real scheduler when calls or its own tasks fail, without Ray."""

import asyncio

import pytest
from ray.exceptions import ActorUnavailableError, RayTaskError

from contracts.errors import RequestError
from contracts.requests import Progress
from serve_app.fleet import scheduler_link
from tests.support.local_fleet import LocalFleet, answer
from tests.support.local_handle import until
from tests.support.local_scheduler import TOKEN


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(scheduler_link, "_RETRY_SECONDS", 0.001)


async def start(around=None, **settings):
    local = LocalFleet(**settings)
    return await local.add_ingress(), await local.add_engine(around=around)


@pytest.mark.parametrize("lost", ["call", "reply"])
@pytest.mark.parametrize("method", ["submit", "collect"])
def test_an_error_from_a_live_scheduler_costs_nothing(method, lost):
    errors = [ActorUnavailableError("connection reset", None)] * 3

    async def around(name, call):
        if name != method or not errors:
            return await call()
        if lost == "reply":
            await call()
        raise errors.pop()

    async def scenario():
        ingress, engine = await start(around)
        for _ in range(2):
            assert await answer(await ingress.ask()) == [TOKEN] * 20
        await until(lambda: not errors)
        assert engine.worker.prompts_seen == 2 and ingress.fleet.unavailable_reason() is None

    asyncio.run(scenario())


@pytest.mark.parametrize("method", ["submit", "collect"])
def test_a_link_that_stays_broken_is_an_outage_until_it_works_again(method):
    broken = {method}

    async def around(name, call):
        if name in broken:
            raise ActorUnavailableError("connection reset", None)
        return await call()

    async def scenario():
        ingress, _ = await start(around, recovery_timeout=0.2)
        error, monitor = await answer(await ingress.ask()), ingress.monitor
        assert error.status == 503 and "calls to the scheduler keep failing" in error.message
        assert monitor.state == "failed" and "connection reset" in monitor.unavailable_reason()
        broken.clear()
        await until(lambda: monitor.state == "serving")
        assert await answer(await ingress.ask()) == [TOKEN] * 20

    asyncio.run(scenario())


def test_a_batch_that_the_scheduler_raises_on_fails_alone():
    errors = []

    async def around(name, call):
        if name == "submit" and errors:
            raise errors.pop()
        return await call()

    async def scenario():
        ingress, _ = await start(around)
        await answer(await ingress.ask())
        errors.append(RayTaskError("submit", "a traceback", ValueError("a bad submission")))
        error = await answer(await ingress.ask())
        assert error.status == 500 and "a bad submission" in error.message
        assert await answer(await ingress.ask()) == [TOKEN] * 20

    asyncio.run(scenario())


def test_a_crashed_link_fails_the_requests_and_the_ingresss_health_check():
    is_buggy = []

    async def around(name, call):
        if name == "submit" and is_buggy:
            raise KeyError("a bug")
        return await call()

    async def scenario():
        ingress, _ = await start(around)
        ingress.fleet.check_health()
        is_buggy.append(True)
        error = await answer(await ingress.ask())
        assert error.status == 503 and "a bug" in error.message
        with pytest.raises(RuntimeError, match="a bug"):
            ingress.fleet.check_health()
        with pytest.raises(RequestError, match="a bug"):
            await ingress.ask()

    asyncio.run(scenario())


def test_the_tokens_of_a_run_share_the_time_since_the_last(monkeypatch):
    async def scenario():
        ingress, _ = await start()
        stream, gaps, [link] = await ingress.ask(), [], ingress.fleet.links
        monkeypatch.setattr(link.metrics.token_gap, "observe", gaps.append)
        stream.answer.append(TOKEN)
        stream.last_at, number = 1.0, link.scheduler.ids[stream]
        link.scheduler._deliver([Progress(number, n, TOKEN, None, None, None) for n in (1, 2)], 2.0)
        assert gaps == [0.5, 0.5]

    asyncio.run(scenario())
