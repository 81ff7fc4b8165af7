"""Which engines may take a stream, and when a stream leaves the engine that it is on."""

from collections.abc import Mapping
from enum import Enum, IntEnum
from typing import TypeVar

Engine = TypeVar("Engine")


class Condition(IntEnum):
    """How well an engine can take requests, from best to worst."""

    SERVING = 0
    SWAPPING = 1  # It is replacing its workers or its scheduler.
    LEAVING = 2  # Serve is stopping it, and it serves until its streams have gone.
    REBUILDING = 3  # It is loading its weights again, or doesn't answer.
    FAILED = 4  # Requests shouldn't wait for it.


class Fate(Enum):
    STAY = "stay"
    MOVE = "move"
    FAIL = "fail"


def destinations(conditions: Mapping[Engine, Condition]) -> list[Engine]:
    """Those in the best condition. A request waits on a rebuilding one if there is no better."""
    best = min(conditions.values(), default=Condition.FAILED)
    if best is Condition.FAILED:
        return []
    return [engine for engine, condition in conditions.items() if condition is best]


def fate(own: Condition, best: Condition) -> Fate:
    """What becomes of a stream, given its engine's condition and the best of any that it fits.

    Streams sit out a swap. It is shorter than computing their prompts again, and a request that
    brings down workers must stay to take the blame, or it would go round all the engines.
    """
    if own <= Condition.SWAPPING:
        return Fate.STAY
    if best < own:
        return Fate.MOVE
    return Fate.FAIL if own is Condition.FAILED else Fate.STAY
