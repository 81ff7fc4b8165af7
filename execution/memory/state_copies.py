"""Copying recurrent states to and from their snapshots, in order with the steps."""

import numpy as np
import torch
from torch import Tensor

from contracts.steps import StepPlan
from execution.memory.integrity import SealedPool
from gpu_ops.transfer import upload


class StateCopier:
    """All the copies that follow one step are one operation, however many states they hold."""

    def __init__(self, live_states: np.ndarray, device: torch.device) -> None:
        self._live_states = live_states  # [slots, blocks of a state], which plans keep up to date
        self._device = device
        self._snapshot_pairs: dict[int, Tensor] = {}  # by the number of the step that they follow

    def start(self, plan: StepPlan, pool: SealedPool) -> None:
        """Restore the plan's live states, and upload what its snapshots will need."""
        width = self._live_states.shape[1]
        if plan.restores:
            rows = np.asarray(plan.restores).reshape(-1, 1 + width)
            pool.copy_and_seal(self._upload_pairs(rows[:, 1:], self._live_states[rows[:, 0]]))
        self._snapshot_pairs = {}
        if plan.snapshots:
            rows = np.asarray(plan.snapshots).reshape(-1, 2 + width)
            rows = rows[np.argsort(rows[:, 0])]
            pairs = self._upload_pairs(self._live_states[rows[:, 1]], rows[:, 2:])
            steps, counts = np.unique(rows[:, 0], return_counts=True)
            by_step = pairs.split((counts * width).tolist())
            self._snapshot_pairs = dict(zip(steps.tolist(), by_step, strict=True))

    def take_snapshots(self, step: int, pool: SealedPool) -> None:
        """Call it once the layers of that step of the plan have been queued."""
        if step in self._snapshot_pairs:
            pool.copy_and_seal(self._snapshot_pairs[step])

    def _upload_pairs(self, sources: np.ndarray, targets: np.ndarray) -> Tensor:
        pairs = np.stack([sources.ravel(), targets.ravel()], axis=1)
        return upload(pairs.astype(np.int64), self._device)
