"""Middleware for Serve's HTTP proxy, which by itself leaves any request waiting for a replica.

Serve loads it through RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH. It isn't told which application a
path belongs to, so it says 503 only while no application has a replica that could answer.
"""

import asyncio
import re
from typing import Literal

from ray import serve
from ray.serve.schema import ServeStatus
from starlette.middleware import Middleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serve_app.deployment_names import is_engine

# "idle" is an application that has been scaled to zero replicas, which a request will wake.
Replicas = Literal["absent", "loading", "idle", "running"]

# A stream's request counts until its first token, and each full batch waits for a round trip. So a
# batch must hold as many requests as an engine runs at once by default, or it slows ordinary load.
BATCH_SIZE = 256
_PROBE_SECONDS = 2.0  # the longest that a frozen replica holds up a batch
_RECHECK_SECONDS = 0.25
_API_PATH = re.compile(
    r"(.*?)/(v1/((chat/)?completions|messages(/count_tokens)?|responses|embeddings)"
    r"|(de)?tokenize|(v[12]/)?(rerank|score))"
)


def middleware() -> list[Middleware]:
    return [Middleware(AdmitInBatches), Middleware(RefuseWhileLoading)]


class RefuseWhileLoading:
    """Says 503 to every request until the first replica runs, and to /health while another loads.

    Other requests wait for a later replica, so that a redeployment fails none of them.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._started = False
        self._asking: asyncio.Task[ServeStatus] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or "/-/" in scope["path"]:  # Serve's own routes
            await self._app(scope, receive, send)
            return
        if not self._started and await self._replicas() in ("absent", "loading"):
            await loading_response()(scope, receive, send)
            return
        self._started = True
        if scope["method"] == "GET" and scope["path"].endswith(("/health", "/ping")):
            await self._health(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _health(self, scope: Scope, receive: Receive, send: Send) -> None:
        response: asyncio.Queue[Message] = asyncio.Queue()
        forwarded = asyncio.ensure_future(self._app(scope, receive, response.put))
        while not await _done_within(forwarded, _RECHECK_SECONDS):
            if await self._replicas() == "loading":
                # Once this is sent, `receive` reports a disconnect, which ends the forwarded one.
                await loading_response()(scope, receive, send)
                await forwarded
                return
        while not response.empty():
            await send(response.get_nowait())

    async def _replicas(self) -> Replicas:
        """Ask Serve's controller. Requests that come at the same time share one call."""
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(asyncio.to_thread(serve.status))
        return replicas_in(await asyncio.shield(self._asking))


class AdmitInBatches:
    """Hands a burst of requests to the replica only as fast as it takes them.

    The way to a replica is first come, first served, and each request costs both ends some
    milliseconds. So a burst waits here, where /health can overtake it.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._queue = asyncio.Lock()  # which serves its waiters in order
        self._on_the_way: set[object] = set()  # requests that no replica is known to have taken

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = _API_PATH.fullmatch(scope["path"]) if scope["type"] == "http" else None
        if not route:
            await self._app(scope, receive, send)
            return
        request = object()
        async with self._queue:
            if len(self._on_the_way) >= BATCH_SIZE:
                await self._wait_for_replica(scope, prefix=route[1])
                self._on_the_way.clear()
            self._on_the_way.add(request)

        async def send_as_taken(message: Message) -> None:
            self._on_the_way.discard(request)
            await send(message)

        await self._app(scope, receive, send_as_taken)

    async def _wait_for_replica(self, scope: Scope, prefix: str) -> None:
        """A request's own answer may take minutes, but one to /health that follows it won't."""
        path = f"{prefix}/health"
        health = {"method": "GET", "path": path, "raw_path": path.encode(), "query_string": b""}
        incoming: asyncio.Queue[Message] = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": b""})
        probe = self._app({**scope, **health, "headers": []}, incoming.get, _discard)
        await _done_within(asyncio.ensure_future(probe), _PROBE_SECONDS)
        incoming.put_nowait({"type": "http.disconnect"})


def replicas_in(status: ServeStatus) -> Replicas:
    """The best that any application can offer. An ingress without an engine offers nothing."""
    states: set[str] = set()
    for application in status.applications.values():
        deployments = application.deployments
        for name in list(filter(is_engine, deployments)) or deployments:
            states.update(deployments[name].replica_states)
    if "RUNNING" in states:
        return "running"
    if "STARTING" in states:
        return "loading"
    deployed = any(application.status == "RUNNING" for application in status.applications.values())
    return "idle" if deployed else "absent"


async def _done_within(task: asyncio.Future[None], seconds: float) -> bool:
    done, _ = await asyncio.wait([task], timeout=seconds)
    return bool(done)


async def _discard(message: Message) -> None:
    """Only the arrival of a probe's answer matters."""


def loading_response() -> JSONResponse:
    # The routes' own error_response would bring the tokenizer's libraries into the proxy.
    message = "No replica has loaded the model yet."
    error = {"message": message, "type": "server_error", "param": None, "code": "model_loading"}
    return JSONResponse({"error": error}, 503, {"Retry-After": "1"})
