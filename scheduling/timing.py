"""Predicting a step's time, both to cap it and to set its deadline."""

import math

from contracts.steps import StepCost

STEP_SECONDS = 0.5
# A worker takes about this long to receive and launch a step, however soon the GPU ends it.
_LAUNCH_SECONDS = 0.005
_DEADLINE_FACTOR = 4
_SMOOTHING = 0.2


class StepClock:
    """The cost measured at start-up, scaled by how recent steps compared with it."""

    def __init__(self, cost: StepCost, deadline_floor: float) -> None:
        self.cost = cost
        self._floor = deadline_floor
        self._slowdown = 1.0
        # Decodes replay a CUDA graph, so they may be much quicker than the model says.
        self._decode_slowdown: float | None = None
        self._decodes_share = 0.0  # the seconds of their step that its prompts don't explain

    def predict(self, tokens: int, pairs: float, scored: int = 0, copies: int = 0) -> float:
        computing = self._slowdown * self.cost.seconds(tokens, pairs, scored)
        return computing + self.cost.per_copy * copies

    def image_seconds(self, tokens: int) -> float:
        """The tower replays no CUDA graphs, so quick steps say nothing of it."""
        return max(self._slowdown, 1.0) * self.cost.image.seconds(tokens)

    def observe(self, tokens: int, pairs: float, scored: int, seconds: float) -> None:
        ratio = seconds / self.cost.seconds(tokens, pairs, scored)
        # Small steps say little about the large ones that the cap and the deadline are for.
        weight = _SMOOTHING * min(1.0, 0.05 + seconds / STEP_SECONDS)
        self._slowdown += weight * (min(ratio, 10 * self._slowdown) - self._slowdown)

    def observe_decodes(self, tokens: int, pairs: float, seconds: float) -> None:
        self._decode_slowdown = seconds / self.cost.seconds(tokens, pairs)

    def decode_steps_within(self, seconds: float, tokens: int, pairs: float) -> int:
        """How many such steps fit in that time, going by the last. None do before the first."""
        if not self._decode_slowdown:
            return 0
        return int(seconds / (self._decode_slowdown * self.cost.seconds(tokens, pairs)))

    def observe_decodes_share(
        self, seconds: float, prompt_tokens: int, prompt_pairs: float
    ) -> None:
        """Of any step with decodes. In a burst, none is without prompts for a long while."""
        prompts = self.cost.seconds(prompt_tokens, prompt_pairs) - self.cost.fixed
        self._decodes_share = seconds - prompts

    def prompt_tokens_like_decodes(self) -> int:
        """How many tokens of a prompt take as long to compute as the latest decodes took."""
        return int(max(self._decodes_share, _LAUNCH_SECONDS) / self.cost.per_token)

    def pairs_in(self, seconds: float, tokens: int, scored: int) -> float:
        """The attention work that explains a step's time."""
        attending = seconds / self._slowdown - self.cost.seconds(tokens, 0, scored)
        return attending / self.cost.per_pair

    def tokens_within(
        self, seconds: float, start: int, attention_cost: float = 1.0, is_scoring: bool = False
    ) -> int:
        """How many tokens, following `start` others, can be added to a step in `seconds`."""
        per_pair, reads = self.cost.per_pair * attention_cost, StepCost.READ_QUERIES
        per_token = self.cost.per_token + (self.cost.per_scored_token if is_scoring else 0.0)
        # The inverse of per_token * n + per_pair * pairs(start, n), a quadratic in n.
        spare = seconds / self._slowdown - per_pair * reads * start
        if spare <= 0:
            return 0
        linear = per_token + per_pair * (start + reads / 2)
        return int(2 * spare / (linear + math.sqrt(linear**2 + 2 * per_pair * spare)))

    def deadline(self, predicted: float, misses: int) -> float:
        """`misses` counts the deadlines that this work has missed already."""
        # Small steps beat the model by replaying CUDA graphs, which large ones can't. So a deadline
        # never counts on more speed than was measured at start-up.
        expected = predicted / min(self._slowdown, 1.0)
        return max(self._floor, _DEADLINE_FACTOR * expected) * 2**misses
