"""The Serve deployment. One replica is one engine."""

import asyncio
import gc

from fastapi import FastAPI
from ray import serve

from actors.placement import decide_device
from contracts.settings import Settings
from modeling.files import read_model_spec
from modeling.sharding import check_parallelism
from serve_app.engine import Engine
from serve_app.routes import build_routes
from serve_app.text import Text

# Serve holds back every request past this, /health too. The engine sets its own limit instead.
_UNLIMITED = 1_000_000


class Ingress:
    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        settings = decide_device(settings)
        model = await asyncio.to_thread(read_model_spec, settings)
        check_parallelism(model, settings.tensor_parallel_size, settings.pipeline_parallel_size)
        self.text = await asyncio.to_thread(Text, settings)
        self.engine = Engine(settings, model)
        await self.engine.start()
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
