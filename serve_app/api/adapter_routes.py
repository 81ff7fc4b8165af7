"""vLLM's routes that load and unload adapters while the server runs."""

from functools import partial
from typing import Annotated

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field

from serve_app.api.body_reader import BodyReader
from serve_app.api.fields import Fields, checked
from serve_app.fleet.adapter_updates import AdapterUpdates


class UnloadBody(Fields):
    lora_name: Annotated[str, Field(min_length=1, max_length=256)]


class LoadBody(UnloadBody):
    lora_path: Annotated[str, Field(min_length=1, max_length=1024, pattern=r"^[^\x00]*$")]
    load_inplace: bool = False
    base_model_name: str | None = None


def add_adapter_routes(app: FastAPI, updates: AdapterUpdates, bodies: BodyReader) -> None:
    @app.post("/v1/load_lora_adapter")
    async def load(request: Request) -> Response:
        async with bodies.read(request, partial(checked, LoadBody)) as body:
            arguments = body.lora_name, body.lora_path, body.base_model_name, body.load_inplace
        await updates.load(*arguments)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    @app.post("/v1/unload_lora_adapter")
    async def unload(request: Request) -> Response:
        async with bodies.read(request, partial(checked, UnloadBody)) as body:
            name = body.lora_name
        await updates.unload(name)
        return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")
