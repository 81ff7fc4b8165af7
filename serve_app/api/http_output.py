"""Replies and errors over HTTP."""

from contextlib import aclosing
from typing import Any

import orjson
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from contracts.errors import RequestError
from serve_app.api.messages import errors as messages_errors
from serve_app.api.openai import errors as openai_errors
from serve_app.api.reply import Reply

UNENFORCED_HEADER = "x-stillup-unenforced"
STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


def json_response(
    content: Any, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    return Response(orjson.dumps(content), status, headers, "application/json")


def error_response(error: RequestError, path: str) -> Response:
    """In the form that a client of that path expects."""
    dialect = messages_errors if "/v1/messages" in path else openai_errors
    headers = {"Retry-After": "1"} if error.status in (429, 503) else None
    return json_response(dialect.error_object(error), error.status, headers)


async def respond(reply: Reply, stream: bool) -> Response:
    if stream:
        return EventStream(reply)
    return json_response(await reply.whole(), headers=unenforced_header(reply.unenforced))


def unenforced_header(names: list[str]) -> dict[str, str]:
    return {UNENFORCED_HEADER: ", ".join(names)} if names else {}


class EventStream(Response):
    """Until the first token or keep-alive, no status is sent, and a failure is a plain error."""

    def __init__(self, reply: Reply) -> None:
        super().__init__()
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply, started = self._reply, False
        try:
            async with aclosing(reply.chunks()) as batches:
                async for chunks, last in batches:
                    if not started:
                        headers = Headers(STREAM_HEADERS | unenforced_header(reply.unenforced))
                        head = {"status": 200, "headers": headers.raw}
                        await send({"type": "http.response.start"} | head)
                        started = True
                    data = reply.encode(chunks, last) if chunks else reply.keep_alive()
                    await send({"type": "http.response.body", "body": data, "more_body": not last})
        except RequestError as error:
            if started:
                data = reply.encode(reply.failure(error), last=True)
                await send({"type": "http.response.body", "body": data})
            else:
                await error_response(error, scope["path"])(scope, receive, send)
