"""A file for each family, which reads transformers' config of it into a `ModelSpec`."""

import difflib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from contracts.errors import StartupError
from modeling.checkpoint.wrappers import VISION_TENSORS
from modeling.models import (
    deepseek_v3,
    gemma3,
    gemma4,
    glm,
    glm4_moe,
    gpt_oss,
    granite_moe,
    llama,
    mistral,
    mixtral,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    unsupported,
)
from modeling.spec import ModelSpec

Describe = Callable[[llama.Config], ModelSpec]


def _wrapped(describe_text: Describe, *text_types: str, may_tie: bool = False) -> Describe:
    """For a checkpoint with a vision tower, whose text model this describes.

    With `may_tie`, the wrapper's own config can tie the head to the embedding.
    """

    def describe_wrapper(config: llama.Config) -> ModelSpec:
        text = config.text_config
        if text.model_type not in text_types:
            raise StartupError(
                f"{config.architectures[0]} is supported with a text model of type "
                f"{' or '.join(text_types)}, but this one's is {text.model_type}."
            )
        text.architectures, text.dtype = config.architectures, text.dtype or config.dtype
        if may_tie and config.tie_word_embeddings:
            text.tie_word_embeddings = True
        model = describe_text(text)
        return replace(model, skipped_tensors=model.skipped_tensors + VISION_TENSORS)

    return describe_wrapper


_KIMI_K25 = _wrapped(deepseek_v3.describe, "kimi_k2", "deepseek_v3")
ARCHITECTURES: dict[str, Describe] = {
    "DeepseekV3ForCausalLM": deepseek_v3.describe,
    "Gemma3ForCausalLM": gemma3.describe,
    "Gemma3ForConditionalGeneration": _wrapped(gemma3.describe, "gemma3_text"),
    "Gemma4ForCausalLM": gemma4.describe,
    "Gemma4ForConditionalGeneration": _wrapped(gemma4.describe, "gemma4_text"),
    "Gemma4UnifiedForCausalLM": gemma4.describe,
    "Gemma4UnifiedForConditionalGeneration": _wrapped(gemma4.describe, "gemma4_unified_text"),
    "Glm4MoeForCausalLM": glm4_moe.describe,
    "Glm4MoeLiteForCausalLM": glm4_moe.describe_flash,
    "GlmForCausalLM": glm.describe,
    "GptOssForCausalLM": gpt_oss.describe,
    "GraniteMoeForCausalLM": granite_moe.describe,
    "Idefics3ForConditionalGeneration": _wrapped(llama.describe, "llama", may_tie=True),
    "KimiK25ForConditionalGeneration": _KIMI_K25,
    "Kimi_K25ForConditionalGeneration": _KIMI_K25,
    "LlamaForCausalLM": llama.describe,
    "Mistral3ForConditionalGeneration": _wrapped(mistral.describe, "mistral"),
    "MistralForCausalLM": mistral.describe,
    "MixtralForCausalLM": mixtral.describe,
    "Qwen2ForCausalLM": qwen2.describe,
    "Qwen3ForCausalLM": qwen3.describe,
    "Qwen3MoeForCausalLM": qwen3_moe.describe,
    "Qwen3_5ForCausalLM": qwen3_5.describe,
    "Qwen3_5ForConditionalGeneration": _wrapped(qwen3_5.describe, "qwen3_5_text", may_tie=True),
    "Qwen3_5MoeForCausalLM": qwen3_5.describe_moe,
    "Qwen3_5MoeForConditionalGeneration": _wrapped(
        qwen3_5.describe_moe, "qwen3_5_moe_text", may_tie=True
    ),
}


def require_supported(config: dict[str, Any]) -> None:
    """`config` is config.json as it stands, since transformers may not know the architecture."""
    names = config.get("architectures")
    name = str(names[0]) if isinstance(names, list) and names else "(none named in config.json)"
    unsupported.refuse_family(name)
    if name not in ARCHITECTURES:
        raise StartupError(
            f"The architecture {name} is not supported. The nearest that is: "
            f"{_nearest(name, config)}. Stillup runs {', '.join(ARCHITECTURES)}."
        )


def describe(config: llama.Config) -> ModelSpec:
    return ARCHITECTURES[config.architectures[0]](config)


def _nearest(name: str, config: dict[str, Any]) -> str:
    """A relative by name, or else the commonest family that is as dense or as sparse."""
    families = {supported.partition("For")[0]: supported for supported in ARCHITECTURES}
    if relatives := difflib.get_close_matches(name.partition("For")[0], families, 1, cutoff=0.7):
        return families[relatives[0]]
    text_config = config.get("text_config") or config
    has_experts = any("experts" in key and text_config[key] for key in text_config)
    return "Qwen3MoeForCausalLM" if has_experts else "LlamaForCausalLM"
