"""DeepSeek V3 and R1, and Kimi K2: Llama's layer, with latent attention and grouped routing."""

from collections.abc import Callable
from dataclasses import replace

from contracts.errors import StartupError
from contracts.router_config import Routing
from modeling.layers.interface import Mixer
from modeling.layers.latent_attention import LatentAttention
from modeling.layers.mlp import GatedMlp
from modeling.layers.moe import MixtureOfExperts
from modeling.models import llama, unsupported
from modeling.spec import ModelSpec

# The publishers' own code reads these keys, and transformers assumes these values.
_ASSUMED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


def describe(config: llama.Config) -> ModelSpec:
    return model(config, latent_attention, lambda index: index >= config.first_k_dense_replace)


def model(
    config: llama.Config,
    mixer: Callable[[llama.Config, int], Mixer],
    has_experts: Callable[[int], bool],
) -> ModelSpec:
    unsupported.require_values(config, _ASSUMED)
    described = llama.model(
        config,
        lambda index: mixer(config, index),
        lambda index: _experts(config, index) if has_experts(index) else llama.mlp(config, index),
    )
    # The checkpoint keeps its multi-token prediction as further layers.
    count, extra = config.num_hidden_layers, getattr(config, "num_nextn_predict_layers", 0) or 1
    skipped = tuple(f"{llama.prefix(index)}." for index in range(count, count + extra))
    return replace(described, skipped_tensors=skipped)


def latent_attention(config: llama.Config, index: int) -> LatentAttention:
    if getattr(config, "index_topk", None):
        raise StartupError(f"index_topk is not supported: {unsupported.SPARSE_INDEXER}.")
    return LatentAttention(
        module=f"{llama.prefix(index)}.self_attn",
        hidden_size=config.hidden_size,
        num_heads=config.num_attention_heads,
        query_rank=config.q_lora_rank or 0,
        latent_size=config.kv_lora_rank,
        plain_size=config.qk_nope_head_dim,
        rotary_size=config.qk_rope_head_dim,
        value_size=config.v_head_dim,
        rope=llama.whole_rope(config, interleaved=bool(config.rope_interleave)),
        bias=config.attention_bias,
    )


def _experts(config: llama.Config, index: int) -> MixtureOfExperts:
    layer, hidden_size, size = llama.prefix(index), config.hidden_size, config.moe_intermediate_size
    routing = Routing(
        experts=config.n_routed_experts,
        top_k=config.num_experts_per_tok,
        scoring="sigmoid",
        renormalize=bool(config.norm_topk_prob),
        groups=config.n_group or 1,
        top_groups=config.topk_group or 1,
        scale=config.routed_scaling_factor,
    )
    if routing.experts % routing.groups:
        raise StartupError(f"n_group is {routing.groups}, which doesn't divide n_routed_experts.")
    shared = None
    if count := config.n_shared_experts:
        shared = GatedMlp(f"{layer}.mlp.shared_experts", hidden_size, count * size)
    bias = "mlp.gate.e_score_correction_bias"
    return MixtureOfExperts(
        layer, hidden_size, size, routing, router_bias=bias, shared_expert=shared
    )
