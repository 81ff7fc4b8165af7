"""Copying recurrent states to and from their snapshots, in order with the steps."""

import numpy as np
import torch
from torch import Tensor

from contracts.steps import StepPlan
from execution.memory.integrity import SealedPool
from gpu_ops.transfer import upload

_NEVER = 2**31 - 1


class StateCopier:
    """All the copies that follow one step are one operation, however many states they hold."""

    def __init__(self, live_states: np.ndarray, device: torch.device) -> None:
        self._live_states = live_states  # [slots, blocks of a state], which plans keep up to date
        self._device = device
        # The snapshots that each slot has yet to reach, in order, as rows of `StepPlan.snapshots`.
        self._due: dict[int, list[np.ndarray]] = {}

    def start(self, plan: StepPlan, pool: SealedPool) -> None:
        """Restore the plan's live states, and note its snapshots."""
        width = self._live_states.shape[1]
        if plan.restores:
            rows = np.asarray(plan.restores).reshape(-1, 1 + width)
            pool.copy_and_seal(self._upload_pairs(rows[:, 1:], self._live_states[rows[:, 0]]))
        if self._due:
            for new_request in plan.new_requests:
                self._due.pop(new_request.slot, None)
        if plan.snapshots:
            for row in np.asarray(plan.snapshots).reshape(-1, 2 + width):
                self._due.setdefault(row[1], []).append(row)

    def next_snapshots(self, slots: np.ndarray) -> np.ndarray:
        """The position of each one's next snapshot."""
        positions = np.full(len(self._live_states), _NEVER)
        for slot, rows in self._due.items():
            positions[slot] = rows[0][0]
        return positions[slots]

    def take_snapshots(self, slots: np.ndarray, ends: np.ndarray, pool: SealedPool) -> None:
        """Call it once the layers have been queued that take these slots' states to `ends`."""
        if not self._due:
            return
        reached = slots[self.next_snapshots(slots) == ends]
        if len(reached):
            rows = np.stack([self._due[slot].pop(0) for slot in reached])
            self._due = {slot: later for slot, later in self._due.items() if later}
            pool.copy_and_seal(self._upload_pairs(self._live_states[reached], rows[:, 2:]))

    def _upload_pairs(self, sources: np.ndarray, targets: np.ndarray) -> Tensor:
        pairs = np.stack([sources.ravel(), targets.ravel()], axis=1)
        return upload(pairs.astype(np.int64), self._device)
