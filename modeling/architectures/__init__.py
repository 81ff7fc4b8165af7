"""Each supported architecture reads its transformers config into a `ModelSpec`."""

from collections.abc import Callable
from typing import Any

from contracts.errors import StartupError
from contracts.model import ModelSpec
from modeling.architectures import glm, llama, mistral, qwen

ARCHITECTURES: dict[str, Callable[[Any], ModelSpec]] = {
    "GlmForCausalLM": glm.describe,
    "LlamaForCausalLM": llama.describe,
    "MistralForCausalLM": mistral.describe,
    "Qwen2ForCausalLM": qwen.describe_qwen2,
    "Qwen3ForCausalLM": qwen.describe_qwen3,
}


def require_supported(architectures: list[str] | None) -> str:
    name = architectures[0] if architectures else "(none named in config.json)"
    if name not in ARCHITECTURES:
        raise StartupError(
            f"The architecture {name} is not supported. Stillup runs {', '.join(ARCHITECTURES)}."
        )
    return name


def describe(config: Any) -> ModelSpec:
    return ARCHITECTURES[require_supported(config.architectures)](config)
