"""CUDA graphs of the forward pass, one for each padded size and kind of step."""

import bisect
from collections.abc import Callable

import torch

from execution.rank_setup import GRAPH_TOKENS, NARROW_GRAPH_TOKENS

# Small products take as long as reading their weights, so padding them is nearly free.
_SIZES = [1, 2, 4, 8, 16, 32, 48, 64, *range(96, 257, 32), *range(320, GRAPH_TOKENS + 1, 64)]
_SIZES += range(GRAPH_TOKENS + 128, NARROW_GRAPH_TOKENS + 1, 128)


def graph_sizes(limit: int) -> list[int]:
    """Enough sizes to hold any step of up to `limit` tokens, or as many as there are."""
    return _SIZES[: bisect.bisect_left(_SIZES, limit) + 1]


class Graphs:
    def __init__(self) -> None:
        self._graphs: dict[tuple[str, int], torch.cuda.CUDAGraph] = {}

    def __len__(self) -> int:
        return len(self._graphs)

    def rows_for(self, kind: str, tokens: int) -> int | None:
        """The size of the graph that holds a step, if one does."""
        size = graph_sizes(tokens)[-1]
        return size if size >= tokens and (kind, size) in self._graphs else None

    def run(self, kind: str, rows: int, forward: Callable[[int], object]) -> None:
        if graph := self._graphs.get((kind, rows)):
            graph.replay()
        else:
            forward(rows)

    def capture(self, kind: str, rows: int, forward: Callable[[int], object]) -> None:
        """Call it on a side stream, the largest first: the graphs share their memory."""
        forward(rows)  # loads the kernels, which can't be done while capturing
        graph = torch.cuda.CUDAGraph()
        pool = next(iter(self._graphs.values())).pool() if self._graphs else None
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        forward(rows)
        graph.capture_end()
        self._graphs[kind, rows] = graph
