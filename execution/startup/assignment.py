"""From settings and devices to each rank's setup. It is pure, and free of torch."""

from collections.abc import Sequence
from dataclasses import replace

from contracts.errors import StartupError
from contracts.hardware import Device
from contracts.settings import Settings
from execution.memory.capacity import plan_capacity
from execution.memory.footprint import Footprint, estimate_footprint
from execution.rank_setup import RankSetup
from kv.layout import paged_kinds
from modeling.parallel.sharding import plan_shards
from modeling.spec import ModelSpec


def plan_ranks(settings: Settings, model: ModelSpec, devices: Sequence[Device]) -> list[RankSetup]:
    """Each rank's part. It refuses what can't work before any weights load."""
    if settings.max_model_len and settings.max_model_len > model.context:
        raise StartupError(
            f"max_model_len is {settings.max_model_len}, but the model's context is "
            f"{model.context} tokens. Lower it, or add RoPE scaling with hf_overrides."
        )
    if not paged_kinds(model.cache_kinds):
        raise StartupError(
            f"This {model.architecture} has only recurrent layers. Stillup needs at least one "
            "attention layer, whose KV gives the pool's blocks their size."
        )
    tp_size = settings.tensor_parallel_size
    stage_bytes = [
        min(device.total_bytes for device in devices[first : first + tp_size])
        for first in range(0, len(devices), tp_size)
    ]
    dtype = choose_dtype(settings.dtype, model, devices)
    shards = plan_shards(model, tp_size, stage_bytes, settings.enable_expert_parallel)
    ranks = [
        RankSetup(settings, model, shard, device, dtype)
        for shard, device in zip(shards, devices, strict=True)
    ]
    state_blocks = max(rank.own_state_blocks for rank in ranks)
    ranks = [replace(rank, state_blocks=state_blocks) for rank in ranks]
    for rank in ranks:
        _ = rank.backends  # This refuses a named backend that doesn't suit the device.
    plan_capacity(ranks, [Footprint()] * len(ranks))
    return ranks


def can_run(settings: Settings, model: ModelSpec, device: Device | None) -> bool:
    """Whether it would start on such devices. With none to go by, whether the model splits so."""
    try:
        if device is None:
            stages = [1] * settings.pipeline_parallel_size
            plan_shards(
                model, settings.tensor_parallel_size, stages, settings.enable_expert_parallel
            )
        else:
            ranks = plan_ranks(settings, model, [device] * settings.ranks)
            plan_capacity(ranks, [estimate_footprint(rank) for rank in ranks])
    except StartupError:
        return False
    return True


def choose_dtype(asked: str, model: ModelSpec, devices: Sequence[Device]) -> str:
    old = [device for device in devices if device.is_gpu and not device.ampere_or_later]
    if asked == "bfloat16" and old:
        raise StartupError(f"This {old[0].name} has no bfloat16. Set dtype to float16.")
    if asked == "float16" and model.overflows_float16:
        raise StartupError(
            f"The activations of {model.architecture} overflow in float16. Leave dtype unset."
        )
    if asked != "auto":
        return asked
    if not devices[0].is_gpu:
        return "float32"
    if model.overflows_float16:
        return "float32" if old else "bfloat16"
    return "float16" if old or model.checkpoint_dtype == "float16" else "bfloat16"
