"""Finding tool calls in an answer as its text streams in.

This reads calls whose arguments are JSON, between a format's markers. However the text is cut into
chunks, the same content and calls come out.
"""

import json
import random
import re
import string
from collections.abc import Collection
from typing import Any, Literal

import regex

from serve_app.text.detokenizer import first_overlap
from serve_app.text.tool_calls.interface import CallFormat

_NAME_FIRST = re.compile(
    r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
_JSON_SIGNS = re.compile(r'[{}"\\]')
_IDS = random.SystemRandom()


class _ObjectEnd:
    """Finds where a JSON object closes, across chunks of text."""

    def __init__(self, depth: int = 0) -> None:
        self._depth, self.in_string, self._escaped_at = depth, False, -1

    def find(self, text: str) -> int | None:
        for sign in _JSON_SIGNS.finditer(text):
            if sign.start() == self._escaped_at:
                continue
            if sign[0] == "\\":
                self._escaped_at = sign.end()
            elif sign[0] == '"':
                self.in_string = not self.in_string
            elif not self.in_string:
                self._depth += 1 if sign[0] == "{" else -1
                if not self._depth:
                    return sign.end()
        self._escaped_at -= len(text)
        return None


class CallDeltas:
    """OpenAI's deltas for one answer's calls. Without `several`, only the first is told of."""

    def __init__(self, several: bool, used_ids: Collection[str] = ()) -> None:
        self._several = several
        self._deltas: dict[int, dict[str, Any]] = {}
        self._ids = set(used_ids)
        self.count = 0

    def begin(self, name: str, arguments: str, call_id: str | None = None) -> None:
        if call_id is None or call_id in self._ids:
            # Mistral's templates take ids of nine letters and digits only.
            call_id = "".join(_IDS.choices(string.ascii_letters + string.digits, k=9))
        self._ids.add(call_id)
        function = {"name": name, "arguments": arguments}
        delta = {"index": self.count, "id": call_id, "type": "function", "function": function}
        self._deltas[self.count] = delta
        self.count += 1

    def extend(self, arguments: str) -> None:
        if arguments:
            empty = {"index": self.count - 1, "function": {"arguments": ""}}
            self._deltas.setdefault(self.count - 1, empty)["function"]["arguments"] += arguments

    def take(self) -> list[dict[str, Any]]:
        """One for each call that has begun or grown since the last time."""
        deltas, self._deltas = self._deltas, {}
        return [delta for number, delta in deltas.items() if self._several or not number]


class CallReader:
    """Each state takes what it can of the held text, and returns whether another should go on."""

    def __init__(
        self,
        form: CallFormat,
        names: Collection[str],
        several: bool = True,
        used_ids: Collection[str] = (),
    ) -> None:
        """A model that writes its calls' ids may repeat one of `used_ids`, and gets another."""
        self._form, self._names = form, names
        delimiters = "|".join(map(re.escape, form.delimiters))
        self._delimiter = regex.compile(delimiters)
        self._filler = re.compile(f"(?:{delimiters}|[][\\s,;])*")
        self._state = self._between_calls if form.unmarked else self._in_text
        self._held, self._final, self._cut = "", False, False
        self._end, self._wrapped = _ObjectEnd(), False
        self._content, self._has_content = "", False
        self._calls = CallDeltas(several, used_ids)

    @property
    def calls(self) -> int:
        return self._calls.count

    def feed(self, text: str, final: bool, cut: bool = False) -> tuple[str, list[dict[str, Any]]]:
        """New content, and OpenAI's deltas for the calls that began or grew.

        `cut` says that the answer ends at a limit on its length, and not by the model's choice.
        """
        self._held += text
        self._final, self._cut, self._content = final, cut, ""
        while self._state():
            pass
        return self._content, self._calls.take()

    def _take(self, count: int | None) -> str:
        taken = self._held[:count]
        self._held = self._held[len(taken) :]
        return taken

    def _find_call(self) -> tuple[int, bool]:
        """Where in the held text a call begins or might, and whether that is certain."""
        held, openers = self._held, self._form.openers
        if starts := [held.index(opener) for opener in openers if opener in held]:
            return min(starts), True
        return min(first_overlap(held, opener) for opener in openers), False

    def _leading_filler(self) -> tuple[str, bool]:
        """The markers and punctuation that the held text begins with, and if one is an opener."""
        filler = self._filler.match(self._held)[0]  # type: ignore[index]
        return filler, any(opener in filler for opener in self._form.openers)

    def _in_text(self) -> bool:
        start, found = self._find_call()
        if self._final and not found:
            self._content += self._take(None)
        else:
            self._content += self._take(len(self._held[:start].rstrip()))
        self._has_content |= bool(self._content)
        if found:
            self._state = self._between_calls
        return found

    def _between_calls(self) -> bool:
        form = self._form
        filler, marked = self._leading_filler()
        rest = self._held[len(filler) :]
        head = form.head.match(rest, partial=True) if marked and form.head else None
        if head and not head.partial:
            self._take(len(filler) + head.end())
            has_arguments = self._held.startswith("{")
            self._calls.begin(
                head["name"], "" if has_arguments else "{}", head.groupdict().get("id")
            )
            if has_arguments:
                self._read_arguments(wrapped=False)
            return True
        if (named := _NAME_FIRST.match(rest)) and (marked or named[1] in self._names):
            self._take(len(filler) + named.end())
            self._calls.begin(named[1], "")
            self._read_arguments(wrapped=True)
            return True
        if rest.startswith("{"):
            end = _ObjectEnd().find(rest)
            if end and (call := _whole_call(rest[:end])) and (marked or call[0] in self._names):
                self._take(len(filler) + end)
                self._calls.begin(*call)
                return True
            undecided = end is None
        else:
            # A marker may begin with a bracket, which the filler has then taken.
            overlap = min(first_overlap(self._held, marker) for marker in form.delimiters)
            undecided = overlap <= len(filler)
            if undecided and self._cut and self.calls:
                return False  # Half a marker after a call is no content.
            undecided |= head is not None
        if undecided and not self._final:
            return False
        self._take(len(filler))
        of_calls = filler.rstrip("[")
        if self._has_content and rest:  # Or the texts around the calls would run together.
            of_calls = of_calls.rstrip()
        self._content += filler if not self.calls or (marked and rest) else filler[len(of_calls) :]
        self._state = self._in_text
        return True

    def _read_arguments(self, wrapped: bool) -> None:
        """`wrapped` says that they are within another object, which has the name."""
        self._state, self._end, self._wrapped = self._in_arguments, _ObjectEnd(), wrapped

    def _in_arguments(self) -> bool:
        text, ending = self._take_object()
        self._calls.extend(text)
        if ending == "brace" and self._wrapped:
            self._state, self._end = self._after_arguments, _ObjectEnd(depth=1)
        elif ending:
            self._state = self._between_calls
        return ending is not None

    def _after_arguments(self) -> bool:
        _, ending = self._take_object()
        if ending:
            self._state = self._between_calls
        return ending is not None

    def _take_object(self) -> tuple[str, Literal["brace", "marker"] | None]:
        """More of the JSON object that is being read, and what has ended it, if anything has.

        Outside a string, a marker ends an object that the model has left open.
        """
        taken = ""
        while True:
            marker = self._delimiter.search(self._held, partial=not self._final)
            text = self._held[: marker.start()] if marker else self._held
            end = self._end.find(text)
            taken += self._take(end or len(text))
            if end:
                return taken, "brace"
            if not marker or marker.partial:
                return taken, None
            if not self._end.in_string:
                return taken, "marker"
            self._end.find(marker[0])
            taken += self._take(len(marker[0]))


def _whole_call(text: str) -> tuple[str, str] | None:
    """A call whose fields come in another order, or that has no arguments."""
    try:
        call = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if not isinstance(call.get("name"), str):
        return None
    arguments = call.get("arguments", call.get("parameters")) or {}
    return call["name"], arguments if isinstance(arguments, str) else json.dumps(arguments)
