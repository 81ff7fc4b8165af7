"""Forbidding tokens, with bit masks that the host builds while the forward pass runs.

Grammars, `bad_words`, `allowed_token_ids` and a limit on thinking all work this way. Each is a
function of the answer so far, so a new worker rebuilds it from the request's tokens.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from torch import Tensor

from contracts.requests import Sampling, ThoughtBudget
from contracts.steps import NewRequest
from execution.sampling.matchers import GrammarFollower, Grammars
from gpu_ops.torch_ops import TorchOps
from gpu_ops.transfer import Download, upload

# A thought opens an answer, but a model may write some whitespace first.
_TOKENS_BEFORE_THOUGHT = 4


def _mask_of(tokens: Iterable[int], vocab: int) -> np.ndarray:
    """Words of 32 bits, lowest first, in which only these tokens' bits are set."""
    chosen = np.zeros((vocab + 31) // 32 * 32, bool)
    chosen[list(tokens)] = True
    return np.packbits(chosen, bitorder="little").view(np.uint32)


class _BadWords:
    """Forbids the last token of each word wherever the answer ends with the word's others."""

    def __init__(self, words: Sequence[tuple[int, ...]]) -> None:
        self._last_tokens: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for word in words:
            self._last_tokens[word[:-1]].append(word[-1])
        self._prefix_lengths = {len(prefix) for prefix in self._last_tokens}
        self._longest_prefix = max(self._prefix_lengths)
        self._recent: tuple[int, ...] = ()

    def take(self, token: int) -> None:
        self._recent = (*self._recent, token)[-self._longest_prefix :]

    def forbidden(self) -> list[int]:
        endings = (self._recent[-length:] for length in self._prefix_lengths)
        return [token for ending in endings for token in self._last_tokens.get(ending, ())]


class _ThoughtCounter:
    def __init__(self, budget: ThoughtBudget) -> None:
        self.budget = budget
        self.state = "open" if budget.already_open else "not begun"
        self._tokens = 0  # taken in this state

    def take(self, token: int) -> None:
        self._tokens += 1
        if self.state == "open":
            if token in (self.budget.closer, self.budget.call_opener):
                self.state = "over"
        elif self.state == "not begun":
            if token == self.budget.opener:
                self.state, self._tokens = "open", 0
            elif self._tokens >= _TOKENS_BEFORE_THOUGHT:
                self.state = "over"

    @property
    def is_spent(self) -> bool:
        return self.state == "open" and self._tokens >= self.budget.tokens


class _Constraints:
    """All that limits one request's next token."""

    def __init__(self, sampling: Sampling, grammar: GrammarFollower | None, vocab: int) -> None:
        self.grammar, self._vocab = grammar, vocab
        allowed = _mask_of((), vocab) if sampling.allowed_tokens else _every_token(vocab)
        allowed |= _mask_of(sampling.allowed_tokens, vocab)
        single_tokens = (word[0] for word in sampling.bad_words if len(word) == 1)
        self._allowed = allowed & ~_mask_of(single_tokens, vocab)
        longer_words = [word for word in sampling.bad_words if len(word) > 1]
        self._bad_words = _BadWords(longer_words) if longer_words else None
        budget = sampling.thought_budget
        self._thought = _ThoughtCounter(budget) if budget else None
        self.is_stuck = False

    @property
    def depends_on_answer(self) -> bool:
        thinking = self._thought is not None and self._thought.state != "over"
        return thinking or self.grammar is not None or self._bad_words is not None

    def take(self, token: int) -> None:
        for follower in (self.grammar, self._bad_words, self._thought):
            if follower is not None:
                follower.take(token)

    def narrow(self, mask: np.ndarray) -> None:
        """Clear in the grammar's mask what the other constraints forbid."""
        if self._thought and self._thought.is_spent:
            mask &= _mask_of([self._thought.budget.closer], self._vocab)
        else:
            mask &= self._allowed
            if self._bad_words and (forbidden := self._bad_words.forbidden()):
                mask &= ~_mask_of(forbidden, self._vocab)
        self.is_stuck = not mask.any() or (self.grammar is not None and self.grammar.has_failed)
        if self.is_stuck:
            # The request ends here, and its row must not look like logits that overflowed.
            mask[:] = _every_token(self._vocab)


def _every_token(vocab: int) -> np.ndarray:
    mask = np.full((vocab + 31) // 32, 2**32 - 1, np.uint32)
    mask[-1] >>= -vocab % 32
    return mask


class TokenMasks:
    def __init__(self, slots: int, vocab: int, ops: TorchOps, grammars: Grammars) -> None:
        self._vocab, self._ops, self._grammars = vocab, ops, grammars
        self._constraints: dict[int, _Constraints] = {}
        self.in_use = np.zeros(slots, bool)
        # The last tokens that were sampled under a mask, on their way to the host.
        self._unread: tuple[dict[int, _Constraints], Download] | None = None

    def add_request(self, new_request: NewRequest) -> None:
        slot, sampling = new_request.slot, new_request.sampling
        self.in_use[slot] = sampling.is_masked
        if not sampling.is_masked:
            self._constraints.pop(slot, None)
            return
        grammar = self._grammars.follow(sampling.grammar) if sampling.grammar else None
        constraints = self._constraints[slot] = _Constraints(sampling, grammar, self._vocab)
        for token in new_request.tokens[new_request.prompt_length :]:
            constraints.take(token)

    def apply(self, logits: Tensor, slots: np.ndarray) -> None:
        """Waits for the step before, if the masks depend on its tokens."""
        if not (by_row := self._by_row(slots)):
            return
        requests = list(by_row.values())
        if any(constraints.depends_on_answer for constraints in requests):
            self._catch_up()
        masks = self._grammars.masks([constraints.grammar for constraints in requests], self._vocab)
        for mask, constraints in zip(masks.view(np.uint32), requests, strict=True):
            constraints.narrow(mask)
        rows = upload(np.array(list(by_row)), logits.device)
        self._ops.mask(logits, rows, upload(masks, logits.device))

    def expect(self, tokens: Tensor, slots: np.ndarray) -> None:
        """Start copying a step's tokens to the host, for the next step's masks."""
        by_row = {row: c for row, c in self._by_row(slots).items() if c.depends_on_answer}
        if by_row:
            self._unread = by_row, Download(tokens)

    def stuck(self, slots: np.ndarray) -> list[int]:
        """The rows whose grammar has failed, or for which no token was left."""
        return [row for row, constraints in self._by_row(slots).items() if constraints.is_stuck]

    def _by_row(self, slots: np.ndarray) -> dict[int, _Constraints]:
        rows = np.flatnonzero(self.in_use[slots]).tolist()
        return {row: self._constraints[slots[row]] for row in rows}

    def _catch_up(self) -> None:
        if self._unread is None:
            return
        (by_row, download), self._unread = self._unread, None
        tokens = download.wait().tolist()
        for row, constraints in by_row.items():
            if tokens[row] >= 0:  # Logits that aren't numbers yield no token, and end the request.
                constraints.take(tokens[row])
