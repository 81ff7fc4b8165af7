"""Lark grammars for answers that may or must be tool calls, in the model's own format."""

import re
from collections.abc import Mapping
from typing import Protocol

from serve_app.text.grammars.argument_rules import arguments_rule
from serve_app.text.grammars.json_schemas import Schema
from serve_app.text.grammars.rules import Rules, TokenId, literal
from serve_app.text.tool_calls.interface import BARE_NAME, CallFormat, Layout

# The functions that may be called, with the schemas of their arguments.
Functions = Mapping[str, Schema]

_GAP = r"/[ \n]/?"
_AFTER_THOUGHT = r"/\n\n?/?"  # Qwen leaves a blank line there.
_NUMBER = "/0|[1-9][0-9]{0,3}/"


class AnswerGrammars(Protocol):
    def required(self, functions: Functions, several: bool) -> str:
        """Calls, and nothing else."""

    def or_answer(self, functions: Functions, several: bool, answer: Schema) -> str:
        """Either calls, or JSON that fits `answer`."""

    def within_text(self, functions: Functions) -> str:
        """Free text, in which a call, once begun, must be a valid one."""


class CallGrammars:
    """The `AnswerGrammars` of a format whose calls follow an opener."""

    def __init__(self, form: CallFormat, token_id: TokenId) -> None:
        self._form = form = form.under_grammar or form
        self._token_id = token_id
        # A layout says what follows the usual opener only.
        self._openers = form.openers[:1] if form.layout else form.openers

    def required(self, functions: Functions, several: bool) -> str:
        rules = self._new_rules()
        return rules.grammar(f"{_AFTER_THOUGHT} ({self._calls(rules, functions, several)})")

    def or_answer(self, functions: Functions, several: bool, answer: Schema) -> str:
        rules = self._new_rules()
        calls = self._calls(rules, functions, several)
        return rules.grammar(f"{_AFTER_THOUGHT} ({rules.add(answer.as_lark())} | {calls})")

    def within_text(self, functions: Functions) -> str:
        form, rules = self._form, self._new_rules()
        text = rules.lexeme("/(?s:.+)/")
        # A lazy rule ends as soon as it matches, where free text would run on past the marker.
        spelled = " | ".join(map(literal, self._openers))
        openings = [rules.add(f"/(?s:.*)/ ({spelled})", "lazy")]
        openings += (
            f"{text}? {rules.text(each)}" for each in self._openers if rules.is_token(each)
        )
        calls = f"({' | '.join(openings)}) {self._after_opener(rules, functions, several=True)}"
        ways = [f"({calls})* {text}?"]
        if form.unmarked:
            for name, schema in functions.items():
                head = f'{{"name": {literal(name)}, "{form.arguments_key}": '
                ways.append(
                    f'{rules.add(literal(head), "lazy")} {rules.add(schema.as_lark())} "}}"'
                )
        return rules.grammar(" | ".join(ways))

    def _new_rules(self) -> Rules:
        layout = self._form.layout
        return Rules(self._token_id, self._form.markers, bool(layout and layout.optional_newlines))

    def _calls(self, rules: Rules, functions: Functions, several: bool) -> str:
        form = self._form
        openers = " | ".join(map(rules.text, self._openers))
        marked = rules.add(f"({openers}) {self._after_opener(rules, functions, several)}")
        repeats_opener = several and not (form.layout and form.layout.end)
        calls = f"{marked} ({_GAP} {marked})*" if repeats_opener else marked
        return f"{calls} | {self._json_call(rules, functions)}" if form.unmarked else calls

    def _after_opener(self, rules: Rules, functions: Functions, several: bool) -> str:
        form, ways = self._form, []
        if form.listed:
            call = self._json_call(rules, functions)
            more = f'(", " {call})*' if several else ""
            ways.append(f'{_GAP} "[" {call} {more} "]"')
            functions = {
                name: functions[name] for name in functions if re.fullmatch(BARE_NAME, name)
            }
        elif not form.layout:
            call = self._json_call(rules, functions)
            ways.append(f"{_GAP} {call} {_GAP} {rules.text(form.closer)}" if form.closer else call)
        if form.layout and functions:
            ways.append(self._laid_out(rules, form.layout, functions, several))
        return rules.add(" | ".join(ways))

    def _laid_out(self, rules: Rules, layout: Layout, functions: Functions, several: bool) -> str:
        calls = []
        for name, schema in functions.items():
            parts = layout.head.split("{number}")
            head = f" {_NUMBER} ".join(rules.text(part.format(name=bare(name))) for part in parts)
            calls.append(f"{head} {arguments_rule(rules, self._form, schema)}")
        call = rules.add(f"({' | '.join(calls)}) {rules.text(layout.tail)}")
        more = f"({rules.text(layout.between)} {call})*" if several and layout.end else ""
        return f"{call} {more} {rules.text(layout.end)}"

    def _json_call(self, rules: Rules, functions: Functions) -> str:
        # The lexer never backtracks, so a call must be cut into the same lexemes as a JSON answer
        # that begins like it.
        calls, key = [], literal(self._form.arguments_key)
        for name, schema in functions.items():
            head = " ".join(map(literal, ["{", '"name"', ": ", literal(name), ", ", key, ": "]))
            calls.append(f'{head} {rules.add(schema.as_lark())} "}}"')
        return rules.add(" | ".join(calls))


def bare(name: str) -> str:
    """The name, if a reader can tell it from the text around it."""
    if not re.fullmatch(BARE_NAME, name):
        raise ValueError(f"this model can't write a name with spaces or brackets, like {name!r}")
    return name
