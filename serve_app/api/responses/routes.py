"""The routes of Responses."""

import asyncio
from contextlib import suppress
from typing import Annotated

import orjson
from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import Field

from contracts.errors import RequestError
from serve_app.api.body_reader import BodyReader
from serve_app.api.fields import Fields, Json, checked
from serve_app.api.gate import caller_of, owner_of
from serve_app.api.http_output import STREAM_HEADERS, json_response, respond, unenforced_header
from serve_app.api.neutral.agent_requests import errors_naming
from serve_app.api.neutral.dispatcher import Dispatcher
from serve_app.api.neutral.service import Prepared
from serve_app.api.responses.background import follow, job_for
from serve_app.api.responses.bodies import Earlier, Translated, parsed, translated
from serve_app.api.responses.events import ResponseWriter
from serve_app.api.responses.replies import ResponsesReply
from serve_app.api.responses.store import ResponseStore

_OWN_NAMES = {
    "messages": "input",
    "response_format": "text.format",
    "max_tokens": "max_output_tokens",
}


class _Retrieval(Fields):
    stream: bool = False
    starting_after: Annotated[int, Field(ge=-1, lt=2**31)] = -1


def add_responses_routes(
    app: FastAPI, service: Dispatcher, bodies: BodyReader, store: ResponseStore
) -> None:
    async def prepare(request: Request) -> tuple[Translated, Prepared]:
        async with bodies.read(request, parsed) as (body, fields):
            earlier = None
            if body.previous_response_id:
                earlier = await store.earlier(owner_of(request), body.previous_response_id)
            with errors_naming(_OWN_NAMES):
                asked = await asyncio.to_thread(translated, body, fields, earlier)
                return asked, await service.chat(asked.request, caller_of(request))

    @app.post("/v1/responses")
    async def create_response(request: Request) -> Response:
        owner, (asked, prepared) = owner_of(request), await prepare(request)
        writer = ResponseWriter(asked.response | {"model": prepared.model}, asked.callees)

        async def save(response: Json) -> None:
            # The answer is worth having even if the store is out of order.
            with suppress(RequestError):
                await store.save(owner, writer.id, Earlier(asked.history, orjson.dumps(response)))

        if not asked.is_background:
            reply = ResponsesReply(prepared, writer, save if asked.history else None)
            return await respond(reply, asked.request.stream)

        job = job_for(asked.request, prepared, writer.id)
        response = await store.start(owner, writer, asked.history, job)
        headers = unenforced_header(prepared.unenforced)
        if asked.request.stream:
            events = await follow(store, owner, writer.id, 0)
            return StreamingResponse(events, headers=STREAM_HEADERS | headers)
        return json_response(orjson.Fragment(response), headers=headers)

    @app.get("/v1/responses/{response_id}")
    async def retrieve_response(request: Request, response_id: str) -> Response:
        owner, query = owner_of(request), checked(_Retrieval, dict(request.query_params))
        if query.stream:
            events = await follow(store, owner, response_id, query.starting_after + 1)
            return StreamingResponse(events, headers=STREAM_HEADERS)
        return json_response(orjson.Fragment(await store.response(owner, response_id)))

    @app.post("/v1/responses/{response_id}/cancel")
    async def cancel_response(request: Request, response_id: str) -> Response:
        return json_response(orjson.Fragment(await store.cancel(owner_of(request), response_id)))

    @app.delete("/v1/responses/{response_id}")
    async def delete_response(request: Request, response_id: str) -> Response:
        await store.delete(owner_of(request), response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})
