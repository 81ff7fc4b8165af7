"""What a drafter provides. Whatever it gets wrong costs time, and never changes an answer."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from attention.interface import AttentionBatch
from gpu_ops.transfer import upload


class Drafting(NamedTuple):
    """The requests that want drafts. Each one's last token is in `StepInputs.last_sampled`."""

    slots: np.ndarray
    positions: np.ndarray  # of those tokens, which the target has yet to compute
    last_rows: np.ndarray  # of the position before, in the step that was followed last
    depth: int  # how many drafts each gets. Their block tables reach that far.
    # Drafting starts before the host has learned what that step accepted. Each request's position
    # and last row are then further on by this count, which is at most `most_accepted`.
    accepted: Tensor | None = None
    most_accepted: int = 0

    def moved_on(self, values: np.ndarray, device: torch.device) -> Tensor:
        """The true positions or last rows, given those above."""
        on_device = upload(values, device)
        return on_device if self.accepted is None else on_device + self.accepted


class Drafter(ABC):
    """Its cache lies beside the target's first cache group, and uses that group's block tables.

    So a prefix hit brings it along. It has no checksums, since recovery doesn't depend on it. All
    ranks make the same calls, and must get the same drafts.
    """

    warm_up_rows: tuple[int, ...] = ()  # step sizes at which it turns to other kernels

    @abstractmethod
    def follow(self, batch: AttentionBatch, next_tokens: Tensor) -> None:
        """Cache the step that the target has just computed, whose inputs are still in place."""

    @abstractmethod
    def propose(self, drafting: Drafting) -> tuple[Tensor, np.ndarray]:
        """int32 [depth, requests] drafts, and whether each request has any."""

    def capture_following(self, batch: AttentionBatch) -> None:  # noqa: B027
        """Called beside the capture of each of the target's CUDA graphs."""

    def capture_proposing(self) -> None:  # noqa: B027
        """Called after them all."""
