"""When a model doesn't fit its devices, the changes of flags with which it would."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from contracts.cache_kinds import Capacity
from contracts.errors import StartupError
from contracts.hardware import Device
from contracts.settings import Settings
from execution.memory.capacity import plan_capacity
from execution.memory.footprint import estimate_footprint
from execution.rank_setup import RankSetup
from execution.startup.assignment import plan_ranks
from modeling.checkpoint.quantized.config import describe_quantization
from modeling.spec import ModelSpec

_USEFUL_CONTEXT = 2048  # a pool that holds fewer tokens starts, but isn't worth suggesting
_HIGH_UTILIZATION = 0.96
_GPUS_IN_A_NODE = 8
_MOST_NODES = 8

Changes = dict[str, Any]  # new values for settings


def estimate_capacity(ranks: Sequence[RankSetup]) -> Capacity:
    return plan_capacity(ranks, [estimate_footprint(rank) for rank in ranks])


@contextlib.contextmanager
def naming_what_fits(
    settings: Settings, model: ModelSpec, devices: Sequence[Device]
) -> Iterator[None]:
    """Adds to a planning error the flags that would avoid it, having planned with each."""
    try:
        yield
    except StartupError as error:
        if not (lines := _what_fits(settings, model, devices)):
            raise
        heading = "Each of these would fit:" if len(lines) > 1 else "This would fit:"
        raise StartupError("\n  ".join([f"{error}\n{heading}", *lines])) from None


def _what_fits(settings: Settings, model: ModelSpec, devices: Sequence[Device]) -> list[str]:
    def line(flags: str, changes: Changes, devices: Sequence[Device] = devices) -> str | None:
        context = _context_with(changes, settings, model, devices)
        return f"{flags}, for a context of {context:,} tokens" if context else None

    savings = _savings(settings, model, devices[0].is_gpu)
    lines = [line(flags, changes) for flags, changes in savings.items()]
    if not any(lines):
        # Add one saving to another, and stop as soon as they are enough.
        together: Changes = {}
        for count, changes in enumerate(savings.values(), 1):
            together |= changes
            if found := line(" ".join(list(savings)[:count]), together):
                lines.append(found)
                break
    if devices[0].is_gpu:
        smallest = min(devices, key=lambda device: device.total_bytes)
        for tp_size, pp_size in _larger_groups(len(devices)):
            count = tp_size * pp_size
            flags = f"-tp {tp_size} -pp {pp_size}, on {count} x {smallest.name}"
            if pp_size == settings.pipeline_parallel_size == 1:
                flags = flags.replace(" -pp 1", "")
            changes = {"tensor_parallel_size": tp_size, "pipeline_parallel_size": pp_size}
            if found := line(flags, changes, [smallest] * count):
                lines.append(found)
                break
    return [found for found in lines if found]


def _savings(settings: Settings, model: ModelSpec, on_gpus: bool) -> dict[str, Changes]:
    """Flags that make room, and that the settings don't have yet."""
    savings: dict[str, Changes] = {}
    if not on_gpus and settings.dtype in ("auto", "float32"):
        savings["--dtype bfloat16"] = {"dtype": "bfloat16"}
    if model.quantization is None:
        savings["-q fp8"] = {"quantization": "fp8"}
    if on_gpus and settings.standby:
        savings["--no-standby"] = {"standby": False}
    if on_gpus and settings.gpu_memory_utilization < _HIGH_UTILIZATION:
        flag = f"--gpu-memory-utilization {_HIGH_UTILIZATION}"
        savings[flag] = {"gpu_memory_utilization": _HIGH_UTILIZATION}
    if settings.kv_cache_dtype == "auto":
        savings["--kv-cache-dtype fp8"] = {"kv_cache_dtype": "fp8"}
    if settings.max_model_len:
        savings["--max-model-len auto"] = {"max_model_len": None}
    return savings


def _larger_groups(count: int) -> list[tuple[int, int]]:
    """Tensor and pipeline sizes: a node's GPUs share each layer, and nodes are stages."""
    in_one_node = [(size, 1) for size in range(2, _GPUS_IN_A_NODE + 1)]
    across_nodes = [(_GPUS_IN_A_NODE, nodes) for nodes in range(2, _MOST_NODES + 1)]
    return [(tp, pp) for tp, pp in in_one_node + across_nodes if tp * pp > count]


def _context_with(
    changes: Changes, settings: Settings, model: ModelSpec, devices: Sequence[Device]
) -> int | None:
    """None if the model wouldn't fit even so."""
    if quantization := changes.get("quantization"):
        model = replace(model, quantization=describe_quantization({}, "", quantization))
    try:
        ranks = plan_ranks(settings.model_copy(update=changes), model, devices)
        context = estimate_capacity(ranks).context
    except StartupError:
        return None
    return context if context >= min(_USEFUL_CONTEXT, ranks[0].context) else None
