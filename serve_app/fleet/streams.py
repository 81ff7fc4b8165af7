"""An open request, kept in full so that any scheduler can carry it on."""

import asyncio
from array import array

from contracts.errors import RequestError
from contracts.requests import Finish, Progress, PromptReport, Score, Submission
from serve_app.metrics import RequestMetrics

_SILENCE_SECONDS = 5.0


class Stream:
    """One request's tokens so far. `wake` is set when its reader should look."""

    def __init__(self, submission: Submission, wake: asyncio.Event, incremental: bool) -> None:
        self.submission = submission
        self.answer = array("i")
        self.finish: Finish | None = None
        self.error: RequestError | None = None
        self.scores: list[Score] = []
        self.prompt_report = PromptReport(0, 0.0, [])
        self.opened_at = self.first_at = self.last_at = 0.0
        self.metrics: RequestMetrics | None = None  # those of the engine that it was last given to
        self.engines: list[str] = []  # the replicas that it has been given to
        self._wake = wake
        self._incremental = incremental
        self._woken_at = 0.0
        self._timer: asyncio.TimerHandle | None = None

    @property
    def length(self) -> int:
        return len(self.submission.prompt) + len(self.answer)

    def receive(self, progress: Progress, now: float, interval: float) -> None:
        """An incremental reader is woken at most once in each `interval`, and others at the end."""
        self.last_at = now
        if progress.prompt_report:
            self.prompt_report, self.first_at = progress.prompt_report, now
        if progress.score:
            self.scores.append(progress.score)
        if progress.token is not None:
            self.answer.append(progress.token)
        self.finish = progress.finish
        if self.finish:
            self._wake.set()
        elif self._incremental and not self._timer:
            if now >= self._woken_at + interval:
                self._wake_reader(now)
            else:
                due = self._woken_at + interval
                self._timer = asyncio.get_running_loop().call_at(due, self._wake_reader, due)

    def wake_if_silent(self, now: float) -> None:
        """Its reader then sends a keep-alive, so that proxies don't time the stream out."""
        if now - max(self.last_at, self.opened_at) > _SILENCE_SECONDS:
            self._wake.set()

    def fail(self, error: RequestError) -> None:
        self.error = error
        self._wake.set()

    def _wake_reader(self, now: float) -> None:
        self._woken_at, self._timer = now, None
        self._wake.set()
