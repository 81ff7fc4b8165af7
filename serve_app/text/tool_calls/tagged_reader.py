"""Reading calls whose arguments stand between tags, and writing those arguments out as JSON."""

import json
from collections.abc import Mapping
from typing import Any

from serve_app.text.tool_calls.argument_shapes import constrained_types
from serve_app.text.tool_calls.argument_types import argument_types, as_json
from serve_app.text.tool_calls.call_reader import CallReader
from serve_app.text.tool_calls.interface import CallFormat


class TaggedCallReader(CallReader):
    """It still reads a call that is in JSON, as a whole or after its name.

    A string streams as it comes. Any other value is held until it ends, since only all of it
    shows its type.
    """

    def __init__(
        self, form: CallFormat, parameters: Mapping[str, Any], several: bool = True
    ) -> None:
        """`parameters` has the schema of each function that may be called, by its name."""
        super().__init__(form, parameters, several)
        assert form.tags
        self._tags, self._parameters = form.tags, parameters
        self._schema: dict[str, Any] = {}  # of the function that is being called
        self._has_arguments = False
        self._key = ""
        self._types: set[str] = set()
        self._value: list[str] = []

    def _find_call(self) -> tuple[int, bool]:
        start, found = super()._find_call()
        position = 0
        while self._tags.head_opens_calls:
            head = self._tags.head.search(self._held, position, partial=True)
            if not head or head.start() >= start:
                break
            if head.partial or head[1].strip() in self._names:
                return head.start(), not head.partial
            position = head.end()
        return start, found

    def _between_calls(self) -> bool:
        filler, marked = self._leading_filler()
        head = self._tags.head.match(self._held, len(filler), partial=True)
        if not head or not (marked or self._tags.head_opens_calls):
            return super()._between_calls()
        if head.partial:
            return self._final and super()._between_calls()
        name = head[1].strip()
        if not (marked or name in self._names):
            return super()._between_calls()
        self._take(head.end())
        self._calls.begin(name, "")
        self._schema, self._has_arguments = self._parameters.get(name) or {}, False
        self._state = self._before_arguments
        return True

    def _before_arguments(self) -> bool:
        self._held = self._held.lstrip()
        if self._held.startswith("{"):
            self._read_arguments(wrapped=False)
        elif self._held or self._final:
            self._calls.extend("{")
            self._state = self._between_arguments
        return self._state != self._before_arguments

    def _between_arguments(self) -> bool:
        self._held = held = self._held.lstrip()
        key, closer = self._tags.key.match(held, partial=True), self._tags.call_closer
        if key and not key.partial:
            self._take(key.end())
            self._key = key[1].strip()
            types_of = constrained_types if self._tags.constrained else argument_types
            self._types = types_of(self._schema, self._key)
            self._state = self._before_value
            return True
        if held.startswith(closer):
            self._take(len(closer))
        elif (key or closer.startswith(held)) and (self._cut or not self._final):
            return False
        # The call is over, whether the model has closed it or gone on to something else.
        self._calls.extend("}")
        self._state = self._between_calls
        return True

    def _before_value(self) -> bool:
        if not self._held:
            return False
        self._held = self._held.removeprefix(self._tags.value_padding)
        if self._is_string:
            self._write_argument('"')
        self._state = self._in_value
        return True

    def _in_value(self) -> bool:
        end = self._tags.value_end.search(self._held, partial=True)
        text = self._take(end.start() if end else None)
        if self._is_string:
            self._calls.extend(json.dumps(text, ensure_ascii=False)[1:-1])
        else:
            self._value.append(text)
        if end and not end.partial:
            self._take(end.end() - end.start())
        elif self._final and self._tags.value_closer in self._held:
            self._take(None)  # The answer ends here, so nothing can show that the tag was text.
        else:
            # If the answer ends here, the JSON stays open, and nobody takes the value for whole.
            return False
        if self._is_string:
            self._calls.extend('"')
        else:
            self._write_argument(as_json("".join(self._value), self._types))
            self._value.clear()
        self._state = self._between_arguments
        return True

    @property
    def _is_string(self) -> bool:
        return self._types == {"string"}

    def _write_argument(self, value: str) -> None:
        comma = ", " if self._has_arguments else ""
        self._calls.extend(f"{comma}{json.dumps(self._key, ensure_ascii=False)}: {value}")
        self._has_arguments = True
