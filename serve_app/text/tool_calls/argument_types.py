"""Turning the bare text of an argument into JSON, by the type that the tool's schema gives it."""

import ast
import json
from collections import deque
from contextlib import suppress
from typing import Any

import orjson

# These bound the work on the event loop, whatever a request's schemas and a model's values are.
_MOST_ALTERNATIVES = 128
_LONGEST_PYTHON_VALUE = 2**14

_JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_SYNONYMS = {"integer": "number", "str": "string"}


def argument_types(parameters: dict[str, Any], name: str) -> set[str]:
    """The JSON types that a function's argument may have. It is empty if the schema doesn't say."""
    objects = _alternatives([parameters], parameters)
    named = [each["properties"] for each in objects if isinstance(each.get("properties"), dict)]
    schemas = [properties[name] for properties in named if name in properties]
    schemas = schemas or [each.get("additionalProperties") for each in objects]
    types: set[str] = set()
    for schema in _alternatives(schemas, parameters):
        declared = schema.get("type")
        for word in [declared] if isinstance(declared, str) else _items(declared):
            if isinstance(word, str):
                types.add(_SYNONYMS.get(word.lower(), word.lower()))
        values = [schema["const"]] if "const" in schema else _items(schema.get("enum"))
        types.update(_JSON_TYPES.get(type(value), "string") for value in values)
    return types


def as_json(text: str, types: set[str]) -> str:
    """Text that fits none of the types stays a string, so that the tool can say what is wrong."""
    written = _json_spelling(text.strip())
    if written is not None:
        found = _JSON_TYPES[type(orjson.loads(written))]
        if "string" not in types or (found in types and found != "string"):
            return written
    return json.dumps(text, ensure_ascii=False)


def _json_spelling(text: str) -> str | None:
    """Qwen's templates show earlier values as Python prints them, so the model does that too."""
    with suppress(ValueError):
        orjson.loads(text)
        return text
    if len(text) <= _LONGEST_PYTHON_VALUE and text.startswith(("True", "False", "None", "[", "{")):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            written = json.dumps(ast.literal_eval(text), ensure_ascii=False)
            orjson.loads(written)  # It refuses infinities and halves of characters.
            return written
    return None


def _alternatives(schemas: list[Any], root: dict[str, Any]) -> list[dict[str, Any]]:
    """These schemas, and those that they refer to or combine."""
    found: dict[int, dict[str, Any]] = {}
    waiting = deque(schemas)
    while waiting and len(found) < _MOST_ALTERNATIVES:
        schema = waiting.popleft()
        if isinstance(schema, dict) and id(schema) not in found:
            found[id(schema)] = schema
            waiting.append(referred_to(schema.get("$ref"), root))
            for keyword in ("anyOf", "oneOf", "allOf"):
                waiting.extend(_items(schema.get(keyword)))
    return list(found.values())


def referred_to(reference: Any, root: dict[str, Any]) -> Any:
    if not (isinstance(reference, str) and reference.startswith("#/")):
        return None
    schema: Any = root
    for step in reference[2:].split("/", _MOST_ALTERNATIVES):
        key = step.replace("~1", "/").replace("~0", "~")
        schema = schema.get(key) if isinstance(schema, dict) else None
    return schema


def _items(value: Any) -> list[Any]:
    return value[:_MOST_ALTERNATIVES] if isinstance(value, list) else []
