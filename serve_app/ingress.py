"""The Serve deployment. One replica is one engine."""

import asyncio
import contextlib
import gc
import logging
import os
import sys
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor

from fastapi import FastAPI
from prometheus_client import Metric
from ray import serve

from actors.base import import_large, log
from actors.supervision.placement import decide_device
from actors.supervision.waiting import abandon
from contracts.errors import StartupError
from contracts.logs import LogFormatter, configure_logging
from contracts.requests import Vocabulary
from contracts.settings import Settings, parse_settings
from modeling.checkpoint.files import read_model_spec
from serve_app.api.neutral.service import Service
from serve_app.api.openai.bodies import ChatBody, CompletionBody, validated
from serve_app.api.openai.replies import ChatReply, CompletionReply
from serve_app.api.reply import Json
from serve_app.api.responses import background
from serve_app.api.responses.store import Job, Step
from serve_app.api.responses.store_actor import shared_store
from serve_app.api.routes import build_routes
from serve_app.fleet.engine_client import Engine
from serve_app.metrics import Scrape
from serve_app.ray_cluster import GC_THRESHOLD
from serve_app.text.model_text import Text

_SCRAPE_SECONDS = 2.0
# Serve holds back every request past this, /health too. The engine sets its own limit instead.
_UNLIMITED = 1_000_000


class Ingress:
    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        _configure_logging()
        settings = _with_local_key(decide_device(settings))
        # Importing transformers takes seconds, so the actors start meanwhile.
        loop, reader = asyncio.get_running_loop(), ThreadPoolExecutor(1)
        if not settings.trust_remote_code:  # such code may need torch
            reader.submit(_import_transformers_without_torch)
        model = loop.run_in_executor(reader, read_model_spec, settings)
        text = loop.run_in_executor(reader, Text, settings)
        vocabulary = asyncio.create_task(_vocabulary_of(text))
        context = serve.get_replica_context()
        self.engine = Engine(settings, model, vocabulary, context.replica_id.unique_id)
        starting = asyncio.create_task(self.engine.start())
        try:
            await asyncio.gather(model, vocabulary, starting)
        except StartupError:
            abandon(starting)
            await self.engine.stop()
            raise
        self._service = Service(self.engine, text.result())
        self._replicas = serve.get_deployment_handle(context.deployment, context.app_name)
        log.info(f"Requests need {'an' if settings.api_key else 'no'} API key.")
        gc.freeze()  # a full collection of transformers' objects would stall every stream
        gc.set_threshold(GC_THRESHOLD)

    async def __serve_build_asgi_app__(self) -> FastAPI:
        return build_routes(self._service, self._scrape, shared_store())

    async def check_health(self) -> None:
        """Serve calls this, and replaces the replica if it keeps raising."""
        self.engine.check_health()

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

    async def generate_in_background(self, job: Job) -> AsyncIterator[Step]:
        """For the store of responses."""
        async with contextlib.aclosing(background.generate(self._service, job)) as steps:
            async for step in steps:
                yield step

    async def drain(self) -> None:
        await self.engine.drain()

    async def needs_key(self) -> bool:
        return bool(self.engine.settings.api_key)

    async def own_metrics(self) -> tuple[str, list[Metric]]:
        engine = self.engine
        status, healthy = await engine.status(), engine.unavailable_reason() is None
        return engine.replica, engine.metrics.families(status, healthy, engine.settings)

    async def _scrape(self) -> Scrape:
        """Every replica's, whichever is scraped. If one is slow to answer, only this one's."""
        answers = []
        with contextlib.suppress(TimeoutError):
            everyone = self._replicas.broadcast("own_metrics")
            answers = await everyone.results_async(
                timeout_s=_SCRAPE_SECONDS, return_exceptions=True
            )
        found = dict(answer for answer in answers if isinstance(answer, tuple))
        if self.engine.replica not in found:
            _, found[self.engine.replica] = await self.own_metrics()
        return Scrape(found.values())

    async def __del__(self) -> None:
        if hasattr(self, "engine"):
            await self.engine.stop()


def _configure_logging() -> None:
    """Serve's lines from this process, such as the access log, take Stillup's format too."""
    configure_logging("Ingress")
    for handler in logging.getLogger("ray.serve").handlers:
        if isinstance(handler, logging.StreamHandler):  # Serve's own log file has another kind
            handler.setFormatter(LogFormatter("Ingress"))


def _with_local_key(settings: Settings) -> Settings:
    """A Serve config is read on any node, whose environment may not be the head's."""
    keys = settings.api_key or parse_settings({"model": settings.model}).api_key
    return settings.model_copy(update={"api_key": keys})


def _import_transformers_without_torch() -> None:
    """Configs and tokenizers need none, but transformers takes seconds to load it if it can."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    if sys.modules.setdefault("torch", None) is None:  # type: ignore[arg-type]
        try:
            import_large("transformers")
        finally:
            del sys.modules["torch"]


async def _vocabulary_of(text: asyncio.Future[Text]) -> Vocabulary:
    return (await text).vocabulary


def deployment(settings: Settings) -> serve.Application:
    on_head = {"node:__internal_head__": 0.001}  # so that streams outlive any other node
    return serve.deployment(
        serve.ingress()(Ingress),
        name="Stillup",
        ray_actor_options={"num_cpus": 0, "resources": on_head},
        max_ongoing_requests=_UNLIMITED,
        graceful_shutdown_timeout_s=settings.drain_timeout,
        graceful_shutdown_wait_loop_s=0.5,
        max_constructor_retry_count=1,
        logging_config={
            "enable_access_log": settings.uvicorn_log_level in ("trace", "debug", "info")
        },
    ).bind(settings)
