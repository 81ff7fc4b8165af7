"""Tokens into text that is safe to send: no half character, and no part of a stop string."""

from collections.abc import Collection, Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = range(4, 8)  # one of these starts on a whole character


class Detokenizer:
    def __init__(
        self,
        codec: Tokenizer,
        preceding: Sequence[int] = (),
        stops: Sequence[str] = (),
        keep_stop: bool = False,
        skip_special_tokens: bool = True,
        markers: Collection[int] = (),
    ) -> None:
        """With the `preceding` tokens, the first word keeps its leading space.

        `markers` are special tokens that are shown even so, for a parser to find.
        """
        self._codec, self._stops, self._keep_stop = codec, stops, keep_stop
        self._skip_special, self._markers = skip_special_tokens, markers
        contexts = (list(preceding[-count:]) for count in _CONTEXT_TOKENS)
        whole = (c for c in contexts if not codec.decode(c, skip_special_tokens).endswith(_BROKEN))
        self._stream = DecodeStream(next(whole, []), skip_special_tokens)
        self._undecoded: list[int] = []
        self._held = ""
        self.stopped_by: str | None = None
        self.may_stop = True

    def feed(self, token: int) -> str:
        """The text that this token sets free. Feed no more once `stopped_by` is set."""
        self._undecoded.append(token)
        try:
            piece = self._stream.step(self._codec, token)
        except Exception:  # bytes that changed how earlier ones read; tokenizers has no subclass
            self._stream = DecodeStream(skip_special_tokens=self._skip_special)
            piece = self._codec.decode([token], self._skip_special)
        if piece is None and token in self._markers:
            piece = self._codec.id_to_token(token)
        if piece is None:
            return ""
        self._undecoded.clear()
        return self._release(piece) if self._stops else piece

    def flush(self) -> str:
        """What is left when the answer ends without a stop string."""
        rest = self._codec.decode(self._undecoded, self._skip_special).rstrip(_BROKEN)
        return self._release(rest) + self._held

    def _release(self, piece: str) -> str:
        text = self._held + piece
        found = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found and self.may_stop:
            end, start, self.stopped_by = min(found)
            self._held = ""
            return text[: end if self._keep_stop else start]
        safe = min((first_overlap(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]


def first_overlap(text: str, stop: str) -> int:
    """Where the longest end of `text` that could grow into `stop` begins."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
