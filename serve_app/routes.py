"""The HTTP routes."""

import asyncio
import time
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from contracts.errors import RequestError
from serve_app.bodies import ChatBody, CompletionBody, read_body
from serve_app.engine import Engine
from serve_app.generation import Generation, checked_prompt
from serve_app.replies import ChatReply, CompletionReply, error_response, json_response
from serve_app.text import Text


def build_routes(engine: Engine, text: Text) -> FastAPI:
    app = FastAPI(title="Stillup", openapi_url=None)
    created = int(time.time())

    def model_name(asked: str | None) -> str:
        if asked and asked not in engine.names:
            message = f"The model {asked[:200]} does not exist. This server has {engine.names[0]}."
            raise RequestError(message, 404, "model", "model_not_found")
        return asked or engine.names[0]

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        body = await read_body(request, CompletionBody)
        name, prompts = model_name(body.model), []
        for prompt in body.prompt:
            if isinstance(prompt, str):
                special = body.add_special_tokens and prompt != ""
                prompt = await asyncio.to_thread(text.encode, prompt, special)
            prompts.append(checked_prompt(prompt, engine, "prompt"))
        generation = Generation(engine, text, body, prompts, continues_prompt=True)
        return CompletionReply(generation, body, name)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        body = await read_body(request, ChatBody)
        name = model_name(body.model)
        prompt = checked_prompt(
            await asyncio.to_thread(_chat_tokens, body, text), engine, "messages"
        )
        generation = Generation(engine, text, body, [prompt], body.continue_final_message)
        return ChatReply(generation, body, name)

    @app.get("/v1/models")
    async def models() -> Response:
        common = {"object": "model", "created": created, "owned_by": "stillup"}
        common |= {"root": engine.settings.model, "max_model_len": engine.context}
        return json_response({"object": "list", "data": [{"id": n} | common for n in engine.names]})

    @app.get("/health")
    async def health() -> Response:
        if ailment := engine.ailment():
            raise RequestError(ailment, 503)
        return json_response({"state": engine.state})

    @app.get("/status")
    async def status() -> Response:
        return json_response(await engine.status())

    @app.exception_handler(RequestError)
    async def refuse(request: Request, error: RequestError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.url.path}"
        return error_response(RequestError(message, error.status_code))

    return app


def _chat_tokens(body: ChatBody, text: Text) -> list[int]:
    options: dict[str, Any] = body.chat_template_kwargs | {
        "add_generation_prompt": body.add_generation_prompt and not body.continue_final_message,
        "continue_final_message": body.continue_final_message,
    }
    rendered = text.render_chat([message.for_template() for message in body.messages], options)
    return text.encode(rendered, body.add_special_tokens)
