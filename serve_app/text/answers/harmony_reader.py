"""Reading an answer in harmony, where a header says of each message what it is."""

from collections.abc import Collection
from typing import Literal

import regex

from serve_app.text.answers.reader import AnswerDelta
from serve_app.text.tool_calls.call_reader import CallDeltas
from serve_app.text.tool_calls.formats import harmony
from serve_app.text.tool_calls.formats.harmony import HARMONY, NAMESPACE


def _any_of(*markers: str) -> str:
    return "|".join(map(regex.escape, markers))


_LONGEST_HEADER = 512
_IN_HEADER = (harmony.START, harmony.CHANNEL, harmony.CONSTRAIN)
_ENDS = (harmony.END, harmony.CALL, harmony.RETURN)
_MARKER = regex.compile(_any_of(*HARMONY.markers))
_HEADER_START = regex.compile(rf"\s*(?:{_any_of(*_IN_HEADER)}|to=)")
_HEADER_END = regex.compile(_any_of(harmony.MESSAGE, *_ENDS))
# The parts of a header, by which one that lacks its <|message|> is told from the text after it.
_HEADER_WORD = r"(?:assistant|analysis|commentary|final|json)\b|to=[^\s<{]*+"
_HEADER = regex.compile(rf"(?:\s*+(?:{_any_of(*_IN_HEADER)}|{_HEADER_WORD}))*\s*")
_CUT_HEADER = regex.compile(rf"(?:{_HEADER.pattern}){_any_of(harmony.MESSAGE)}")
_RECIPIENT = regex.compile(r"to=([^\s<{]+)")
_ANALYSIS = regex.compile(rf"{_any_of(harmony.CHANNEL)}\s*analysis")


def open_header(prompt: str) -> str | None:
    """The header of the prompt's last message, if the answer is to go on with that message."""
    header, is_begun, text = prompt.rpartition(harmony.START)[2].partition(harmony.MESSAGE)
    return header if is_begun and not _MARKER.search(text) else None


class HarmonyReader:
    """Each state takes what it can of the held text, and returns whether another should go on.

    Text outside any message is content, so a model that writes no headers is still heard.
    """

    def __init__(
        self,
        names: Collection[str],
        several: bool = True,
        reads_thoughts: bool = True,
        header: str | None = None,
    ) -> None:
        """Without the `names` of any functions, no message is a call. `header` is `open_header`."""
        self._names, self._reads_thoughts = names, reads_thoughts
        self._calls = CallDeltas(several)
        self._held, self._final, self._cut = "", False, False
        self._kind: Literal["reasoning", "content", "arguments"] = "content"
        self._has_text = False  # whether the current message has any
        self._kinds_seen: set[str] = set()
        self._texts: dict[str, str] = {}
        self._state = self._between_messages
        if header is not None:
            self._begin(header)

    @property
    def calls(self) -> int:
        return self._calls.count

    def feed(self, text: str, final: bool, cut: bool = False) -> AnswerDelta:
        self._held += text
        self._final, self._cut = final, cut
        self._texts = {"reasoning": "", "content": ""}
        while self._state():
            pass
        if final and not cut:
            self._end_message()
        return AnswerDelta(self._texts["reasoning"], self._texts["content"], self._calls.take())

    def _take(self, count: int | None) -> str:
        taken = self._held[:count]
        self._held = self._held[len(taken) :]
        return taken

    def _between_messages(self) -> bool:
        start = _HEADER_START.match(self._held, partial=True)
        if start and start.partial and (self._cut or not self._final):
            return False
        self._state = self._in_header if start and not start.partial else self._in_message
        return True

    def _in_header(self) -> bool:
        end = _HEADER_END.search(self._held, endpos=_LONGEST_HEADER)
        if end and end[0] == harmony.MESSAGE:
            self._begin(self._take(end.end()))
            return True
        may_go_on = not end and len(self._held) < _LONGEST_HEADER
        if may_go_on and (not self._final or (self._cut and self._is_cut_header())):
            return False
        self._begin(self._take(_HEADER.match(self._held, endpos=_LONGEST_HEADER).end()))
        return True

    def _is_cut_header(self) -> bool:
        """A recipient's name may be cut too, so such a header begins no call."""
        return _CUT_HEADER.fullmatch(self._held, partial=True) is not None

    def _in_message(self) -> bool:
        marker = _MARKER.search(self._held, partial=not self._final)
        self._write(self._take(marker.start() if marker else None))
        if not marker or marker.partial:
            return False
        if marker[0] in (harmony.START, harmony.CHANNEL):
            self._end_message()
            self._state = self._in_header
            return True
        self._take(len(marker[0]))
        if marker[0] in _ENDS:
            self._end_message()
            self._state = self._between_messages
        return True

    def _begin(self, header: str) -> None:
        recipient = match[1] if (match := _RECIPIENT.search(header)) else ""
        name = recipient.removeprefix(NAMESPACE)
        # Other recipients are the tools that the model was trained with, which nobody here runs.
        if self._names and name and (name != recipient or name in self._names):
            self._calls.begin(name, "")
            self._kind = "arguments"
        elif self._reads_thoughts and _ANALYSIS.search(header):
            self._kind = "reasoning"
        self._state = self._in_message

    def _write(self, text: str) -> None:
        if not text:
            return
        if self._kind == "arguments":
            self._calls.extend(text)
        else:
            is_another = self._kind in self._kinds_seen and not self._has_text
            self._texts[self._kind] += f"\n{text}" if is_another else text
            self._kinds_seen.add(self._kind)
        self._has_text = True

    def _end_message(self) -> None:
        if self._kind == "arguments" and not self._has_text:
            self._calls.extend("{}")
        self._kind, self._has_text = "content", False
