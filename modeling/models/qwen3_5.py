"""Qwen3.5 and later, dense or sparse: three layers of Gated DeltaNet to each one of attention."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from contracts.errors import StartupError
from contracts.router_config import Routing
from modeling.layers.delta_net import GatedDeltaNet
from modeling.layers.interface import FeedForward, Mixer
from modeling.layers.mlp import GatedMlp
from modeling.layers.moe import MixtureOfExperts
from modeling.layers.rope import Rope
from modeling.models import llama, unsupported
from modeling.spec import ModelSpec

_LAYER_TYPES = ("linear_attention", "full_attention")
_SIZES = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")


def describe(config: llama.Config) -> ModelSpec:
    return _model(config, partial(llama.mlp, config))


def describe_moe(config: llama.Config) -> ModelSpec:
    unsupported.require_values(config, {"norm_topk_prob": True, "mlp_only_layers": []})
    return _model(config, partial(_experts, config))


def _model(config: llama.Config, feed_forward: Callable[[int], FeedForward]) -> ModelSpec:
    _refuse_variants(config)
    model = llama.model(config, partial(_mixer, config), feed_forward, norm_offset=1.0)
    # The checkpoint also has a layer for multi-token prediction, and most have a vision tower.
    return replace(model, skipped_tensors=("mtp.", "model.visual.", "visual."))


def _mixer(config: llama.Config, index: int) -> Mixer:
    if config.layer_types[index] == "linear_attention":
        return GatedDeltaNet(
            module=f"{llama.prefix(index)}.linear_attn",
            hidden_size=config.hidden_size,
            num_heads=config.linear_num_value_heads,
            num_key_heads=config.linear_num_key_heads,
            head_size=config.linear_value_head_dim,
            key_size=config.linear_key_head_dim,
            conv_width=config.linear_conv_kernel_dim,
            eps=config.rms_norm_eps,
        )
    # Text has the same position on all three of the multimodal axes, so RoPE is the usual one.
    return llama.attention(
        config,
        index,
        Rope(config.rope_parameters),
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        qk_norm_eps=config.rms_norm_eps,
        qk_norm_offset=1.0,
        output_gate=True,
    )


def _experts(config: llama.Config, index: int) -> MixtureOfExperts:
    layer, hidden_size = llama.prefix(index), config.hidden_size
    shared_size = config.shared_expert_intermediate_size
    return MixtureOfExperts(
        layer,
        hidden_size,
        config.moe_intermediate_size,
        Routing(config.num_experts, config.num_experts_per_tok, renormalize=True),
        shared_expert=GatedMlp(f"{layer}.mlp.shared_expert", hidden_size, shared_size),
        shared_gate="mlp.shared_expert_gate.weight",
    )


def _refuse_variants(config: llama.Config) -> None:
    unsupported.require_values(config, {"attn_output_gate": True})
    if (gate := getattr(config, "output_gate_type", None)) not in (None, "silu", "swish"):
        raise StartupError(f"output_gate_type is {gate}, but only silu is supported for Qwen3.5.")
    types = llama.layer_types(config, known=_LAYER_TYPES)
    if "full_attention" not in types[: config.num_hidden_layers]:
        raise StartupError("For Qwen3.5, layer_types must have at least one full_attention.")
    for size in _SIZES:
        if (value := getattr(config, f"linear_{size}")) < 1:
            raise StartupError(f"linear_{size} is {value}, not a positive number.")
    if config.linear_num_value_heads % config.linear_num_key_heads:
        raise StartupError("linear_num_value_heads must be a multiple of linear_num_key_heads.")
