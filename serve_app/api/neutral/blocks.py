"""One choice's deltas as a row of blocks, for dialects whose events open, extend and close them."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from serve_app.api.neutral.events import Delta

Kind = Literal["reasoning", "content", "call"]


@dataclass(slots=True)
class Block:
    position: int
    kind: Kind
    call_id: str = ""
    name: str = ""  # of the function that is called
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, that of its arguments."""
        return "".join(self.pieces)


class BlockEvent(NamedTuple):
    step: Literal["open", "extend", "close"]
    block: Block
    text: str = ""  # by which it is extended


class Blocks:
    """At most one block is open. A new one opens for each call, and whenever the kind changes."""

    def __init__(self) -> None:
        self.all: list[Block] = []
        self._open: Block | None = None
        self._events: list[BlockEvent] = []

    def feed(self, delta: Delta) -> list[BlockEvent]:
        self._events = []
        # The rest of the open call was written before anything else that the delta has.
        for call in delta.calls:
            if call.id is None:
                self._extend(call.arguments)
        self._write("reasoning", delta.reasoning)
        self._write("content", delta.content)
        for call in delta.calls:
            if call.id is not None:
                self._begin(Block(len(self.all), "call", call.id, call.name or ""))
                self._extend(call.arguments)
        if delta.finish_reason == "stop" and all(block.kind == "reasoning" for block in self.all):
            # Clients look for the text of a finished answer, and some ask again until there is one.
            self._begin(Block(len(self.all), "content"))
        if delta.finish_reason:
            self._close()
        return self._events

    def _write(self, kind: Kind, text: str) -> None:
        if text and not (self._open and self._open.kind == kind):
            self._begin(Block(len(self.all), kind))
        self._extend(text)

    def _begin(self, block: Block) -> None:
        self._close()
        self.all.append(block)
        self._open = block
        self._events.append(BlockEvent("open", block))

    def _extend(self, text: str) -> None:
        if text:
            assert self._open
            self._open.pieces.append(text)
            self._events.append(BlockEvent("extend", self._open, text))

    def _close(self) -> None:
        if self._open:
            self._events.append(BlockEvent("close", self._open))
        self._open = None
