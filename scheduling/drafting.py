"""How many drafts each decode gets, so that speculation is used only while it pays.

A request's *acceptance* is the chance that a draft is kept, given that those before it were. So its
nth draft is worth acceptance ** n tokens. What drafts cost is learned from the steps' times.
"""

from array import array
from typing import NamedTuple

from contracts.speculation import DraftCounts, SpeculativeConfig
from contracts.steps import StepCost, StepResult
from scheduling.request_state import Acceptance
from scheduling.step_builder import Step

# Until they are measured, verifying at all and each pass of the drafter cost these shares of a
# plain step.
_VERIFYING, _DRAFT_PASS = 0.1, 0.05
# While drafts don't pay, this share of the time goes on finding out whether they would again.
_PROBING = 0.005
_SMOOTHING = 0.2
_USUAL_TRIES = 3  # All requests' acceptance counts as much as so many of a request's own drafts.
# How much of the evidence outlasts a request's step, a plan of any requests, and a pause.
_KEPT_BY_STEP, _KEPT_BY_PLAN, _KEPT_BY_PAUSE = 0.95, 0.97, 0.2


class _Prices(NamedTuple):
    """In seconds, for one step."""

    plain: float
    verifying: float
    draft_pass: float
    row: float

    def of_drafts(self, passes: int, rows: int) -> float:
        return self.verifying + passes * self.draft_pass + rows * self.row


class DraftPolicy:
    def __init__(self, config: SpeculativeConfig, cost: StepCost) -> None:
        self._config, self._cost = config, cost
        self._overall = Acceptance(accepted=2, tried=2)
        # How the times have compared with the predictions, by the bit length of the batch's size.
        self._plain_factors: dict[int, float] = {}
        self._draft_factors: dict[int, float] = {}
        # A probe is dearer than a step among others with drafts, which prepare each other's inputs.
        self._probe_factors: dict[int, float] = {}
        self._probing_seconds = 0.0  # saved up since the last drafts
        self.counts = DraftCounts()

    def choose(self, step: Step, spare_rows: int) -> array:
        """The drafts for each of a step's decodes, with at most `spare_rows` in all."""
        decodes = len(step.requests)
        if (fixed := self._config.fixed_drafts(decodes)) is not None:
            drafts = [min(fixed, spare_rows // decodes)] * decodes
        elif spare_rows > 0 and decodes.bit_length() in self._plain_factors:
            prices = self._prices(step, self._draft_factors)
            drafts = self._most_profitable(step, prices, spare_rows)
            if not any(drafts) and spare_rows >= decodes:
                drafts = self._probe(step, self._prices(step, self._probe_factors))
        else:
            drafts = []
        return array("i", drafts if any(drafts) else ())

    def take_counts(self) -> DraftCounts:
        """Those since the last call."""
        counts, self.counts = self.counts, DraftCounts()
        return counts

    def observe_plain(self, step: Step, seconds: float) -> None:
        """For a plan of decodes with no drafts. `seconds` is the time of one of its steps."""
        decodes = len(step.requests)
        size, factor = decodes.bit_length(), seconds / self._cost.seconds(decodes, step.pairs)
        self._plain_factors[size] = _smoothed(self._plain_factors.get(size, factor), factor)
        self._probing_seconds += _PROBING * seconds * step.plan.steps

    def observe_drafts(self, step: Step, result: StepResult) -> None:
        plan, decodes = step.plan, len(step.requests)
        self._probing_seconds = 0.0
        self._overall.fade(_KEPT_BY_PLAN)
        for index, (drafted, kept) in enumerate(zip(result.drafted, result.kept, strict=True)):
            running, wanted = step.requests[index % decodes], plan.drafts[index % decodes]
            if drafted and running.is_live:
                self.counts.add_round(drafted, kept - 1)
            running.acceptance.fade(_KEPT_BY_STEP)  # So one that gets no drafts will again.
            if wanted and kept:  # To find no draft is as bad as to guess wrong.
                running.acceptance.add(kept - 1, drafted or 1)
                self._overall.add(kept - 1, drafted or 1)
        if decodes.bit_length() in self._plain_factors and all(result.kept):
            self._learn_prices(step, result.seconds / plan.steps)

    def _learn_prices(self, step: Step, seconds: float) -> None:
        size, drafts = len(step.requests).bit_length(), step.plan.drafts
        guessed = self._prices(step, {})
        extra = max(seconds - guessed.plain, 0.01 * guessed.plain)
        factor = extra / guessed.of_drafts(max(drafts), sum(drafts))
        # Even the first time is smoothed, since it may have gone on loading kernels.
        usual = self._draft_factors.get(size, 1.0)
        if step.is_probe:
            self._probe_factors[size] = _smoothed(self._probe_factors.get(size, usual), factor)
        self._draft_factors[size] = (
            min(usual, factor) if step.is_probe else _smoothed(usual, factor)
        )

    def _prices(self, step: Step, factors: dict[int, float]) -> _Prices:
        decodes = len(step.requests)
        size = decodes.bit_length()
        plain = self._plain_factors[size] * self._cost.seconds(decodes, step.pairs)
        factor = factors.get(size, 1.0)
        extras = _VERIFYING * plain, _DRAFT_PASS * plain, self._cost.per_token
        return _Prices(plain, *(factor * seconds for seconds in extras))

    def _most_profitable(self, step: Step, prices: _Prices, spare_rows: int) -> list[int]:
        """Add a draft at a time to the requests whose rows pay, and keep the best that is seen."""
        usual, decodes = self._overall.rate(0, 1), len(step.requests)
        rates = [running.acceptance.rate(usual, _USUAL_TRIES) for running in step.requests]
        drafting = sorted(range(decodes), key=rates.__getitem__, reverse=True)
        drafts, best = [0] * decodes, []
        tokens, rows, token_seconds = float(decodes), 0, prices.plain / decodes
        for depth in range(1, self._config.num_speculative_tokens + 1):
            drafting = [n for n in drafting if rates[n] ** depth * token_seconds > prices.row]
            drafting = drafting[: spare_rows - rows]
            if not drafting:
                break
            for n in drafting:
                drafts[n] = depth
                tokens += rates[n] ** depth
            rows += len(drafting)
            seconds = prices.plain + prices.of_drafts(depth, rows)
            if seconds / tokens < token_seconds:
                best, token_seconds = drafts[:], seconds / tokens
        return best

    def _probe(self, step: Step, prices: _Prices) -> list[int]:
        """One draft each, if the time for it has been saved up."""
        decodes = len(step.requests)
        if self._probing_seconds < prices.of_drafts(1, decodes):
            return []
        self._probing_seconds, step.is_probe = 0.0, True
        for acceptance in (self._overall, *(running.acceptance for running in step.requests)):
            acceptance.fade(_KEPT_BY_PAUSE)
        return [1] * decodes


def _smoothed(before: float, observed: float) -> float:
    """A stall only ever adds time, so a factor falls at once and rises slowly."""
    return min(observed, before + _SMOOTHING * (min(observed, 3 * before) - before))
