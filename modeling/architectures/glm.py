"""GLM-4: biased Q, K and V, one tensor for gate and up, and RoPE on pairs in half of each head."""

from dataclasses import replace
from typing import Any

from contracts.model import ModelSpec
from modeling.architectures import llama


def describe(config: Any) -> ModelSpec:
    return replace(llama.describe(config), out_bias=False, paired_rope=True, fused_gate_up=True)
