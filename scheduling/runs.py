"""Runs: several decode steps in one plan, so that the cost of a call is spread over them all."""

from array import array

from contracts.settings import Settings
from scheduling.queues import RequestQueues
from scheduling.step_builder import Step

MAX_STEPS = 64
# A new request waits for the runs in flight, and a run's tokens reach the client together. So a run
# is only as long as it must be to hide its call: this many times what sending the call takes.
_CALLS_IN_A_RUN = 10
SHORTEST_RUN_SECONDS, _LONGEST_RUN_SECONDS = 0.010, 0.050
_SMOOTHING = 0.05


class CallCost:
    """What it takes to send a plan to every worker, which grows with their number."""

    def __init__(self, workers: int) -> None:
        # One worker's call is always hidden by the shortest run, even on a busy host.
        self._longest = _LONGEST_RUN_SECONDS if workers > 1 else SHORTEST_RUN_SECONDS
        self._seconds = SHORTEST_RUN_SECONDS / _CALLS_IN_A_RUN

    def observe(self, seconds: float) -> None:
        # One stall of a busy host shouldn't lengthen many runs.
        self._seconds += _SMOOTHING * (min(seconds, 3 * self._seconds) - self._seconds)

    @property
    def run_seconds(self) -> float:
        return min(max(_CALLS_IN_A_RUN * self._seconds, SHORTEST_RUN_SECONDS), self._longest)


def can_become_run(step: Step, queues: RequestQueues, settings: Settings) -> bool:
    """Only decodes can, while no prompt is under way."""
    # In a pipeline, the other micro-batches must go between one step of a request and its next.
    if step.plan.decodes < len(step.requests) or settings.pipeline_parallel_size > 1:
        return False
    if len(step.requests) == len(queues.running):
        return True
    return not any(running.unplanned > 0 for running in queues.running.values())


def make_run(step: Step, steps: int, queues: RequestQueues) -> None:
    """Lengthen a step of decodes to at most `steps`.

    The run ends with the first answer to reach its greatest length. An answer that stops sooner
    is computed to the run's end, and the rest is dropped. No request is preempted for a run.
    """
    for running in step.requests:
        steps = min(steps, running.request.submission.max_length - running.reach(0))
    while steps > 1 and _blocks_missing(step, steps - 1) > queues.pool.available:
        steps //= 2
    if steps > 1:
        _lengthen(step, steps, drafts=0)


def can_have_drafts(step: Step) -> bool:
    """A drafter goes on from a request's last step on these workers, and only in an answer."""
    if step.plan.new_requests:
        return False
    return all(len(each.request.submission.prompt) < each.planned for each in step.requests)


def make_speculative_run(step: Step, steps: int, drafts: array, queues: RequestQueues) -> None:
    """The same with drafts, if the pool has room for them. The workers end each answer in time."""
    most, requests = max(drafts), step.requests
    steps = min(steps, max(each.request.submission.max_length - each.planned for each in requests))
    # The last step also drafts and prepares the step after it.
    while steps > 0 and _blocks_missing(step, (steps + 1) * (1 + most) - 1) > queues.pool.available:
        steps //= 2
    if steps > 0:
        step.plan.drafts = drafts
        _lengthen(step, steps, most)


def _lengthen(step: Step, steps: int, drafts: int) -> None:
    next_step = 1 + drafts if drafts else 0
    for running in step.requests:
        running.planned += steps - 1
        running.drafts_in_flight += steps * drafts
        if (end := running.reach(next_step)) > running.tables.announced_tokens:
            running.tables.extend(end)
            step.announce(running, end)
    step.plan.steps = steps


def _blocks_missing(step: Step, more_tokens: int) -> int:
    return sum(
        running.tables.blocks_missing(end)
        for running in step.requests
        if (end := running.reach(more_tokens)) > running.tables.capacity
    )
