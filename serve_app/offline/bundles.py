"""Calls go from the host to an ingress in bundles, and their results come back as they are ready.

A Serve call takes each of the two processes about 2 ms, which is more than the rest of a short
prompt's handling, and all calls pass through the one host.
"""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from typing import Any

from contracts.errors import RequestError

_GATHERING_SECONDS = 0.005
_MOST_CALLS = 32  # so that a burst is spread over the ingresses

Bundle = list[tuple[str, dict[str, Any]]]  # each call's method and body
Results = dict[int, Any]  # by a call's index in its bundle; a failure is a `RequestError`

log = logging.getLogger("stillup")


class Bundler:
    """The host's side."""

    def __init__(self, send: Callable[[Bundle], AsyncGenerator[Results, None]]) -> None:
        self._send = send
        self._bundle: Bundle = []
        self._replies: list[asyncio.Future[Any]] = []
        self._timer: asyncio.TimerHandle | None = None

    async def invoke(self, method: str, body: dict[str, Any]) -> Any:
        """Raises the call's own `RequestError`, or the error that ended its bundle."""
        loop = asyncio.get_running_loop()
        reply = loop.create_future()
        self._bundle.append((method, body))
        self._replies.append(reply)
        if len(self._bundle) == _MOST_CALLS:
            self._flush()
        elif self._timer is None:
            self._timer = loop.call_later(_GATHERING_SECONDS, self._flush)
        if isinstance(result := await reply, Exception):
            raise result
        return result

    def _flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        bundle, replies = self._bundle, self._replies
        self._bundle, self._replies, self._timer = [], [], None
        sending = asyncio.create_task(self._deliver(bundle, replies))

        def stop_if_unwanted(_: object) -> None:
            is_awaited = not all(reply.done() for reply in replies)
            if not is_awaited and any(reply.cancelled() for reply in replies):
                sending.cancel()

        for reply in replies:
            reply.add_done_callback(stop_if_unwanted)

    async def _deliver(self, bundle: Bundle, replies: Sequence[asyncio.Future[Any]]) -> None:
        try:
            async with aclosing(self._send(bundle)) as stream:
                async for results in stream:
                    for index, result in results.items():
                        if not replies[index].done():
                            replies[index].set_result(result)
        except Exception as error:
            for reply in replies:
                if not reply.done():
                    reply.set_result(error)


async def results_of(calls: Sequence[Awaitable[Any]]) -> AsyncGenerator[Results, None]:
    """The ingress's side. Closing it stops the calls that are left."""
    indexes = {
        asyncio.create_task(result_or_error(call)): index for index, call in enumerate(calls)
    }
    try:
        while indexes:
            done, _ = await asyncio.wait(indexes, return_when=asyncio.FIRST_COMPLETED)
            yield {indexes.pop(task): task.result() for task in done}
    finally:
        for task in indexes:
            task.cancel()


async def result_or_error(call: Awaitable[Any]) -> Any:
    """An error that was raised would end a bundle's other calls, or leave its client waiting."""
    try:
        return await call
    except RequestError as error:
        return error
    except Exception as error:
        log.exception("A request failed.")
        return RequestError(f"The server failed: {error!r}", 500)
