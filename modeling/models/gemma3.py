"""Gemma 3: five window layers to each full one, and a norm both before and after each part."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from contracts.errors import StartupError
from modeling.layers.embedding import Embedding, OutputHead
from modeling.layers.interface import ForwardBatch, LoadedLayer
from modeling.layers.norm import RmsNorm
from modeling.layers.residual import normed_residual
from modeling.layers.rope import Rope
from modeling.models import llama
from modeling.spec import Layer, ModelSpec

if TYPE_CHECKING:
    from torch import Tensor

NORMS = (
    "input_layernorm",
    "post_attention_layernorm",
    "pre_feedforward_layernorm",
    "post_feedforward_layernorm",
)
_LAYER_TYPES = {"full_attention", "sliding_attention"}
_UNSUPPORTED = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")


def forward(layer: LoadedLayer, x: Tensor, batch: ForwardBatch) -> Tensor:
    norms = layer.norms
    attended = layer.mixer(norms["input_layernorm"](x), batch)
    x = normed_residual(x, attended, norms["post_attention_layernorm"])
    transformed = layer.feed_forward(norms["pre_feedforward_layernorm"](x))
    return normed_residual(x, transformed, norms["post_feedforward_layernorm"])


def describe(config: llama.Config) -> ModelSpec:
    for name in _UNSUPPORTED:
        if getattr(config, name):
            raise StartupError(f"{name} is not supported for Gemma 3.")
    return model(config, _layer, forward, _norm(config, "model.norm"))


def model(
    config: llama.Config,
    layer: Callable[[llama.Config, int], Layer],
    forward: Callable[[LoadedLayer, Tensor, ForwardBatch], Tensor],
    final_norm: RmsNorm,
) -> ModelSpec:
    """What Gemma 3 and 4 have in common."""
    _refuse_variants(config)
    hidden_size, cap = config.hidden_size, config.final_logit_softcapping
    return ModelSpec(
        architecture=config.architectures[0],
        embedding=Embedding(config.vocab_size, hidden_size, scale=hidden_size**0.5),
        layers=tuple(layer(config, index) for index in range(config.num_hidden_layers)),
        final_norm=final_norm,
        head=OutputHead(config.vocab_size, hidden_size, config.tie_word_embeddings, soft_cap=cap),
        forward=forward,
        context=config.max_position_embeddings,  # This already counts RoPE's scaling.
        checkpoint_dtype=str(config.dtype).removeprefix("torch."),
        overflows_float16=True,
    )


def _layer(config: llama.Config, index: int) -> Layer:
    layer_type = config.layer_types[index]
    attention = llama.attention(
        config,
        index,
        Rope(config.rope_parameters[layer_type]),
        window=config.sliding_window if layer_type == "sliding_attention" else 0,
        scale=config.query_pre_attn_scalar**-0.5,
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        qk_norm_eps=config.rms_norm_eps,
        qk_norm_offset=1.0,
    )
    norms = {name: _norm(config, f"{llama.prefix(index)}.{name}") for name in NORMS}
    return Layer(attention, llama.mlp(config, index, gelu=True), norms)


def _norm(config: llama.Config, module: str) -> RmsNorm:
    return RmsNorm(module, config.hidden_size, config.rms_norm_eps, offset=1.0)


def _refuse_variants(config: llama.Config) -> None:
    if config.hidden_activation != "gelu_pytorch_tanh":
        raise StartupError(f"The activation {config.hidden_activation} is not supported for Gemma.")
    if not set(llama.layer_types(config)) <= config.rope_parameters.keys() <= _LAYER_TYPES:
        raise StartupError(
            "Gemma has a RoPE for each type of layer. Give rope_parameters an entry for "
            "full_attention and one for sliding_attention, and no others."
        )
