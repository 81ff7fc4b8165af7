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


def _plain(describe_text: Describe, *model_types: str) -> Describe:
    """For a checkpoint of a text model alone. transformers goes by its type, and not its name."""

    def describe_plain(config: llama.Config) -> ModelSpec:
        _require_type(config, config, model_types)
        return describe_text(config)

    return describe_plain


def _wrapped(describe_text: Describe, *text_types: str, may_tie: bool = False) -> Describe:
    """For a checkpoint with a vision tower, whose text model this describes.

    With `may_tie`, the wrapper's own config can tie the head to the embedding.
    """

    def describe_wrapper(config: llama.Config) -> ModelSpec:
        if (text := getattr(config, "text_config", None)) is None:
            raise StartupError(
                f"{config.architectures[0]} is supported with a model_type that has a text_config, "
                f"but this one's is {config.model_type}."
            )
        _require_type(config, text, text_types)
        text.architectures, text.dtype = config.architectures, text.dtype or config.dtype
        if may_tie and config.tie_word_embeddings:
            text.tie_word_embeddings = True
        model = describe_text(text)
        return replace(model, skipped_tensors=model.skipped_tensors + VISION_TENSORS)

    return describe_wrapper


def _require_type(config: llama.Config, text: llama.Config, types: tuple[str, ...]) -> None:
    if text.model_type not in types:
        raise StartupError(
            f"{config.architectures[0]} is supported with a text model of type "
            f"{' or '.join(types)}, but this one's is {text.model_type}."
        )


_KIMI_K25 = _wrapped(deepseek_v3.describe, "kimi_k2", "deepseek_v3")
ARCHITECTURES: dict[str, Describe] = {
    "DeepseekV3ForCausalLM": _plain(deepseek_v3.describe, "deepseek_v3"),
    "Gemma3ForCausalLM": _plain(gemma3.describe, "gemma3_text"),
    "Gemma3ForConditionalGeneration": _wrapped(gemma3.describe, "gemma3_text"),
    "Gemma4ForCausalLM": _plain(gemma4.describe, "gemma4_text"),
    "Gemma4ForConditionalGeneration": _wrapped(gemma4.describe, "gemma4_text"),
    "Gemma4UnifiedForCausalLM": _plain(gemma4.describe, "gemma4_unified_text"),
    "Gemma4UnifiedForConditionalGeneration": _wrapped(gemma4.describe, "gemma4_unified_text"),
    "Glm4MoeForCausalLM": _plain(glm4_moe.describe, "glm4_moe"),
    "Glm4MoeLiteForCausalLM": _plain(glm4_moe.describe_flash, "glm4_moe_lite"),
    "GlmForCausalLM": _plain(glm.describe, "glm"),
    "GptOssForCausalLM": _plain(gpt_oss.describe, "gpt_oss"),
    "GraniteMoeForCausalLM": _plain(granite_moe.describe, "granitemoe"),
    "Idefics3ForConditionalGeneration": _wrapped(llama.describe, "llama", may_tie=True),
    "KimiK25ForConditionalGeneration": _KIMI_K25,
    "Kimi_K25ForConditionalGeneration": _KIMI_K25,
    "LlamaForCausalLM": _plain(llama.describe, "llama"),
    "Mistral3ForConditionalGeneration": _wrapped(mistral.describe, "mistral"),
    "MistralForCausalLM": _plain(mistral.describe, "mistral", "ministral"),
    "MixtralForCausalLM": _plain(mixtral.describe, "mixtral"),
    "Qwen2ForCausalLM": _plain(qwen2.describe, "qwen2"),
    "Qwen3ForCausalLM": _plain(qwen3.describe, "qwen3"),
    "Qwen3MoeForCausalLM": _plain(qwen3_moe.describe, "qwen3_moe"),
    "Qwen3_5ForCausalLM": _plain(qwen3_5.describe, "qwen3_5_text"),
    "Qwen3_5ForConditionalGeneration": _wrapped(qwen3_5.describe, "qwen3_5_text", may_tie=True),
    "Qwen3_5MoeForCausalLM": _plain(qwen3_5.describe_moe, "qwen3_5_moe_text"),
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
    model = ARCHITECTURES[config.architectures[0]](config)
    if getattr(config.get_text_config(), "is_causal", None) is False:
        raise StartupError("The config's is_causal is false, but text is generated only causally.")
    return model


def _nearest(name: str, config: dict[str, Any]) -> str:
    """A relative by name, or else the commonest family that is as dense or as sparse."""
    families = {supported.partition("For")[0]: supported for supported in ARCHITECTURES}
    if relatives := difflib.get_close_matches(name.partition("For")[0], families, 1, cutoff=0.7):
        return families[relatives[0]]
    text_config = config.get("text_config") or config
    has_experts = any("experts" in key and text_config[key] for key in text_config)
    return "Qwen3MoeForCausalLM" if has_experts else "LlamaForCausalLM"
