"""What the scheduler and the workers say to each other."""

from array import array
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from contracts.images import ImageChunk, ImageCost
from contracts.requests import Sampling, Score

# In place of a token that a step in flight has yet to sample. The worker has it on the device.
LAST_SAMPLED = -1
# In a result, in place of the token of a request whose logits were not numbers.
NO_TOKEN = -1
# In place of the adapter slot of a request for the base model.
NO_ADAPTER = -1


def _ints() -> array:
    return array("i")


class NewRequest(NamedTuple):
    """A request takes a slot. Whatever the sampler keeps about it is rebuilt from this."""

    slot: int
    sampling: Sampling
    prompt_length: int = 0
    tokens: array = _ints()  # all that are known, if penalties or masks need them
    early_stops: frozenset[int] = frozenset()  # forbidden until it has `min_tokens`
    # Its KV before this position is sealed, and perhaps shared. Tokens that are computed again
    # there, to bring a recurrent state up from its snapshot, store none.
    sealed_end: int = 0
    rope_shift: int = 0  # of the images before its first chunk
    adapter_slot: int = NO_ADAPTER
    max_length: int = 2**31 - 1  # of prompt and answer together, which drafts must not pass


class Scoring(NamedTuple):
    """A chunk of a prompt whose tokens are to be scored."""

    chunk: int
    following: array  # the prompt's next token, for each of the chunk's that has one
    top_logprobs: int


@dataclass(slots=True)
class StepPlan:
    """One forward pass over chunks of several requests.

    A running request holds a *slot*, under which workers keep its block tables and its sampling
    settings. A plan carries only what is new, so its size doesn't grow with the context.
    """

    epoch: int
    sequence: int
    # One entry for each chunk. The first `decodes` chunks are single tokens.
    slots: array = field(default_factory=_ints)
    starts: array = field(default_factory=_ints)
    counts: array = field(default_factory=_ints)
    decodes: int = 0
    tokens: array = field(default_factory=_ints)  # of all chunks, end to end
    sampled: array = field(default_factory=_ints)  # the chunks that yield a new token
    # A plan of only decodes may be a *run* of several steps. Each takes the tokens that the one
    # before sampled, one position further on.
    steps: int = 1
    # It may also speculate. These are then the most drafts that each decode verifies in each step.
    # While such a plan is in flight, the starts of its requests' later decodes are lower bounds.
    drafts: array = field(default_factory=_ints)
    # For drafters, pairs of a chunk that ends inside its prompt and the prompt's next token.
    next_tokens: array = field(default_factory=_ints)
    # Changes to block tables, as quadruples: cache group, slot, index in the table, block. No entry
    # comes twice in a plan. One that has fallen behind a window is set to the scratch block.
    new_blocks: array = field(default_factory=_ints)
    new_requests: list[NewRequest] = field(default_factory=list)
    scorings: list[Scoring] = field(default_factory=list)
    images: list[ImageChunk] = field(default_factory=list)  # in the order of their tokens
    # Pairs of a host block and a device block, to copy in this order before the forward pass.
    to_host: array = field(default_factory=_ints)
    from_host: array = field(default_factory=_ints)
    # Snapshots to copy to live states next, as rows of a slot and the snapshot's blocks.
    restores: array = field(default_factory=_ints)
    # Live states to copy to new snapshots, as rows of the position at which to do it, a slot, and
    # the snapshot's blocks. With speculation, it may be a later plan that gets to the position.
    snapshots: array = field(default_factory=_ints)

    @property
    def copies(self) -> int:
        return (len(self.to_host) + len(self.from_host)) // 2

    @property
    def rows(self) -> int:
        """The most tokens that one of its steps computes."""
        return len(self.tokens) + sum(self.drafts)


def decode_plan(slots: Any, starts: Any, tokens: Any = None, steps: int = 1) -> StepPlan:
    """One that a worker makes for itself, from numpy's arrays, for requests that it knows."""
    count = len(slots)
    return StepPlan(
        epoch=0,
        sequence=0,
        slots=array("i", slots.tolist()),
        starts=array("i", starts.tolist()),
        counts=array("i", [1] * count),
        decodes=count,
        tokens=array("i", [LAST_SAMPLED] * count if tokens is None else tokens.tolist()),
        steps=steps,
    )


@dataclass(frozen=True, slots=True)
class StepResult:
    epoch: int
    sequence: int
    # One for each of the plan's `sampled`, step after step. Ranks that don't sample give none.
    tokens: list[int]
    seconds: float  # on the device, for all the steps
    scores: dict[int, Score] = field(default_factory=dict)  # by index in `tokens`
    prompt_scores: list[list[Score]] = field(default_factory=list)  # for each of its `scorings`
    stuck: list[int] = field(default_factory=list)  # indexes in `tokens` whose grammar failed
    # If the plan has drafts: for each decode, step after step, how many were verified, and how many
    # of `tokens` it has. That is one more than were accepted, or none if its answer had ended.
    drafted: list[int] = field(default_factory=list)
    kept: list[int] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class StepCost:
    """A step's time as a linear function of its work, measured at start-up."""

    fixed: float
    per_token: float
    per_pair: float
    per_copy: float = 0.0  # of a block, to or from the host
    per_scored_token: float = 0.0  # more, for a prompt's token whose log-probability is wanted
    per_state_copy: float = 0.0  # of a recurrent state, to or from a snapshot
    image: ImageCost = field(default_factory=ImageCost)

    # Reading a key from memory takes about as long as scoring this many queries against it.
    READ_QUERIES = 32

    @classmethod
    def pairs(cls, start: float, count: int) -> float:
        """The attention work of `count` tokens that follow `start` others."""
        return (count + cls.READ_QUERIES) * (start + count / 2)

    def seconds(self, tokens: int, pairs: float, scored: int = 0) -> float:
        scoring = self.per_scored_token * scored
        return self.fixed + self.per_token * tokens + self.per_pair * pairs + scoring
