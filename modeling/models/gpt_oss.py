"""gpt-oss: Llama's layer with sinks, a window in every other layer, and biased experts."""

from dataclasses import replace

from contracts.router_config import SWIGLU_ALPHA, SWIGLU_LIMIT, Routing
from modeling.layers.attention import Attention
from modeling.layers.moe import InterleavedExperts, MixtureOfExperts
from modeling.models import llama, unsupported
from modeling.spec import ModelSpec

_LAYOUT = InterleavedExperts(
    router="mlp.router.weight", gate_up="mlp.experts.gate_up_proj", down="mlp.experts.down_proj"
)


def describe(config: llama.Config) -> ModelSpec:
    unsupported.require_values(config, {"swiglu_limit": SWIGLU_LIMIT, "swiglu_alpha": SWIGLU_ALPHA})
    model = llama.model(
        config, lambda index: _attention(config, index), lambda index: _experts(config, index)
    )
    return replace(model, overflows_float16=True)


def _attention(config: llama.Config, index: int) -> Attention:
    has_window = llama.layer_types(config)[index] == "sliding_attention"
    window, bias = (config.sliding_window or 0) if has_window else 0, config.attention_bias
    return llama.attention(config, index, window=window, qkv_bias=bias, out_bias=bias, sinks=True)


def _experts(config: llama.Config, index: int) -> MixtureOfExperts:
    return MixtureOfExperts(
        llama.prefix(index),
        config.hidden_size,
        config.intermediate_size,
        Routing(config.num_local_experts, config.num_experts_per_tok),
        _LAYOUT,
        activation="clamped_swiglu",
        logit_bias="mlp.router.bias",
    )
