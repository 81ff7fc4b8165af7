"""Dividing heads, columns and experts among any number of tensor-parallel ranks."""

from typing import NamedTuple

from contracts.arithmetic import ceil_div
from contracts.errors import StartupError

# Matrix products are fastest when their sides are multiples of this.
_ALIGNMENT = 128


class Heads(NamedTuple):
    queries: range
    keys: range


def split_columns(total: int, tp_size: int) -> list[range]:
    return _split_in_units(total, tp_size, _ALIGNMENT if total >= _ALIGNMENT * tp_size else 1)


def split_expert_columns(total: int, tp_size: int) -> list[range]:
    """An expert is narrow, so shares of whole tiles could differ by half. Equal ones come first."""
    if total % (32 * tp_size) == 0:
        return _split_evenly(range(total), tp_size)
    if total % 32 == 0 and 32 * tp_size <= total < 4 * _ALIGNMENT * tp_size:
        return _split_in_units(total, tp_size, 32)  # This keeps FP4's groups whole.
    return split_columns(total, tp_size)


def split_experts(experts: int, tp_size: int) -> list[range]:
    if tp_size > experts:
        raise StartupError(
            f"tensor_parallel_size is {tp_size}, but the model has only {experts} experts to share "
            "out whole. Leave enable_expert_parallel unset, or use pipeline_parallel_size."
        )
    return _split_evenly(range(experts), tp_size)


def split_heads(heads: int, kv_heads: int, tp_size: int) -> list[Heads]:
    """Each rank takes whole KV groups, or part of one, whose KV head is then replicated."""
    if tp_size > heads:
        raise StartupError(
            f"tensor_parallel_size is {tp_size}, but the model has only {heads} attention "
            "heads to share out. Use pipeline_parallel_size for more GPUs."
        )
    group = heads // kv_heads
    if tp_size <= kv_heads:
        shares = _split_evenly(range(kv_heads), tp_size)
        return [Heads(range(keys.start * group, keys.stop * group), keys) for keys in shares]
    return [
        Heads(queries, range(kv_head, kv_head + 1))
        for kv_head, ranks in enumerate(_split_evenly(range(tp_size), kv_heads))
        for queries in _split_evenly(range(kv_head * group, (kv_head + 1) * group), len(ranks))
    ]


def _split_in_units(total: int, parts: int, unit: int) -> list[range]:
    spans = _split_evenly(range(ceil_div(total, unit)), parts)
    return [range(span.start * unit, min(span.stop * unit, total)) for span in spans]


def _split_evenly(whole: range, parts: int) -> list[range]:
    return [whole[len(whole) * n // parts : len(whole) * (n + 1) // parts] for n in range(parts)]
