"""What each dialect implements: the writing of an answer, whole or as a stream of chunks."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator

from contracts.errors import RequestError
from serve_app.api.fields import Json
from serve_app.api.neutral.events import Delta
from serve_app.api.neutral.service import Prepared

# While the engine recovers, a stream that has not begun keeps back its status, so that it can still
# be a plain 503. It can't for long, since proxies commonly give up after a silent minute.
_STATUS_KEPT_BACK_SECONDS = 45.0
_QUIET_SECONDS = 5.0  # for which tokens may come that give the client nothing to read


class Reply(ABC):
    """Nothing runs until one of `whole` and `chunks` does, and cancelling that stops the work."""

    def __init__(self, prepared: Prepared, reply_id: str) -> None:
        self._generation = prepared.generation
        self._generation.reply_id = reply_id
        self.unenforced = prepared.unenforced

    async def whole(self) -> Json:
        return await self._whole(await self._generation.read_all())

    async def chunks(self) -> AsyncGenerator[tuple[list[Json], bool], None]:
        """The chunks that are ready together, and whether they are the last.

        After a long silence there are none, which is the cue to keep a connection alive.
        """
        begun, quiet_since = False, 0.0
        with self._generation as generation:
            done = False
            while not done:
                deltas = await generation.read()
                done = generation.done
                chunks = await self._chunks(deltas, done) if deltas else []
                if not chunks:
                    quiet_since = quiet_since or time.monotonic()
                    patience = _QUIET_SECONDS if deltas else 0.0
                    if not begun and generation.is_held_up:
                        patience = _STATUS_KEPT_BACK_SECONDS
                    if time.monotonic() < quiet_since + patience:
                        continue
                begun, quiet_since = True, 0.0
                yield chunks, done

    @abstractmethod
    async def _whole(self, deltas: list[Delta]) -> Json:
        """The reply that is not streamed, from all of the answer's deltas."""

    @abstractmethod
    async def _chunks(self, deltas: list[Delta], last: bool) -> list[Json]:
        """The chunks that these deltas add to the stream."""

    @abstractmethod
    def encode(self, chunks: list[Json], last: bool) -> bytes:
        """The chunks as server-sent events."""

    @abstractmethod
    def keep_alive(self) -> bytes:
        """What resets the idle timers of this dialect's clients."""

    @abstractmethod
    def failure(self, error: RequestError) -> list[Json]:
        """The chunks that end a stream which has begun, and can't go on."""
