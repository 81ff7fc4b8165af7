"""A chat's messages and tools, with the many ways to write them brought to one."""

# Pydantic copies mutable defaults, and ruff can't see that `Fields` is one of its models.
# ruff: noqa: RUF012

from contextlib import suppress
from typing import Annotated, Any, Literal, Self

import pydantic_core
from pydantic import AliasChoices, ConfigDict, Field, field_validator, model_validator

from contracts.errors import RequestError
from serve_app.api.fields import Fields, at_most, refuse_deep_nesting
from serve_app.images.marks import Mark, new_mark
from serve_app.text.json_text import parse_json

MAX_MESSAGES = 2**15
MAX_PARTS = 2**16  # content parts and tool calls, in all of a chat's messages together
MAX_TOOLS = 1024

FunctionName = Annotated[str, Field(min_length=1, max_length=256)]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Function(Fields):
    model_config = ConfigDict(extra="allow")

    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = Field(
        default=None,
        validation_alias=AliasChoices("parameters", "input_schema", "inputSchema", "schema"),
    )
    strict: bool | None = None


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function

    @model_validator(mode="before")
    @classmethod
    def _move_schema_into_function(cls, tool: Any) -> Any:
        if not (isinstance(tool, dict) and isinstance(tool.get("function"), dict)):
            return tool
        misplaced = {name: tool[name] for name in ("parameters", "strict") if name in tool}
        return tool | {"function": misplaced | tool["function"]}


Tools = Annotated[list[Tool], Field(fail_fast=True), at_most(MAX_TOOLS)]


class AllowedTools(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: Tools


class AllowedToolsChoice(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class CalledFunction(Fields):
    name: str
    arguments: dict[str, Any] = {}

    @field_validator("arguments", mode="before")
    @classmethod
    def _parse(cls, text: Any) -> Any:
        """Clients send back the text that the model wrote, and templates expect an object.

        `max_tokens` may have cut that text, and to refuse it would end the conversation for good.
        """
        if not isinstance(text, str):
            return text
        data, arguments = text.encode(errors="replace").strip(), text
        try:
            refuse_deep_nesting(arguments := parse_json(data or b"null"))
        except RequestError:
            arguments = text
        except ValueError:
            with suppress(ValueError):
                arguments = pydantic_core.from_json(data, allow_partial="trailing-strings")
        if isinstance(arguments, dict):
            return arguments
        return {} if arguments is None else {"arguments": text}


class ToolCall(Fields):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


def _image_url(part: dict[str, Any]) -> str:
    given = part.get("image_url")
    url = given.get("url") if isinstance(given, dict) else given
    if not isinstance(url, str):
        raise ValueError("an image_url part needs a string under `image_url.url`")
    return url.strip()


class Message(Fields):
    model_config = ConfigDict(extra="allow")  # templates may read `name` and the like

    role: Literal[
        "system", "developer", "user", "assistant", "tool", "function", "ipython", "observation"
    ]
    content: str = ""
    refusal: str = ""
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] = []
    function_call: CalledFunction | None = None
    image_urls: dict[str, str] = Field(default_factory=dict)  # by their marks in `content`

    @model_validator(mode="before")
    @classmethod
    def _mark_images(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        content, urls = fields.get("content"), {}
        if isinstance(content, list) and fields.get("role") != "assistant":
            content = list(content)
            for index, part in enumerate(content):
                if isinstance(part, dict) and part.get("type") == "image_url":
                    content[index] = mark = new_mark()
                    urls[mark] = _image_url(part)
        return fields | {"content": "" if content is None else content, "image_urls": urls}

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        texts: list[str] = []
        for part in content:
            if isinstance(part, Mark):
                texts.append(part)
                continue
            if isinstance(part, str):
                part = {"text": part}
            kind = part.get("type", "text") if isinstance(part, dict) else None
            if kind in ("input_text", "output_text"):  # vLLM takes the Responses route's parts too.
                kind = "text"
            if kind not in ("text", "refusal"):
                known = "text parts, and image_url outside the assistant's turns,"
                raise ValueError(f"only {known} are supported, not {kind or 'this part'!s:.50}")
            if not isinstance(part.get(kind), str):
                raise ValueError(f"a {kind} part needs a string under `{kind}`")
            if texts and not isinstance(texts[-1], Mark):
                texts.append("\n")
            texts.append(part[kind])
        return "".join(texts)

    def for_template(self) -> dict[str, Any]:
        fields = dict(self.model_extra or {})
        fields["role"] = "system" if self.role == "developer" else self.role
        fields["content"] = self.content or self.refusal
        # Templates ask whether the key is there, not whether the list is empty.
        if self.tool_calls:
            fields["tool_calls"] = [call.model_dump() for call in self.tool_calls]
        # Clients and templates each know an earlier thought by one of two names.
        if thought := fields.get("reasoning_content") or fields.get("reasoning"):
            fields["reasoning"] = fields["reasoning_content"] = thought
        return fields


class Conversation(Fields):
    """What a chat template is given."""

    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True), at_most(MAX_MESSAGES)]
    tools: Tools = []
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedToolsChoice = "auto"
    # The older names of the two above.
    functions: Annotated[list[Function], Field(fail_fast=True), at_most(MAX_TOOLS)] = []
    function_call: Literal["none", "auto"] | Function | None = None
    documents: Annotated[list[dict[str, Any]], Field(fail_fast=True), at_most(MAX_MESSAGES)] = []
    reasoning_effort: ReasoningEffort | None = None
    verbosity: Literal["low", "medium", "high"] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    # vLLM's options for images, which are refused in a chat that has any.
    mm_processor_kwargs: Any = None
    media_io_kwargs: Any = None

    @field_validator("messages", mode="before")
    @classmethod
    def _limit_parts(cls, messages: Any) -> Any:
        if not isinstance(messages, list) or len(messages) > MAX_MESSAGES:
            return messages  # The field's own checks refuse it.
        parts = sum(
            len(value)
            for message in messages
            if isinstance(message, dict)
            for value in (message.get("content"), message.get("tool_calls"))
            if isinstance(value, list)
        )
        if parts > MAX_PARTS:
            raise ValueError(f"they have {parts} parts and calls, and the limit is {MAX_PARTS}")
        return messages

    @model_validator(mode="after")
    def _turn_functions_into_tools(self) -> Self:
        if self.functions and self.tools:
            raise RequestError("Give either tools or functions, not both.", param="functions")
        if self.functions:
            self.tools = [Tool(function=function) for function in self.functions]
        if isinstance(self.function_call, Function):
            self.tool_choice = Tool(function=self.function_call)
        elif self.function_call:
            self.tool_choice = self.function_call
        called = False
        for message in self.messages:
            if message.function_call and not message.tool_calls:
                message.tool_calls, called = [ToolCall(function=message.function_call)], True
            elif called and message.role == "function":
                message.role = "tool"
        return self

    @property
    def must_call(self) -> bool:
        choice = self.tool_choice
        if isinstance(choice, AllowedToolsChoice):
            return choice.allowed_tools.mode == "required"
        return choice not in ("none", "auto")

    def callable_functions(self) -> list[Function]:
        """Those that `tool_choice` lets the answer call. The prompt shows all of them."""
        choice = self.tool_choice
        functions = {tool.function.name: tool.function for tool in self.tools}
        if isinstance(choice, AllowedToolsChoice):
            names = [tool.function.name for tool in choice.allowed_tools.tools]
        elif isinstance(choice, Tool):
            names = [choice.function.name]
        else:
            names = [] if choice == "none" else list(functions)
        if (self.must_call and not names) or any(name not in functions for name in names):
            message = "tool_choice asks for a tool that isn't in tools."
            raise RequestError(message, param="tool_choice")
        return [functions[name] for name in dict.fromkeys(names)]
