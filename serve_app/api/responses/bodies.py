"""The body of a request for a response, and the neutral request that it stands for."""

# Pydantic copies mutable defaults, and ruff can't see that `Fields` is one of its models.
# ruff: noqa: RUF012

import time
import uuid
from typing import Annotated, Any, Literal, NamedTuple

import orjson
from pydantic import Field

from contracts.errors import RequestError
from serve_app.api.fields import Fields, Json, at_most, checked, refuse_deep_nesting
from serve_app.api.neutral.agent_requests import (
    REFUSED_TO_AGENTS,
    AgentRequest,
    History,
    agent_request,
)
from serve_app.api.responses.items import Items, ToolsItem, add_items
from serve_app.api.responses.tools import Callee, Functions, Tools
from serve_app.api.unsupported import refuse_unsupported, unsupported
from serve_app.text.conversation import MAX_TOOLS, FunctionName, ReasoningEffort

REFUSED = REFUSED_TO_AGENTS | {
    "conversation": "Use previous_response_id, or send the whole conversation in input",
    "previous_input_messages": "Send the whole conversation in input",
    "prompt": "There are no stored prompts. Send instructions and input",
}
# A response repeats these fields of its request, or else has these values for them.
_REPEATED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "reasoning": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}


class NamedTool(Fields):
    type: Literal["function", "custom"]
    name: FunctionName
    namespace: str | None = None

    def for_chat(self) -> Json:
        return {"function": {"name": Callee(self.name, self.namespace).function_name}}


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[NamedTool], Field(fail_fast=True), at_most(MAX_TOOLS)]


class Reasoning(Fields):
    effort: ReasoningEffort | None = None
    context: str = "auto"
    mode: str = "standard"


class TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool = False


class TextOptions(Fields):
    format: TextFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class ResponsesBody(Fields):
    """The fields that need translating. Others, such as `temperature`, have their neutral names."""

    input: Items = []
    instructions: str = ""
    previous_response_id: Annotated[str, Field(max_length=256)] = ""
    tools: Tools = []
    tool_choice: Literal["none", "auto", "required"] | NamedTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    include: Annotated[list[str], at_most(64)] = []
    metadata: Annotated[dict[str, Any], at_most(64)] = {}
    store: bool = True
    background: bool = False
    truncation: Literal["auto", "disabled"] = "disabled"
    context_management: Any = None
    prompt_cache_options: dict[str, Any] = {}


class Earlier(NamedTuple):
    """What the store keeps of a response that a later one may follow, as JSON."""

    history: bytes  # the chat up to its answer, without its instructions, and its items of tools
    response: bytes


class Translated(NamedTuple):
    request: AgentRequest
    response: Json  # the fields that never change, but for `model`
    callees: dict[str, Callee]
    history: bytes  # empty, unless the response is to be stored

    @property
    def is_background(self) -> bool:
        return self.response["background"]


class _Output(Fields):
    output: Items


def parsed(fields: Any) -> tuple[ResponsesBody, Json]:
    if isinstance(fields, dict):
        refuse_unsupported(fields, REFUSED)
    body = checked(ResponsesBody, fields)
    if "message.output_text.logprobs" in body.include:
        raise unsupported("include.message.output_text.logprobs", REFUSED["logprobs"])
    if body.background and not body.store:
        raise RequestError("A background response must be stored.", param="store")
    return body, fields


def translated(body: ResponsesBody, fields: Json, earlier: Earlier | None) -> Translated:
    """It takes as long as the conversation is, so call it from a thread."""
    messages, tool_items = orjson.loads(earlier.history if earlier else b"[[], []]")
    history = History(messages)
    if earlier:
        add_items(history, checked(_Output, orjson.loads(earlier.response)).output)
    add_items(history, body.input)
    if not history.messages:
        raise RequestError("input is missing or empty.", param="input")
    for item in body.input:
        if isinstance(item, ToolsItem):
            tool_items.append(item.model_dump(by_alias=True, exclude_unset=True))
    # A client may send the same item on every turn.
    tool_items = list({orjson.dumps(item): item for item in tool_items}.values())
    added = [tool for item in tool_items for tool in checked(ToolsItem, item).tools]
    functions = Functions(body.tools + added)
    left_out = history.left_out | functions.left_out
    if body.context_management or body.truncation == "auto":
        left_out.add("context_management")
    if body.reasoning.context != "auto":
        left_out.add("reasoning_context")
    if body.reasoning.mode != "standard":
        left_out.add("reasoning_mode")
    if body.prompt_cache_options.get("prewarm"):
        left_out.add("prewarm")
    instructions = [{"role": "system", "content": body.instructions}] if body.instructions else []
    form = body.text.format
    neutral = {
        "messages": instructions + history.messages,
        "tools": functions.for_chat,
        "tool_choice": _tool_choice(body.tool_choice),
        "parallel_tool_calls": body.parallel_tool_calls,
        "max_tokens": body.max_output_tokens,
        "reasoning_effort": body.reasoning.effort,
        "response_format": form.model_dump(by_alias=True) if form else None,
        "verbosity": body.text.verbosity,
        "left_out": sorted(left_out),
    }
    request = agent_request(fields, neutral)

    response: Json = {"id": f"resp_{uuid.uuid4().hex}", "object": "response"}
    response |= {name: fields.get(name) for name in _REPEATED if fields.get(name) is not None}
    response = _REPEATED | response | {"created_at": int(time.time())}
    response |= {"background": body.background, "store": body.store}
    # An event will hold it two levels down.
    refuse_deep_nesting([[response]])
    kept = orjson.dumps([history.messages, tool_items]) if body.store else b""
    return Translated(request, response, functions.callees, kept)


def _tool_choice(choice: str | NamedTool | AllowedTools) -> Json | str:
    if isinstance(choice, AllowedTools):
        allowed = {"mode": choice.mode, "tools": [tool.for_chat() for tool in choice.tools]}
        return {"type": "allowed_tools", "allowed_tools": allowed}
    return choice.for_chat() if isinstance(choice, NamedTool) else choice
