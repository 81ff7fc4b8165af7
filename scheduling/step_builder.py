"""Writing a plan chunk by chunk, and remembering what its result will mean."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from contracts.steps import LAST_SAMPLED, NewRequest, Scoring, StepCost, StepPlan
from scheduling.images import add_images, rope_shift
from scheduling.request_state import RunningRequest

# Once a plan has this many entries of block tables, requests that are new to the workers wait for
# the next. Many requests can share one long prefix, so the pool's size is no bound.
_MAX_TABLE_ENTRIES = 2**17


class SparseChunk(NamedTuple):
    """A chunk with sparse attention, whose real cost is learned from its step's time."""

    running: RunningRequest
    dense_pairs: float  # its attention work if it were dense
    predicted_pairs: float


@dataclass(slots=True)
class Step:
    plan: StepPlan
    requests: list[RunningRequest] = field(default_factory=list)  # one for each chunk
    pairs: float = 0.0  # its attention work, as `StepCost.pairs` counts it
    decode_pairs: float = 0.0  # the decodes' part of that
    scored: int = 0  # prompt tokens whose log-probabilities it computes
    state_copies: int = 0  # to and from snapshots
    seconds: float = 0.0  # predicted
    sparse: SparseChunk | None = None
    lacks_blocks: bool = False  # whether a prompt was left out because the pool is full
    is_probe: bool = False  # whether it has drafts only to find out if they would pay

    def can_announce(self, running: RunningRequest) -> bool:
        return running.is_announced or len(self.plan.new_blocks) < 4 * _MAX_TABLE_ENTRIES

    def announce(self, running: RunningRequest, end: int) -> None:
        """Tell the workers what they need to know of a request to compute it up to `end`."""
        if not running.is_announced:
            self.plan.new_requests.append(_new_request(running))
            self._announce_state(running)
            running.is_announced = True
        running.tables.announce(running.slot, end, self.plan.new_blocks)

    def _announce_state(self, running: RunningRequest) -> None:
        """Its live state starts as a copy of its snapshot, or from zeros at position 0."""
        running.tables.announce_state(running.slot, self.plan.new_blocks)
        state = running.tables.state
        if state and state.snapshots:
            self.plan.restores.extend((running.slot, *state.snapshots[0].blocks))
            self.state_copies += 1

    def add_decodes(self, decodes: list[RunningRequest]) -> None:
        """Start an empty step with one token of each request. They must have been announced."""
        plan, count = self.plan, len(decodes)
        for running in decodes:
            tokens, position = running.request.tokens, running.planned
            plan.tokens.append(tokens[position] if position < len(tokens) else LAST_SAMPLED)
            plan.slots.append(running.slot)
            plan.starts.append(position)
            running.planned, running.last_step = position + 1, plan.sequence
        plan.decodes = count
        plan.counts = array("i", [1]) * count
        plan.sampled = array("i", range(count))
        self.requests = decodes
        # A token's attention work is linear in its position, so the mean position gives the sum.
        self.pairs = self.decode_pairs = count * StepCost.pairs(sum(plan.starts) / count, 1)

    def add_chunk(self, running: RunningRequest, count: int) -> None:
        """Add the request's next `count` known tokens."""
        plan, request, index = self.plan, running.request, len(self.requests)
        start, end = running.planned, running.planned + count
        if end > running.tables.announced_tokens:
            self.announce(running, end)
        plan.tokens.extend(request.tokens[start:end])
        plan.slots.append(running.slot)
        plan.starts.append(start)
        plan.counts.append(count)
        if request.submission.images:
            add_images(plan, index, running, count)
        if end == len(request.tokens):
            plan.sampled.append(index)
        elif end < len(request.tokens):
            plan.next_tokens.extend((index, request.tokens[end]))
        if request.is_scoring and (following := request.tokens[start + 1 : end + 1]):
            sampling = request.submission.sampling
            top_logprobs = max(sampling.logprobs or 0, sampling.prompt_logprobs)
            plan.scorings.append(Scoring(index, following, top_logprobs))
            self.scored += len(following)
        pairs = StepCost.pairs(start, count)
        if running.is_sparse:
            self.sparse = SparseChunk(running, pairs, pairs * running.sparse_cost)
            pairs = self.sparse.predicted_pairs
        self.pairs += pairs
        self.requests.append(running)
        running.planned, running.last_step = end, plan.sequence


def _new_request(running: RunningRequest) -> NewRequest:
    submission = running.request.submission
    sampling = submission.sampling
    tokens = running.request.tokens[:] if sampling.penalties or sampling.is_masked else array("i")
    early_stops = submission.stop_tokens if sampling.min_tokens else frozenset()
    return NewRequest(
        running.slot,
        sampling,
        len(submission.prompt),
        tokens,
        early_stops,
        running.sealed_end,
        rope_shift=rope_shift(running),
        adapter_slot=running.adapter_slot,
        max_length=submission.max_length,
    )
