"""Mistral: Llama with a sliding window in all layers, in some as in Ministral 8B, or in none."""

from modeling.models import llama
from modeling.spec import ModelSpec


def describe(config: llama.Config) -> ModelSpec:
    return llama.model(
        config,
        lambda index: llama.attention(config, index, window=_window(config, index)),
        lambda index: llama.mlp(config, index),
    )


def _window(config: llama.Config, index: int) -> int:
    names_types = getattr(config, "layer_types", None) is not None
    if names_types and llama.layer_types(config)[index] == "full_attention":
        return 0
    return config.sliding_window or 0
