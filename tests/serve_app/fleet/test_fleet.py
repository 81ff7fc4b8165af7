"""What ingresses and engines do when one of them comes, fails or goes, without Ray."""

import asyncio
import functools
from array import array
from types import SimpleNamespace

import pytest

from contracts.cache_kinds import Capacity
from contracts.errors import RequestError
from contracts.monitoring import Incident
from contracts.settings import Settings
from serve_app.fleet import fleet, pool
from tests.support.local_fleet import LocalFleet, answer
from tests.support.local_handle import until
from tests.support.local_scheduler import TOKEN

LENGTH = 30
WHOLE = [TOKEN] * LENGTH
NEW_VERSION = Settings(model="none", max_num_seqs=9)


@pytest.fixture(autouse=True)
def quick_clocks(monkeypatch):
    monkeypatch.setattr(fleet, "_TICK_SECONDS", 0.005)
    monkeypatch.setattr(pool, "_PREPARATION_SECONDS", 0.01)


def scenario(test):
    return functools.wraps(test)(lambda **arguments: asyncio.run(test(**arguments)))


async def held_stream(engines=1, **settings):
    """A stream that has some tokens, on the first engine, which then makes no more."""
    local = LocalFleet(**settings)
    ingress, first = await local.add_ingress(), await local.add_engine()
    stream = await ingress.ask(LENGTH)
    await until(lambda: len(stream.answer) >= 3)
    first.worker.going.clear()
    others = [await local.add_engine() for _ in range(engines - 1)]
    return local, ingress, stream, first, *others


async def incidents(ingress):
    return (await ingress.monitor.status())["incidents"]


@scenario
async def test_a_dead_engines_stream_goes_on_at_another():
    _, ingress, stream, first, _ = await held_stream(engines=2)
    first.show(incidents=[Incident("2026-01-01T00:00:00.000Z", "worker 0 died", "swapped", 5)])
    await asyncio.sleep(0)
    first.die()
    assert ingress.fleet.unavailable_reason() is None
    assert await answer(stream) == WHOLE
    earlier, loss = await incidents(ingress)
    assert (earlier["cause"], earlier["replica"]) == ("worker 0 died", first.id)
    assert loss["cause"] == f"engine replica {first.id} died" and loss["pause_ms"] is not None
    assert await ingress.metric("stillup:replicas_lost_total") == [1, 0]


@scenario
async def test_with_one_engine_streams_and_new_requests_wait_for_its_successor():
    local, ingress, stream, first = await held_stream()
    first.die()
    late = asyncio.create_task(ingress.ask(LENGTH))
    status = await ingress.monitor.status()
    assert (status["state"], status["requests"]["waiting"]) == ("recovering", 2)
    assert status["incidents"][0]["pause_ms"] is None
    assert "died" in ingress.fleet.unavailable_reason()
    assert await ingress.metric("stillup:model_available") == [0]
    await local.add_engine()
    assert await answer(stream) == await answer(await late) == WHOLE
    assert ingress.monitor.state == "serving" and (await incidents(ingress))[0]["pause_ms"] >= 0


@scenario
async def test_nobody_waits_for_a_successor_beyond_the_recovery_timeout():
    _, ingress, stream, first = await held_stream(recovery_timeout=0.02)
    first.die()
    assert "no other took its place" in (await answer(stream)).message
    with pytest.raises(RequestError, match="No engine was ready"):
        await ingress.ask()


@pytest.mark.parametrize("successor", [{"settings": NEW_VERSION}, {"weight_checksums": {0: 2}}])
@scenario
async def test_a_stream_never_goes_on_with_another_version(successor):
    local = LocalFleet()
    ingress, first = await local.add_ingress(), await local.add_engine(weight_checksums={0: 1})
    first.worker.going.clear()
    stream = await ingress.ask()
    first.die()
    await local.add_engine(**successor)
    assert "replaced by another version" in (await answer(stream)).message
    assert await answer(await ingress.ask(LENGTH)) == WHOLE


@pytest.mark.parametrize("trouble", ["rebuilding", "silent", "crash", "needs an operator"])
@scenario
async def test_streams_leave_an_engine_that_cannot_serve(trouble):
    _, ingress, stream, first, _ = await held_stream(engines=2)
    if trouble == "silent":
        peer = ingress.fleet.peers.all[first.id]
        peer.is_silent = True
        ingress.fleet.on_report(peer)
    elif trouble == "crash":
        first.reporter.on_crash(KeyError("a bug"))
    else:
        first.show(phase="rebuilding", needs_operator=trouble != "rebuilding")
    assert await answer(stream) == WHOLE and await first.load() == 0
    assert ingress.monitor.state == "serving"
    assert await ingress.metric("stillup:healthy") == [0, 1]


@scenario
async def test_the_only_engines_crash_fails_requests_at_once():
    _, ingress, stream, first = await held_stream()
    first.reporter.on_crash(KeyError("a bug"))
    assert "a bug" in (await answer(stream)).message and ingress.monitor.state == "failed"
    with pytest.raises(RequestError, match="a bug"):
        await ingress.ask()


@scenario
async def test_streams_sit_out_a_swap_and_new_ones_go_elsewhere():
    _, ingress, stream, first, second = await held_stream(engines=2)
    second.worker.going.clear()
    first.show(phase="swapping")
    await asyncio.sleep(0.02)
    assert ingress.engine_of(stream) == first.id
    assert {ingress.engine_of(await ingress.ask()) for _ in range(5)} == {second.id}


@scenario
async def test_a_stream_that_comes_back_takes_no_token_of_its_earlier_stay():
    _, ingress, stream, first, second = await held_stream(engines=2)
    second.worker.going.clear()
    link = ingress.fleet.links[0].scheduler
    earlier = link.ids[stream]
    first.show(phase="rebuilding")
    await until(lambda: ingress.engine_of(stream) == second.id)
    first.show(phase="serving")
    second.show(phase="rebuilding")
    await until(lambda: ingress.engine_of(stream) == first.id)
    assert link.ids[stream] != earlier
    first.worker.going.set()
    assert await answer(stream) == WHOLE


@scenario
async def test_a_stream_moves_only_where_it_fits():
    local, ingress, stream, first = await held_stream()
    await local.add_engine(capacity=Capacity(1000, context=LENGTH))
    first.show(phase="rebuilding")
    await asyncio.sleep(0.02)
    assert ingress.engine_of(stream) == first.id


@scenario
async def test_an_engine_that_is_scaled_away_hands_over_and_is_no_incident():
    _, ingress, stream, first, _ = await held_stream(engines=2)
    await first.leave()
    assert await answer(stream) == WHOLE and not await incidents(ingress)


@scenario
async def test_a_versions_last_engine_drains_and_the_next_takes_new_requests():
    local, ingress, stream, first = await held_stream()
    leaving = asyncio.create_task(first.leave())
    await asyncio.sleep(0.02)
    late = asyncio.create_task(ingress.ask(LENGTH))
    second = await local.add_engine(NEW_VERSION)
    assert await answer(await late) == WHOLE and second.worker.prompts_seen == 1
    assert not leaving.done()
    first.worker.going.set()
    await leaving
    assert await answer(stream) == WHOLE and not await incidents(ingress)


@scenario
async def test_a_request_that_was_being_prepared_still_gets_its_versions_last_engine(monkeypatch):
    monkeypatch.setattr(pool, "_PREPARATION_SECONDS", 1000)
    local = LocalFleet()
    ingress, engine = await local.add_ingress(), await local.add_engine()
    chosen = await ingress.fleet.pool(None)
    leaving = asyncio.create_task(engine.leave())
    await asyncio.sleep(0.07)
    assert await answer(await ingress.ask(LENGTH, pool=chosen)) == WHOLE
    await ingress.fleet.drain()
    await leaving


@scenario
async def test_a_dead_ingress_costs_only_its_own_requests_and_resets_no_counter():
    local, doomed, _, engine = await held_stream()
    other = await local.add_ingress()
    stream = await other.ask(LENGTH)
    [counted] = await other.metric("vllm:generation_tokens_total")
    assert counted >= 3 and await engine.load() == 2
    doomed.fleet.peers.exit()
    await asyncio.sleep(0.01)
    assert await engine.load() == 1
    engine.worker.going.set()
    assert await answer(stream) == WHOLE

    successor = await local.add_ingress()
    for ingress in (other, successor):
        assert await ingress.metric("vllm:generation_tokens_total") == [counted + LENGTH]
        assert await ingress.metric("stillup:replicas_lost_total") == [0, 1]
        [incident] = await incidents(ingress)
        assert incident["cause"].startswith("ingress replica")


@scenario
async def test_an_ingress_that_serve_stops_is_no_incident():
    local = LocalFleet()
    old, new, _ = await local.add_ingress(), await local.add_ingress(), await local.add_engine()
    await old.fleet.stop()
    old.fleet.peers.exit()
    assert not await incidents(new)


@scenario
async def test_ingresses_share_prefixes_load_the_queues_limit_and_bans():
    local = LocalFleet(max_num_seqs=1, max_queued_requests=1)
    one, two = await local.add_ingress(), await local.add_ingress()
    for _ in range(2):
        (await local.add_engine()).worker.going.clear()
    prompts = [[number] * 50 for number in range(2)]
    homes = [one.engine_of(await one.ask(prompt=prompt)) for prompt in prompts]
    await until(lambda: all(link.open_requests == 1 for link in two.fleet.links))
    later = [await two.ask(prompt=prompt + [9] * 20) for prompt in reversed(prompts)]
    assert len(set(homes)) == 2 and list(map(two.engine_of, later)) == homes[::-1]
    with pytest.raises(RequestError, match="queue is full"):
        await two.ask()
    with pytest.raises(RequestError, match="even an empty queue holds 4") as hopeless:
        (await two.fleet.pool(None)).admit([array("i", [3])], 5)
    assert hopeless.value.status == 400

    (await one.fleet.pool(None)).ban(array("i", [3]))
    await asyncio.sleep(0.001)
    with pytest.raises(RequestError, match="brought down workers"):
        (await two.fleet.pool(None)).admit([array("i", [3])], 0)


@scenario
async def test_the_choices_of_one_prompt_stay_together():
    _, ingress, *_ = await held_stream(engines=2)
    prompt = array("i", [5] * 4)
    choices = [await ingress.ask(prompt=prompt, has_siblings=True) for _ in range(20)]
    assert len(set(map(ingress.engine_of, choices))) == 1


@scenario
async def test_each_model_has_its_own_engines():
    local = LocalFleet()
    models = {f"Stillup-{name}": Settings(model=name) for name in "ab"}
    ingress = await local.add_ingress(models)
    first = await local.add_engine(models["Stillup-a"], "Stillup-a")
    assert "No engine has loaded" in ingress.fleet.unavailable_reason()
    second = await local.add_engine(models["Stillup-b"], "Stillup-b")
    for name in ("b", "b", None):
        await answer(await ingress.ask(model=name))
    assert (first.worker.prompts_seen, second.worker.prompts_seen) == (1, 2)
    with pytest.raises(RequestError, match="This server has a, b"):
        await ingress.ask(model="c")
    first.die()
    assert [card["id"] for card in ingress.monitor.cards()] == ["a", "b"]
    assert ingress.fleet.unavailable_reason() is None and ingress.monitor.state == "recovering"


@scenario
async def test_serve_sees_a_call_for_each_open_request_even_with_no_engine():
    holds = []

    def hold():
        holds.append(asyncio.Future())
        return holds[-1]

    def pending():
        return sum(not call.done() for call in holds)

    local = LocalFleet()
    ingress = await local.add_ingress(handle=SimpleNamespace(hold=SimpleNamespace(remote=hold)))
    assert ingress.fleet.unavailable_reason() is None, "scaled to zero, it must get requests"
    asking = asyncio.gather(*(ingress.ask() for _ in range(3)))
    await until(lambda: pending() == 3)
    holds[0].set_result(None)
    await until(lambda: pending() == 3)
    await local.add_engine()
    await asking
    await until(lambda: not pending())


@scenario
async def test_a_full_queue_still_takes_a_tenants_share_whichever_ingress_is_asked():
    local = LocalFleet(max_num_seqs=2, max_queued_requests=4)
    one, two, engine = (
        await local.add_ingress(),
        await local.add_ingress(),
        await local.add_engine(),
    )
    engine.worker.going.clear()

    async def admitted(ingress, tenant):
        streams = []
        with pytest.raises(RequestError, match="queue is full"):
            while True:
                streams.append(await ingress.ask(tenant=tenant))
        await until(lambda: one.monitor.open_requests == two.monitor.open_requests)
        return streams

    turns = [(one, "a"), (two, "a"), (two, "b"), (one, "b"), (one, "c"), (one, "a")]
    streams = [await admitted(ingress, tenant) for ingress, tenant in turns]
    assert list(map(len, streams)) == [6, 0, 3, 0, 2, 0] and one.monitor.open_requests == 11
    engine.worker.going.set()
    await until(lambda: one.monitor.open_requests == two.monitor.open_requests == 0)
    engine.worker.going.clear()
    assert [len(await admitted(two, tenant)) for tenant in "ca"] == [6, 3]


@pytest.mark.parametrize("is_running", [False, True])
@scenario
async def test_only_a_new_servers_ingress_listens_before_it_can_answer(is_running):
    local, has_read = LocalFleet(), asyncio.Event()
    if is_running:
        await local.add_engine()
    newcomer = local.new_fleet(reading=has_read.wait)
    listening = asyncio.create_task(newcomer.until_fit_to_listen())
    starting = asyncio.create_task(newcomer.start())
    await asyncio.sleep(0.1)
    assert listening.done() != is_running
    has_read.set()
    await asyncio.wait_for(asyncio.gather(listening, starting), 60)
    assert newcomer.has_served == is_running
