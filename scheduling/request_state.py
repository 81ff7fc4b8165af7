"""A request as the scheduler knows it, and what it holds while it runs."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from contracts.images import Image
from contracts.requests import PromptReport, Submission
from contracts.steps import NO_ADAPTER
from kv.hashes import BlockHashes
from kv.tables import BlockTables


class Request:
    """Prefill, decode, preemption and recovery all compute more of the known `tokens`."""

    def __init__(self, submission: Submission, prompt_hashes: BlockHashes, arrived: float) -> None:
        self.submission = submission
        # The choices of one prompt share its tokens and hashes, until each has an answer.
        self.tokens, self.hashes = submission.prompt, prompt_hashes
        if submission.answer:
            self._begin_answer(submission.answer)
        self.arrived = arrived
        self.running: RunningRequest | None = None  # None while it waits, and once it has ended
        self.prompt_report: PromptReport | None = None  # set when it is first admitted
        self.pending_prefix: PendingPrefix | None = None
        # How many blocks it needed when it last didn't fit. Until that many are free, there is no
        # point in looking it up in the prefix cache again.
        self.needed_blocks = 0
        # Faults that found it in flight, at these positions. It is forgiven once it gets past them.
        self.strikes = 0
        self.struck = range(0)

    def append(self, token: int) -> None:
        if self.tokens is self.submission.prompt:
            self._begin_answer(array("i", [token]))
        else:
            self.tokens.append(token)

    def _begin_answer(self, answer: array) -> None:
        self.tokens = self.submission.prompt + answer
        self.hashes = self.hashes.continued_by(self.tokens)

    @property
    def is_scoring(self) -> bool:
        """Whether its next chunk must yield the log-probabilities of the prompt's tokens."""
        return self.submission.scores_prompt and len(self.tokens) == len(self.submission.prompt)

    @property
    def reusable_tokens(self) -> int:
        """How many tokens may come from the prefix cache: those whose logits it doesn't need.

        The last token is always computed, so a request never writes to a block that it shares.
        """
        if self.is_scoring:
            return len(self.prompt_report.scores) if self.prompt_report else 0
        return len(self.tokens) - 1

    @property
    def awaits_prefix(self) -> bool:
        if self.pending_prefix is None:
            return False
        producer, end = self.pending_prefix
        return producer.is_live and producer.computed < end


@dataclass(slots=True)
class Acceptance:
    """Evidence of how often a draft is kept if those before it were. Old evidence fades."""

    accepted: float = 0.0
    tried: float = 0.0

    def add(self, accepted: int, drafts: int) -> None:
        self.accepted += accepted
        self.tried += min(accepted + 1, drafts)

    def fade(self, kept_share: float) -> None:
        self.accepted *= kept_share
        self.tried *= kept_share

    def rate(self, prior: float, prior_tries: float) -> float:
        return (self.accepted + prior * prior_tries) / (self.tried + prior_tries)


@dataclass(slots=True, eq=False)
class RunningRequest:
    """A request's hold on a slot and on blocks, from one admission until it ends or is preempted.

    A request that is admitted again gets a new one, so the results of steps that were planned for
    the old one are recognized and dropped.
    """

    request: Request
    slot: int
    tables: BlockTables
    computed: int  # tokens whose KV is committed
    planned: int  # the same, once the steps in flight commit, if they accept no drafts
    # Where the prefix cache let it start. While `computed` is less, the blocks in between are on
    # their way from the host tier.
    resumed_at: int
    # Its KV before this position was sealed when it started, or at the last fault. While `computed`
    # is less, its recurrent state is catching up from a snapshot.
    sealed_end: int = 0
    adapter_slot: int = NO_ADAPTER
    # The positions in its prompt, in order, at which it leaves snapshots for other requests.
    snapshot_points: list[int] = field(default_factory=list)
    embedded: Image | None = None  # the last of its images that the workers were sent
    is_live: bool = True  # False once it has given up its slot and blocks
    is_announced: bool = False  # whether the workers know that it has the slot
    last_step: int = -1  # the sequence number of the latest plan that it is in
    last_turn: int = 0  # when it last decoded, while there were more decodes than fit a step
    is_long: bool | None = None  # whether its prompt takes many steps; None until that is judged
    sparse_cost: float = 2.0  # of its sparse attention over dense, as its last chunks have shown
    drafts_in_flight: int = 0  # how far beyond `planned` those steps may take it
    acceptance: Acceptance = field(default_factory=Acceptance)

    def reach(self, more: int) -> int:
        """The furthest that it can get with the steps in flight and `more` tokens."""
        return min(self.planned + self.drafts_in_flight + more, self.request.submission.max_length)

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


class PendingPrefix(NamedTuple):
    """A prefix of a waiting request that a running one is computing."""

    producer: RunningRequest
    end: int  # the position up to which the two have the same tokens
