"""Lark grammars for answers in harmony. They cover the headers and the thought too."""

import json

from serve_app.text.grammars.call_grammars import Functions, bare
from serve_app.text.grammars.json_schemas import Schema
from serve_app.text.grammars.rules import Rules, TokenId, literal
from serve_app.text.tool_calls.formats.harmony import (
    CHANNEL,
    CONSTRAIN,
    END,
    HARMONY,
    MESSAGE,
    NAMESPACE,
    NEXT_MESSAGE,
)
from serve_app.text.tool_calls.interface import BARE_NAME

_TEXT = "/(?s:.+)/"
_ANSWER = "constrained_answer"
_MOST_TOKENS = 2**31 - 1


class HarmonyGrammars:
    """The `AnswerGrammars` of harmony. An answer ends with its first call, so it has no more.

    The header alone tells a thought from an answer, so only a grammar can keep one to a budget.
    """

    def __init__(self, token_id: TokenId, thought_tokens: int | None) -> None:
        self._token_id, self._thought_tokens = token_id, thought_tokens

    def required(self, functions: Functions, several: bool) -> str:
        rules = self._new_rules()
        return self._after_thought(rules, _calls(rules, functions))

    def or_answer(self, functions: Functions, several: bool, answer: Schema) -> str:
        rules = self._new_rules()
        final = _final(rules, rules.add(answer.as_lark()))
        return self._after_thought(rules, f"{final} | {_calls(rules, functions)}")

    def within_text(self, functions: Functions) -> str:
        rules = self._new_rules()
        return self._free_text(rules, _calls(rules, functions))

    def unconstrained(self, may_call: bool) -> str:
        """For a budget alone."""
        rules = self._new_rules()
        name = f"{literal(f' to={NAMESPACE}')} /{BARE_NAME}/"
        return self._free_text(rules, _call(rules, name, f"{_TEXT}?") if may_call else None)

    def around(self, grammar: str) -> str:
        """A thought, and then the final message, held to a Lark grammar."""
        rules = self._new_rules()
        outer = self._after_thought(rules, _final(rules, f"@{_ANSWER}"))
        inner = {"name": _ANSWER, "lark_grammar": grammar}
        return json.dumps({"grammars": [{"lark_grammar": outer}, inner]})

    def _new_rules(self) -> Rules:
        return Rules(self._token_id, HARMONY.markers)

    def _free_text(self, rules: Rules, calls: str | None) -> str:
        last = " | ".join(filter(None, [_final(rules, f"{_TEXT}?"), calls]))
        return self._after_thought(rules, f"({_message(rules, 'commentary', _TEXT)})? ({last})")

    def _after_thought(self, rules: Rules, rest: str) -> str:
        tokens = self._thought_tokens
        if tokens == 0:
            return rules.grammar(rest)
        limit = "" if tokens is None else f"max_tokens={min(tokens, _MOST_TOKENS)}"
        return rules.grammar(f"({_message(rules, 'analysis', rules.add(_TEXT, limit))})? ({rest})")


def _message(rules: Rules, channel: str, text: str) -> str:
    """One that another follows."""
    return f"{rules.text(CHANNEL + channel + MESSAGE)} {text}? {rules.text(END + NEXT_MESSAGE)}"


def _content_type(rules: Rules) -> str:
    return rules.add(f'((" " | " "? {rules.text(CONSTRAIN)}) "json")?')


def _final(rules: Rules, content: str) -> str:
    return f"{rules.text(CHANNEL + 'final')} {_content_type(rules)} {rules.text(MESSAGE)} {content}"


def _call(rules: Rules, recipient: str, arguments: str) -> str:
    """The model names the recipient after the channel, and its template does so before it."""
    channel = rules.text(CHANNEL + "commentary")
    header = f"({channel} {recipient} | {recipient} {channel}) {_content_type(rules)}"
    return f"{header} {rules.text(MESSAGE)} {arguments}"


def _calls(rules: Rules, functions: Functions) -> str:
    calls = (
        _call(rules, literal(f" to={NAMESPACE}{bare(name)}"), rules.add(schema.as_lark()))
        for name, schema in functions.items()
    )
    return rules.add(" | ".join(calls))
