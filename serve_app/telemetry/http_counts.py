"""Counting HTTP responses by route, status and tenant."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable
from http import HTTPMethod

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serve_app.api.gate import tenant_of
from serve_app.metrics import HttpOutcome

_HUNG_UP = 499  # nginx's status for a client that left before it got one


class CountResponses:
    """No label is a client's own text, so their number is bounded."""

    def __init__(self, app: ASGIApp, counts: defaultdict[HttpOutcome, int]) -> None:
        self._app, self._counts = app, counts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        is_counted = False

        def count(status: int) -> None:
            nonlocal is_counted
            if not is_counted:
                route = scope["route"].path if "route" in scope else "none"
                method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
                self._counts[HttpOutcome(route, method, status, tenant_of(scope))] += 1
            is_counted = True

        def count_and_send(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                count(message["status"])
            return send(message)

        try:
            await self._app(scope, receive, count_and_send)
        except asyncio.CancelledError:
            count(_HUNG_UP)
            raise
        except Exception:
            count(500)
            raise
