"""Mistral: Llama with one sliding window for all layers, or none."""

from dataclasses import replace
from typing import Any

from contracts.model import ModelSpec
from modeling.architectures import llama


def describe(config: Any) -> ModelSpec:
    windows = (config.sliding_window or 0,) * config.num_hidden_layers
    return replace(llama.describe(config), windows=windows)
