"""Writing a plan piece by piece, and remembering what its result will mean."""

from array import array
from dataclasses import dataclass, field

from contracts.steps import Arrival, Scoring, StepCost, StepPlan
from scheduling.request import Seat


@dataclass(slots=True)
class Step:
    plan: StepPlan
    block_size: int
    seats: list[Seat] = field(default_factory=list)
    pairs: float = 0.0
    seconds: float = 0.0  # predicted
    sparse: tuple[Seat, float, float] | None = None  # with its pairs: if dense, and as counted

    def add(self, seat: Seat, count: int) -> None:
        """A piece for the last `count` of the plan's tokens."""
        plan, request, start = self.plan, seat.request, seat.planned
        pairs = StepCost.pairs(start, count)
        if seat.is_sparse:
            self.sparse = seat, pairs, pairs * seat.sparse_cost
            pairs *= seat.sparse_cost
        seat.planned = end = start + count
        if end > seat.announced * self.block_size:
            self._announce(seat)
        if end >= len(request.tokens):
            plan.sampled.append(len(self.seats))
        if request.is_scoring and (following := request.tokens[start + 1 : end + 1]):
            rivals = request.submission.sampling.logprobs or 0
            plan.scorings.append(Scoring(len(self.seats), following, rivals))
        plan.slots.append(seat.slot)
        plan.starts.append(start)
        plan.counts.append(count)
        self.seats.append(seat)
        self.pairs += pairs

    def _announce(self, seat: Seat) -> None:
        if not seat.announced:
            self.plan.arrivals.append(_arrival(seat))
        needed = -(-seat.planned // self.block_size)
        for index in range(seat.announced, needed):
            self.plan.new_blocks.extend((seat.slot, index, seat.blocks[index]))
        seat.announced = needed


def _arrival(seat: Seat) -> Arrival:
    submission = seat.request.submission
    sampling = submission.sampling
    tokens = seat.request.tokens[:] if sampling.penalties or sampling.grammar else array("i")
    early_stops = submission.stop_tokens if sampling.min_tokens else frozenset()
    return Arrival(seat.slot, sampling, len(submission.prompt), tokens, early_stops)
