"""Gemma 4: Gemma 3's layer with a learned factor on its output, and perhaps experts beside its MLP.

Its full layers have wider heads than its window layers, and fewer KV heads.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from contracts.errors import StartupError
from contracts.router_config import Routing
from modeling.layers.attention import Attention
from modeling.layers.interface import ForwardBatch, LoadedLayer
from modeling.layers.moe import MixtureOfExperts, SeparateExperts, StackedExperts
from modeling.layers.norm import LayerScalar, RmsNorm
from modeling.layers.residual import normed_residual, normed_residual_of_sum
from modeling.layers.rope import Rope
from modeling.models import gemma3, llama
from modeling.spec import Layer, ModelSpec

if TYPE_CHECKING:
    from torch import Tensor

_NORMS_WITH_EXPERTS = (
    *gemma3.NORMS,
    "pre_feedforward_layernorm_2",
    "post_feedforward_layernorm_1",
    "post_feedforward_layernorm_2",
)
# Google stacks the experts. Quantizers, which replace linear layers, take them apart.
_LAYOUTS = (
    SeparateExperts(
        router="router.proj.weight",
        gate="experts.{}.gate_proj.weight",
        up="experts.{}.up_proj.weight",
        down="experts.{}.down_proj.weight",
    ),
    StackedExperts("router.proj.weight", "experts.gate_up_proj", "experts.down_proj"),
)
_ONLY_IN_E2B_AND_E4B = {
    "hidden_size_per_layer_input": "an embedding for each layer",
    "num_kv_shared_layers": "layers that read an earlier layer's KV",
}


def forward(layer: LoadedLayer, x: Tensor, batch: ForwardBatch) -> Tensor:
    norms = layer.norms
    attended = layer.mixer(norms["input_layernorm"](x), batch)
    x = normed_residual(x, attended, norms["post_attention_layernorm"])
    dense = layer.feed_forward(norms["pre_feedforward_layernorm"](x))
    if layer.beside is None:
        return normed_residual(x, dense, norms["post_feedforward_layernorm"], layer.scalar)
    routed = layer.beside(norms["pre_feedforward_layernorm_2"](x))
    terms = [
        (dense, norms["post_feedforward_layernorm_1"]),
        (routed, norms["post_feedforward_layernorm_2"]),
    ]
    return normed_residual_of_sum(x, terms, norms["post_feedforward_layernorm"], layer.scalar)


def describe(config: llama.Config) -> ModelSpec:
    for key, feature in _ONLY_IN_E2B_AND_E4B.items():
        if getattr(config, key, 0):
            raise StartupError(
                f"Gemma 4 E2B and E4B are not supported: {key} asks for {feature}, which Stillup "
                "doesn't have. The 12B, 26B-A4B and 31B models are supported."
            )
    # With "vision", only an image's tokens see their successors.
    if config.use_bidirectional_attention == "all":
        raise StartupError("use_bidirectional_attention is all, but only causal models generate.")
    if varying := (config.per_layer_attributes or set()) - {"head_dim", "num_key_value_heads"}:
        raise StartupError(f"In per_layer_config, {', '.join(sorted(varying))} is not supported.")
    return gemma3.model(config, _layer, forward, _norm(config, "model.norm"))


def _layer(config: llama.Config, index: int) -> Layer:
    prefix, has_experts = llama.prefix(index), getattr(config, "enable_moe_block", False)
    names = _NORMS_WITH_EXPERTS if has_experts else gemma3.NORMS
    return Layer(
        _attention(config, index),
        llama.mlp(config, index, gelu=True),
        norms={name: _norm(config, f"{prefix}.{name}") for name in names},
        beside=_experts(config, index) if has_experts else None,
        scalar=LayerScalar(f"{prefix}.layer_scalar"),
    )


def _attention(config: llama.Config, index: int) -> Attention:
    layer_type, sizes = config.layer_types[index], config.per_layer_config[index]
    is_full = layer_type == "full_attention"
    rope = Rope(config.rope_parameters[layer_type])
    if rope.rotary_size(sizes.head_dim) != sizes.head_dim:
        raise StartupError("For Gemma 4, partial_rotary_factor needs the rope_type proportional.")
    return llama.attention(
        sizes,
        index,
        rope,
        window=0 if is_full else config.sliding_window,
        scale=1.0,
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        qk_norm_eps=config.rms_norm_eps,
        value_norm=True,
        values_from_k_proj=is_full and config.attention_k_eq_v,
    )


def _experts(config: llama.Config, index: int) -> MixtureOfExperts:
    return MixtureOfExperts(
        llama.prefix(index),
        config.hidden_size,
        config.moe_intermediate_size,
        Routing(config.num_experts, config.top_k_experts),
        *_LAYOUTS,
        activation="gelu",
        expert_scales="router.per_expert_scale",
        router_gain="router.scale",
    )


def _norm(config: llama.Config, module: str) -> RmsNorm:
    return RmsNorm(module, config.hidden_size, config.rms_norm_eps)
