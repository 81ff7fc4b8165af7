"""The routes of Messages."""

from fastapi import FastAPI, Request, Response

from serve_app.api.body_reader import BodyReader
from serve_app.api.gate import caller_of
from serve_app.api.http_output import json_response, respond
from serve_app.api.messages.bodies import neutral_request
from serve_app.api.messages.replies import MessagesReply
from serve_app.api.neutral.agent_requests import errors_naming
from serve_app.api.neutral.dispatcher import Dispatcher


def add_messages_routes(app: FastAPI, service: Dispatcher, bodies: BodyReader) -> None:
    @app.post("/v1/messages")
    async def create_message(request: Request) -> Response:
        async with bodies.read(request, neutral_request) as chat:
            with errors_naming({"response_format": "output_config.format"}):
                reply = MessagesReply(await service.chat(chat, caller_of(request)))
        return await respond(reply, chat.stream)

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        async with bodies.read(request, neutral_request) as chat:
            count = await service.count_tokens(chat, caller_of(request))
        return json_response({"input_tokens": count})
