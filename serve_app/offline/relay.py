"""The host's side of the connection: it carries out a client's calls, until the client is gone."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from contracts.errors import RequestError
from serve_app.offline.bundles import result_or_error
from serve_app.offline.messages import Call, Cancellation, Result

_RETRY_SECONDS = 0.25
_MOST_LOSSES = 20  # Serve may try a dead ingress several times before it knows of the death.

# It raises ConnectionError if the ingress that has the call is lost.
Invoke = Callable[[str, dict[str, Any]], Awaitable[Any]]


class Relay:
    def __init__(self, connection: Connection, invoke: Invoke) -> None:
        self._connection, self._invoke = connection, invoke
        self._calls: dict[int, asyncio.Task[None]] = {}

    async def run(self) -> None:
        loop, closed = asyncio.get_running_loop(), asyncio.Event()

        # In a thread, so that the client's sending never waits on this side's.
        def receive() -> None:
            try:
                with suppress(EOFError, OSError):
                    while True:
                        loop.call_soon_threadsafe(self._take, self._connection.recv())
            finally:
                loop.call_soon_threadsafe(closed.set)

        threading.Thread(target=receive, daemon=True).start()
        await closed.wait()

    def _take(self, message: Call | Cancellation) -> None:
        if isinstance(message, Call):
            self._calls[message.number] = asyncio.create_task(self._answer(message))
            return
        for number in message.numbers:
            if task := self._calls.pop(number, None):
                task.cancel()

    async def _answer(self, call: Call) -> None:
        value = await result_or_error(self._result_of(call))
        self._calls.pop(call.number, None)
        with suppress(OSError):
            self._connection.send(Result(call.number, value))

    async def _result_of(self, call: Call) -> Any:
        losses = 0
        while True:
            try:
                return await self._invoke(call.method, call.body)
            except RequestError as error:
                if error.status != 429:  # Only this client's own calls can have filled the queue.
                    raise
            except ConnectionError:
                losses += 1
                if losses > _MOST_LOSSES:
                    raise RequestError("The ingress keeps dying.", 503) from None
            await asyncio.sleep(_RETRY_SECONDS)
