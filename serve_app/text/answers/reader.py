"""Reading an answer's text, as it streams in, as reasoning, content and tool calls."""

from typing import Any, NamedTuple, Protocol

from serve_app.text.reasoning import ThoughtReader
from serve_app.text.tool_calls.call_reader import CallReader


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

    def __init__(self, thoughts: ThoughtReader | None, calls: CallReader | None) -> None:
        self._thoughts, self._calls = thoughts, calls

    @property
    def calls(self) -> int:
        return self._calls.calls if self._calls else 0

    def feed(self, text: str, final: bool, cut: bool = False) -> AnswerDelta:
        thought, text = self._thoughts.feed(text, final) if self._thoughts else ("", text)
        content, calls = self._calls.feed(text, final, cut) if self._calls else (text, [])
        return AnswerDelta(thought, content, calls)
