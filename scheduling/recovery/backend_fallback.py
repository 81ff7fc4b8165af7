"""Which attention backend each rank uses, and when one that keeps faulting gives way."""

from collections.abc import Sequence

from contracts.faults import Fault, FaultKind
from scheduling.recovery.blame import BackendStatus, Verdict

# A backend that has this many device errors within the window is changed, whoever else is to blame.
_DEVICE_ERRORS = 3
_WINDOW_SECONDS = 600.0


class BackendFallback:
    """A fault whose rank is None, such as a hang, counts against every rank's backend.

    Each kind of layer uses the first of its rank's candidates that can serve it. A fault doesn't
    show which layer caused it, so all of the backends in use give way together, except the last.
    """

    def __init__(self, candidates: Sequence[Sequence[str]]) -> None:
        self.candidates = [list(names) for names in candidates]  # by rank
        self._in_use = [names[:1] for names in self.candidates]
        self._error_times: list[list[float]] = [[] for _ in candidates]
        # The candidates from before the last change, until that change has proved itself.
        self._before_change: list[list[str]] | None = None

    def started_with(self, rank: int, in_use: list[str]) -> None:
        """A worker found that the backends before these don't work, or serve none of its layers."""
        names, self._in_use[rank] = self.candidates[rank], in_use
        del names[: next((n for n, name in enumerate(names) if name in in_use), 0)]

    def note_fault(self, fault: Fault, now: float) -> BackendStatus:
        """Returns what `FaultPolicy.judge` needs to know of the backend."""
        unproved = self._before_change is not None
        if fault.kind is FaultKind.OUTSIDE or unproved or not self._changeable_ranks(fault.rank):
            return "fixed"
        if fault.rank is None or not fault.device_error:
            return "changeable"
        recent = [time for time in self._error_times[fault.rank] if now - time < _WINDOW_SECONDS]
        self._error_times[fault.rank] = [*recent, now]
        return "changing" if len(recent) + 1 >= _DEVICE_ERRORS else "changeable"

    def apply(self, verdict: Verdict, fault: Fault, backend: BackendStatus) -> list[str]:
        """Change backends if the verdict calls for it. Returns what was done, in words."""
        if verdict.blames_backend or backend == "changing":
            changes = self._move_to_next(fault.rank)
            if verdict.canary_faulted:
                self.confirm()  # no request caused that fault, so there is no going back
            return changes
        if verdict.guilty and self._before_change is not None:
            # The suspect faulted on the new backend too, so the old one was not to blame.
            self.candidates, self._before_change = self._before_change, None
            self._error_times = [[] for _ in self.candidates]
            return ["went back to the earlier attention backend"]
        return []

    def confirm(self) -> None:
        """The suspects got through on the new backend."""
        self._before_change = None

    def _move_to_next(self, faulty_rank: int | None) -> list[str]:
        self._before_change = [list(names) for names in self.candidates]
        ranks = self._changeable_ranks(faulty_rank)
        for rank in ranks:
            _, *middle, last = self.candidates[rank]
            untried = [name for name in middle if name not in self._in_use[rank]]
            self.candidates[rank] = [*untried, last]
            self._error_times[rank] = []
        return [f"moved rank {rank} to {self.candidates[rank][0]} attention" for rank in ranks]

    def _changeable_ranks(self, faulty_rank: int | None) -> list[int]:
        ranks = range(len(self.candidates)) if faulty_rank is None else [faulty_rank]
        return [rank for rank in ranks if len(self.candidates[rank]) > 1]
