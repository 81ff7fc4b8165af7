"""How a change of adapters reaches replicas that are there, and those that come later."""

import shutil
from dataclasses import replace

import pytest
import ray

from contracts.errors import RequestError
from contracts.settings import parse_settings
from modeling.checkpoint.files import read_model_spec
from serve_app.fleet.adapter_updates import AdapterUpdates
from tests.serve_app.fleet.test_fleet import scenario
from tests.support.adapters import write_adapter
from tests.support.local_fleet import LocalFleet


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    return [write_adapter(tiny, tmp_path_factory.mktemp("adapter"), seed) for seed in range(2)]


@pytest.fixture
def start(tiny, folders, monkeypatch):
    monkeypatch.setattr(ray, "put", lambda weights: weights)

    async def start(**more):
        local = LocalFleet(enable_lora=True, lora_modules=f"listed={folders[0]}", **more)
        ingress, engine = await local.add_ingress(), await local.add_engine()
        [pool] = ingress.fleet.model(None).pools
        pool.model = read_model_spec(parse_settings({"model": str(tiny)}))
        engine.reporter.publish(model=pool.model)
        return local, ingress

    return start


async def digest(ingress, name):
    pool = await ingress.fleet.pool(name)
    return (await ingress.fleet.adapters.get(name, pool.settings, pool.model)).digest


def names(ingress):
    return [card["id"] for card in ingress.monitor.cards()]


@scenario
async def test_a_change_has_reached_the_other_ingresses_when_it_returns(start, folders, tmp_path):
    local, first = await start(allow_runtime_lora_updating=True)
    second, listed = await local.add_ingress(), await digest(first, "listed")
    folder = shutil.copytree(folders[1], tmp_path / "new")
    await AdapterUpdates(first.fleet).load("listed", str(folder), None, may_replace=True)
    shutil.rmtree(folder)
    assert await digest(second, "listed") == await digest(first, "listed") != listed
    await AdapterUpdates(second.fleet).unload("listed")
    assert names(first) == names(second) == ["none"]
    assert not first.fleet.adapters._copies


@scenario
async def test_changes_outlive_the_only_ingress_but_files_must_not_differ(start, folders, tmp_path):
    local, lost = await start(allow_runtime_lora_updating=True)
    folder = shutil.copytree(folders[1], tmp_path / "new")
    await AdapterUpdates(lost.fleet).load("new", str(folder), None, may_replace=False)
    loaded = await digest(lost, "new")
    lost.fleet.peers.exit()
    shutil.copytree(folders[0], folder, dirs_exist_ok=True)
    successor = await local.add_ingress()
    assert names(successor) == ["none", "listed", "new"]
    with pytest.raises(RequestError, match="have changed"):
        await digest(successor, "new")
    shutil.copytree(folders[1], folder, dirs_exist_ok=True)
    assert await digest(successor, "new") == loaded


@scenario
async def test_nothing_changes_at_run_time_unless_that_was_asked_for(start, folders):
    _, ingress = await start()
    updates = AdapterUpdates(ingress.fleet)
    for change in updates.load("new", str(folders[1]), None, False), updates.unload("listed"):
        with pytest.raises(RequestError, match="allow_runtime_lora_updating"):
            await change
    assert names(ingress) == ["none", "listed"]


@scenario
async def test_a_version_with_a_lower_rank_refuses_what_an_earlier_one_read(start):
    _, ingress = await start()
    assert await digest(ingress, "listed")
    pool = await ingress.fleet.pool("listed")
    later = pool.settings.model_copy(update={"max_lora_rank": 4})
    with pytest.raises(RequestError, match="max_lora_rank is 4"):
        await ingress.fleet.adapters.get("listed", later, replace(pool.model))
