"""Where a request's recurrent state is copied to a snapshot.

A state can be copied only between steps, and resumed from only at the end of a block. Decodes pass
every position, so their snapshots cost just the copy. In a prompt a chunk must end at the snapshot,
which may cost the request a step, so prompts get few. Distances are counted in the kind's interval,
which is 64 positions.
"""

from contracts.arithmetic import ceil_div
from kv.held_state import HeldState
from scheduling.request_state import RunningRequest
from scheduling.step_builder import Step

# A long prompt gets a snapshot after this many intervals, so that a fault repeats no more of it.
_LONG_PROMPT_INTERVALS = 64


def cut_chunk(running: RunningRequest, state: HeldState, count: int) -> int:
    """How many of its next `count` tokens a chunk may take, if it is to end at a snapshot."""
    start, end = running.planned, running.planned + count
    for position in running.snapshot_points:
        if start < position <= end:
            return position - start
    last_boundary = end - end % state.rules.block_size
    is_last_chunk = end == len(running.request.tokens)
    if not is_last_chunk and last_boundary > start and _is_far(state, last_boundary):
        return last_boundary - start
    return count


def plan_snapshots(step: Step) -> None:
    """Add to a finished plan the snapshots that are due after any of its steps."""
    plan = step.plan
    most_tokens = plan.steps * (1 + max(plan.drafts, default=0))  # that a decode may compute
    for chunk, running in enumerate(step.requests):
        state, end = running.tables.state, running.planned + running.drafts_in_flight
        assert state is not None
        if chunk >= plan.decodes:
            if _ends_at_snapshot(running, state):
                _add_snapshot(step, running, state, end)
        elif end >= state.due:
            size, interval = state.rules.block_size, state.rules.interval
            first = ceil_div(max(state.due, end - most_tokens + 1), size) * size
            for position in range(first, running.reach(0) + 1, interval):
                _add_snapshot(step, running, state, position)


def _ends_at_snapshot(running: RunningRequest, state: HeldState) -> bool:
    end = running.planned
    if end % state.rules.block_size:
        return False
    is_last_chunk = end == len(running.request.tokens)
    is_due = is_last_chunk and end >= state.due
    return is_due or end in running.snapshot_points or _is_far(state, end)


def _is_far(state: HeldState, position: int) -> bool:
    return position - state.last_position >= _LONG_PROMPT_INTERVALS * state.rules.interval


def _add_snapshot(step: Step, running: RunningRequest, state: HeldState, position: int) -> None:
    """A snapshot preempts nobody. If the pool has no room for it, a later one stands in."""
    if blocks := state.add_snapshot(position):
        step.plan.snapshots.extend((position, running.slot, *blocks))
        step.state_copies += 1
