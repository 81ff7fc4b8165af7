"""Which tensors a rank holds, and where in the checkpoint each comes from."""

from dataclasses import dataclass

from contracts.engine import RankSetup
from contracts.hardware import TensorShape
from contracts.model import ModelSpec, Shard

_EMBEDDING = "model.embed_tokens.weight"


@dataclass(frozen=True, slots=True)
class Cut:
    """A rank's slice of one checkpoint tensor."""

    name: str
    whole: tuple[int, ...]
    span: range
    axis: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(self.span) if n == self.axis else s for n, s in enumerate(self.whole))


# A weight is one or more cuts, stacked along the first axis.
WeightTable = dict[str, list[Cut]]


def weight_table(model: ModelSpec, shard: Shard) -> WeightTable:
    table: WeightTable = {}
    embedding = (model.vocab, model.hidden)
    if shard.first_stage or (shard.last_stage and model.tied_embeddings):
        table["embedding"] = [Cut(_EMBEDDING, embedding, shard.vocab)]
    for layer in shard.layers:
        table |= {f"{layer}.{name}": cuts for name, cuts in _layer(model, shard, layer).items()}
    if shard.last_stage:
        table["norm"] = _vector("model.norm.weight", model.hidden)
        if not model.tied_embeddings:
            table["head"] = [Cut("lm_head.weight", embedding, shard.vocab)]
    return table


def weight_shapes(rank: RankSetup) -> dict[str, TensorShape]:
    shapes = {
        name: TensorShape((sum(cut.shape[0] for cut in cuts), *cuts[0].shape[1:]), rank.dtype)
        for name, cuts in weight_table(rank.model, rank.shard).items()
    }
    if rank.kv_dtype != rank.dtype:
        scales = TensorShape((2, len(rank.shard.kv_heads)), "float32")
        shapes |= {f"{layer}.kv_scales": scales for layer in rank.shard.layers}
    return shapes


def _layer(model: ModelSpec, shard: Shard, layer: int) -> WeightTable:
    prefix, size = f"model.layers.{layer}.", model.head_size
    table = {
        "attention_norm": _vector(f"{prefix}input_layernorm.weight", model.hidden),
        "mlp_norm": _vector(f"{prefix}post_attention_layernorm.weight", model.hidden),
    }
    if model.qk_norm:
        table["q_norm"] = _vector(f"{prefix}self_attn.q_norm.weight", size)
        table["k_norm"] = _vector(f"{prefix}self_attn.k_norm.weight", size)

    def split_outputs(name: str, bias: bool, parts: dict[str, tuple[int, range]]) -> None:
        table[name] = [
            Cut(f"{prefix}{part}.weight", (width, model.hidden), span)
            for part, (width, span) in parts.items()
        ]
        if bias:
            table[f"{name}.bias"] = [
                Cut(f"{prefix}{part}.bias", (width,), span) for part, (width, span) in parts.items()
            ]

    def split_inputs(name: str, bias: bool, source: str, width: int, span: range) -> None:
        table[name] = [Cut(f"{prefix}{source}.weight", (model.hidden, width), span, axis=1)]
        if bias and shard.lane == 0:  # the lanes' outputs are summed, so only one adds it
            table[f"{name}.bias"] = _vector(f"{prefix}{source}.bias", model.hidden)

    queries = (model.heads * size, range(shard.heads.start * size, shard.heads.stop * size))
    keys = (model.kv_heads * size, range(shard.kv_heads.start * size, shard.kv_heads.stop * size))
    inner = (model.inner, shard.inner)
    qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
    split_outputs("qkv", model.qkv_bias, qkv)
    split_inputs("out", model.out_bias, "self_attn.o_proj", *queries)
    split_outputs("gate_up", model.mlp_bias, {"mlp.gate_proj": inner, "mlp.up_proj": inner})
    split_inputs("down", model.mlp_bias, "mlp.down_proj", *inner)
    return table


def _vector(name: str, size: int) -> list[Cut]:
    return [Cut(name, (size,), range(size))]
