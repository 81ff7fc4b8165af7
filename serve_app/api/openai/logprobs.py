"""Scores in OpenAI's two forms, and in vLLM's form for a prompt."""

import codecs
from collections.abc import Sequence
from typing import Any

from llguidance import LLTokenizer

from contracts.requests import Score


class TokenNames:
    def __init__(self, tokenizer: LLTokenizer, as_ids: bool) -> None:
        self._tokenizer, self._as_ids = tokenizer, as_ids

    def bytes_of(self, token: int) -> bytes:
        return self._tokenizer.decode_bytes([token])

    def name(self, token: int) -> str:
        if self._as_ids:
            return f"token_id:{token}"
        data = self.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def chat_logprobs(names: TokenNames, tokens: list[int], scores: list[Score]) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        data = list(names.bytes_of(token))
        return {"token": names.name(token), "logprob": logprob, "bytes": data}

    content = []
    for token, score in zip(tokens, scores, strict=True):
        top = list(map(entry, score.top_tokens, score.top_logprobs))
        content.append(entry(token, score.logprob) | {"top_logprobs": top})
    return {"content": content}


def prompt_logprobs(
    names: TokenNames, prompt: Sequence[int], scores: list[Score], top_count: int
) -> list[dict[str, Any] | None]:
    """For each token but the first: it and the likeliest tokens in its place, by their ids."""

    rendered: list[dict[str, Any] | None] = [None]
    for token, score in zip(prompt[1:], scores, strict=True):
        entries = {}
        for other, (logprob, rank) in ranked(token, score, top_count).items():
            entries[str(other)] = {
                "logprob": logprob,
                "rank": rank,
                "decoded_token": names.name(other),
            }
        rendered.append(entries)
    return rendered


def ranked(token: int, score: Score, top_count: int) -> dict[int, tuple[float, int]]:
    """The logprob and rank of a token, and of the likeliest tokens in its place."""
    entries = {token: (score.logprob, score.rank)}
    top = zip(score.top_tokens[:top_count], score.top_logprobs, strict=False)
    for rank, (other, logprob) in enumerate(top, start=1):
        entries.setdefault(other, (logprob, rank))
    return entries


class CompletionLogprobs:
    """For one choice, whose offsets run on from chunk to chunk."""

    def __init__(self, names: TokenNames, top_count: int) -> None:
        self._names, self._top_count = names, top_count
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def render(self, tokens: Sequence[int], scores: Sequence[Score | None]) -> dict[str, Any]:
        """A prompt's first token has no score."""
        names, offsets, tops = [], [], []
        for token, score in zip(tokens, scores, strict=True):
            names.append(self._names.name(token))
            offsets.append(self._offset)
            self._offset += len(self._decoder.decode(self._names.bytes_of(token)))
            tops.append(self._top(token, score) if score else None)
        chosen = [score.logprob if score else None for score in scores]
        return {
            "tokens": names,
            "token_logprobs": chosen,
            "top_logprobs": tops,
            "text_offset": offsets,
        }

    def _top(self, token: int, score: Score) -> dict[str, float]:
        top: dict[str, float] = {}
        # A prompt's scores have more alternatives than this if `prompt_logprobs` asked for more.
        likeliest = zip(score.top_tokens[: self._top_count], score.top_logprobs, strict=False)
        for other, logprob in (*likeliest, (token, score.logprob)):
            top.setdefault(self._names.name(other), logprob)
        return top
