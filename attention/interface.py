"""What an attention backend is given, and what it must provide."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from attention.description import AttentionDescription, plain_only

StepKind = Literal["decode", "mixed"]


@dataclass(frozen=True)
class AttentionSetup:
    """What stays the same from step to step, for one cache group. Heads are this rank's."""

    heads: int
    kv_heads: int
    head_size: int
    block_size: int
    dtype: torch.dtype
    kv_dtype: torch.dtype  # the same, or FP8 that needs no scale
    device: torch.device
    max_pieces: int  # the most chunks in a step, padding included
    max_tokens: int
    table_width: int
    windows: frozenset[int]  # of the layers; 0 is none
    # Only a backend whose `refusal` allows it is given any of these. See `AttentionDescription`.
    latent_values: int = 0  # the size of values that are the first part of their keys
    sinks: bool = False
    strided: bool = False

    @property
    def value_size(self) -> int:
        return self.latent_values or self.head_size

    @property
    def reach(self) -> int:
        """The most keys that a query of any of its layers sees, or 0 for all."""
        return max(self.windows) if all(self.windows) else 0


@dataclass(frozen=True)
class AttentionBatch:
    """A step's chunks. Chunk n is `counts[n]` queries, at positions from `starts[n]` on.

    The chunks' queries lie end to end, and the first `decodes` chunks are single tokens.
    Row `slots[n]` of the block tables lists chunk n's blocks.
    """

    slots: np.ndarray
    starts: np.ndarray
    counts: np.ndarray
    decodes: int
    rows: int  # of the query tensor; more than the chunks' tokens when padded for a CUDA graph
    host_tables: np.ndarray
    tables: Tensor  # the same on the device, at an address that never changes
    graphed: bool = False  # whether a CUDA graph is captured or replayed with it

    @property
    def lengths(self) -> np.ndarray:
        return self.starts + self.counts

    def first_seen(self, window: int) -> np.ndarray:
        """The position of the earliest key that each chunk reads. A window of 0 is none."""
        return np.maximum(self.starts + 1 - window, 0) if window else np.zeros_like(self.starts)

    @property
    def first_rows(self) -> np.ndarray:
        return np.cumsum(self.counts) - self.counts

    @property
    def positions(self) -> np.ndarray:
        """Of each query, in its request."""
        offsets = np.repeat(self.starts - self.first_rows, self.counts)
        return offsets + np.arange(len(offsets))

    @property
    def kind(self) -> StepKind:
        return "decode" if self.decodes == len(self.counts) else "mixed"

    def advanced(self) -> "AttentionBatch":
        """The same decodes, one position on."""
        return replace(self, starts=self.starts + 1)

    def padded(self) -> "AttentionBatch":
        """With a made-up decode for each spare row, for libraries that can't leave rows out."""
        if self.kind == "mixed" or self.rows == self.decodes:
            return self
        spare = (0, self.rows - self.decodes)
        slots, counts = np.pad(self.slots, spare, "edge"), np.ones(self.rows, np.int32)
        starts = np.pad(self.starts, spare)
        return replace(self, slots=slots, starts=starts, counts=counts, decodes=self.rows)


class AttentionBackend(ABC):
    """Causal attention over the paged pool. A plug-in subclasses this or an existing backend."""

    # The kinds of step in which `attend` may be captured in a CUDA graph. It must then launch the
    # same work for every step of that kind and row count, reading buffers that `prepare` refills.
    graphs: tuple[StepKind, ...] = ()
    # Step sizes at which `attend` turns to other kernels. Warm-up runs one of each.
    warm_up_rows: ClassVar[tuple[int, ...]] = ()

    batch: AttentionBatch

    def __init__(self, setup: AttentionSetup) -> None:
        self.setup = setup

    @classmethod
    def refusal(cls, layer: AttentionDescription) -> str | None:
        """Why it can't serve this kind of layer, which then gets the next backend."""
        return plain_only(layer)

    def prepare(self, batch: AttentionBatch) -> None:
        """Called once a step, before the layers and outside any graph."""
        self.batch = batch

    def advance(self, batch: AttentionBatch) -> None:
        """Called in place of `prepare` when `batch` is the last one's decodes, one position on.

        The block tables haven't changed, so a backend may just update what it has on the device.
        """
        self.prepare(batch)

    def skip_ahead(self, batch: AttentionBatch, counts: Tensor) -> AttentionBatch:
        """Move each of the prepared decodes on by its count, which is known only on the device.

        Returns the batch to advance from. This waits for the device, which a backend may avoid.
        """
        moved = replace(batch, starts=batch.starts + counts.cpu().numpy())
        self.prepare(moved)
        return moved

    def __init_subclass__(cls) -> None:
        # A subclass with a `prepare` of its own needs it at every step, unless it says otherwise.
        if "prepare" in vars(cls) and "advance" not in vars(cls):
            cls.advance = AttentionBackend.advance  # type: ignore[method-assign]
        if {"prepare", "advance"} & vars(cls).keys() and "skip_ahead" not in vars(cls):
            cls.skip_ahead = AttentionBackend.skip_ahead  # type: ignore[method-assign]
        # One with an `attend` of its own may not know of all that its parent serves.
        nearest = next(base for base in cls.__mro__ if {"attend", "refusal"} & vars(base).keys())
        if "refusal" not in vars(nearest):
            cls.refusal = vars(AttentionBackend)["refusal"]  # type: ignore[method-assign]

    @property
    def step_kind(self) -> StepKind:
        """Which graph can replay the prepared step."""
        return self.batch.kind

    def keep_to_batch_kinds(self) -> bool:
        """From now on, make `step_kind` the batch's own kind. Returns False if it can't.

        Ranks with different backends are asked this, since they must replay matching graphs.
        """
        return type(self).step_kind is AttentionBackend.step_kind

    @abstractmethod
    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, window: int) -> Tensor:
        """One layer's attention, with scale 1/sqrt(head size): [rows, heads, value size].

        `queries` is [rows, heads, head size]; its rows may be strided. `keys` and `values` are
        [blocks, block size, KV heads, head size] and already hold this step's tokens. Entries
        that no chunk covers may hold NaN. A query sees its last `window` keys, or all if it is 0.
        """

    def attend_with_sinks(
        self, queries: Tensor, keys: Tensor, values: Tensor, window: int, sinks: Tensor
    ) -> Tensor:
        """`sinks` is float32 [heads]: an unscaled logit for each, of a key whose value is zero."""
        raise NotImplementedError(f"{type(self).__name__} has no attention sinks")
