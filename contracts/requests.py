"""What the ingress and the scheduler say to each other."""

from array import array
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

# "fault": the request brought workers down while it ran alone.
Finish = Literal["stop", "length", "fault"]


@dataclass(frozen=True, slots=True)
class Sampling:
    """How a request's next token is drawn. The noise depends on seed and position alone."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 is no limit
    min_p: float = 0.0
    seed: int = 0


@dataclass(frozen=True, slots=True)
class Submission:
    """A request, new or resumed: everything that a scheduler needs to carry it on."""

    id: int
    prompt: array
    max_length: int  # of prompt and answer together
    sampling: Sampling = Sampling()
    stop_tokens: frozenset[int] = frozenset()
    cache_salt: bytes = b""
    answer: array = field(default_factory=lambda: array("i"))


class Progress(NamedTuple):
    """One new token of a request's answer, or its end without one."""

    id: int
    position: int  # in the answer
    token: int | None
    finish: Finish | None
    cached_tokens: int
