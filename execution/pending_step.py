"""A step, or a run of them, that the device may still be working on."""

import time

import torch
from torch import Tensor

from contracts.steps import StepPlan, StepResult
from execution.sampling.scores import PendingScores


class PendingStep:
    """The rank that samples fills in the outputs. They are on the host once `wait` has waited."""

    def __init__(self, plan: StepPlan, device: torch.device) -> None:
        self._plan = plan
        self.tokens: Tensor | None = None
        self.scored: list[int] = []  # the index in `tokens` of each of the `scores`
        self.scores = PendingScores()
        self.prompt_scores: list[PendingScores] = []
        self.stuck: list[int] = []
        self.drafted: list[int] = []
        self.kept: list[int] = []
        self._seconds = -time.perf_counter()
        self._events: list[torch.cuda.Event] = []
        if device.type == "cuda":
            self._events = [torch.cuda.Event(enable_timing=True, blocking=True) for _ in range(2)]
            self._events[0].record()

    def close(self) -> None:
        self._seconds += time.perf_counter()
        if self._events:
            self._events[1].record()

    def wait(self) -> StepResult:
        if self._events:
            self._events[1].synchronize()
            self._seconds = self._events[0].elapsed_time(self._events[1]) / 1000
        return StepResult(
            self._plan.epoch,
            self._plan.sequence,
            [] if self.tokens is None else self.tokens.tolist(),
            self._seconds,
            dict(zip(self.scored, self.scores, strict=True)),
            list(map(list, self.prompt_scores)),
            self.stuck,
            drafted=self.drafted,
            kept=self.kept,
        )
