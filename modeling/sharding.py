"""Dealing a model out to any number of GPUs."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from contracts.errors import StartupError
from contracts.model import ModelSpec, Shard

# Matrix products are fastest when their sides are multiples of this.
_ALIGNMENT = 128


def plan_shards(model: ModelSpec, lanes: int, stage_bytes: Sequence[int]) -> list[Shard]:
    """One shard for each rank. Stages get layers in proportion to `stage_bytes`."""
    stages = len(stage_bytes)
    _check_parallelism(model, lanes, stages)
    heads = _split_heads(model, lanes)
    inner, vocab = split_columns(model.inner, lanes), split_columns(model.vocab, lanes)
    return [
        Shard(stage, stages, lane, lanes, layers, *heads[lane], inner[lane], vocab[lane])
        for stage, layers in enumerate(_split_layers(model, stage_bytes))
        for lane in range(lanes)
    ]


def _check_parallelism(model: ModelSpec, lanes: int, stages: int) -> None:
    if lanes > model.heads:
        raise StartupError(
            f"tensor_parallel_size is {lanes}, but the model has only {model.heads} attention "
            "heads to share out. Use pipeline_parallel_size for more GPUs."
        )
    if stages > model.layers:
        raise StartupError(
            f"pipeline_parallel_size is {stages}, but the model has only {model.layers} layers."
        )


def split_columns(total: int, parts: int) -> list[range]:
    unit = _ALIGNMENT if total >= _ALIGNMENT * parts else 1
    spans = _split(range(-(-total // unit)), parts)
    return [range(span.start * unit, min(span.stop * unit, total)) for span in spans]


def _split(whole: range, parts: int) -> list[range]:
    return [whole[len(whole) * n // parts : len(whole) * (n + 1) // parts] for n in range(parts)]


def _split_heads(model: ModelSpec, lanes: int) -> list[tuple[range, range]]:
    """Each lane takes whole KV groups, or part of one, whose KV head is then replicated."""
    group = model.heads // model.kv_heads
    if lanes <= model.kv_heads:
        spans = _split(range(model.kv_heads), lanes)
        return [(range(span.start * group, span.stop * group), span) for span in spans]
    return [
        (heads, range(kv, kv + 1))
        for kv, sharers in enumerate(_split(range(lanes), model.kv_heads))
        for heads in _split(range(kv * group, (kv + 1) * group), len(sharers))
    ]


def _split_layers(model: ModelSpec, stage_bytes: Sequence[int]) -> list[range]:
    attention = 2 * (model.heads + model.kv_heads) * model.head_size
    embedding_in_layers = model.vocab / (attention + 3 * model.inner)
    counts = [1] * len(stage_bytes)
    ends = (0, len(counts) - 1)

    def load_with_one_more(stage: int) -> float:
        return (counts[stage] + 1 + embedding_in_layers * ends.count(stage)) / stage_bytes[stage]

    for _ in range(model.layers - len(counts)):
        counts[min(range(len(counts)), key=load_with_one_more)] += 1
    return [range(start, stop) for start, stop in pairwise(accumulate(counts, initial=0))]
