"""Planning an engine's memory again, for fewer GPUs than its settings ask for."""

import pytest

from contracts.errors import StartupError
from contracts.hardware import Device
from contracts.settings import parse_settings
from contracts.shard import Topology
from execution.memory.capacity import plan_capacity
from execution.memory.footprint import Footprint
from execution.startup.assignment import can_run, plan_ranks
from modeling.checkpoint.files import read_model_spec

CONTEXT = 4096


@pytest.fixture
def settings(tiny):
    sizes = {"max_model_len": CONTEXT, "kv_cache_memory_bytes": "600K", "tensor_parallel_size": 2}
    return parse_settings(
        {"model": str(tiny), "device": "cpu", "pipeline_parallel_size": 3} | sizes
    )


def cpu(free_bytes):
    return Device("cpu", total_bytes=free_bytes, free_bytes=free_bytes)


def context_on(settings, device):
    ranks = plan_ranks(settings, read_model_spec(settings), [device] * settings.ranks)
    return plan_capacity(ranks, [Footprint()] * len(ranks)).context


def test_only_a_shrunk_engine_settles_for_less_than_it_was_told(settings):
    roomy, tight, smaller = cpu(2**30), cpu(2**20), Topology(2)
    assert context_on(settings.on(settings.topology), tight) == CONTEXT
    on_tight, on_roomy = (context_on(settings.on(smaller), device) for device in (tight, roomy))
    assert 0 < on_tight < on_roomy < CONTEXT
    with pytest.raises(StartupError, match="Lower max_model_len"):
        context_on(settings.model_copy(update={"pipeline_parallel_size": 1}), roomy)


def test_a_topology_must_split_the_model_and_hold_its_weights(settings):
    def runs(topology, device):
        return can_run(settings.on(topology), read_model_spec(settings), device)

    assert runs(Topology(2), cpu(2**20)) and not runs(Topology(1), cpu(2**20))
    assert runs(Topology(1, 3), None) and not runs(Topology(1, 4), None)
