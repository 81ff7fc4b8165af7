"""Writing a Lark grammar, rule by rule, for a tokenizer that may have markers as single tokens."""

import json
import re
from collections.abc import Callable, Collection

from serve_app.text.tool_calls.argument_shapes import StringShape

LONGEST_GRAMMAR = 2**20  # characters

TokenId = Callable[[str], int | None]


class Rules:
    """Its methods return expressions for use in other rules."""

    def __init__(
        self, token_id: TokenId, markers: Collection[str], optional_newlines: bool = False
    ) -> None:
        self._token_id, self._optional_newlines = token_id, optional_newlines
        apart = [*markers, "\n"] if optional_newlines else markers
        self._apart = re.compile(f"({'|'.join(map(re.escape, apart))})")
        self._markers = markers
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = self._size = 0

    def new_name(self) -> str:
        self._count += 1
        return f"rule{self._count}"

    def define(self, name: str, body: str) -> None:
        self._size += len(body)
        if self._size > LONGEST_GRAMMAR:
            raise ValueError(f"it is longer than {LONGEST_GRAMMAR} characters")
        self._lines.append(f"{name}: {body}")

    def add(self, body: str, options: str = "") -> str:
        """A rule, which is shared by all that ask for the same one."""
        if (body, options) not in self._names:
            name = self._names[body, options] = self.new_name()
            self.define(f"{name}[{options}]" if options else name, body)
        return self._names[body, options]

    def lexeme(self, body: str) -> str:
        """A terminal: the lexer matches all of it at once, and it can have no special token."""
        if (body, "lexeme") not in self._names:
            name = self._names[body, "lexeme"] = self.new_name().upper()
            self.define(name, body)
        return self._names[body, "lexeme"]

    def text(self, text: str) -> str:
        """No text matches a special token, so a marker that is one goes by its id."""
        parts = []
        for part in filter(None, self._apart.split(text)):
            if self.is_token(part):
                parts.append(f"<[{self._token_id(part)}]>")
            else:
                parts.append(
                    literal(part) + ("?" if self._optional_newlines and part == "\n" else "")
                )
        return " ".join(parts)

    def is_token(self, marker: str) -> bool:
        return marker in self._markers and self._token_id(marker) is not None

    def bare_string(self, shape: StringShape, closer: str, nullable: bool = False) -> str:
        """A string with nothing escaped, and the closer after it."""
        is_token = self.is_token(closer)
        if shape.choices:
            ways = list(map(literal, shape.choices))
        else:
            # A spelled closer among the required characters would be taken for a part of them.
            required = "(?s:.)" if is_token else f"[^\\x{ord(closer[0]):02x}]"
            more = "" if shape.longest is None else shape.longest - shape.shortest
            ways = [f"/{required}{{{shape.shortest}}}(?s:.){{0,{more}}}/"]
        value = " | ".join([*ways, '"null"'] if nullable else ways)
        if is_token:
            return f"{self.lexeme(value)} {self.text(closer)}"
        # A lazy rule ends as soon as it matches, where the text would run on past the closer.
        return self.add(f"({value}) {literal(closer)}", "lazy")

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
