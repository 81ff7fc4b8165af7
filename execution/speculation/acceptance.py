"""Which drafts are kept: those that plain decoding would have sampled.

Each row is sampled with its own position's noise, penalties and mask. A draft is kept while it
equals the sample of the row before it, so the tokens that come out are plain decoding's.
"""

import numpy as np
import torch
from torch import Tensor

from contracts.steps import NO_TOKEN
from execution.sampling.sampler import Sampler
from gpu_ops.transfer import upload


class VerifiedRows:
    """A verify step has a row for each request's last token, and then one for each draft."""

    def __init__(self, slots: np.ndarray, starts: np.ndarray, drafts: np.ndarray) -> None:
        self.drafts = drafts  # of each request
        self.first = np.cumsum(drafts + 1) - drafts - 1
        # The rest have an entry for each row.
        self.requests = np.repeat(np.arange(len(slots)), drafts + 1)
        self.depths = np.arange(len(self.requests)) - self.first[self.requests]
        self.slots, self.positions = slots[self.requests], starts[self.requests] + self.depths

    def __len__(self) -> int:
        return len(self.requests)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, VerifiedRows)
            and np.array_equal(self.slots, other.slots)
            and np.array_equal(self.positions, other.positions)
        )

    def kept(self, accepted: np.ndarray) -> np.ndarray:
        """The rows whose samples count, if each request has so many drafts accepted."""
        return np.flatnonzero(self.depths <= accepted[self.requests])


def sample_rows(
    sampler: Sampler, logits: Tensor, rows: VerifiedRows, given: Tensor
) -> tuple[Tensor, list[int]]:
    """A token for each row that may count, and the rows that had no token to draw."""
    prepared = sampler.prepare(rows.slots, rows.positions + 1, steps=1)
    if not prepared.are_shaped:
        return sampler.sample(logits, prepared, 0), []
    # Penalties and grammars take in each token that is sampled, and can't give one back. So the
    # rows go a depth at a time, and none that follows a wrong draft is sampled.
    sampled, stuck, reached = np.full(len(rows), NO_TOKEN, np.int32), [], rows.first
    while len(reached):
        prepared = sampler.prepare(rows.slots[reached], rows.positions[reached] + 1, steps=1)
        tokens = sampler.sample(logits[upload(reached, logits.device)], prepared, 0)
        sampled[reached], given = tokens.cpu().numpy(), given.cpu()
        stuck += reached[sampler.stuck(prepared)].tolist()
        reached = reached[rows.depths[reached] < rows.drafts[rows.requests[reached]]]
        reached = reached[sampled[reached] == given.numpy()[reached + 1]] + 1
    return upload(sampled, logits.device), stuck


def count_accepted(rows: VerifiedRows, given: Tensor, sampled: Tensor) -> Tensor:
    """For each request, how many of its drafts in a row equal the samples before them."""
    depths = np.minimum(np.arange(rows.drafts.max() + 1), rows.drafts[:, None])
    by_depth = upload(rows.first[:, None] + depths, sampled.device)  # The last row is repeated.
    before, drafts = by_depth[:, :-1], by_depth[:, 1:]
    agreeing = (sampled[before] == given[drafts]) & (before != drafts)
    return agreeing.cumprod(1).sum(1, dtype=torch.int32)
