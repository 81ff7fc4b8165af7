"""A request as the scheduler knows it."""

from dataclasses import dataclass

from contracts.requests import Opening, Submission
from kv.blocks import BlockHashes


class Request:
    """Prefill, decode, preemption and recovery all compute more of the known `tokens`."""

    def __init__(self, submission: Submission, block_size: int, arrived: float) -> None:
        self.submission = submission
        self.tokens = submission.prompt + submission.answer
        self.hashes = BlockHashes(self.tokens, block_size, submission.cache_salt)
        self.seat: Seat | None = None
        self.arrived = arrived
        self.opening: Opening | None = None  # from its first admission on
        # A running request, and the position up to which it is computing this one's prefix.
        self.awaited: tuple[Seat, int] | None = None
        self.needed_blocks = 0  # to be seated, when it last didn't fit
        # Faults that found it in flight, at these positions. It is forgiven once it gets past them.
        self.strikes = 0
        self.struck = range(0)

    @property
    def is_scoring(self) -> bool:
        return self.submission.scores_prompt and len(self.tokens) == len(self.submission.prompt)

    @property
    def reusable_tokens(self) -> int:
        """Those whose logits it has no need of. So no shared block is ever written."""
        if self.is_scoring:
            return len(self.opening.scores) if self.opening else 0
        return len(self.tokens) - 1

    @property
    def awaits_prefix(self) -> bool:
        if self.awaited is None:
            return False
        seat, end = self.awaited
        return seat.request.seat is seat and seat.computed < end


@dataclass(slots=True, eq=False)
class Seat:
    """A running request's hold on a slot and blocks. Steps in flight for a lost seat are void."""

    request: Request
    slot: int
    blocks: list[int]
    computed: int  # tokens whose KV is committed
    planned: int  # the same, once the steps in flight commit
    announced: int = 0  # blocks that the workers know of
    is_long: bool | None = None  # whether its prompt takes many steps; None until that is judged
    sparse_cost: float = 2.0  # of its sparse attention over dense, as its last chunks have shown

    @property
    def is_sparse(self) -> bool:
        submission = self.request.submission
        return submission.sparse and self.planned < len(submission.prompt) - 1

    @property
    def is_long_prefill(self) -> bool:
        return bool(self.is_long) and self.computed + 1 < len(self.request.tokens)

    @property
    def unplanned(self) -> int:
        """Known tokens that no step has taken. Not positive while a sample is in flight."""
        return len(self.request.tokens) - self.planned
