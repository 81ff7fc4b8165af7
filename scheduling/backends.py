"""Which attention backend each rank uses, and when one that keeps faulting gives way."""

from collections.abc import Sequence

_DEVICE_ERRORS = 3
_WINDOW_SECONDS = 600.0


class BackendLadder:
    def __init__(self, candidates: Sequence[Sequence[str]]) -> None:
        self.candidates = [list(names) for names in candidates]  # by rank; the first is in use
        self._errors: list[list[float]] = [[] for _ in candidates]
        self._before: list[list[str]] | None = None  # until a change has proved itself

    def settle(self, rank: int, backend: str) -> None:
        """A worker found that the backends before this one don't work."""
        if backend in (names := self.candidates[rank]):
            del names[: names.index(backend)]

    def has_next(self, rank: int | None) -> bool:
        """A rank of None is a fault that can't be pinned on one, such as a hang."""
        return any(len(self.candidates[n]) > 1 for n in self._ranks(rank))

    def count_device_error(self, rank: int, now: float) -> bool:
        """Whether the rank's backend has now had too many."""
        recent = [when for when in self._errors[rank] if now - when < _WINDOW_SECONDS]
        self._errors[rank] = [*recent, now]
        return len(self._errors[rank]) >= _DEVICE_ERRORS and self.has_next(rank)

    def step_down(self, rank: int | None) -> list[str]:
        """Returns what was done, in words."""
        self._before = [names[:] for names in self.candidates]
        moved = [n for n in self._ranks(rank) if len(self.candidates[n]) > 1]
        for n in moved:
            del self.candidates[n][0]
            self._errors[n] = []
        return [f"moved rank {n} to {self.candidates[n][0]} attention" for n in moved]

    @property
    def on_trial(self) -> bool:
        return self._before is not None

    def confirm(self) -> None:
        """The suspects got through on the new backend."""
        self._before = None

    def restore(self) -> list[str]:
        """A suspect faulted on the new backend too, so the old one was not to blame."""
        self.candidates, self._before = self._before or self.candidates, None
        self._errors = [[] for _ in self._errors]
        return ["went back to the earlier attention backend"]

    def _ranks(self, rank: int | None) -> Sequence[int]:
        return range(len(self.candidates)) if rank is None else [rank]
