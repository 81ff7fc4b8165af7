"""The same attention over three parts, as Triton kernels that read the paged pool."""

import math

import numpy as np
import torch
from torch import Tensor

from attention.interface import AttentionBatch, AttentionSetup
from attention.long_context.sizes import GRAPH_ROWS, TILE
from attention.long_context.torch_parts import Segment, TorchParts, widened
from gpu_ops.kernels.attention import three_parts, vertical_slash
from gpu_ops.kernels.attention.paged import Tiling
from gpu_ops.kernels.attention.tilings import MANY_ROWS, Head, span_tiling, tile_tiling
from gpu_ops.kernels.chips import chip
from gpu_ops.transfer import upload, upload_into


class TritonParts(TorchParts):
    def __init__(self, setup: AttentionSetup, chunk: int) -> None:
        super().__init__(setup, chunk)
        self._chip = chip(setup.device)
        self._decode_tiles = torch.zeros(
            setup.max_pieces, 4, dtype=torch.int32, device=setup.device
        )
        head = Head(setup.head_size, setup.dtype.itemsize, setup.kv_dtype != setup.dtype)
        group = setup.heads // setup.kv_heads
        self._prompt_tiling = tile_tiling(self._chip, head, group, MANY_ROWS)
        self._decode_tiling = span_tiling(self._chip, head, group, 1)
        roomy = (
            self._chip.shared_bytes >= 224 * 1024 and setup.dtype.itemsize * setup.head_size <= 256
        )
        fastest = (
            Tiling(TILE, 64, 8, 7) if setup.kv_dtype == setup.dtype else Tiling(TILE, 128, 8, 4)
        )
        self.sparse_tiling = fastest if roomy else Tiling(TILE, 32, 8, 1)

    def prepare(self, batch: AttentionBatch, decodes: np.ndarray) -> None:
        super().prepare(batch, decodes)
        in_graph = batch.graphed and batch.rows <= GRAPH_ROWS
        self._decode_count = min(batch.rows, len(self._decode_tiles)) if in_graph else len(decodes)
        tiles = np.zeros((self._decode_count, 4), np.int32)  # the spare ones have no rows
        fields = decodes, np.ones_like(decodes), batch.slots[decodes], batch.starts[decodes]
        tiles[: len(decodes)] = np.stack(fields, 1)
        upload_into(self._decode_tiles, tiles)

    def decode(self, queries: Tensor, keys: Tensor, values: Tensor, out: Tensor) -> None:
        # A graph must suit a step in which only one row is far.
        splits = 4 * self._chip.processors // self.setup.kv_heads
        splits //= 1 + self._decode_count // (GRAPH_ROWS + 1) * 4
        work = self._decode_tiles[: self._decode_count], 1, splits
        pool = keys, values, self.batch.tables
        three_parts.attend(queries, pool, out, *work, self.chunk, self._decode_tiling)

    def dense(
        self, queries: Tensor, keys: Tensor, values: Tensor, out: Tensor, segment: Segment
    ) -> None:
        setup, tiling = self.setup, self._prompt_tiling
        tokens = tiling.rows * setup.kv_heads // setup.heads
        rows = np.arange(0, segment.count, tokens)
        counts = np.minimum(segment.count - rows, tokens)
        fields = np.broadcast_arrays(rows, counts, segment.slot, segment.start + rows)
        tiles = upload(np.stack(fields, 1).astype(np.int32), setup.device)
        # Enough waves of programs that a last, partly empty one matters little.
        splits = math.ceil(8 * self._chip.processors / (len(rows) * setup.kv_heads))
        pool = keys, values, self.batch.tables
        three_parts.attend(queries, pool, out, tiles, tokens, splits, self.chunk, tiling)

    def scores(self, probes: Tensor, keys: Tensor, segment: Segment) -> tuple[Tensor, Tensor]:
        table = self.batch.tables[segment.slot]
        return vertical_slash.scores(probes, keys, table, segment.end, self.chunk)

    def sparse(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        out: Tensor,
        segment: Segment,
        columns: Tensor,
        diagonals: Tensor,
        counts: np.ndarray,
    ) -> None:
        covered, device = widened(diagonals), self.setup.device
        firsts = np.arange(segment.start, segment.end, TILE)[:, None]
        own = segment.start - segment.start % self.chunk
        # For each tile, the edges of the three parts among the keys before its first query.
        edges = np.hstack(np.broadcast_arrays(firsts, own, max(own - self.chunk, 0), 0))
        most_covered = np.minimum(counts[:, 1] * TILE, covered.shape[1])
        pattern = vertical_slash.Pattern(
            *_listed(columns, counts[:, 0].sum(), upload(edges, device)),
            *_listed(covered, most_covered.sum(), upload(firsts + TILE - edges, device)),
            covered,
        )
        pool = keys, values, self.batch.tables[segment.slot]
        vertical_slash.attend(queries, pool, out, pattern, segment.start, self.sparse_tiling)


def _listed(mask: Tensor, most: int, edges: Tensor) -> tuple[Tensor, Tensor]:
    """The indices set in a flattened [heads, width] mask, and where each head's edges fall."""
    indices = mask.flatten().nonzero_static(size=int(most), fill_value=mask.numel())[:, 0].int()
    heads = torch.arange(0, mask.numel(), mask.shape[1], device=mask.device)
    flat_edges = (heads[:, None, None] + edges).int()
    return indices, torch.searchsorted(indices, flat_edges, out_int32=True)
