"""The tools of Responses, as the plain functions that a model knows."""

# Pydantic copies mutable defaults, and ruff can't see that `Fields` is one of its models.
# ruff: noqa: RUF012

from typing import Annotated, Any, NamedTuple

from pydantic import Field

from contracts.errors import RequestError
from serve_app.api.fields import Fields, Json, at_most
from serve_app.text.conversation import MAX_TOOLS
from serve_app.text.json_text import parse_json

# A custom tool takes free text, which the model writes as a function's only argument.
_INPUT = "input"
_FREE_TEXT = {"type": "object", "properties": {_INPUT: {"type": "string"}}, "required": [_INPUT]}


class InputFormat(Fields):
    syntax: str = ""
    definition: str = ""


class Tool(Fields):
    type: str = "function"
    name: Annotated[str, Field(max_length=256)] = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: InputFormat = InputFormat()  # of a custom tool


class ToolOrNamespace(Tool):
    tools: Annotated[list[Tool], Field(fail_fast=True), at_most(MAX_TOOLS)] = []


Tools = Annotated[list[ToolOrNamespace], Field(fail_fast=True), at_most(MAX_TOOLS)]


class Callee(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False

    @property
    def function_name(self) -> str:
        """What the model knows it by."""
        return f"{self.namespace.rstrip('_')}__{self.name}" if self.namespace else self.name


class Functions:
    def __init__(self, tools: list[ToolOrNamespace]) -> None:
        self.for_chat: list[Json] = []
        self.callees: dict[str, Callee] = {}  # by the names of their functions
        self.left_out: set[str] = set()
        for tool in tools:
            if tool.type == "namespace":
                for member in tool.tools:
                    self._add(member, tool)
            else:
                self._add(tool, None)

    def _add(self, tool: Tool, namespace: ToolOrNamespace | None) -> None:
        if tool.type not in ("function", "custom"):
            self.left_out.add("hosted_tools")
            return
        if not tool.name:
            raise RequestError("tools: each needs a name, beside its type.", param="tools")
        callee = Callee(tool.name, namespace.name if namespace else None, tool.type == "custom")
        if self.callees.setdefault(callee.function_name, callee) != callee:
            raise RequestError(f"tools: two are named {callee.function_name}.", param="tools")
        descriptions = [tool.description]
        if namespace and tool is namespace.tools[0]:
            descriptions.insert(0, namespace.description)
        if callee.is_custom and tool.format.definition:
            self.left_out.add("custom_tool_grammars")
            grammar = f"{tool.format.syntax} grammar:\n{tool.format.definition}"
            descriptions.append(f"Its {_INPUT} must fit this {grammar}")
        function = {
            "name": callee.function_name,
            "description": "\n\n".join(filter(None, descriptions)) or None,
            "parameters": _FREE_TEXT if callee.is_custom else tool.parameters,
            "strict": tool.strict or None,
        }
        self.for_chat.append({"function": function})


def arguments_for(custom_input: str) -> Json:
    return {_INPUT: custom_input}


def custom_input_in(arguments: str) -> str:
    """Arguments that aren't one string are passed on whole, for the tool to complain about."""
    try:
        parsed = parse_json(arguments.encode())
    except ValueError:
        return arguments
    values = list(parsed.values()) if isinstance(parsed, dict) else []
    return values[0] if len(values) == 1 and isinstance(values[0], str) else arguments
