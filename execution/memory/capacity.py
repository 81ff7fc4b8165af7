"""The size of the KV pool: what is left on the tightest rank. It is pure, and free of torch."""

from collections.abc import Sequence

from contracts.cache_kinds import Capacity
from contracts.errors import StartupError
from contracts.hardware import GIB
from execution.memory.footprint import Footprint, working_bytes
from execution.rank_setup import RankSetup
from kv.layout import longest_context, reserved_state_blocks

_MARGIN_BYTES = 256 * 2**20
_SMALLER = (
    "Use more GPUs, a smaller or quantized model or no standby, or raise gpu_memory_utilization."
)


def plan_capacity(ranks: Sequence[RankSetup], footprints: Sequence[Footprint]) -> Capacity:
    settings, wanted = ranks[0].settings, ranks[0].context
    blocks = min(map(_blocks_that_fit, ranks, footprints))
    groups = ranks[0].cache_groups
    held = longest_context(groups, blocks, settings.block_size, ranks[0].step_tokens, wanted)
    if held == 0 and (reserved := reserved_state_blocks(groups)):
        raise StartupError(
            f"The KV pool has {blocks} blocks, but one request needs {reserved} for its recurrent "
            f"state and snapshots alone. {_way_to_more_blocks(ranks[0])}"
        )
    may_be_shorter = settings.num_gpu_blocks_override or settings.is_shrunk
    if held < wanted and settings.max_model_len and not may_be_shorter:
        more = _way_to_more_blocks(ranks[0]).replace("Raise", "Or raise")
        raise StartupError(
            f"max_model_len is {wanted}, but the KV pool can hold at most {held} tokens. "
            f"Lower max_model_len. {more}"
        )
    largest_block = max(rank.pool_layout.block_bytes for rank in ranks)
    return Capacity(blocks, held, int(settings.swap_space * GIB) // largest_block, groups)


def _way_to_more_blocks(rank: RankSetup) -> str:
    if rank.settings.num_gpu_blocks_override:
        return "Raise num_gpu_blocks_override."
    if rank.settings.kv_cache_memory_bytes:
        return "Raise kv_cache_memory_bytes."
    return _SMALLER if rank.device.is_gpu else "Raise cpu_kv_cache_gib."


def _blocks_that_fit(rank: RankSetup, footprint: Footprint) -> int:
    settings, device = rank.settings, rank.device
    block_bytes, weights = rank.pool_layout.block_bytes, rank.weight_bytes
    usable, working = device.free_bytes, 0
    if device.is_gpu:
        share = int(device.total_bytes * settings.gpu_memory_utilization)
        if settings.kv_cache_memory_bytes:  # as in vLLM, it takes the place of the share
            share = device.total_bytes
        usable = min(share, device.free_bytes) - _MARGIN_BYTES
        working = working_bytes(rank, footprint)
    room = (usable - weights - working) // block_bytes - 1
    if settings.num_gpu_blocks_override:
        blocks = settings.num_gpu_blocks_override
    elif settings.kv_cache_memory_bytes:
        blocks = settings.kv_cache_memory_bytes // block_bytes
        if blocks == 0:
            raise StartupError(
                f"kv_cache_memory_bytes is {settings.kv_cache_memory_bytes}, but one KV block "
                f"takes {block_bytes} bytes. Write a size such as 4G."
            )
    elif device.is_gpu:
        blocks = room
    else:
        blocks = min(room, int(settings.cpu_kv_cache_gib * GIB) // block_bytes)
    if settings.is_shrunk:
        blocks = min(blocks, room)
    if not 0 < blocks <= room:
        pool = f"{max(blocks, 1) * block_bytes / GIB:.2f} GiB for the KV pool"
        way_out = _SMALLER if device.is_gpu else "Use a smaller model, or dtype bfloat16."
        if room > 0:
            way_out = f"There is room for {room} KV blocks, or {room * block_bytes} bytes."
        raise StartupError(
            f"Too little memory on {device.label} ({device.name}): {max(usable, 0) / GIB:.1f} GiB "
            f"can be used, but the engine needs {weights / GIB:.1f} GiB for weights, "
            f"{working / GIB:.1f} GiB to compute in and {pool}. {way_out}"
        )
    return blocks
