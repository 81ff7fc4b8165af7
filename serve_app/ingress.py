"""The ingress deployment: HTTP, text, and the open streams. It needs no GPU."""

import asyncio
import contextlib
import gc
from collections.abc import AsyncIterator

from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from actors.base import log
from contracts.settings import Settings, parse_settings
from serve_app.api.embeddings.bodies import EmbeddingBody, RerankBody, ScoreBody
from serve_app.api.embeddings.replies import Encodings
from serve_app.api.fields import checked
from serve_app.api.neutral.dispatcher import Dispatcher
from serve_app.api.openai.bodies import ChatBody, CompletionBody, validated
from serve_app.api.openai.replies import ChatReply, CompletionReply
from serve_app.api.python.generation import generate
from serve_app.api.python.outputs import RequestOutput
from serve_app.api.reply import Json
from serve_app.api.responses import background
from serve_app.api.responses.store import Job, Step
from serve_app.api.responses.store_actor import shared_store
from serve_app.api.routes import build_routes
from serve_app.fleet.adapter_updates import AdapterUpdates
from serve_app.fleet.fleet import Fleet
from serve_app.fleet.pace import DIRECT, THROUGH_PROXY, Pace
from serve_app.front_door.listener import Listener
from serve_app.monitor import Monitor
from serve_app.offline.bundles import Bundle, Results, results_of
from serve_app.ray_cluster import GC_THRESHOLD
from serve_app.replica_start import Replica, configure_replica_logging, model_file_reader
from serve_app.telemetry.http_counts import CountResponses
from serve_app.telemetry.request_log import RequestLog
from serve_app.text.model_text import Text


class Ingress(Replica):
    async def __init__(  # type: ignore[misc]
        self,
        engines: list[tuple[Settings, DeploymentHandle]],
        socket_source: str | None,
        may_autoscale: bool,
    ) -> None:
        configure_replica_logging("Ingress")
        self._settings = settings = _with_local_key(engines[0][0])
        follows_requests = settings.enable_log_requests or settings.otlp_traces_endpoint
        self._request_log = RequestLog(settings) if follows_requests else None
        reader = model_file_reader([model for model, _ in engines])

        def needs_handle(model: Settings) -> bool:
            """An engine's only tells Serve's autoscaler of its load."""
            return may_autoscale or model.runner == "pooling"

        models = {
            handle.deployment_name: (model, handle if needs_handle(model) else None)
            for model, handle in engines
        }
        pace = Pace(DIRECT if socket_source else THROUGH_PROXY / (settings.api_server_count or 1))

        def read_text(model: Settings) -> asyncio.Future[Text]:
            return asyncio.get_running_loop().run_in_executor(reader, Text, model)

        fleet = Fleet(models, read_text, pace, serve.get_replica_context().rank.rank)
        self._fleet, self._service = fleet, Dispatcher(fleet, self._request_log)
        self._encodings = Encodings(fleet.encoder)
        self._routes = build_routes(
            settings, self._service, Monitor(fleet), shared_store(), self._encodings
        )
        self._routes.add_middleware(CountResponses, counts=fleet.totals().responses)
        self._listener: Listener | None = None
        if socket_source:
            self._listener = Listener(self._routes, fleet, socket_source, settings)
        await fleet.start()
        log.info(f"Requests need {'an' if settings.needs_key else 'no'} API key.")
        gc.freeze()  # a full collection of transformers' objects would stall every stream
        gc.set_threshold(GC_THRESHOLD)

    async def __serve_build_asgi_app__(self) -> FastAPI:
        return self._routes

    async def check_health(self) -> None:
        """Serve calls this, and replaces the replica if it keeps raising."""
        self._fleet.check_health()

    # For Serve handles. Bodies and replies are those of the HTTP routes.

    async def chat(self, body: Json) -> Json:
        request = validated(ChatBody, body)
        return await ChatReply(await self._service.chat(request), request).whole()

    async def complete(self, body: Json) -> Json:
        request = validated(CompletionBody, body)
        return await CompletionReply(await self._service.complete(request), request).whole()

    async def stream_chat(self, body: Json) -> AsyncIterator[Json]:
        request = validated(ChatBody, body | {"stream": True})
        reply = ChatReply(await self._service.chat(request), request)
        async with contextlib.aclosing(reply.chunks()) as batches:
            async for chunks, _ in batches:
                for chunk in chunks:
                    yield chunk

    async def embed(self, body: Json) -> Json:
        return await self._encodings.embed(checked(EmbeddingBody, body))

    async def rerank(self, body: Json) -> Json:
        return await self._encodings.rerank(checked(RerankBody, body))

    async def score(self, body: Json) -> Json:
        return await self._encodings.score(checked(ScoreBody, body))

    async def generate_in_background(self, job: Job) -> AsyncIterator[Step]:
        """For the store of responses."""
        async with contextlib.aclosing(background.generate(self._service, job)) as steps:
            async for step in steps:
                yield step

    # For `stillup.LLM` and `stillup run-batch`.

    async def generate(self, body: Json) -> RequestOutput:
        return await generate(self._service, body)

    async def load_adapter(self, body: Json) -> None:
        await AdapterUpdates(self._fleet).load(body["lora_name"], body["lora_path"], None, True)

    async def answer_offline(self, bundle: Bundle) -> AsyncIterator[Results]:
        calls = [getattr(self, method)(body) for method, body in bundle]
        async with contextlib.aclosing(results_of(calls)) as stream:
            async for results in stream:
                yield results

    # For `stillup serve`.

    async def drain(self) -> None:
        await self._fleet.drain()

    async def has_served(self) -> bool:
        return self._fleet.has_served

    async def needs_key(self) -> bool:
        return self._settings.needs_key

    async def __del__(self) -> None:
        if hasattr(self, "_listener"):
            if self._listener:
                await self._listener.stop()
            await self._fleet.stop()
            if self._request_log:
                await asyncio.to_thread(self._request_log.close)


def _with_local_key(settings: Settings) -> Settings:
    """A Serve config is read on any node, whose environment may not be the head's."""
    local, names = parse_settings({"model": settings.model}), ("api_key", "tenant_keys")
    keys = {name: getattr(settings, name) or getattr(local, name) for name in names}
    return settings.model_copy(update=keys)
