"""The work list covers every query's keys once, fills the GPU, and fits its buffers."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from attention.interface import AttentionBatch
from attention.worklist import RECORD, Granularity, build_worklist, most_partials

PROCESSORS = 132  # as on an H100


def granularity(kv_heads, group):
    return Granularity(
        block_size=16,
        tile_tokens=128 // group,
        target_spans=2 * PROCESSORS // kv_heads,
        target_tiles=PROCESSORS // kv_heads,
        span_unit=32,
        share_prefixes=True,
        spans_merge=kv_heads >= 8,
    )


def batch_of(chunks, shared_blocks=0):
    starts, counts = np.array(chunks, np.int32).T
    tables = np.arange(len(chunks) * 2100).reshape(len(chunks), -1)
    tables[:, :shared_blocks] = tables[0, :shared_blocks]
    slots, decodes = np.arange(len(chunks)), int((counts == 1).cumprod().sum())
    return AttentionBatch(slots, starts, counts, decodes, counts.sum(), tables, None)


def read_worklist(work):
    """As the kernels read it: each row's (begin, end, partial) ranges, and its merged partials."""
    span_count, tile_count, deep, shallow, merges_at = work[:5]
    cut_rows_at = (1 + span_count + tile_count) * RECORD
    items = work[RECORD:cut_rows_at].reshape(-1, RECORD).tolist()
    cut_rows = work[cut_rows_at:merges_at].reshape(-1, 2).tolist()
    ranges = defaultdict(list)
    for row, _, begin, end, partial, *_ in items[:span_count]:
        ranges[row].append((begin, end, partial))
    for first, count, _, position, begin, end, cut, _ in items[span_count:]:
        for token in range(count):
            row, first_partial = (first + token, 0) if cut < 0 else cut_rows[first + token]
            ranges[row].append((begin, min(end, position + token + 1), first_partial + cut))
    merges = work[merges_at:].reshape(deep + shallow, 3)
    return ranges, {row: list(range(first, first + count)) for row, first, count in merges}


@given(
    decodes=st.lists(st.integers(0, 32000), max_size=20),
    prompts=st.lists(st.tuples(st.integers(0, 32000), st.integers(2, 200)), max_size=3),
    kv_heads=st.sampled_from([1, 4, 8]),
    group=st.sampled_from([1, 7, 8]),
    shared_blocks=st.sampled_from([0, 400]),
)
def test_each_key_is_read_once_and_each_partial_is_merged(
    decodes, prompts, kv_heads, group, shared_blocks
):
    chunks = [(start, 1) for start in [5, *decodes]] + prompts
    batch, grain = batch_of(chunks, shared_blocks), granularity(kv_heads, group)
    ranges, merged = read_worklist(build_worklist(batch, grain))
    for row, position in enumerate(batch.positions):
        begins, ends, partials = map(list, zip(*sorted(ranges[row]), strict=True))
        assert [*begins, position + 1] == [0, *ends]
        assert partials == merged.get(row, [-1])
    used = [partial for partials in merged.values() for partial in partials]
    assert len(used) == len(set(used))
    assert max(used, default=0) < most_partials(grain, batch.decodes)


@pytest.mark.parametrize(("kv_heads", "group"), [(1, 8), (2, 8), (8, 4)])
def test_a_chunk_of_a_long_prompt_fills_the_processors_in_one_wave(kv_heads, group):
    work = build_worklist(batch_of([(31488, 512)]), granularity(kv_heads, group))
    assert work[1] * kv_heads == 128


def test_a_prompt_with_few_keys_is_not_cut():
    _, merged = read_worklist(build_worklist(batch_of([(0, 512)]), granularity(1, 8)))
    assert not merged


def test_only_the_keys_in_a_window_are_shared_out():
    grain = replace(granularity(1, 8), window=2048, share_prefixes=False)
    ranges, _ = read_worklist(build_worklist(batch_of([(30000, 1), (30000, 16)]), grain))
    assert len(ranges[0]) == 2048 // grain.span_unit
    assert [(begin, end) for begin, end, _ in sorted(ranges[1])] == [(27904, 28928), (28928, 30001)]


@pytest.mark.parametrize("decodes", [1, 40, 48, 132])
def test_spans_that_each_fill_a_processor_make_one_wave(decodes):
    grain = replace(granularity(1, 20), target_spans=PROCESSORS, span_unit=64, one_wave=True)
    work = build_worklist(batch_of([(9001, 1)] * decodes), grain)
    spans = work[RECORD : (1 + work[0]) * RECORD].reshape(-1, RECORD)
    assert PROCESSORS // 2 < len(spans) <= PROCESSORS
    assert not (spans[:, 2] % 16).any(), "Hopper's kernel copies whole pages"
