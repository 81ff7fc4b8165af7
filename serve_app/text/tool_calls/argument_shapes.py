"""Which parts of a tool's schema a grammar can enforce in a syntax other than JSON.

A value that has none of these shapes is written as JSON, so that its whole schema still holds.
The grammars and the readers both ask here, and so agree on which values those are.
"""

import re
from typing import Any, NamedTuple

from serve_app.text.tool_calls.argument_types import referred_to

BARE_KEY = r'[^\s<>{}\[\]:,"]{1,128}'

# This bounds the work on the event loop, and ends a loop of references.
_MOST_ALTERNATIVES = 128
# A grammar keeps a closing tag out of a bare string's required characters by forbidding the tag's
# first one, a line break. That would spoil a long text.
_MOST_REQUIRED_CHARACTERS = 16

_OF_ANY_TYPE = {"$ref", "$dynamicRef", "allOf", "anyOf", "oneOf", "not", "if", "enum", "const"}
_OF_TYPE = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "array": {
        *("items", "prefixItems", "additionalItems", "unevaluatedItems", "uniqueItems"),
        *("minItems", "maxItems", "contains", "minContains", "maxContains"),
    },
    "object": {
        *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
        *("minProperties", "maxProperties", "unevaluatedProperties"),
        *("dependencies", "dependentRequired", "dependentSchemas"),
    },
}
_ASSERTIONS = _OF_ANY_TYPE.union({"type"}, *_OF_TYPE.values())


class StringShape(NamedTuple):
    shortest: int = 0
    longest: int | None = None
    choices: list[str] | None = None


class ArrayShape(NamedTuple):
    items: Any
    shortest: int
    longest: int | None


class ObjectShape(NamedTuple):
    properties: dict[str, Any]
    required: set[str]
    others: Any  # the schema of any other property, or False if there are to be none


def allows_anything(schema: Any) -> bool:
    return schema is True or (isinstance(schema, dict) and _ASSERTIONS.isdisjoint(schema))


def alternatives(schema: Any, root: dict[str, Any]) -> list[Any]:
    """The cases of a union, with references followed. What can't be taken apart is one case."""
    found, waiting = [], [schema]
    for _ in range(_MOST_ALTERNATIVES):
        case = waiting.pop()
        if parts := _parts_of(case, root):
            waiting += reversed(parts[:_MOST_ALTERNATIVES])
        else:
            found.append(case)
        if not waiting:
            return found
    return [schema]


def _parts_of(schema: Any, root: dict[str, Any]) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    asserted, types = _ASSERTIONS.intersection(schema), schema.get("type")
    if asserted == {"$ref"} and (target := referred_to(schema["$ref"], root)) is not None:
        return [target]
    if asserted == {"anyOf"} and isinstance(schema["anyOf"], list):
        return schema["anyOf"]
    if asserted == {"allOf"} and isinstance(schema["allOf"], list) and len(schema["allOf"]) == 1:
        return schema["allOf"]
    values = schema.get("enum")
    if asserted == {"type", "enum"} and types in (["string", "null"], ["null", "string"]):
        if isinstance(values, list) and None in values and any(values):
            strings = [value for value in values if value is not None]
            return [{"type": "string", "enum": strings}, {"type": "null"}]
        return [schema | {"type": "string"}] if values != [None] else []
    if isinstance(types, list) and asserted.isdisjoint(_OF_ANY_TYPE):
        return [schema | {"type": each} for each in types[:_MOST_ALTERNATIVES]]
    return []


def _has_only(schema: Any, kind: str, keywords: set[str]) -> bool:
    """Whether it is of this type, and asks nothing more of it than these keywords do."""
    if not isinstance(schema, dict):
        return False
    is_implied = "type" not in schema and not keywords.isdisjoint(schema)
    relevant = (_OF_ANY_TYPE | _OF_TYPE[kind]).intersection(schema)
    return (schema.get("type") == kind or is_implied) and relevant <= keywords


def _are_bounds(shortest: Any, longest: Any) -> bool:
    if type(shortest) is not int or not (longest is None or type(longest) is int):
        return False
    return shortest >= 0 and (longest is None or longest >= shortest)


def string_shape(schema: Any) -> StringShape | None:
    if _has_only(schema, "string", {"minLength", "maxLength"}):
        shortest, longest = schema.get("minLength", 0), schema.get("maxLength")
        if _are_bounds(shortest, longest) and shortest <= _MOST_REQUIRED_CHARACTERS:
            return StringShape(shortest, longest)
    elif _has_only(schema, "string", {"enum"}) or _has_only(schema, "string", {"const"}):
        choices = schema["enum"] if "enum" in schema else [schema["const"]]
        if isinstance(choices, list) and choices and all(map(_is_plain_text, choices)):
            return StringShape(choices=choices)
    return None


def _is_plain_text(value: Any) -> bool:
    """A choice that has a closing tag or a marker in it would end early."""
    return isinstance(value, str) and "</" not in value and "<|" not in value


def array_shape(schema: Any) -> ArrayShape | None:
    if not _has_only(schema, "array", {"items", "minItems", "maxItems"}):
        return None
    shape = ArrayShape(schema.get("items", True), schema.get("minItems", 0), schema.get("maxItems"))
    has_items = isinstance(shape.items, dict) or shape.items is True
    return shape if has_items and _are_bounds(shape.shortest, shape.longest) else None


def object_shape(schema: Any) -> ObjectShape | None:
    """A schema that lists its properties gets no others, unless it asks for them."""
    if not _has_only(schema, "object", {"properties", "required", "additionalProperties"}):
        return None
    listed, required = schema.get("properties", {}), schema.get("required", [])
    if not (isinstance(listed, dict) and isinstance(required, list)):
        return None
    if not all(
        isinstance(key, str) and re.fullmatch(BARE_KEY, key) for key in [*listed, *required]
    ):
        return None
    unlisted = schema.get("additionalProperties", True)
    properties = listed | {key: unlisted for key in required if key not in listed}
    if any(value is False for value in properties.values()):
        return None
    others = schema.get("additionalProperties", "properties" not in schema)
    return ObjectShape(properties, set(required), others)


def bare_string(schema: Any, root: dict[str, Any]) -> tuple[StringShape, bool] | None:
    """The shape of a value that can stand between tags without quotes, and if it may be null.

    In any other union, text such as `12` could be read as another type than the grammar meant.
    """
    cases = alternatives(schema, root)
    others = [case for case in cases if not _is_null(case)]
    if len(others) == 1 and (shape := string_shape(others[0])):
        return shape, len(cases) > 1
    return None


def _is_null(schema: Any) -> bool:
    return (
        isinstance(schema, dict)
        and schema.get("type") == "null"
        and _OF_ANY_TYPE.isdisjoint(schema)
    )


def constrained_types(parameters: dict[str, Any], name: str) -> set[str]:
    """As `argument_types`, for a value that a grammar has held to its schema."""
    others = parameters.get("additionalProperties", True)
    bare = bare_string(parameters.get("properties", {}).get(name, others), parameters)
    if bare is None:
        return set()
    _, nullable = bare
    return {"string", "null"} if nullable else {"string"}
