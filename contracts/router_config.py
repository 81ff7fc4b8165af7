"""How a mixture-of-experts layer chooses and weighs a token's experts."""

from dataclasses import dataclass
from typing import Literal

from contracts.errors import StartupError

# An expert's activation of its gate g and up u. "silu" is silu(g) * u, and "gelu" has GELU's tanh
# form in its place. "clamped_swiglu" is gpt-oss's: g * sigmoid(1.702 g) * (u + 1), after g is
# capped at the limit and u is clamped to it on both sides.
Activation = Literal["silu", "gelu", "clamped_swiglu"]
SWIGLU_ALPHA, SWIGLU_LIMIT = 1.702, 7.0


@dataclass(frozen=True, slots=True)
class Routing:
    experts: int
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True  # The chosen experts' scores are divided by their sum.
    # The experts lie in equal groups, and a token chooses within its best `top_groups` of them.
    # A group's score is the sum of its two best experts' scores.
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0  # It multiplies the weights, after renormalizing.

    def __post_init__(self) -> None:
        if not 0 < self.top_k <= self.experts:
            raise StartupError(f"The config gives a token {self.top_k} of {self.experts} experts.")
