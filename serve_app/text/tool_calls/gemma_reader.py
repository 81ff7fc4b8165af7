"""Reading calls whose arguments are in Gemma 4's syntax, and writing those out as JSON."""

import json
from collections.abc import Collection

import regex

from serve_app.text.detokenizer import first_overlap
from serve_app.text.tool_calls.argument_types import as_json
from serve_app.text.tool_calls.call_reader import CallReader
from serve_app.text.tool_calls.interface import CallFormat

_CLOSERS = {"{": "}", "[": "]"}
_JSON_STRING_PART = regex.compile(r'(?:[^"\\]|\\.)*+', regex.DOTALL)


class GemmaCallReader(CallReader):
    """Keys and strings may be in JSON's quotes too, as a grammar has some of them written.

    The commas and colons of the JSON are this reader's own, so it is valid even if the model's
    are not. A string between Gemma's quotes streams as it comes.
    """

    def __init__(self, form: CallFormat, names: Collection[str], several: bool = True) -> None:
        super().__init__(form, names, several)
        assert form.string_quote
        self._quote = form.string_quote
        markers = "|".join(map(regex.escape, form.markers))
        self._key_end = regex.compile(rf"[:,{{}}\[\]]|{markers}")
        self._value_end = regex.compile(rf"[,{{}}\[\]]|{markers}")
        self._open: list[str] = []  # the closing brackets that are owed, the innermost last
        self._has_items = False  # whether the innermost list or object has any
        self._has_key = False  # whether a key is waiting for its value
        self._word: list[str] = []  # a value that can't be written out until it is whole

    def _in_arguments(self) -> bool:
        """Between keys and values."""
        self._held = held = self._held.lstrip(" \t\r\n,:")
        if held.startswith(self._form.delimiters) or (not held and self._final and not self._cut):
            # The model has ended the call with brackets left open.
            while self._open:
                self._close()
            return True
        if not held or (not self._final and self._is_part_of_marker(held)):
            return False
        if held[0] in "}]":
            self._take(1)
            self._close()
        elif held[0] in _CLOSERS:
            self._start_item()
            if self._wants_key:
                self._end_item('""')
            self._calls.extend(self._take(1))
            self._open.append(_CLOSERS[held[0]])
            self._has_items = self._has_key = False
        elif held.startswith(self._quote):
            self._take(len(self._quote))
            self._start_item()
            self._calls.extend('"')
            self._state = self._in_string
        elif held[0] == '"':
            self._take(1)
            self._state = self._in_json_string
        else:
            self._state = self._in_bare_word
        return True

    def _in_string(self) -> bool:
        text, closed, _ = self._held.partition(self._quote)
        if not (closed or self._final):
            text = text[: first_overlap(text, self._quote)]
        self._take(len(text) + len(closed))
        self._calls.extend(json.dumps(text, ensure_ascii=False)[1:-1])
        # If the answer ends here, the JSON stays open, and nobody takes the value for whole.
        if closed:
            self._end_item('"')
        return bool(closed)

    def _in_json_string(self) -> bool:
        self._word.append(self._take(_JSON_STRING_PART.match(self._held).end()))
        if not self._held.startswith('"'):
            return False
        self._take(1)
        text = self._take_word()
        written = as_json(f'"{text}"', set())
        self._start_item()
        self._end_item(written if written == f'"{text}"' else json.dumps(text, ensure_ascii=False))
        return True

    def _in_bare_word(self) -> bool:
        ends = self._key_end if self._wants_key else self._value_end
        end = ends.search(self._held, partial=not self._final)
        self._word.append(self._take(end.start() if end else None))
        if (not end or end.partial) and (self._cut or not self._final):
            return False
        word = self._take_word().strip()
        self._start_item()
        self._end_item(
            json.dumps(word, ensure_ascii=False) if self._wants_key else as_json(word, set())
        )
        return True

    def _is_part_of_marker(self, text: str) -> bool:
        return any(marker.startswith(text) and marker != text for marker in self._form.markers)

    def _take_word(self) -> str:
        word = "".join(self._word)
        self._word.clear()
        return word

    @property
    def _wants_key(self) -> bool:
        return self._open[-1:] == ["}"] and not self._has_key

    def _start_item(self) -> None:
        if self._has_items and not self._has_key:
            self._calls.extend(", ")

    def _end_item(self, text: str) -> None:
        """`text` is the rest of a key or a value."""
        is_key = self._wants_key
        self._calls.extend(f"{text}: " if is_key else text)
        self._has_items, self._has_key = True, is_key
        self._state = self._in_arguments

    def _close(self) -> None:
        self._calls.extend(("null" if self._has_key else "") + self._open.pop())
        self._has_items, self._has_key = bool(self._open), False
        if not self._open:
            self._state = self._between_calls
