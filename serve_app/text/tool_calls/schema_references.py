"""Writing out the `$ref`s in tools' parameters, for templates that show nothing of `$defs`."""

from typing import Any

from contracts.errors import RequestError
from serve_app.text.tool_calls.argument_types import referred_to
from serve_app.text.tool_calls.interface import Json

# A few definitions that each refer twice to the next would make millions of values.
_MOST_CHARACTERS, _MOST_DEPTH = 2_000_000, 128
_VALUE_CHARACTERS = 10  # what any value counts for, besides its text or its keys


class ReferenceWriter:
    """For the tools of one request, which share its limit."""

    def __init__(self) -> None:
        self._characters = 0

    def written_out(self, tool: Json) -> Json:
        root = tool["function"].get("parameters", {})
        if "$ref" not in str(root):
            return tool
        used = {key: value for key, value in root.items() if key not in ("$defs", "definitions")}
        parameters = self._copy(used, root, within=(), depth=0)
        return tool | {"function": tool["function"] | {"parameters": parameters}}

    def _copy(self, value: Any, root: Json, within: tuple[str, ...], depth: int) -> Any:
        """`within` has the references that led to this value."""
        self._count(value, depth)
        if isinstance(value, list):
            return [self._copy(item, root, within, depth + 1) for item in value]
        if not isinstance(value, dict):
            return value
        own = {key: self._copy(item, root, within, depth + 1) for key, item in value.items()}
        reference = value.get("$ref", "")
        if not isinstance(target := referred_to(reference, root), dict):
            return own
        del own["$ref"]
        if reference in within:  # A definition that holds itself is shown once.
            return {"type": "object"} | own
        return self._copy(target, root, (*within, reference), depth + 1) | own

    def _count(self, value: Any, depth: int) -> None:
        texts = value if isinstance(value, dict) else [value]
        self._characters += _VALUE_CHARACTERS
        self._characters += sum(len(text) for text in texts if isinstance(text, str))
        if self._characters > _MOST_CHARACTERS or depth > _MOST_DEPTH:
            raise RequestError(
                "This model's chat template needs each $ref in the tools written out, which makes "
                "them too large or too deep.",
                param="tools",
            )
