"""What the scheduler and the workers say to each other."""

from array import array
from dataclasses import dataclass, field

from contracts.requests import Sampling

# In place of a token that a step in flight has yet to sample. The worker has it on the device.
LAST_SAMPLED = -1


def _ints() -> array:
    return array("i")


@dataclass(slots=True)
class StepPlan:
    """One forward pass over pieces of several requests.

    A running request holds a *slot*, under which workers keep its block table and its sampling
    settings. A plan carries only what is new, so its size doesn't grow with the context.
    """

    epoch: int
    sequence: int
    # One entry for each piece. The first `decodes` pieces are single tokens.
    slots: array = field(default_factory=_ints)
    starts: array = field(default_factory=_ints)
    counts: array = field(default_factory=_ints)
    decodes: int = 0
    tokens: array = field(default_factory=_ints)  # of all pieces, end to end
    sampled: array = field(default_factory=_ints)  # the pieces that yield a new token
    new_blocks: array = field(default_factory=_ints)  # triples: slot, place in its table, block
    arrivals: list[tuple[int, Sampling]] = field(default_factory=list)  # by slot


@dataclass(frozen=True, slots=True)
class StepResult:
    epoch: int
    sequence: int
    tokens: list[int]  # one for each of the plan's `sampled`; empty from ranks that don't sample
    seconds: float  # on the device


@dataclass(frozen=True, slots=True)
class StepCost:
    """A step's time as a linear function of its work, measured at start-up."""

    fixed: float
    per_token: float
    per_pair: float

    # Reading a key from memory takes about as long as scoring this many queries against it.
    READ_QUERIES = 32

    @classmethod
    def pairs(cls, start: int, count: int) -> float:
        """The attention work of `count` tokens that follow `start` others."""
        return (count + cls.READ_QUERIES) * (start + count / 2)

    def seconds(self, tokens: int, pairs: float) -> float:
        return self.fixed + self.per_token * tokens + self.per_pair * pairs
