"""The Serve deployment. One replica is one engine."""

import asyncio
import gc
from concurrent.futures import ThreadPoolExecutor

from fastapi import FastAPI
from ray import serve

from actors.child import abandon
from actors.placement import decide_device
from contracts.errors import StartupError
from contracts.settings import Settings
from modeling.files import read_model_spec
from serve_app.engine import Engine
from serve_app.routes import build_routes
from serve_app.text import Text

# Serve holds back every request past this, /health too. The engine sets its own limit instead.
_UNLIMITED = 1_000_000


class Ingress:
    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        settings = decide_device(settings)
        # Importing transformers takes seconds, so the actors start meanwhile.
        loop, reader = asyncio.get_running_loop(), ThreadPoolExecutor(1)
        model = loop.run_in_executor(reader, read_model_spec, settings)
        text = loop.run_in_executor(reader, Text, settings)
        self.engine = Engine(settings, model)
        starting = asyncio.create_task(self.engine.start())
        try:
            _, self.text, _ = await asyncio.gather(model, text, starting)
        except StartupError:
            abandon(starting)
            await self.engine.stop()
            raise
        gc.freeze()  # a full collection of transformers' objects would stall every stream

    async def __serve_build_asgi_app__(self) -> FastAPI:
        return build_routes(self.engine, self.text)

    async def drain(self) -> None:
        await self.engine.drain()

    async def __del__(self) -> None:
        if hasattr(self, "engine"):
            await self.engine.stop()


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
        logging_config={"enable_access_log": False},
    ).bind(settings)
