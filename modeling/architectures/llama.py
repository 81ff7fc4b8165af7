"""Llama, which the other architectures vary."""

from typing import Any

from contracts.errors import StartupError
from contracts.model import ModelSpec
from modeling.rope import rope_context


def describe(config: Any) -> ModelSpec:
    if config.hidden_act not in ("silu", "swish"):
        raise StartupError(f"The activation {config.hidden_act} is not supported, only silu.")
    heads = config.num_attention_heads
    attention_bias = getattr(config, "attention_bias", False)
    return ModelSpec(
        architecture=config.architectures[0],
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        heads=heads,
        kv_heads=config.num_key_value_heads,
        head_size=getattr(config, "head_dim", None) or config.hidden_size // heads,
        inner=config.intermediate_size,
        vocab=config.vocab_size,
        context=rope_context(config.rope_parameters, config.max_position_embeddings),
        norm_eps=config.rms_norm_eps,
        rope=dict(config.rope_parameters),
        tied_embeddings=config.tie_word_embeddings,
        checkpoint_dtype=str(config.dtype).removeprefix("torch."),
        windows=(0,) * config.num_hidden_layers,
        qkv_bias=attention_bias,
        out_bias=attention_bias,
        mlp_bias=getattr(config, "mlp_bias", False),
    )
