"""Drawing each request's next token on the device. A step does only what its requests ask for."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from contracts.steps import NewRequest
from execution.sampling.masks import TokenMasks
from execution.sampling.matchers import Grammars
from execution.sampling.penalties import Biases, Repeats
from execution.sampling.scores import SCORED_ROWS, PendingScores
from gpu_ops.noise import noise_keys
from gpu_ops.torch_ops import TorchOps
from gpu_ops.transfer import upload

_UNSCORED = -1


class Draws(NamedTuple):
    temperatures: Tensor
    filters: Tensor | None  # [rows, (temperature, top-k, top-p, min-p)], if any row has a filter
    no_floors: Tensor
    keys: tuple[Tensor, ...]  # of the noise, for each step


class SampledRows(NamedTuple):
    """The rows that a plan samples, with what is uploaded once for all its steps."""

    slots: np.ndarray
    positions: np.ndarray  # [steps, rows]
    are_shaped: bool  # whether any has penalties, biases or a mask
    scored: np.ndarray  # the rows whose requests want log-probabilities
    draws: Draws | None  # None if the largest logit will do


class Sampler:
    def __init__(
        self, slots: int, vocab: int, ops: TorchOps, device: torch.device, max_rows: int = 0
    ) -> None:
        """With drafts, a step may sample `max_rows`, which are more than there are slots."""
        self._ops, self._device = ops, device
        self._no_floors = torch.full((max(slots, max_rows),), -torch.inf, device=device)
        self._seeds = np.zeros(slots, np.uint64)
        self._filters = np.zeros((slots, 4), np.float32)
        self._filtered = np.zeros(slots, bool)
        self._shaped = np.zeros(slots, bool)
        self._top_logprobs = np.full(slots, _UNSCORED)
        self._repeats, self._biases = Repeats(slots, vocab, ops, device), Biases(slots)
        self.grammars = Grammars()
        self.masks = TokenMasks(slots, vocab, ops, self.grammars)

    def add_request(self, new_request: NewRequest) -> None:
        slot, sampling = new_request.slot, new_request.sampling
        self._seeds[slot] = sampling.seed % 2**64
        self._filters[slot] = sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p
        limited = sampling.top_k > 0 or sampling.top_p < 1 or sampling.min_p > 0
        self._filtered[slot] = limited and sampling.temperature > 0
        self._top_logprobs[slot] = _UNSCORED if sampling.logprobs is None else sampling.logprobs
        shapers = self._repeats, self._biases, self.masks
        for shaper in shapers:
            shaper.add_request(new_request)
        self._shaped[slot] = any(shaper.in_use[slot] for shaper in shapers)

    def prepare(self, slots: np.ndarray, positions: np.ndarray, steps: int) -> SampledRows:
        """`positions` are those of the tokens that the first of the steps will draw."""
        filters = self._filters[slots]
        by_step = positions + np.arange(steps)[:, None]
        draws = None
        # Noise is slow to make on a CPU, so greedy rows do without it there.
        if self._device.type == "cuda" or filters[:, 0].any():
            draws = Draws(
                temperatures=upload(filters[:, 0], self._device),
                filters=upload(filters, self._device) if self._filtered[slots].any() else None,
                no_floors=self._no_floors[: len(slots)],
                keys=upload(noise_keys(self._seeds[slots], by_step), self._device).unbind(),
            )
        scored = self.scored_rows(slots)
        return SampledRows(slots, by_step, bool(self._shaped[slots].any()), scored, draws)

    def sample(self, logits: Tensor, rows: SampledRows, step: int) -> Tensor:
        if not rows.are_shaped:
            return self.draw(logits, rows.draws, step)
        logits = logits.to(torch.float32, copy=True)  # 16 bits would round a small penalty away
        self._repeats.apply(logits, rows.slots)
        self._biases.apply(logits, rows.slots, rows.positions[step])
        self.masks.apply(logits, rows.slots)
        tokens = self.draw(logits, rows.draws, step)
        self.masks.expect(tokens, rows.slots)
        self._repeats.count(tokens, rows.slots)
        return tokens

    def stuck(self, rows: SampledRows) -> list[int]:
        """The rows for which the last step had no token to draw."""
        return self.masks.stuck(rows.slots) if rows.are_shaped else []

    def score(
        self, logits: Tensor, tokens: Tensor, rows: SampledRows, scores: PendingScores
    ) -> None:
        """Add to `scores` those of the rows whose requests want them."""
        self.score_rows(logits, tokens, rows.scored, rows.slots, scores)

    def scored_rows(self, slots: np.ndarray) -> np.ndarray:
        return np.flatnonzero(self._top_logprobs[slots] != _UNSCORED)

    def score_rows(
        self,
        logits: Tensor,
        tokens: Tensor,
        rows: np.ndarray,
        slots: np.ndarray,
        scores: PendingScores,
    ) -> None:
        """`slots` has an entry for each row of the logits."""
        for first in range(0, len(rows), SCORED_ROWS):
            some = rows[first : first + SCORED_ROWS]
            on_device = upload(some, logits.device)
            top_logprobs = self._top_logprobs[slots[some]]
            scores.add(logits[on_device], tokens[on_device], top_logprobs.tolist())

    def draw(self, logits: Tensor, draws: Draws | None, step: int) -> Tensor:
        """With no penalties, biases or masks. It changes nothing, so drafters may call it."""
        if draws is None:
            return self._ops.argmax(logits)
        floors = draws.no_floors
        if draws.filters is not None:
            floors = self._ops.logit_floors(logits, draws.filters)
        return self._ops.sample(logits, draws.temperatures, floors, draws.keys[step])
