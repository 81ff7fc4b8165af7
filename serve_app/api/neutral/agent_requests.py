"""Chats in the agents' dialects, Messages and Responses.

An agent sends the same fields to every model, and its whole history on every turn, so one refusal
would end its conversation for good. What it can do without is therefore left out, and named to the
client, where a chat completion would get a 400.
"""

# Pydantic copies mutable defaults, and ruff can't see that `Fields` is one of its models.
# ruff: noqa: RUF012

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import BeforeValidator

from contracts.errors import RequestError
from serve_app.api.fields import Json, checked
from serve_app.api.neutral.requests import ChatRequest, Count, GenerationRequest
from serve_app.api.unsupported import unsupported
from serve_app.images.marks import MARK
from serve_app.text.conversation import MAX_PARTS, Conversation
from serve_app.text.model_text import Text

_ONLY_IN_CHATS = "Use /v1/chat/completions"
# These fields of a chat's ask for more than these dialects' replies have room for.
REFUSED_TO_AGENTS = dict.fromkeys(
    ("echo", "logprobs", "max_completion_tokens", "prompt_logprobs", "top_logprobs"), _ONLY_IN_CHATS
)
# These of vLLM's fields mean the same in every dialect.
_PASSED_ON = {*GenerationRequest.model_fields, *Conversation.model_fields} - {"prompt_logprobs"}
_PASSED_ON -= {"messages", "tools", "tool_choice", "functions", "function_call"}
_MEDIA_LEFT_OUT = "media_in_tool_results"
_MEDIA_NOTE = "[An image or a file is left out here, because this model can't read it.]"


class AgentRequest(ChatRequest):
    max_tokens: Count | None = None  # With 0, a client fills the prefix cache.
    left_out: list[str] = []


def agent_request(body: Json, translated: Json) -> AgentRequest:
    """The fields that a dialect has `translated`, over those of the body that need none."""
    passed_on = {name: body[name] for name in _PASSED_ON.intersection(body)}
    given = {name: value for name, value in translated.items() if value is not None}
    request = checked(AgentRequest, passed_on | given)
    if request.n > 1:
        raise unsupported("n", _ONLY_IN_CHATS)
    return request


@contextmanager
def errors_naming(own_names: dict[str, str]) -> Iterator[None]:
    """An error that names a field of the neutral request gets the dialect's own name for it."""
    try:
        yield
    except RequestError as error:
        if error.param in own_names:
            error.message = error.message.replace(error.param, own_names[error.param], 1)
            error.param = own_names[error.param].partition(".")[0]
        raise


def leave_out_unusable(request: AgentRequest, text: Text, takes_images: bool) -> list[str]:
    """Take out what this model has no place for. Returns all that is left out."""
    for message in () if takes_images else request.messages:
        if message.role == "tool" and message.image_urls:
            message.content, message.image_urls = MARK.sub(_MEDIA_NOTE, message.content), {}
            request.left_out = sorted({*request.left_out, _MEDIA_LEFT_OUT})
    if request.thinking_token_budget >= 0 and text.vocabulary.thought_tokens is None:
        request.thinking_token_budget = -1
        request.left_out.append("thinking_token_budget")
    if request.verbosity not in (None, "medium") and "verbosity" not in text.template_text:
        request.verbosity = None
        request.left_out.append("verbosity")
    return request.left_out


def text_part(text: str) -> Json:
    return {"text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": url}


class History:
    """A chat's messages, built from a dialect's blocks or items in their order."""

    def __init__(self, messages: list[Json] | None = None) -> None:
        self.messages = messages or []
        self.left_out: set[str] = set()
        calls = (call for message in self.messages for call in message.get("tool_calls", ()))
        self._called = {call["id"]: call["function"]["name"] for call in calls}

    def say(self, role: str, parts: list[Json]) -> None:
        if role == "assistant":
            self._answer()["content"] += parts
        else:
            self.messages.append({"role": role, "content": parts})

    def think(self, text: str) -> None:
        if text:
            answer = self._answer()
            answer["reasoning"] = answer.get("reasoning", "") + text

    def call(self, call_id: str, name: str, arguments: Json | str) -> None:
        call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
        self._answer().setdefault("tool_calls", []).append(call)
        self._called[call_id] = name

    def result(self, call_id: str, parts: list[Json]) -> None:
        message: Json = {"role": "tool", "tool_call_id": call_id, "content": parts}
        if call_id in self._called:
            message["name"] = self._called[call_id]  # Some templates show it.
        self.messages.append(message)

    def in_place_of_media(self) -> Json:
        """What the model reads for a file that a tool has returned, unless it is an image."""
        self.left_out.add(_MEDIA_LEFT_OUT)
        return text_part(_MEDIA_NOTE)

    def _answer(self) -> Json:
        """The assistant's adjacent parts make one turn, as they did when the model wrote them."""
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": []})
        return self.messages[-1]


def at_most_parts(*keys: str) -> BeforeValidator:
    """A limit on the items of all the lists that lie under these keys, down to a result's parts."""

    def check(items: Any) -> Any:
        level, count = items if isinstance(items, list) else [], 0
        for _ in range(2):
            values = (item.get(key) for item in level if isinstance(item, dict) for key in keys)
            lists = [value for value in values if isinstance(value, list)]
            count += sum(map(len, lists))
            if count > MAX_PARTS:
                raise ValueError(f"it has at least {count} parts, and the limit is {MAX_PARTS}")
            level = [part for parts in lists for part in parts]
        return items

    return BeforeValidator(check)
