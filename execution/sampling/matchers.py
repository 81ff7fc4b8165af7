"""Following answers through their grammars, to tell which tokens may come next."""

import functools
import os
from collections.abc import Iterable, Sequence

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par

from contracts.requests import Grammar, Vocabulary

_KEPT_COMPILED = 1024
_MASK_THREADS = 4


class GrammarFollower:
    """Where one answer stands in its grammar."""

    def __init__(self, matcher: LLMatcher, grammar: Grammar, vocabulary: Vocabulary) -> None:
        self.matcher, self.thought = matcher, grammar.thought
        self.opener, self._closer = vocabulary.thought_tokens or (-1, -1)
        self._call_opener = grammar.call_opener

    @property
    def has_failed(self) -> bool:
        return self.matcher.is_error()

    def take(self, token: int) -> None:
        if self.thought == "open" and token != self._call_opener:
            self.thought = "none" if token == self._closer else "open"
        elif self.thought == "allowed" and token == self.opener:
            self.thought = "open"
        else:
            self.thought = "none"
            self.matcher.consume_token(token)


class Grammars:
    _vocabulary: Vocabulary

    def learn(self, vocabulary: Vocabulary) -> None:
        """Call it before any grammar arrives."""
        tokenizer = LLTokenizer(vocabulary.tokenizer_json, vocabulary.size, vocabulary.end_tokens)
        self._vocabulary = vocabulary
        # A thought is free, but to end in it would be to end with no answer.
        self._in_thought = allocate_token_bitmask(1, vocabulary.size).view(np.uint32)[0]
        for token in vocabulary.end_tokens or ():
            self._in_thought[token // 32] &= ~np.uint32(1 << token % 32)
        self._threads = LLExecutor(min(_MASK_THREADS, len(os.sched_getaffinity(0))))
        self._compiled = functools.lru_cache(_KEPT_COMPILED)(
            lambda text: LLMatcher(tokenizer, text, log_level=0)
        )

    def compile(self, texts: Iterable[str]) -> None:
        """Do now, on any thread, what would otherwise hold up the step in which they arrive."""
        for text in texts:
            self._compiled(text)

    def follow(self, grammar: Grammar) -> GrammarFollower:
        return GrammarFollower(self._compiled(grammar.text).deep_copy(), grammar, self._vocabulary)

    def masks(self, followers: Sequence[GrammarFollower | None], vocab: int) -> np.ndarray:
        """int32 [followers, words of `vocab` bits]. A row without a follower allows every token."""
        by_row = {row: follower for row, follower in enumerate(followers) if follower is not None}
        if not by_row:
            return allocate_token_bitmask(len(followers), vocab)
        masks = allocate_token_bitmask(len(followers), self._vocabulary.size)
        bound = [(f.matcher, row) for row, f in by_row.items() if f.thought != "open"]
        if bound:
            fill_next_token_bitmask_par(self._threads, bound, masks)
        for row, follower in by_row.items():
            words = masks[row].view(np.uint32)
            if follower.thought == "open":
                words[:] = self._in_thought
            elif follower.thought == "allowed":
                words[follower.opener // 32] |= 1 << follower.opener % 32
        # The tokenizer may have more tokens than the model.
        return np.ascontiguousarray(masks[:, : (vocab + 31) // 32])
