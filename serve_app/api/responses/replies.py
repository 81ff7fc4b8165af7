"""A response that is written while its client waits."""

import asyncio
from collections.abc import Awaitable, Callable

from contracts.errors import RequestError
from serve_app.api.fields import Json
from serve_app.api.neutral.events import Delta, joined
from serve_app.api.neutral.service import Prepared
from serve_app.api.reply import Reply
from serve_app.api.responses.events import ResponseWriter
from serve_app.api.sse import named_events


class ResponsesReply(Reply):
    def __init__(
        self,
        prepared: Prepared,
        writer: ResponseWriter,
        save: Callable[[Json], Awaitable[None]] | None,
    ) -> None:
        super().__init__(prepared, writer.id)
        self._prepared, self._writer, self._save = prepared, writer, save
        self._thoughts: list[str] = []

    def encode(self, chunks: list[Json], last: bool) -> bytes:
        return named_events(chunks)

    def keep_alive(self) -> bytes:
        """Codex's idle timer ignores comments, and some clients fail on an unknown event."""
        return named_events(self._writer.create() or self._writer.in_progress())

    def failure(self, error: RequestError) -> list[Json]:
        return self._writer.fail(error)

    async def _whole(self, deltas: list[Delta]) -> Json:
        await self._chunks(joined(deltas), last=True)
        return self._writer.response()

    async def _chunks(self, deltas: list[Delta], last: bool) -> list[Json]:
        [delta], writer = deltas, self._writer
        events = writer.create() + writer.add(delta)
        if delta.reasoning:
            self._thoughts.append(delta.reasoning)
        if last:
            thought = await reasoning_tokens(self._prepared, "".join(self._thoughts))
            events += writer.finish(
                delta.finish_reason == "length", self._generation.usage(), thought
            )
            if self._save:
                # This comes first, since the client may follow up as soon as it has the last event.
                await self._save(writer.response())
        return events


async def reasoning_tokens(prepared: Prepared, reasoning: str) -> int:
    """Counted from the text, since one delta's tokens may end a thought and begin the answer."""
    if not reasoning:
        return 0
    tokens = await asyncio.to_thread(prepared.text.encode, reasoning, False)
    return min(len(tokens), prepared.generation.usage().answer_tokens)
