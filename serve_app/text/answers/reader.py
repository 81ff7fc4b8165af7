"""Reading an answer's text, as it streams in, as reasoning, content and tool calls."""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Protocol

from serve_app.text.detokenizer import first_overlap
from serve_app.text.reasoning import ThoughtReader
from serve_app.text.tool_calls.call_reader import CallReader
from serve_app.text.tool_calls.gemma_reader import GemmaCallReader
from serve_app.text.tool_calls.interface import CallFormat
from serve_app.text.tool_calls.tagged_reader import TaggedCallReader


class AnswerDelta(NamedTuple):
    """What some text has added to an answer. Its parts were written in this order."""

    reasoning: str
    content: str
    # One for each call that began or grew: {"index", "function": {"arguments"}}. A call's first
    # also has "id", "type" and the function's "name".
    calls: list[dict[str, Any]]


class AnswerReader(Protocol):
    """It reads one answer. However the text is cut into chunks, the same parts come out."""

    @property
    def calls(self) -> int:
        """How many tool calls have begun."""

    def feed(self, text: str, final: bool, cut: bool = False) -> AnswerDelta:
        """`cut` says that the answer ends at a limit on its length, not by the model's choice."""


class ThoughtFirstReader:
    """For answers that may open with a thought, and then have content and calls."""

    def __init__(
        self, thoughts: ThoughtReader | None, calls: CallReader | None, hidden: Collection[str] = ()
    ) -> None:
        """`hidden` markers are dropped wherever the readers have had no use for them."""
        self._thoughts, self._calls = thoughts, calls
        self._reasoning, self._content = _MarkerFilter(hidden), _MarkerFilter(hidden)

    @property
    def calls(self) -> int:
        return self._calls.calls if self._calls else 0

    def feed(self, text: str, final: bool, cut: bool = False) -> AnswerDelta:
        thought = ""
        if self._thoughts:
            thought, text = self._thoughts.feed(text, final)
            thought = self._reasoning.feed(thought, final or self._thoughts.is_over)
        content, calls = self._calls.feed(text, final, cut) if self._calls else (text, [])
        return AnswerDelta(thought, self._content.feed(content, final), calls)


class _MarkerFilter:
    def __init__(self, markers: Collection[str]) -> None:
        self._markers, self._held = markers, ""
        self._initials = frozenset(marker[0] for marker in markers)

    def feed(self, text: str, final: bool) -> str:
        text, self._held = self._held + text, ""
        if self._initials.isdisjoint(text):
            return text
        *parts, last = re.split("|".join(map(re.escape, self._markers)), text)
        safe = len(last) if final else min(first_overlap(last, each) for each in self._markers)
        self._held = last[safe:]
        return "".join(parts) + last[:safe]


def call_reader(
    form: CallFormat,
    parameters: Mapping[str, Any],
    several: bool = True,
    used_ids: Collection[str] = (),
) -> CallReader:
    """`parameters` has the schema of each function that may be called, by its name."""
    if form.tags:
        return TaggedCallReader(form, parameters, several)
    if form.string_quote:
        return GemmaCallReader(form, parameters, several)
    return CallReader(form, parameters, several, used_ids)
