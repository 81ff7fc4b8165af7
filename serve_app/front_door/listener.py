"""An ingress's own HTTP server. It does for the routes what Serve's proxy otherwise does."""

import asyncio
import logging
import socket
from collections.abc import Callable
from urllib.parse import quote

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from actors.base import log
from actors.supervision.waiting import start_watched
from contracts.settings import Settings
from serve_app.fleet.fleet import Fleet
from serve_app.front_door import tls
from serve_app.front_door.shared_socket import BACKLOG, fetch
from serve_app.proxy import loading_response

_KEEP_ALIVE_SECONDS = 90  # as Serve's
_LAST_WRITES_SECONDS = 5  # Streams have ended by then, and a client that doesn't read is cut off.


class Listener:
    def __init__(self, app: ASGIApp, fleet: Fleet, socket_source: str, settings: Settings) -> None:
        logger = logging.getLogger("uvicorn.error")
        logger.handlers, logger.propagate = log.handlers, False
        logger.setLevel(logging.ERROR)
        logger.addFilter(_is_more_than_an_idle_connection)
        door = FrontDoor(app, lambda: fleet.has_served)
        config = uvicorn.Config(
            _with_access_log(door) if settings.logs_each_request else door,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            backlog=BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_LAST_WRITES_SECONDS,
            **tls.uvicorn_options(settings),
        )
        self._server = uvicorn.Server(config)
        self._waiting = start_watched(fleet.until_fit_to_listen(), fleet.on_crash)
        self._serving = start_watched(self._serve(fetch(socket_source)), fleet.on_crash)

    async def _serve(self, shared: socket.socket) -> None:
        await asyncio.wait([self._waiting])
        await self._server.serve([shared])

    async def stop(self) -> None:
        self._waiting.cancel()
        self._server.should_exit = True
        await asyncio.wait([self._serving])


def _is_more_than_an_idle_connection(record: logging.LogRecord) -> bool:
    """An idle client doesn't answer TLS's farewell, and uvicorn reports that as a failed stop."""
    return not record.getMessage().startswith("Cancel 0 running")


def _with_access_log(app: ASGIApp) -> ASGIApp:
    """Serve turns off uvicorn's own for the whole process, once the ingress has started."""

    async def logged(scope: Scope, receive: Receive, send: Send) -> None:
        async def log_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                client, _ = scope["client"] or ("", 0)
                log.info(f"{client} {scope['method']} {quote(scope['path'])} {message['status']}")
            await send(message)

        await app(scope, receive, log_and_send)

    return logged


class FrontDoor:
    """Says 503 until the first engine serves, and cancels a request whose client hangs up."""

    def __init__(self, app: ASGIApp, has_served: Callable[[], bool]) -> None:
        self._app, self._has_served = app, has_served

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._has_served():
            await loading_response()(scope, receive, send)
            return
        exchange = _Exchange(receive, send)
        try:
            await self._app(scope, exchange.receive, exchange.send)
        except asyncio.CancelledError:
            if not exchange.has_hung_up:
                raise
        finally:
            exchange.stop_watching()


class _Exchange:
    """uvicorn tells of a disconnect only to a reader, and a route stops reading after the body."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        self._handler = asyncio.current_task()
        self._watching: asyncio.Task[None] | None = None
        self.has_hung_up = False

    async def receive(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.request" and not message.get("more_body"):
            self._watching = asyncio.create_task(self._watch())
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.body" and not message.get("more_body"):
            self.stop_watching()  # The end of the response reads as a disconnect too.
        await self._send(message)

    def stop_watching(self) -> None:
        if self._watching:
            self._watching.cancel()

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self.has_hung_up = True
        assert self._handler
        self._handler.cancel()
