"""Llama, whose layer most other families share, each changing a part or two."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from contracts.errors import StartupError
from modeling.layers.attention import Attention
from modeling.layers.embedding import Embedding, OutputHead
from modeling.layers.interface import FeedForward, ForwardBatch, LoadedLayer, Mixer
from modeling.layers.mlp import GatedMlp
from modeling.layers.norm import RmsNorm
from modeling.layers.residual import residual
from modeling.layers.rope import Rope
from modeling.spec import Layer, ModelSpec

if TYPE_CHECKING:
    from torch import Tensor

Config = Any  # transformers' class for the family


def forward(layer: LoadedLayer, x: Tensor, batch: ForwardBatch) -> Tensor:
    x = residual(x, layer.mixer(layer.norms["input_layernorm"](x), batch))
    return residual(x, layer.feed_forward(layer.norms["post_attention_layernorm"](x)))


def describe(config: Config) -> ModelSpec:
    bias = config.attention_bias
    return model(
        config,
        lambda index: attention(config, index, qkv_bias=bias, out_bias=bias),
        lambda index: mlp(config, index, bias=config.mlp_bias),
    )


def model(
    config: Config,
    mixer: Callable[[int], Mixer],
    feed_forward: Callable[[int], FeedForward],
    norm_offset: float = 0.0,
) -> ModelSpec:
    """A model of Llama's form, from functions that give each layer's two main parts."""
    if config.hidden_act not in ("silu", "swish"):
        raise StartupError(f"The activation {config.hidden_act} is not supported, only silu.")
    hidden_size = config.hidden_size

    def norm(module: str) -> RmsNorm:
        return RmsNorm(module, hidden_size, config.rms_norm_eps, norm_offset)

    def layer(index: int) -> Layer:
        names = "input_layernorm", "post_attention_layernorm"
        norms = {name: norm(f"{prefix(index)}.{name}") for name in names}
        return Layer(mixer(index), feed_forward(index), norms)

    return ModelSpec(
        architecture=config.architectures[0],
        embedding=Embedding(config.vocab_size, hidden_size),
        layers=tuple(layer(index) for index in range(config.num_hidden_layers)),
        final_norm=norm("model.norm"),
        head=OutputHead(config.vocab_size, hidden_size, config.tie_word_embeddings),
        forward=forward,
        context=Rope(config.rope_parameters).context(config.max_position_embeddings),
        checkpoint_dtype=str(config.dtype).removeprefix("torch."),
    )


def prefix(index: int) -> str:
    return f"model.layers.{index}"


def attention(config: Config, index: int, rope: Rope | None = None, **options: Any) -> Attention:
    """`options` are further fields of `Attention`."""
    heads, window = config.num_attention_heads, options.get("window", 0)
    if window is None or window < 0:
        raise StartupError(f"Layer {index} has a window, but sliding_window is {window}.")
    return Attention(
        module=f"{prefix(index)}.self_attn",
        hidden_size=config.hidden_size,
        num_heads=heads,
        num_kv_heads=config.num_key_value_heads,
        head_size=getattr(config, "head_dim", None) or config.hidden_size // heads,
        rope=rope or whole_rope(config),
        **options,
    )


def whole_rope(config: Config, interleaved: bool = False) -> Rope:
    """For a family in which transformers turns every dimension, whatever the config says."""
    if config.rope_parameters.get("partial_rotary_factor", 1) != 1:
        raise StartupError(f"partial_rotary_factor is not supported for {config.architectures[0]}.")
    return Rope(config.rope_parameters, interleaved)


def layer_types(
    config: Config,
    key: str = "layer_types",
    known: tuple[str, ...] = ("full_attention", "sliding_attention"),
) -> list[str]:
    types = getattr(config, key)
    if len(types) < config.num_hidden_layers or not set(types) <= set(known):
        raise StartupError(
            f"For {config.architectures[0]}, {key} must have {' or '.join(known)} for each layer."
        )
    return types


def mlp(config: Config, index: int, **options: Any) -> GatedMlp:
    """`options` are further fields of `GatedMlp`."""
    return GatedMlp(f"{prefix(index)}.mlp", config.hidden_size, config.intermediate_size, **options)
