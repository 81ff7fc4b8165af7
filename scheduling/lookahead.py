"""How far ahead of the workers the scheduler plans."""

from collections.abc import Sequence
from itertools import islice

from scheduling.runs import SHORTEST_RUN_SECONDS
from scheduling.step_builder import Step

# Calls queue up behind the running ones until they cover Ray's round trip. That grows with the
# number of workers, as the length of a run does, so one whole run is always enough.
_SHARE_OF_A_RUN = 0.8
_SECONDS_FOR_AN_EXTRA_CALL = 0.004


def has_room(
    in_flight: Sequence[Step], stages: int, run_seconds: float = SHORTEST_RUN_SECONDS
) -> bool:
    """Whether to send another call. Each pipeline stage needs one, and one more must wait."""
    if len(in_flight) <= stages:
        return True
    round_trip = _SHARE_OF_A_RUN * run_seconds
    queued = sum(step.seconds for step in islice(in_flight, stages, None))
    extra_calls = round(round_trip / _SECONDS_FOR_AN_EXTRA_CALL)
    return len(in_flight) <= stages + extra_calls and queued < round_trip
