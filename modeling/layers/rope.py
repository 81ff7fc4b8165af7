"""Rotary frequencies, and the ways that models stretch them over longer contexts."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from contracts.errors import StartupError

Parameters = dict[str, Any]  # transformers' `rope_parameters`


@dataclass(frozen=True)
class Rope:
    parameters: Parameters
    interleaved: bool = False  # Neighbours turn together, rather than i and i + rotary size / 2.

    def __post_init__(self) -> None:
        kind = self.parameters["rope_type"]
        factor = self.parameters.get("factor", 1 if kind == "proportional" else None)
        if kind not in _SCALINGS:
            known = ", ".join(_SCALINGS)
            raise StartupError(f"RoPE scaling {kind} is not supported, only {known}.")
        if kind != "default" and not (isinstance(factor, int | float) and factor > 0):
            raise StartupError(f"RoPE scaling's factor is {factor!r}, not a positive number.")
        if not (isinstance(base := self.parameters.get("rope_theta"), int | float) and base > 1):
            raise StartupError(f"The config's rope_theta is {base!r}, not a number above 1.")
        share = self.parameters.get("partial_rotary_factor", 1)
        if not (isinstance(share, int | float) and 0 <= share <= 1):
            raise StartupError(f"The config's partial_rotary_factor is {share!r}, not from 0 to 1.")

    def rotary_size(self, head_size: int) -> int:
        """How many of a head's first dimensions are paired with one another to turn."""
        if self.parameters["rope_type"] == "proportional":
            return head_size
        return int(head_size * self.parameters.get("partial_rotary_factor", 1))

    def frequencies(self, head_size: int) -> np.ndarray:
        """The angle by which each of a head's pairs turns from one position to the next."""
        rope, turned = self.parameters, self.rotary_size(head_size)
        base = rope["rope_theta"] ** (-np.arange(0, turned, 2) / turned)
        kept = _SCALINGS[rope["rope_type"]](rope, base)
        frequencies = base * (kept + (1 - kept) / (rope.get("factor") or 1.0))
        if rope["rope_type"] == "proportional":  # The whole head is paired, and slow pairs stop.
            frequencies[int(rope.get("partial_rotary_factor", 1) * head_size // 2) :] = 0
        return np.pad(frequencies, (0, (head_size - turned) // 2))

    def magnitudes(self, head_size: int) -> np.ndarray:
        """The length of each pair's rotation. Pairs that don't turn aren't scaled."""
        magnitudes = np.ones(head_size // 2)
        if self.parameters["rope_type"] == "yarn":
            magnitudes[: self.rotary_size(head_size) // 2] = _yarn_magnitude(self.parameters)
        return magnitudes

    def score_gain(self) -> float:
        """What DeepSeek's YaRN multiplies all of a score by, and not only its rotated part."""
        rope = self.parameters
        if rope["rope_type"] == "default" or not rope.get("mscale_all_dim"):
            return 1.0
        return (1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))) ** 2

    def context(self, max_positions: int) -> int:
        """The most positions that the model has, once scaled."""
        rope, kind = self.parameters, self.parameters["rope_type"]
        if kind in ("yarn", "linear"):
            # Users switch these on by adding their block, and leave max_position_embeddings alone.
            trained = rope.get("original_max_position_embeddings", max_positions)
            return max(max_positions, int(trained * rope["factor"]))
        return max_positions


def _llama3(rope: Parameters, base: np.ndarray) -> np.ndarray:
    turns = rope["original_max_position_embeddings"] * base / math.tau
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    return np.clip((turns - low) / (high - low), 0, 1)


def _yarn(rope: Parameters, base: np.ndarray) -> np.ndarray:
    def pair_that_turns(times: float) -> float:
        period = rope["original_max_position_embeddings"] / (times * math.tau)
        return len(base) * math.log(period, rope["rope_theta"])

    fast = pair_that_turns(rope.get("beta_fast") or 32)
    slow = pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, 2 * len(base) - 1)
    kept = 1 - np.clip((np.arange(len(base)) - fast) / (slow - fast or 1e-3), 0, 1)
    return kept * rope.get("extrapolation_factor", 1)


def _yarn_magnitude(rope: Parameters) -> float:
    """transformers' `attention_factor` replaces the paper's value. `attn_factor` multiplies it."""
    if rope.get("attention_factor") is not None:
        return rope["attention_factor"]
    growth = 0.1 * math.log(max(rope["factor"], 1)) if rope.get("apply_yarn_scaling", True) else 0
    magnitude = 1 + growth
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        magnitude = (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
    return magnitude * (rope.get("attn_factor") or 1)


# How much of each frequency stays as trained (1), or is slowed by the full factor (0).
_SCALINGS: dict[str, Callable[[Parameters, np.ndarray], np.ndarray]] = {
    "default": lambda rope, base: np.ones_like(base),
    "linear": lambda rope, base: np.zeros_like(base),
    "llama3": _llama3,
    "proportional": lambda rope, base: np.zeros_like(base),
    "yarn": _yarn,
}
