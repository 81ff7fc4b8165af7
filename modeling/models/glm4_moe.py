"""GLM-4.5 to 4.7: DeepSeek V3's experts, with ordinary attention in all but GLM-4.7-Flash."""

from modeling.layers.attention import Attention
from modeling.layers.rope import Rope
from modeling.models import deepseek_v3, llama
from modeling.spec import ModelSpec


def describe(config: llama.Config) -> ModelSpec:
    dense_layers = config.first_k_dense_replace
    return deepseek_v3.model(config, _attention, lambda index: index >= dense_layers)


def describe_flash(config: llama.Config) -> ModelSpec:
    types = llama.layer_types(config, "mlp_layer_types", known=("dense", "sparse"))
    return deepseek_v3.model(
        config, deepseek_v3.latent_attention, lambda index: types[index] == "sparse"
    )


def _attention(config: llama.Config, index: int) -> Attention:
    return llama.attention(
        config,
        index,
        Rope(config.rope_parameters),
        qkv_bias=config.attention_bias,
        qk_norm_eps=config.rms_norm_eps if config.use_qk_norm else None,
    )
