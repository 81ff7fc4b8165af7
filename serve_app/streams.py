"""The open requests, kept in full so that a new scheduler can carry them on."""

import asyncio
import contextlib
from array import array
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ray.exceptions import RayError

from actors.child import abandon
from contracts.errors import RequestError
from contracts.requests import Finish, Progress, Submission

# What Serve's proxy carries with time to spare. It gives no back-pressure, so the ingress keeps
# to this itself: under load, one event holds several tokens.
_EVENTS_PER_SECOND = 3000


class Stream:
    """One request's tokens so far. `wake` is set when its reader should look."""

    def __init__(self, submission: Submission, wake: asyncio.Event, incremental: bool) -> None:
        self.submission = submission
        self.answer = array("i")
        self.finish: Finish | None = None
        self.error: RequestError | None = None
        self.cached_tokens = 0
        self._wake = wake
        self._incremental = incremental
        self._woken_at = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def receive(self, progress: Progress, now: float, interval: float) -> None:
        if progress.position != len(self.answer):
            return  # sent again
        if not self.answer:
            self.cached_tokens = progress.cached_tokens
        if progress.token is not None:
            self.answer.append(progress.token)
        self.finish = progress.finish
        if self.finish:
            self._wake.set()
        elif self._incremental and not self._timer:
            if now >= self._woken_at + interval:
                self._alert(now)
            else:
                due = self._woken_at + interval
                self._timer = asyncio.get_running_loop().call_at(due, self._alert, due)

    def fail(self, error: RequestError) -> None:
        self.error = error
        self._wake.set()

    def _alert(self, now: float) -> None:
        self._woken_at, self._timer = now, None
        self._wake.set()


class Streams:
    """Submits, cancels and collects for all requests in batches."""

    def __init__(self, on_progress: Callable[[], None]) -> None:
        self._on_progress = on_progress
        self._open: dict[int, Stream] = {}
        self._unsent: dict[int, Stream] = {}
        self._cancelled: list[int] = []
        self._changed = asyncio.Event()
        self._scheduler: Any = None
        self._link: asyncio.Future[Any] | None = None

    def __len__(self) -> int:
        return len(self._open)

    def open(self, stream: Stream) -> None:
        self._open[stream.submission.id] = self._unsent[stream.submission.id] = stream
        self._changed.set()

    def close(self, stream: Stream) -> None:
        """Stop a request's work, if it has any left."""
        request_id = stream.submission.id
        if self._open.pop(request_id, None) and not self._unsent.pop(request_id, None):
            self._cancelled.append(request_id)
            self._changed.set()

    def fail_all(self, error: RequestError) -> None:
        for stream in list(self._open.values()):
            self.close(stream)
            stream.fail(error)

    def connect(self, scheduler: Any) -> None:
        """Use this scheduler, or none for now. A new one is sent every open request."""
        if scheduler == self._scheduler:
            return
        if self._link:
            abandon(self._link)
        self._scheduler, self._unsent, self._cancelled = scheduler, dict(self._open), []
        if scheduler is not None:
            self._changed.set()
            self._link = asyncio.gather(self._submit(scheduler), self._collect(scheduler))

    async def _submit(self, scheduler: Any) -> None:
        with contextlib.suppress(RayError):  # the supervisor is about to replace it
            while await self._changed.wait():
                self._changed.clear()
                batch = [replace(s.submission, answer=s.answer) for s in self._unsent.values()]
                cancelled, self._unsent, self._cancelled = self._cancelled, {}, []
                await scheduler.submit.remote(batch, cancelled)

    async def _collect(self, scheduler: Any) -> None:
        received, clock = 0, asyncio.get_running_loop().time
        with contextlib.suppress(RayError):
            while True:
                received, batch = await scheduler.collect.remote(received)
                now, interval = clock(), len(self._open) / _EVENTS_PER_SECOND
                for progress in batch:
                    if stream := self._open.get(progress.id):
                        stream.receive(progress, now, interval)
                        if stream.finish:
                            del self._open[progress.id]
                self._on_progress()
