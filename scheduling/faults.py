"""Whom a fault is blamed on, and what changes after it. A pure state machine."""

from collections.abc import Iterable
from dataclasses import dataclass

from contracts.faults import FaultKind
from scheduling.request import Request, Seat

SUSPECT_STRIKES = 2
SMALLEST_BUDGET = 16
START_ATTEMPTS = 3  # failed starts in a row before the engine calls itself failed
_BUDGET_SECONDS = 60.0
_LONGEST_BACKOFF = 30.0


@dataclass(frozen=True)
class Verdict:
    guilty: list[Request]
    suspects: int
    shrunk: bool = False

    @property
    def actions(self) -> list[str]:
        plural = "s" * (self.suspects > 1)
        phrases = {
            "failed the request that caused it": self.guilty,
            f"ran {self.suspects} suspect request{plural} alone": self.suspects,
            "halved the step size for a while": self.shrunk,
        }
        return [phrase for phrase, applies in phrases.items() if applies]


class FaultPolicy:
    """Each request in flight at a fault gets a strike, forgiven when it gets past that work.

    With two strikes it is a suspect and runs alone. If it faults alone, it is guilty.
    """

    def __init__(self, token_budget: int) -> None:
        self._full_budget = self._budget = token_budget
        self._budget_until = 0.0
        self.misses = 0  # deadlines missed by work that is still on trial

    def token_budget(self, now: float) -> int:
        if self._budget < self._full_budget and now >= self._budget_until:
            self._set_budget(2 * self._budget, now)
        return self._budget

    def judge(self, kind: FaultKind, in_flight: Iterable[Seat], tokens: int, now: float) -> Verdict:
        """`tokens` is the size of the largest step in flight."""
        seats = [] if kind is FaultKind.OUTSIDE else list(in_flight)
        too_large = kind is FaultKind.OUT_OF_MEMORY and tokens > SMALLEST_BUDGET
        if too_large:
            self._set_budget(max(SMALLEST_BUDGET, tokens // 2), now)
        if kind is FaultKind.DEADLINE and seats:
            self.misses += 1
        if len(seats) == 1 and is_suspect(seats[0].request) and not too_large:
            return Verdict([seats[0].request], 0)
        for seat in seats:
            if not seat.request.strikes:
                seat.request.trial_end = seat.planned
            seat.request.strikes += 1
        return Verdict([], sum(is_suspect(seat.request) for seat in seats), too_large)

    def _set_budget(self, tokens: int, now: float) -> None:
        self._budget = min(tokens, self._full_budget)
        self._budget_until = now + _BUDGET_SECONDS


def is_suspect(request: Request) -> bool:
    return request.strikes >= SUSPECT_STRIKES


def backoff(failed_starts: int) -> float:
    return min(2**failed_starts // 2, _LONGEST_BACKOFF)
