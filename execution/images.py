"""The images in a step: their embeddings, their RoPE positions, and what their tokens attend to.

Such a step runs without a CUDA graph. The steps after it need only each slot's RoPE shift.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from attention.both_ways import BothWays
from attention.cache_group import AttentionGroup
from attention.interface import AttentionBatch
from contracts.images import Image
from contracts.steps import StepPlan
from execution.rank_setup import RankSetup
from gpu_ops.transfer import upload
from modeling.parallel.collectives import Collectives


class _Part(NamedTuple):
    """What a step has of one image."""

    slot: int
    rows: slice  # of the step
    tokens: range  # of the image
    image: Image
    is_new: bool


class StepImages:
    def __init__(
        self,
        setup: RankSetup,
        weights: dict[str, Tensor],
        groups: Mapping[int, AttentionGroup],
        rope_shifts: np.ndarray,  # of each slot; the step's inputs add them to the positions
        collectives: Collectives,
        device: torch.device,
    ) -> None:
        tower = setup.model.tower
        assert tower is not None
        self._collectives, self._device, self._rope_shifts = collectives, device, rope_shifts
        self._rope_axes = None if tower.rope_axes is None else upload(tower.rope_axes, device)
        self._both_ways_groups = {
            number: (groups[number], description.window)
            for number, description in setup.group_attention.items()
            if tower.attends_both_ways(description.window)
        }
        self.tower: Callable[[Image], Tensor] | None = None
        if setup.shard.rank == 0:
            from modeling.vision.loading import LoadedTower  # transformers is slow to import

            self.tower = LoadedTower(tower, weights, device)
        # By slot, the embeddings of an image that a later chunk will finish. They wait on the host,
        # since nobody tells the workers that a request has been cancelled.
        self._unfinished: dict[int, Tensor] = {}
        self._parts: list[_Part] = []
        self.positions: Tensor | None = None  # [rows, pairs of a head], with multimodal RoPE

    @property
    def are_present(self) -> bool:
        return bool(self._parts)

    def prepare(self, plan: StepPlan, batches: Sequence[AttentionBatch]) -> None:
        """Call it for every step, after the inputs are loaded."""
        if not (plan.images or self._parts):
            return
        batch, self._parts, self.positions = batches[0], [], None
        for group, _ in self._both_ways_groups.values():
            group.both_ways = []
        for chunk, image, is_new in plan.images:
            start, first_row = plan.starts[chunk], int(batch.first_rows[chunk])
            positions = range(max(start, image.start), min(start + plan.counts[chunk], image.end))
            rows = slice(first_row + positions.start - start, first_row + positions.stop - start)
            tokens = range(positions.start - image.start, positions.stop - image.start)
            self._parts.append(_Part(plan.slots[chunk], rows, tokens, image, is_new))
            for number, (group, window) in self._both_ways_groups.items():
                table = batches[number].host_tables[plan.slots[chunk]]
                group.both_ways.append(
                    BothWays(rows, positions, table, window, group.backend.setup)
                )
        if self._parts and self._rope_axes is not None:
            self.positions = upload(self._rope_positions(batch), self._device)[:, self._rope_axes]

    def embed_into(self, hidden: Tensor) -> None:
        """On the first stage, replace the embeddings of the images' placeholder tokens."""
        for slot, rows, tokens, image, is_new in self._parts:
            if self.tower:
                embeddings = self.tower(image) if is_new else self._unfinished[slot]
                hidden[rows].copy_(embeddings[tokens.start : tokens.stop], non_blocking=True)
                if tokens.stop < image.tokens:
                    self._unfinished[slot] = embeddings.to("cpu", non_blocking=True)
                else:
                    self._unfinished.pop(slot, None)
            self._collectives.broadcast(hidden[rows])

    def _rope_positions(self, batch: AttentionBatch) -> np.ndarray:
        """[rows, (time, row, column)]. The shifts of the images that end here are then in force."""
        slots = np.repeat(batch.slots, batch.counts)
        positions = np.repeat((batch.positions + self._rope_shifts[slots])[:, None], 3, axis=1)
        for slot, rows, tokens, image, _ in self._parts:
            positions[rows] = image.start + self._rope_shifts[slot]
            positions[rows, 1:] += np.stack(np.divmod(tokens, image.grid[1]), axis=1)
            if tokens.stop == image.tokens:
                self._rope_shifts[slot] += image.rope_shift
                positions[rows.stop :][slots[rows.stop :] == slot] += image.rope_shift
        return positions
