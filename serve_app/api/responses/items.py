"""The items of a response's input, and the chat that they make."""

# Pydantic copies mutable defaults, and ruff can't see that `Fields` is one of its models.
# ruff: noqa: RUF012

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from contracts.errors import RequestError
from serve_app.api.fields import Fields, Json, at_most
from serve_app.api.neutral.agent_requests import History, at_most_parts, image_part, text_part
from serve_app.api.responses.tools import Callee, Tools, arguments_for
from serve_app.text.conversation import MAX_MESSAGES

_TEXT_PARTS = ("input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text")
_ITEM_TYPES = (
    *("message", "reasoning", "function_call", "custom_tool_call"),
    *("function_call_output", "custom_tool_call_output", "additional_tools"),
)


class Part(Fields):
    type: str = "text"
    text: str = ""
    refusal: str = ""
    image_url: str = ""

    def for_chat(self) -> Json | None:
        """None for what no model can read, such as an uploaded file."""
        if self.type in _TEXT_PARTS:
            return text_part(self.text or self.refusal)
        return image_part(self.image_url) if self.type == "input_image" and self.image_url else None


def _as_parts(content: Any) -> Any:
    return [{"text": content}] if isinstance(content, str) else content


Parts = Annotated[list[Part], Field(fail_fast=True), BeforeValidator(_as_parts)]


class MessageItem(Fields):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts


class ReasoningItem(Fields):
    type: Literal["reasoning"]
    content: Parts = []
    summary: Parts = []


class CallItem(Fields):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""
    input: str = ""


class OutputItem(Fields):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: Parts


class ToolsItem(Fields):
    type: Literal["additional_tools"]
    tools: Tools


def _with_known_type(item: Any) -> Any:
    if not isinstance(item, dict):
        return item
    kind = item.get("type") or "message"
    if kind not in _ITEM_TYPES:
        raise ValueError(f"items of type {kind!s:.50} are not supported")
    return item | {"type": kind}


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


Item = MessageItem | ReasoningItem | CallItem | OutputItem | ToolsItem
Items = Annotated[
    list[Annotated[Item, Field(discriminator="type"), BeforeValidator(_with_known_type)]],
    Field(fail_fast=True),
    BeforeValidator(_as_items),
    at_most_parts("content", "summary", "output", "tools"),
    at_most(MAX_MESSAGES),
]


def add_items(history: History, items: list[Item]) -> None:
    for item in items:
        if isinstance(item, MessageItem):
            history.say(item.role, [_readable(part) for part in item.content])
        elif isinstance(item, ReasoningItem):
            history.think("\n".join(part.text for part in item.content or item.summary))
        elif isinstance(item, CallItem):
            is_custom = item.type == "custom_tool_call"
            arguments = arguments_for(item.input) if is_custom else item.arguments
            history.call(item.call_id, Callee(item.name, item.namespace).function_name, arguments)
        elif isinstance(item, OutputItem):
            parts = [part.for_chat() or history.in_place_of_media() for part in item.output]
            history.result(item.call_id, parts)


def _readable(part: Part) -> Json:
    if (converted := part.for_chat()) is None:
        known = "text parts, and input_image with an image_url,"
        raise RequestError(f"input: only {known} are supported, not {part.type:.50}", param="input")
    return converted
