"""How a waiting request comes to share a prefix that a running one is computing.

It waits until the prefix is cached. With recurrent state that takes a snapshot too, so requests ask
for snapshots where their prompts fork, and near their ends.
"""

import bisect
from collections.abc import Iterable, Iterator
from itertools import islice

from kv.kinds.state import StateRules
from kv.prefix_cache import PrefixHit
from scheduling.queues import RequestQueues
from scheduling.request_state import PendingPrefix, Request, RunningRequest

# A request waits for a prefix that another is computing only if that saves it this many blocks.
_BLOCKS_WORTH_WAITING = 4
# Cutting a prompt near its end costs it a step, which takes about as long as computing this many
# intervals of tokens. A snapshot that would save a later request less than that is left out.
_INTERVALS_WORTH_A_STEP = 2
# A chat template ends a prompt with a few tokens, such as an empty thought, that the next turn's
# prompt leaves out. So the snapshot is at least this many tokens before the end.
_END_MARGIN = 8
# A long prompt is often a document and then a question, which the next prompt changes. So one with
# the first many intervals to compute gets another snapshot, the second many before its end.
_DOCUMENT_INTERVALS, _QUESTION_INTERVALS = 32, 8
# A request that starts looks for forks with this many of those that wait behind it.
_NEXT_IN_LINE = 4


def find_pending_prefix(
    queues: RequestQueues, request: Request, hit: PrefixHit, reusable: int, is_short: bool
) -> PendingPrefix | None:
    """What a request should wait for, if anything. It could skip `reusable` blocks at most."""
    first_uncached = hit.device_end if hit.device_end < hit.end else hit.fork
    uncached, rules = range(first_uncached, reusable), queues.cache.state_rules
    size = queues.cache.block_size
    pending = _pending_blocks(_producers(queues, is_short), request, uncached, size)
    if rules is None:
        return pending
    if pending:
        _ask_for_snapshot(pending.producer, pending.end, rules)
        return pending
    return _pending_snapshot(_producers(queues, is_short), request, hit, rules)


def choose_snapshot_points(
    running: RunningRequest, hit: PrefixHit, waiting: Iterable[Request], rules: StateRules
) -> None:
    """Decide where in its prompt a request that has started from `hit` leaves snapshots."""
    request, size = running.request, rules.block_size
    running.snapshot_points = _own_points(request, hit, rules)
    # Its chunks may fill every step, so that admission gets to the next requests too late.
    index = (running.planned + rules.interval) // size - 1
    for other in islice(waiting, _NEXT_IN_LINE):
        most = min(len(request.submission.prompt), other.reusable_tokens) // size
        if index < most and other.hashes[index] == request.hashes[index]:
            _ask_for_snapshot(running, _common_blocks(request, other, most) * size, rules)


def _own_points(request: Request, hit: PrefixHit, rules: StateRules) -> list[int]:
    size, prompt_length = rules.block_size, len(request.submission.prompt)
    points, last = [], hit.end * size
    if _is_fork(request, hit, rules):
        last = hit.fork * size
        points.append(last)
    near_end = (prompt_length - _END_MARGIN) // size * size
    if near_end - last >= _DOCUMENT_INTERVALS * rules.interval:
        points.append(near_end - _QUESTION_INTERVALS * rules.interval)
    intervals = 1 if request.submission.has_siblings else _INTERVALS_WORTH_A_STEP
    if near_end - last >= intervals * rules.interval:
        points.append(near_end)
    return points


def _is_fork(request: Request, hit: PrefixHit, rules: StateRules) -> bool:
    """Whether an earlier prompt had the same tokens until well past the last snapshot."""
    position = hit.fork * rules.block_size
    is_in_prompt = position < len(request.submission.prompt)
    return is_in_prompt and position - hit.end * rules.block_size >= rules.interval


def _producers(queues: RequestQueues, is_short: bool) -> Iterator[RunningRequest]:
    for running in queues.running.values():
        if is_short and running.is_long:
            continue  # Its turn may be minutes away.
        if queues.uses_prefix_cache(running.request):
            yield running


def _pending_blocks(
    producers: Iterable[RunningRequest], request: Request, uncached: range, size: int
) -> PendingPrefix | None:
    """A running request that is about to cache enough of the `uncached` blocks to wait for."""
    enough = 1 if request.submission.has_siblings else _BLOCKS_WORTH_WAITING
    if len(uncached) < enough:
        return None
    index = uncached[enough - 1]
    for running in producers:
        other = running.request
        will_compute = running.computed < (index + 1) * size <= len(other.tokens)
        if will_compute and other.hashes[index] == request.hashes[index]:
            most = min(uncached.stop, len(other.tokens) // size)
            return PendingPrefix(running, _common_blocks(request, other, most) * size)
    return None


def _pending_snapshot(
    producers: Iterable[RunningRequest], request: Request, hit: PrefixHit, rules: StateRules
) -> PendingPrefix | None:
    """A running request that is about to leave a snapshot before this one's fork."""
    size = rules.block_size
    worth_waiting = range(hit.end * size + rules.interval, hit.fork * size + 1)
    if not worth_waiting:
        return None
    for running in producers:
        for position in reversed(running.snapshot_points):
            if position > running.computed and position in worth_waiting:
                index = position // size - 1
                if running.request.hashes[index] == request.hashes[index]:
                    return PendingPrefix(running, position)
    return None


def _ask_for_snapshot(producer: RunningRequest, position: int, rules: StateRules) -> None:
    """Unless it is too late, or the producer has one shortly before that position already."""
    if not producer.planned < position < len(producer.request.submission.prompt):
        return
    earlier = [point for point in producer.snapshot_points if point <= position]
    if position - max(earlier, default=producer.resumed_at) >= rules.interval:
        bisect.insort(producer.snapshot_points, position)


def _common_blocks(one: Request, other: Request, most: int) -> int:
    """How many leading blocks two requests share. Once their hashes differ, all later ones do."""
    return bisect.bisect_left(
        range(most), True, key=lambda index: one.hashes[index] != other.hashes[index]
    )
