"""Streams on an engine that has lost GPUs, and with them some of its context."""

import asyncio

import pytest

from contracts.cache_kinds import Capacity
from contracts.errors import RequestError
from contracts.shard import Topology
from tests.serve_app.fleet.test_fleet import LENGTH, WHOLE, held_stream, scenario
from tests.support.local_fleet import answer
from tests.support.local_handle import LocalHandle, until
from tests.support.local_scheduler import EchoWorker, start_scheduler

SHORT = LENGTH - 5


async def replan(engine, topology, context):
    """As its owner does: a new scheduler takes over, with another pool."""
    engine.show(phase="rebuilding", scheduler=None, shrunk_to=topology)
    scheduler = await start_scheduler()
    await scheduler.resume(2, [LocalHandle(EchoWorker())], True)
    engine.show(phase="serving", scheduler=LocalHandle(scheduler), capacity=Capacity(500, context))
    await asyncio.sleep(0)


@scenario
async def test_a_stream_that_still_fits_goes_on_and_the_engine_shows_its_size():
    _, ingress, stream, engine = await held_stream(tensor_parallel_size=3)
    await replan(engine, Topology(2), context=LENGTH + 2)
    assert await answer(stream) == WHOLE and stream.finish == "length"
    [shown] = (await ingress.monitor.status())["engines"]
    assert shown["gpus"] == {"used": 2, "wanted": 3, "topology": "TP 2"}
    assert (shown["max_model_len"], shown["kv"]["total_blocks"]) == (LENGTH + 2, 500)
    assert [await ingress.metric(f"stillup:gpus_{n}") for n in ("used", "wanted")] == [[2], [3]]


@pytest.mark.parametrize("context", [4, SHORT], ids=["already", "later"])
@scenario
async def test_a_stream_that_outgrows_the_context_gets_an_error_and_not_a_finish(context):
    _, _, stream, engine = await held_stream(tensor_parallel_size=3)
    before = stream.length
    await replan(engine, Topology(2), context)
    error = await answer(stream)
    assert (error.status, error.code, stream.finish) == (503, "context_shrunk", None)
    assert f"2 of its 3 GPUs, which shortens its context to {context} tokens" in error.message
    assert stream.length == max(before, context)


@scenario
async def test_a_stream_that_outgrows_a_shrunk_engine_moves_to_a_whole_one():
    local, ingress, stream, first = await held_stream(tensor_parallel_size=3)
    second = await local.add_engine(phase="rebuilding")
    await replan(first, Topology(2), SHORT)
    await until(lambda: ingress.engine_of(stream) == second.id)
    assert await answer(stream) == WHOLE


@scenario
async def test_a_long_prompt_is_refused_until_the_engine_has_grown_back():
    _, ingress, _, engine = await held_stream(tensor_parallel_size=3)
    await replan(engine, Topology(2), SHORT)
    with pytest.raises(RequestError, match=f"This request has {SHORT}"):
        await ingress.ask(LENGTH, prompt=[1] * SHORT)
    await replan(engine, None, 1000)
    assert await answer(await ingress.ask(LENGTH, prompt=[1] * SHORT)) == WHOLE


@scenario
async def test_an_engine_that_starts_shrunk_takes_up_its_predecessors_streams():
    local, _, stream, first = await held_stream(tensor_parallel_size=3)
    first.die()
    await local.add_engine(shrunk_to=Topology(2), capacity=Capacity(500, LENGTH + 2))
    assert await answer(stream) == WHOLE
