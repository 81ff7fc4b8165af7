"""OpenAI's wire formats: whole answers, streamed chunks and errors."""

import time
import uuid
from abc import ABC, abstractmethod
from typing import Any

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from contracts.errors import RequestError
from serve_app.bodies import GenerationBody
from serve_app.generation import Delta, Generation

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def json_response(
    content: Any, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    return Response(orjson.dumps(content), status, headers, "application/json")


def error_response(error: RequestError) -> Response:
    headers = {"Retry-After": "1"} if error.status in (429, 503) else None
    return json_response(_error_object(error), error.status, headers)


def _error_object(error: RequestError) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    fields = {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    return {"error": fields}


def _event(content: dict[str, Any]) -> bytes:
    return b"data: " + orjson.dumps(content) + b"\n\n"


class Reply(Response, ABC):
    """Runs a generation as it is sent, so that a client's leaving cancels it."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, generation: Generation, body: GenerationBody, model: str) -> None:
        super().__init__()
        self._generation, self._body = generation, body
        identifier = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._envelope = {"id": identifier, "created": int(time.time()), "model": model}

    @abstractmethod
    def content(self, delta: Delta, streamed: bool) -> dict[str, Any]: ...

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._generation as generation:
                if self._body.stream:
                    # The status isn't sent before the first token, so it can still be an error.
                    await self._stream(await generation.read(), send)
                    return
                response = json_response(await self._whole())
        except RequestError as error:
            response = error_response(error)
        await response(scope, receive, send)

    async def _whole(self) -> dict[str, Any]:
        totals: dict[int, Delta] = {}
        while not self._generation.done:
            for delta in await self._generation.read():
                if (total := totals.setdefault(delta.index, delta)) is not delta:
                    total.text += delta.text
                    total.tokens += delta.tokens
                    total.finish_reason = delta.finish_reason
        choices = [self._choice(totals[index], streamed=False) for index in sorted(totals)]
        usage = self._generation.usage()
        return self._envelope | {"object": self.whole_object, "choices": choices, "usage": usage}

    async def _stream(self, deltas: list[Delta], send: Send) -> None:
        generation, options = self._generation, self._body.stream_options
        envelope = self._envelope | {"object": self.chunk_object}

        def events(deltas: list[Delta]) -> bytes:
            extra = {"usage": generation.usage()} if options.continuous_usage_stats else {}
            return b"".join(
                _event(envelope | {"choices": [self._choice(delta, streamed=True)]} | extra)
                for delta in deltas
                if delta.text or delta.finish_reason or delta.first or self._body.return_token_ids
            )

        await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
        try:
            while not generation.done:
                if data := events(deltas):
                    await send({"type": "http.response.body", "body": data, "more_body": True})
                deltas = await generation.read()
            data = events(deltas)
            if options.include_usage:
                data += _event(envelope | {"choices": [], "usage": generation.usage()})
        except RequestError as error:
            data = _event(_error_object(error))
        await send({"type": "http.response.body", "body": data + b"data: [DONE]\n\n"})

    def _choice(self, delta: Delta, streamed: bool) -> dict[str, Any]:
        choice = {"index": delta.index, **self.content(delta, streamed)}
        choice |= {"logprobs": None, "finish_reason": delta.finish_reason}
        return choice | {"token_ids": delta.tokens} if self._body.return_token_ids else choice


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def content(self, delta: Delta, streamed: bool) -> dict[str, Any]:
        return {"text": delta.text}


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def content(self, delta: Delta, streamed: bool) -> dict[str, Any]:
        role = {"role": "assistant"} if delta.first else {}
        return {"delta" if streamed else "message": role | {"content": delta.text}}
