"""Qwen2 and 2.5 add biases to Q, K and V. Qwen3 normalizes each head's Q and K instead."""

from dataclasses import replace
from typing import Any

from contracts.model import ModelSpec
from modeling.architectures import llama


def describe_qwen2(config: Any) -> ModelSpec:
    return replace(llama.describe(config), windows=_windows(config), qkv_bias=True, out_bias=False)


def describe_qwen3(config: Any) -> ModelSpec:
    return replace(llama.describe(config), windows=_windows(config), qk_norm=True)


def _windows(config: Any) -> tuple[int, ...]:
    return tuple(
        config.sliding_window if kind == "sliding_attention" else 0 for kind in config.layer_types
    )
