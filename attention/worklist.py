"""Cutting a step's attention into even items of work for the Triton kernels.

A *tile* is many queries against one request's keys: part of a prompt, or the decodes that share a
prefix, which is then read once for all of them. A *span* is one decode against a range of its own
keys. When there are too few items to fill the GPU, their keys are *cut* into ranges. Each range
leaves a *partial* result for its rows. Those are merged by a last kernel, or else by the last of a
decode's spans to finish, in which case prompts are not cut.
"""

from dataclasses import dataclass

import numpy as np

from attention.interface import AttentionBatch
from contracts.arithmetic import ceil_div

RECORD = 8  # words in the header and in each item; `gpu_ops/kernels/attention/paged.py` reads them
MAX_PREFIX_CUTS = 8
_SPAN_END = 3  # the field of a span's record

_MIN_SHARED_TOKENS = 256
_MIN_SHARERS = 4
_MIN_SAVED_READS = 16384  # in keys; below that, the tile kernel's launch costs more
_MIN_PROMPT_CUT = 768  # in keys; below that, writing and merging the partials costs more
_PROMPT_CUT_UNIT = 128  # A prompt is cut at multiples of this, which suits the kernels' steps.
# A *deep* merge shares one row among many programs. It is for a row with many partials, and for
# any row of a step that has few to merge. Other merges are *shallow*.
_MANY_PARTIALS, _FEW_MERGES = 16, 4
_UNCUT = -1  # in place of a cut or a partial, for an item that writes its rows' output itself


@dataclass(frozen=True)
class Granularity:
    block_size: int
    tile_tokens: int
    target_spans: int  # enough to fill the GPU
    target_tiles: int
    span_unit: int  # A decode's keys are cut only at multiples of this.
    share_prefixes: bool
    spans_merge: bool  # whether the spans merge their own partials, so that no merge kernel runs
    window: int = 0  # Keys behind it are no work, so they are not worth cutting.
    one_wave: bool = False  # whether more than `target_spans` would wait for the others to finish


@dataclass(frozen=True)
class _SharedPrefix:
    rows: np.ndarray
    length: int
    cuts: int


def most_partials(grain: Granularity, max_decodes: int) -> int:
    """A bound on the partials of any step."""
    of_decodes = max_decodes + grain.target_spans
    if grain.share_prefixes:
        of_decodes += max_decodes * MAX_PREFIX_CUTS
    of_prompts = 0 if grain.spans_merge else grain.target_tiles * grain.tile_tokens
    return of_decodes + of_prompts


def build_worklist(batch: AttentionBatch, grain: Granularity) -> np.ndarray:
    """A header, the spans, the tiles, the rows of the tiles that are cut, and the merges.

    The header has the numbers of spans, tiles, deep merges and shallow merges, and then the word at
    which the merges start. A cut tile's rows are listed as (row, first partial), and a merge is
    (row, first partial, partials).
    """
    prefixes = _shared_prefixes(batch, grain) if grain.share_prefixes else []
    skipped, inherited = np.zeros((2, batch.decodes), np.int64)
    for prefix in prefixes:
        skipped[prefix.rows], inherited[prefix.rows] = prefix.length, prefix.cuts
    own = batch.starts[: batch.decodes] + 1 - skipped
    if grain.window:
        own = np.minimum(own, grain.window)
    rounding = 0.0 if grain.one_wave else 0.5
    fair_cuts = (own * grain.target_spans / max(own.sum(), 1) + rounding).astype(np.int64)
    span_cuts = np.maximum(np.minimum(fair_cuts, ceil_div(own, grain.span_unit)), 1)
    prompt_tiles, prompt_rows, prompt_cuts = _prompt_tiles(batch, grain)

    # These have an entry for each decode, and then one for each row of a prompt's cut tiles.
    rows = np.concatenate([np.arange(batch.decodes), prompt_rows])
    partials = np.concatenate([inherited + span_cuts, prompt_cuts])
    first_partials = np.cumsum(partials) - partials
    merges = np.stack([rows, first_partials, partials], axis=1)

    spans = _spans(batch, grain, skipped, span_cuts, inherited, first_partials)
    tiles, cut_rows = [prompt_tiles], [merges[batch.decodes :, :2]]
    for prefix in prefixes:
        tiles.append(_prefix_tiles(batch, grain, prefix, listed=sum(map(len, cut_rows))))
        cut_rows.append(merges[prefix.rows, :2])
    merges = merges[partials > 1]
    is_deep = (merges[:, 2] > _MANY_PARTIALS) | (len(merges) <= _FEW_MERGES)
    deep, shallow = merges[is_deep], merges[~is_deep]
    header = np.zeros(RECORD, np.int32)
    before_merges = [header, spans, *tiles, *cut_rows]
    header[:4] = len(spans), sum(map(len, tiles)), len(deep), len(shallow)
    header[4] = sum(part.size for part in before_merges)
    return np.concatenate([part.ravel() for part in (*before_merges, deep, shallow)], dtype="i4")


_latest: dict[Granularity, tuple[tuple[int | bytes, ...], np.ndarray]] = {}


def worklist_for(batch: AttentionBatch, grain: Granularity) -> np.ndarray:
    """Without shared prefixes no block table shapes it, so like cache groups build it once."""
    if grain.share_prefixes:
        return build_worklist(batch, grain)
    chunks = batch.decodes, batch.slots.tobytes(), batch.starts.tobytes(), batch.counts.tobytes()
    if grain not in _latest or _latest[grain][0] != chunks:
        _latest[grain] = chunks, build_worklist(batch, grain)
    return _latest[grain][1]


def growth_per_step(work: np.ndarray) -> np.ndarray:
    """What to add to the start of a work list of decodes when each has one more key.

    A decode's last span takes it. Runs are short, so the spans stay about even.
    """
    spans = work[RECORD : (1 + work[0]) * RECORD].reshape(-1, RECORD)
    rows = spans[:, 0]
    growth = np.zeros((1 + len(spans), RECORD), np.int32)
    growth[1:, _SPAN_END] = rows != np.append(rows[1:], -1)
    return growth.ravel()


def _spans(
    batch: AttentionBatch,
    grain: Granularity,
    skipped: np.ndarray,  # the keys of each decode that a shared prefix's tiles read
    cuts: np.ndarray,
    inherited: np.ndarray,  # the partials that those tiles leave it
    first_partials: np.ndarray,
) -> np.ndarray:
    """Records of (row, slot, begin, end, partial, cut, cuts, the row's first partial).

    A row's spans are in order.
    """
    row, cut = _enumerate(cuts)
    length = batch.starts[row] + 1
    units = ceil_div(length - skipped[row], grain.span_unit)
    begin, end = (skipped[row] + units * n // cuts[row] * grain.span_unit for n in (cut, cut + 1))
    end = np.minimum(end, length)
    first, partials = first_partials[row], inherited[row] + cuts[row]
    partial = np.where(partials == 1, _UNCUT, first + inherited[row] + cut)
    return _records(len(row), row, batch.slots[row], begin, end, partial, cut, cuts[row], first)


def _prompt_tiles(
    batch: AttentionBatch, grain: Granularity
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The tiles, the longest first; the rows of those that are cut; and each such row's cuts.

    A record is (first row, rows, slot, first position, begin, end, cut). In a tile that is cut, the
    first row is an index into the rows that are returned.
    """
    if batch.kind == "decode":
        return _records(0), np.zeros(0, np.int64), np.zeros(0, np.int64)
    chunk, index = _enumerate(ceil_div(batch.counts[batch.decodes :], grain.tile_tokens))
    chunk += batch.decodes
    offset = index * grain.tile_tokens
    first_row, position = batch.first_rows[chunk] + offset, batch.starts[chunk] + offset
    count = np.minimum(batch.counts[chunk] - offset, grain.tile_tokens)
    length = (position + count).astype(np.int64)

    # Rounding down keeps the cuts to one wave of programs.
    unseen = np.maximum(position - grain.window, 0) if grain.window else np.zeros_like(position)
    seen = length - unseen
    fair_cuts = 1 if grain.spans_merge else seen * grain.target_tiles // seen.sum()
    cuts = np.maximum(np.minimum(fair_cuts, (position - unseen) // _MIN_PROMPT_CUT), 1)
    listed_count = np.where(cuts > 1, count, 0)
    first = np.where(cuts > 1, np.cumsum(listed_count) - listed_count, first_row)

    # Only the keys before the tile's first query are shared out. The last cut takes the rest too.
    tile, cut = _enumerate(cuts)
    first_unit = unseen[tile] // _PROMPT_CUT_UNIT
    units = position[tile] // _PROMPT_CUT_UNIT - first_unit
    begin, end = ((first_unit + units * n // cuts[tile]) * _PROMPT_CUT_UNIT for n in (cut, cut + 1))
    end = np.where(cut == cuts[tile] - 1, length[tile], end)
    fields = first[tile], count[tile], batch.slots[chunk[tile]], position[tile], begin, end
    records = _records(len(tile), *fields, np.where(cuts[tile] > 1, cut, _UNCUT))
    owner, token = _enumerate(listed_count)
    return records[np.argsort(begin - end)], first_row[owner] + token, cuts[owner]


def _prefix_tiles(
    batch: AttentionBatch, grain: Granularity, prefix: _SharedPrefix, listed: int
) -> np.ndarray:
    """Records of (first listed row, rows, slot, a position past the prefix, begin, end, cut)."""
    tile, cut = _enumerate(np.full(ceil_div(len(prefix.rows), grain.tile_tokens), prefix.cuts))
    offset = tile * grain.tile_tokens
    count = np.minimum(len(prefix.rows) - offset, grain.tile_tokens)
    blocks = prefix.length // grain.block_size
    begin, end = (blocks * n // prefix.cuts * grain.block_size for n in (cut, cut + 1))
    slot = batch.slots[prefix.rows[0]]
    return _records(len(tile), listed + offset, count, slot, prefix.length, begin, end, cut)


def _shared_prefixes(batch: AttentionBatch, grain: Granularity) -> list[_SharedPrefix]:
    earlier_blocks = batch.starts[: batch.decodes] // grain.block_size
    probe = (_MIN_SHARED_TOKENS - 1) // grain.block_size
    rows = np.flatnonzero(earlier_blocks > probe)
    if len(rows) < _MIN_SHARERS:
        return []
    probed = batch.host_tables[batch.slots[rows], probe]
    blocks, counts = np.unique(probed, return_counts=True)
    prefixes = []
    for block in blocks[counts >= _MIN_SHARERS]:
        sharers = rows[probed == block]
        tables = batch.host_tables[batch.slots[sharers], : earlier_blocks[sharers].min()]
        length = int((tables == tables[0]).all(axis=0).cumprod().sum()) * grain.block_size
        if (len(sharers) - 1) * length >= _MIN_SAVED_READS:
            tiles = ceil_div(len(sharers), grain.tile_tokens)
            most_cuts = length // max(_MIN_SHARED_TOKENS, grain.block_size)
            cuts = min(MAX_PREFIX_CUTS, grain.target_tiles // tiles, most_cuts)
            prefixes.append(_SharedPrefix(sharers, length, max(cuts, 1)))
    return prefixes


def _enumerate(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every (n, i) with i < counts[n]."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]


def _records(count: int, *fields: np.ndarray | int) -> np.ndarray:
    records = np.zeros((count, RECORD), np.int32)
    for column, values in enumerate(fields):
        records[:, column] = values
    return records
