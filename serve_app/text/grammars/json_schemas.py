"""JSON schemas: finding them in a request, and telling what llguidance can't enforce of them."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

from llguidance import LLMatcher

# With whitespace left free, a weak model can go on adding it until it runs out of tokens.
_FIXED_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_WRAPPED_UNDER = ("schema", "json_schema", "parameters")
_LABELS = frozenset({"name", "title", "description", "strict"})
# An object with one of these is a schema, and not a wrapper around one.
_KEYWORDS = frozenset(
    {"type", "properties", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf", "$schema"}
)
_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_HOLD_SCHEMAS = (
    *("items", "prefixItems", "additionalItems", "additionalProperties"),
    *("anyOf", "oneOf", "allOf"),
)
# Even a lenient llguidance fails on some sound values of these, such as a regex that looks ahead.
_FRAGILE = {"pattern": "string", "patternProperties": "object", "multipleOf": "number"}
_FRAGILE |= dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), "number")
_BEYOND_LLGUIDANCE = re.compile(
    "not supported|not disjoint|too many digits|Failed to generate regex|nested parentheses"
    # JavaScript's regexes allow a bare `[` in a class, a bare `{`, and a needless backslash.
    "|unclosed character class|expects a valid decimal|unrecognized escape"
)

_REFERENCE = re.compile(r'"\$ref": "([^"]*)"')
_TO_DEFINITION = re.compile(r"#/(\$defs|definitions)/([^/~%\\]+)")


@dataclass(frozen=True)
class Schema:
    value: dict[str, Any]
    strict: bool = False  # whether to refuse it, if some of it can't be enforced
    whitespace_pattern: str | None = None

    @classmethod
    def found_in(cls, given: Any, strict: bool, whitespace_pattern: str | None) -> Self:
        """Takes a schema, its text, or either in a wrapper such as OpenAI's `{name, schema}`.

        Taken for a schema, a wrapper would allow any JSON at all.
        """
        given = json.loads(given) if isinstance(given, str) else given
        if given is True:
            given = {}
        if not isinstance(given, dict):
            raise ValueError("a JSON schema must be an object")
        strict = strict or given.get("strict") is True
        wrapped = [given[key] for key in _WRAPPED_UNDER if given.get(key) is not None]
        is_format = given.get("type") in ("json_schema", "json_object")
        if wrapped and (is_format or _KEYWORDS.isdisjoint(given)):
            return cls.found_in(wrapped[0], strict, whitespace_pattern)
        if "name" in given and _KEYWORDS.isdisjoint(given):
            others = [key for key, value in given.items() if key not in _LABELS and value]
            if others:
                raise ValueError(f"the schema belongs under `schema`, not `{others[0]:.50}`")
        return cls(given, strict, whitespace_pattern)

    def as_lark(self) -> str:
        layout = _FIXED_LAYOUT
        if self.whitespace_pattern:
            layout = {"whitespace_pattern": self.whitespace_pattern}
        options = self.value.get("x-guidance", layout)
        if not isinstance(options, dict):
            raise ValueError("x-guidance must be an object")
        return "%json " + json.dumps(self.value | {"x-guidance": options | {"lenient": True}})

    @property
    def can_be_taken_apart(self) -> bool:
        """Whether its references are all to its definitions, which a `part` can take along."""
        return all(map(_TO_DEFINITION.fullmatch, _references(self.value)))

    def part(self, subschema: Any) -> Self:
        """A schema that stands within this one, with the definitions that it needs."""
        if not isinstance(subschema, dict):
            return replace(self, value={"allOf": [subschema]})
        definitions: dict[str, dict[str, Any]] = {}
        waiting = _references(subschema)
        while waiting:
            _, keyword, name = waiting.pop().split("/")
            own, needed = self.value.get(keyword), definitions.setdefault(keyword, {})
            if isinstance(own, dict) and name in own and name not in needed:
                needed[name] = own[name]
                waiting += _references(own[name])
        return replace(self, value=subschema | definitions)

    def without_uncompilable(self) -> tuple[Self, set[str]]:
        """The schema less the keywords that llguidance would fail on, and their names."""
        dropped: set[str] = set()
        return replace(self, value=_pruned(self.value, dropped)), dropped


def _references(schema: Any) -> list[str]:
    return _REFERENCE.findall(json.dumps(schema, ensure_ascii=False))


def keywords_in(warnings: Iterable[str]) -> set[str]:
    """The keywords that llguidance's warnings say it has ignored or loosened."""
    keywords: set[str] = set()
    for warning in warnings:
        if warning.startswith("Unimplemented keys"):
            keywords.update(re.findall(r'"([^"]+)"', warning))
        elif warning.startswith("Unknown format"):
            keywords.add("format")
        else:  # The others begin with their keyword.
            keywords.add(warning.split()[0])
    return keywords


def _pruned(schema: Any, dropped: set[str]) -> Any:
    if isinstance(schema, list):
        return [_pruned(item, dropped) for item in schema]
    if not isinstance(schema, dict):
        return schema
    schema = dict(schema)
    for keyword in _HOLD_NAMED_SCHEMAS:
        if isinstance(named := schema.get(keyword), dict):
            schema[keyword] = {name: _pruned(part, dropped) for name, part in named.items()}
    for keyword in _HOLD_SCHEMAS:
        if keyword in schema:
            schema[keyword] = _pruned(schema[keyword], dropped)
    unusable = [key for key in _FRAGILE if key in schema and _is_uncompilable(key, schema[key])]
    if "patternProperties" in unusable and "additionalProperties" in schema:
        unusable.append("additionalProperties")  # It would now govern the patterns' names too.
    if isinstance(schema.get("required"), bool):  # as draft 3 wrote it, on the property itself
        unusable.append("required")
    for keyword in unusable:
        del schema[keyword]
    dropped.update(unusable)
    return schema


def _is_uncompilable(keyword: str, value: Any) -> bool:
    """A malformed value doesn't count, since it should get an error."""
    if keyword == "patternProperties" and isinstance(value, dict):
        value = {pattern: {} for pattern in value}
    alone = json.dumps({"type": _FRAGILE[keyword], keyword: value})
    error = LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(f"start: %json {alone}"))
    return bool(_BEYOND_LLGUIDANCE.search(error))
