"""The body of a Messages request, and the neutral request that it stands for."""

# Pydantic copies mutable defaults, and ruff can't see that `Fields` is one of its models.
# ruff: noqa: RUF012

from typing import Annotated, Any, Literal

import orjson
from pydantic import BeforeValidator, Field

from contracts.errors import RequestError
from serve_app.api.fields import Fields, Json, at_most, checked
from serve_app.api.neutral.agent_requests import (
    REFUSED_TO_AGENTS,
    AgentRequest,
    History,
    agent_request,
    at_most_parts,
    image_part,
    text_part,
)
from serve_app.api.neutral.requests import Count, Stops
from serve_app.api.unsupported import refuse_unsupported
from serve_app.text.conversation import (
    MAX_MESSAGES,
    MAX_PARTS,
    MAX_TOOLS,
    FunctionName,
    ReasoningEffort,
)

_WHOLE_HISTORY = "Send the whole conversation in messages"
REFUSED = REFUSED_TO_AGENTS | {
    "compaction": _WHOLE_HISTORY,
    "container": "No code is run on the server",
    "mcp_servers": "Call them from the client, and offer their functions in tools",
    "resumption": _WHOLE_HISTORY,
    "thread": _WHOLE_HISTORY,
}
# Claude Code's first system block. It differs from request to request, so nothing after it would
# ever be found in the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header"


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Part(Fields):
    """A part of a tool's result."""

    type: str
    text: str = ""
    tool_name: str = ""  # of a tool_reference
    source: Any = None  # of an image, a document or a search_result
    content: Any = None  # of a search_result


def _source_url(source: Any) -> str | None:
    """None for an image that is not in the request or at a URL, such as an uploaded file."""
    match source:
        case {"type": "base64", "data": str(data)}:
            return f"data:;base64,{data}"
        case {"type": "url", "url": str(url)}:
            return url
    return None


def _required_url(source: Any) -> str:
    if (url := _source_url(source)) is None:
        raise ValueError("it must have the type base64 and data, or the type url and a url")
    return url


class ImageBlock(Fields):
    type: Literal["image"]
    url: Annotated[str, BeforeValidator(_required_url)] = Field(alias="source")


class TextBlock(Fields):
    type: Literal["text"]
    text: str


class ThinkingBlock(Fields):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Fields):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Any = {}  # A client sends back what was streamed, which may not be an object.

    @property
    def arguments(self) -> Json | str:
        return self.input if isinstance(self.input, dict) else orjson.dumps(self.input).decode()


class ToolResultBlock(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[Part], Field(fail_fast=True), BeforeValidator(_as_blocks)] = []
    is_error: bool = False
    status: str = "completed"


def _only_known(block: Any) -> Any:
    known = ("text", "image", "thinking", "redacted_thinking", "tool_use", "tool_result")
    if isinstance(block, dict) and block.get("type") not in known:
        raise ValueError(
            f"only text, images, thinking and tools are supported, not {block.get('type')!s:.50}"
        )
    return block


Block = Annotated[
    TextBlock | ImageBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock,
    Field(discriminator="type"),
    BeforeValidator(_only_known),
]


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Block], Field(fail_fast=True), BeforeValidator(_as_blocks)]
    # Only a system turn has these.
    clear_at: str = "never"
    output_config: Any = None


class Tool(Fields):
    type: str = "custom"  # Anthropic itself runs or describes the others.
    name: FunctionName | None = None  # A set of Anthropic's tools has none.
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[Any] = []
    strict: bool | None = None


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: FunctionName | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Count | None = None


class OutputFormat(Fields):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Fields):
    effort: ReasoningEffort | None = None
    format: OutputFormat | None = None
    task_budget: Any = None


class MessagesBody(Fields):
    """The fields that need translating. Others, such as `max_tokens`, have their neutral names."""

    messages: Annotated[
        list[Turn],
        Field(min_length=1, fail_fast=True),
        at_most_parts("content"),
        at_most(MAX_MESSAGES),
    ]
    system: Annotated[
        list[TextBlock], Field(fail_fast=True), BeforeValidator(_as_blocks), at_most(MAX_PARTS)
    ] = []
    tools: Annotated[list[Tool], Field(fail_fast=True), at_most(MAX_TOOLS)] = []
    tool_choice: ToolChoice = ToolChoice()
    stop_sequences: Stops = []
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the older place of output_config.format
    context_management: Any = None


def neutral_request(fields: Any) -> AgentRequest:
    if isinstance(fields, dict):
        refuse_unsupported(fields, REFUSED)
    body = checked(MessagesBody, fields)
    history = _history(body)
    tools = [tool for tool in body.tools if tool.type == "custom"]
    last = history.messages[-1] if history.messages else {}
    # A last turn of the assistant's is the beginning of its answer.
    is_begun = last.get("role") == "assistant" and "tool_calls" not in last
    translated: Json = {
        "messages": history.messages,
        "continue_final_message": is_begun or None,
        "tools": [{"function": _function(tool)} for tool in tools],
        "tool_choice": _tool_choice(body.tool_choice),
        "parallel_tool_calls": not body.tool_choice.disable_parallel_tool_use,
        "stop": body.stop_sequences or None,
        "reasoning_effort": body.output_config.effort,
        "left_out": sorted(history.left_out.union(_left_out(body))),
    }
    if form := body.output_config.format or body.output_format:
        translated["response_format"] = {"type": "json_schema", "schema": form.json_schema}
    if body.thinking and body.thinking.type == "disabled":
        translated["reasoning_effort"] = "none"
    elif body.thinking:
        translated["thinking_token_budget"] = body.thinking.budget_tokens
    request = agent_request(fields, translated)
    if body.thinking and body.thinking.type != "disabled":
        # Most templates have a switch, under one of these two names.
        switches = {"enable_thinking": True, "thinking": True}
        request.chat_template_kwargs = switches | request.chat_template_kwargs
    return request


def _left_out(body: MessagesBody) -> list[str]:
    clears = any(turn.clear_at != "never" for turn in body.messages)
    asked = {
        "context_management": body.context_management or clears,
        "hosted_tools": any(tool.type != "custom" for tool in body.tools),
        "task_budget": body.output_config.task_budget,
        "thinking_between_tools": body.thinking and body.thinking.type == "between_tools",
        "turn_effort": any(turn.output_config for turn in body.messages),
    }
    return [name for name, is_asked in asked.items() if is_asked]


def _history(body: MessagesBody) -> History:
    history = History()
    system = [block.text for block in body.system]
    if system and system[0].startswith(_BILLING_HEADER):
        system[0] = system[0].partition("\n")[2]
    if text := "\n".join(filter(None, system)):
        history.say("system", [text_part(text)])
    for number, turn in enumerate(body.messages):
        parts = []
        for block in turn.content:
            if isinstance(block, TextBlock):
                parts.append(text_part(block.text))
            elif isinstance(block, ImageBlock) and turn.role != "assistant":
                parts.append(image_part(block.url))
            elif isinstance(block, ToolResultBlock) and turn.role == "user":
                history.result(block.tool_use_id, _result_parts(block, history))
            elif isinstance(block, ThinkingBlock) and turn.role == "assistant":
                history.think(block.thinking)
            elif isinstance(block, ToolUseBlock) and turn.role == "assistant":
                history.call(block.id, block.name, block.arguments)
            else:
                message = f"messages.{number}: a {turn.role} turn can't have a {block.type} block."
                raise RequestError(message, param="messages")
        if turn is body.messages[-1] and turn.role == "assistant":
            parts = [part for part in parts if part["text"]]  # An empty one begins no answer.
        if parts or (turn.role == "user" and not turn.content):
            history.say(turn.role, parts)
    return history


def _result_parts(result: ToolResultBlock, history: History) -> list[Json]:
    parts = []
    for part in result.content:
        if part.type in ("text", "tool_reference"):
            parts.append(text_part(part.text or part.tool_name))
        elif part.type == "image" and (url := _source_url(part.source)):
            parts.append(image_part(url))
        elif text := _text_inside(part):
            parts.append(text_part(text))
        else:
            parts.append(history.in_place_of_media())
    if result.is_error or result.status == "failed":
        # Templates have no mark for a call that failed.
        first = parts.pop(0)["text"] if parts and "text" in parts[0] else ""
        parts.insert(0, text_part(f"Error: {first}"))
    return parts


def _text_inside(part: Part) -> str | None:
    match part.type, part.source, part.content:
        case "document", {"type": "text", "data": str(text)}, _:
            return text
        case "search_result", str(source), list(blocks):
            texts = [block.get("text") for block in blocks if isinstance(block, dict)]
            return "\n".join([source, *(text for text in texts if isinstance(text, str))])
    return None


def _function(tool: Tool) -> Json:
    if tool.name is None:
        raise RequestError("tools: each needs a name.", param="tools")
    described = {"name": tool.name, "description": _description(tool)}
    return described | {"parameters": tool.input_schema, "strict": tool.strict}


def _description(tool: Tool) -> str | None:
    """Templates have no other place for a tool's examples."""
    if not tool.input_examples:
        return tool.description
    examples = f"Examples of its input: {orjson.dumps(tool.input_examples).decode()}"
    return f"{tool.description}\n\n{examples}" if tool.description else examples


def _tool_choice(choice: ToolChoice) -> Json | str:
    if choice.type != "tool":
        return "required" if choice.type == "any" else choice.type
    if choice.name is None:
        raise RequestError("tool_choice needs the name of its tool.", param="tool_choice")
    return {"function": {"name": choice.name}}
