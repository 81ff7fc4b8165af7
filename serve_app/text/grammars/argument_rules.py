"""Rules for a call's arguments, in the syntax that the model is trained to write them in."""

from typing import Any

from serve_app.text.grammars.json_schemas import Schema
from serve_app.text.grammars.rules import Rules, literal
from serve_app.text.tool_calls.argument_shapes import (
    BARE_KEY,
    ArrayShape,
    ObjectShape,
    allows_anything,
    alternatives,
    array_shape,
    bare_string,
    object_shape,
    string_shape,
)
from serve_app.text.tool_calls.interface import CallFormat, Tags

_ANY_VALUE = {"type": ["string", "number", "boolean", "null", "array", "object"]}


def arguments_rule(rules: Rules, form: CallFormat, schema: Schema) -> str:
    """Arguments that can't be taken one by one are a JSON object, which every reader takes."""
    is_json = not (form.tags or form.string_quote)
    shape = None if is_json or not schema.can_be_taken_apart else object_shape(schema.value)
    if shape and form.tags:
        return _tagged_arguments(rules, form.tags, schema, shape)
    if shape and form.string_quote:
        return _GemmaValues(rules, form.string_quote, schema).value(schema.value)
    whole = rules.add(schema.as_lark())
    return " ".join([whole, rules.text("\n")]) if form.tags else whole


def _other_key(rules: Rules, shape: ObjectShape) -> str:
    listed = " | ".join(map(literal, shape.properties))
    return rules.lexeme(f"/{BARE_KEY}/ & ~({listed})" if listed else f"/{BARE_KEY}/")


def _tagged_arguments(rules: Rules, tags: Tags, schema: Schema, shape: ObjectShape) -> str:
    before_key, after_key, closer = tags.layout

    def argument(key: str, value_schema: Any) -> str:
        if bare := bare_string(value_schema, schema.value):
            string, nullable = bare
            value = rules.bare_string(string, closer, nullable)
        else:
            value = f"{rules.add(schema.part(value_schema).as_lark())} {rules.text(closer)}"
        parts = rules.text(before_key), key, rules.text(after_key), value, rules.text("\n")
        return rules.add(" ".join(parts))

    arguments = [
        argument(literal(key), value) + ("" if key in shape.required else "?")
        for key, value in shape.properties.items()
    ]
    if shape.others is not False:
        arguments.append(argument(_other_key(rules, shape), shape.others) + "*")
    return " ".join(arguments)


class _GemmaValues:
    """Like JSON, but with bare keys, a marker for a quote, and no spaces."""

    def __init__(self, rules: Rules, quote: str, schema: Schema) -> None:
        self._rules, self._quote, self._schema = rules, quote, schema
        self._names: dict[int, str] = {}  # by a schema's identity, since one may refer to itself

    def value(self, schema: Any) -> str:
        if allows_anything(schema):
            schema = _ANY_VALUE
        if id(schema) not in self._names:
            name = self._names[id(schema)] = self._rules.new_name()
            cases = alternatives(schema, self._schema.value)
            self._rules.define(name, " | ".join(map(self._case, cases)))
        return self._names[id(schema)]

    def _case(self, schema: Any) -> str:
        rules = self._rules
        if allows_anything(schema):
            return self.value(schema)
        if string := string_shape(schema):
            return f"{rules.text(self._quote)} {rules.bare_string(string, self._quote)}"
        if array := array_shape(schema):
            return f'"[" {self._items(array)} "]"'
        if shape := object_shape(schema):
            return f'"{{" {self._members(shape)} "}}"'
        return rules.add(self._schema.part(schema).as_lark())

    def _items(self, shape: ArrayShape) -> str:
        if shape.longest == 0:
            return ""
        item = self.value(shape.items)
        more = "" if shape.longest is None else shape.longest - 1
        rest = "" if more == 0 else f'("," {item}){{{max(shape.shortest - 1, 0)},{more}}}'
        return f"({item} {rest}){'' if shape.shortest else '?'}"

    def _members(self, shape: ObjectShape) -> str:
        """They are sorted as the template sorts them, which is the order that the model knows."""
        rules = self._rules
        # Going backwards, these match the members from here on: with none before them, and with
        # some before them, so that each needs a comma.
        first, later = "", ""
        if shape.others is not False:
            other = rules.add(f'{_other_key(rules, shape)} ":" {self.value(shape.others)}')
            later = f'("," {other})*'
            first = f"({other} {later})?"
        for key in sorted(shape.properties, key=str.lower, reverse=True):
            member = rules.add(f'{literal(key)} ":" {self.value(shape.properties[key])}')
            if key in shape.required:
                first, later = f"{member} {later}", rules.add(f'"," {member} {later}')
            else:
                first = rules.add(f"{member} {later} | {first or literal('')}")
                later = rules.add(f'("," {member})? {later}')
        return first
