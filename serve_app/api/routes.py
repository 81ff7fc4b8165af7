"""The HTTP routes."""

import asyncio
from functools import partial
from importlib import metadata, resources
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from contracts.errors import RequestError
from contracts.settings import Settings
from serve_app.api.adapter_routes import add_adapter_routes
from serve_app.api.body_reader import BodyReader
from serve_app.api.embeddings.replies import Encodings
from serve_app.api.embeddings.routes import add_embeddings_routes
from serve_app.api.gate import Gate, caller_of
from serve_app.api.http_output import (
    UNENFORCED_HEADER,
    error_response,
    json_response,
    respond,
)
from serve_app.api.messages.routes import add_messages_routes
from serve_app.api.neutral.dispatcher import Dispatcher
from serve_app.api.openai.bodies import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeText,
    validated,
    validated_for_tokenizing,
)
from serve_app.api.openai.replies import ChatReply, CompletionReply
from serve_app.api.responses.routes import add_responses_routes
from serve_app.api.responses.store import ResponseStore
from serve_app.fleet.adapter_updates import AdapterUpdates
from serve_app.monitor import Monitor

_PAGE_POLICY = "default-src 'none'; connect-src 'self'; img-src data:; "
_PAGE_POLICY += "script-src 'unsafe-inline'; style-src 'unsafe-inline'"


def build_routes(
    settings: Settings,
    service: Dispatcher,
    monitor: Monitor,
    store: ResponseStore,
    encodings: Encodings,
) -> FastAPI:
    app = FastAPI(title="Stillup", openapi_url=None)
    app.add_middleware(Gate, settings=settings)
    everything = {"allow_methods": ["*"], "allow_headers": ["*"]}
    everything["expose_headers"] = [UNENFORCED_HEADER]
    app.add_middleware(CORSMiddleware, allow_origins=settings.allowed_origins, **everything)  # type: ignore[arg-type]
    page = resources.files(__package__).joinpath("status.html").read_bytes()
    bodies = BodyReader(int(settings.max_body_mib * 2**20))

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        async with bodies.read(request, partial(validated, CompletionBody)) as body:
            reply = CompletionReply(await service.complete(body, caller_of(request)), body)
        return await respond(reply, body.stream)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        async with bodies.read(request, partial(validated, ChatBody)) as body:
            reply = ChatReply(await service.chat(body, caller_of(request)), body)
        return await respond(reply, body.stream)

    add_messages_routes(app, service, bodies)
    add_responses_routes(app, service, bodies, store)
    add_adapter_routes(app, AdapterUpdates(service.fleet), bodies)
    add_embeddings_routes(app, encodings, bodies)

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        async with bodies.read(request, validated_for_tokenizing) as body:
            prompt = body.prompt if isinstance(body, TokenizeText) else body
            model = await service.for_model(body.model)
            tokens = await model.tokenize(
                prompt, body.add_special_tokens, caller_of(request).salt()
            )
        reply: dict[str, Any] = {"tokens": tokens, "count": len(tokens)}
        if body.return_token_strs:
            name_of = model.text.codec.id_to_token
            reply["token_strs"] = await asyncio.to_thread(lambda: [name_of(t) for t in tokens])
        return json_response(reply | {"max_model_len": model.engine.context})

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        async with bodies.read(request, partial(validated, DetokenizeBody)) as body:
            model = await service.for_model(body.model)
            return json_response({"prompt": await model.prompts.decode(body.tokens, "tokens")})

    @app.get("/tokenizer_info")
    async def tokenizer_info(model: str | None = None) -> Response:
        return json_response((await service.for_model(model)).text.describe())

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": monitor.cards()})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(monitor.card(name))

    @app.get("/health")
    @app.api_route("/ping", methods=["GET", "POST"])  # SageMaker's name for it
    async def health() -> Response:
        if reason := monitor.unavailable_reason():
            raise RequestError(reason, 503)
        return json_response({"state": monitor.state})

    @app.get("/load")
    async def load() -> Response:
        return json_response({"server_load": monitor.open_requests})

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": metadata.version("stillup")})

    @app.get("/status")
    async def status() -> Response:
        return json_response(await monitor.status())

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response((await monitor.scrape()).text(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/")
    async def status_page() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": _PAGE_POLICY})

    @app.exception_handler(RequestError)
    async def refuse(request: Request, error: RequestError) -> Response:
        return error_response(error, request.scope["path"])

    @app.exception_handler(ClientDisconnect)
    async def hung_up(request: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=499)  # for the access log, in place of a traceback

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.url.path}"
        return error_response(RequestError(message, error.status_code), request.scope["path"])

    return app
