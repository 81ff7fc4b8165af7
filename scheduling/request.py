"""A request as the scheduler knows it."""

from dataclasses import dataclass

from contracts.requests import Submission
from kv.blocks import BlockHashes


class Request:
    """Prefill, decode, preemption and recovery all compute more of the known `tokens`."""

    __slots__ = ("cached_tokens", "hashes", "seat", "strikes", "submission", "tokens", "trial_end")

    def __init__(self, submission: Submission, block_size: int) -> None:
        self.submission = submission
        self.tokens = submission.prompt + submission.answer
        self.hashes = BlockHashes(self.tokens, block_size, submission.cache_salt)
        self.seat: Seat | None = None
        self.cached_tokens: int | None = None  # found at its first admission
        # Faults that found it in flight. They are forgiven once it computes up to `trial_end`.
        self.strikes = 0
        self.trial_end = 0


@dataclass(slots=True, eq=False)
class Seat:
    """A running request's hold on a slot and blocks. Steps in flight for a lost seat are void."""

    request: Request
    slot: int
    blocks: list[int]
    computed: int  # tokens whose KV is committed
    planned: int  # the same, once the steps in flight commit
    announced: int = 0  # blocks that the workers know of

    @property
    def unplanned(self) -> int:
        """Known tokens that no step has taken. Not positive while a sample is in flight."""
        return len(self.request.tokens) - self.planned
