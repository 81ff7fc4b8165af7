"""Reading HTTP bodies in bounded memory, and parsing large ones off the event loop."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from starlette.requests import Request

from contracts.errors import RequestError
from serve_app.api.fields import refuse_deep_nesting
from serve_app.text.json_text import parse_json

MAX_VALUES = 2**22  # in a body's JSON: parsing holds up every stream, and objects take memory
_PARSED_INLINE = 2**15  # bytes; for less than this, a thread costs more than it saves
_LARGE = 2**20
_LEAST_ROOM = 128 * 2**20
# A client that stalls would otherwise keep its share of the room for ever.
_GRACE_SECONDS = 60.0
_SLOWEST_BYTES_A_SECOND = 2**17

Body = TypeVar("Body")


@dataclass(slots=True)
class _Share:
    bytes: int = 0


class BodyReader:
    """Bodies share a fixed room, from before they are read until they have become tokens.

    One that doesn't fit is refused, not queued: Serve would go on buffering it while it waited.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._room = max(2 * max_bytes, _LEAST_ROOM)
        self._in_flight = 0
        # Large bodies queue behind each other, and never before small ones.
        self._large = ThreadPoolExecutor(1, "large-bodies")

    @asynccontextmanager
    async def read(self, request: Request, validate: Callable[[Any], Body]) -> AsyncIterator[Body]:
        share = _Share()
        try:
            yield await self._parse(await self._receive(request, share), validate)
        finally:
            self._in_flight -= share.bytes

    async def _receive(self, request: Request, share: _Share) -> bytearray:
        declared = int(request.headers.get("content-length", 0))  # a chunked body has none
        expected = min(declared or self._max_bytes, self._max_bytes)
        seconds = _GRACE_SECONDS + expected / _SLOWEST_BYTES_A_SECOND
        data, values, chunks = bytearray(), 0, request.stream()
        try:
            self._claim(share, declared)
            async with asyncio.timeout(seconds):
                async for chunk in chunks:
                    self._claim(share, len(data) + len(chunk))
                    data += chunk
                    values += chunk.count(b",") + chunk.count(b"[") + chunk.count(b"{")
                    if values > MAX_VALUES:
                        raise RequestError(f"The body has more than {MAX_VALUES} values.", 413)
        except TimeoutError:
            raise RequestError(f"The body did not arrive within {seconds:.0f} s.", 408) from None
        except RequestError:
            data.clear()
            if request.headers.get("connection", "").lower() == "close":
                await _discard(chunks)
            raise
        return data

    def _claim(self, share: _Share, size: int) -> None:
        if size <= share.bytes:
            return
        if size > self._max_bytes:
            raise RequestError(f"The body is larger than {self._max_bytes} bytes.", 413)
        # Ordinary bodies have as much room again, so that large ones can't shut them out.
        room = self._room if size > _LARGE else 2 * self._room
        if self._in_flight - share.bytes + size > room:
            message = "The server is reading too many large requests. Try again shortly."
            raise RequestError(message, 429, code="too_many_bytes_in_flight")
        self._in_flight += size - share.bytes
        share.bytes = size

    async def _parse(self, data: bytearray, validate: Callable[[Any], Body]) -> Body:
        def parse() -> Body:
            try:
                fields = parse_json(data)
            except ValueError as error:
                raise RequestError(f"The body is not valid JSON: {error}") from None
            refuse_deep_nesting(fields)
            return validate(fields)

        if len(data) <= _PARSED_INLINE:
            return parse()
        threads = self._large if len(data) > _LARGE else None
        return await asyncio.get_running_loop().run_in_executor(threads, parse)


async def _discard(chunks: AsyncIterator[bytes]) -> None:
    """If the connection closed while the client was sending, it would never read the refusal."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_GRACE_SECONDS):
            async for _ in chunks:
                pass
