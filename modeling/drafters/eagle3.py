"""EAGLE-3 (Li, Wei, Zhang and Zhang, 2025): one Llama layer that reads three of the target's.

The checkpoint may be in the authors' format, or in that of the speculators library.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

from pydantic import BaseModel, PositiveInt, ValidationError

from contracts.errors import StartupError
from contracts.hardware import TensorShape
from contracts.settings import Settings
from contracts.shard import Shard
from modeling.checkpoint.files import commit_of, model_folder, read_json
from modeling.checkpoint.slices import WeightTable, row_parallel, whole_matrix
from modeling.drafters.spec import DrafterSpec, Joint, LoadedJoint
from modeling.layers.attention import Attention
from modeling.layers.interface import ForwardBatch, LoadedLayer, Normed
from modeling.layers.norm import RmsNorm
from modeling.layers.residual import residual
from modeling.models import llama
from modeling.spec import ModelSpec

if TYPE_CHECKING:
    from torch import Tensor

    from gpu_ops.torch_ops import Norm
    from modeling.checkpoint.reader import Checkpoint
    from modeling.decoder import Decoder
    from modeling.layers.rank_weights import RankWeights

_LAYER, _TARGET_IDS = llama.prefix(0), "model.d2t"


class _Options(BaseModel):
    """What its config.json has beside a Llama's keys, at the top or under `eagle_config`."""

    eagle_config: dict[str, Any] | None = None
    transformer_layer_config: dict[str, Any] | None = None  # if the Llama's keys aren't at the top
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    aux_hidden_state_layer_ids: list[int] | None = None
    target_hidden_size: PositiveInt | None = None
    draft_vocab_size: PositiveInt | None = None
    fc_norm: bool | None = None
    norm_before_fc: bool | None = None
    norm_before_residual: bool | None = None
    norm_output: bool | None = None


def recognizes(config: dict[str, Any]) -> bool:
    return "eagle3" in str(config.get("architectures")).lower() or "draft_vocab_size" in config


def forward(layer: LoadedLayer, joined: Tensor, batch: ForwardBatch) -> Tensor:
    """`joined` is attention's input, which is normalized already, and then the residual stream."""
    inputs, x = joined.tensor_split([joined.shape[1] // 3 * 2], dim=1)
    x = residual(x.contiguous(), layer.mixer(Normed(inputs, cast("Norm", None)), batch))
    return residual(x, layer.feed_forward(layer.norms["post_attention_layernorm"](x)))


def describe(source: Settings, target: ModelSpec, settings: Settings) -> DrafterSpec:
    folder = model_folder(source)
    stored = read_json(folder / "config.json")
    stored |= _options(source, stored).eagle_config or {}
    options = _options(source, stored)
    config = _layer_config(source, stored)
    count, name = len(target.layers), f"The EAGLE-3 drafter {source.model}"
    named = options.eagle_aux_hidden_state_layer_ids or options.aux_hidden_state_layer_ids
    layers = named or [2, count // 2, count - 3]
    state_size = options.target_hidden_size or config.hidden_size
    draft_vocab = options.draft_vocab_size or config.vocab_size
    if (state_size, config.vocab_size) != (target.hidden_size, target.vocab_size):
        raise StartupError(
            f"{name} was made for a model with a hidden size of {state_size} and a vocabulary of "
            f"{config.vocab_size}, but the target has {target.hidden_size} and {target.vocab_size}."
        )
    if len(set(layers)) < len(layers) or not all(layer in range(count + 1) for layer in layers):
        raise StartupError(f"{name} reads the layers {layers}, but the target has {count}.")

    def norm(module: str, size: int = config.hidden_size) -> RmsNorm:
        return RmsNorm(module, size, config.rms_norm_eps)

    state_norms = tuple(norm(f"model.fc_norm.{n}", state_size) for n in range(len(layers)))
    if not options.fc_norm:
        joint_norm = norm("model.input_norm", len(layers) * state_size)
        state_norms = (joint_norm,) if options.norm_before_fc else ()
    model = llama.describe(config)
    joint = Eagle3Joint(
        target_layers=tuple(layers),
        state_size=state_size,
        state_norms=state_norms,
        embedding_norm=norm(f"{_LAYER}.input_layernorm"),
        feature_norm=norm(f"{_LAYER}.hidden_norm"),
        norm_before_residual=bool(options.norm_before_residual),
        output_norm=model.final_norm if options.norm_output else None,
        draft_vocab=draft_vocab,
        target_vocab=target.vocab_size,
    )
    [layer] = model.layers
    changes = {"hidden_size": 2 * config.hidden_size, "window": _window(source, config)}
    mixer = _WideAttention(**vars(layer.mixer) | changes)
    norms = {"post_attention_layernorm": layer.norms["post_attention_layernorm"]}
    model = replace(
        model,
        layers=(replace(layer, mixer=mixer, norms=norms),),
        head=replace(model.head, vocab_size=draft_vocab, tied=False),
        forward=forward,
        skipped_tensors=(_TARGET_IDS, "model.t2d"),
        commit=commit_of(source, folder),
    )
    return DrafterSpec(
        **vars(model),
        source=source,
        joint=joint,
        may_borrow_embedding=config.hidden_size == target.hidden_size,
        plain_name=_plain_name,
    )


def _options(source: Settings, stored: dict[str, Any]) -> _Options:
    try:
        return _Options.model_validate(stored)
    except ValidationError as error:
        problem = error.errors()[0]
        raise StartupError(
            f"In the config.json of {source.model}, {problem['loc'][0]}: {problem['msg']}."
        ) from None


def _layer_config(source: Settings, stored: dict[str, Any]) -> llama.Config:
    from transformers import LlamaConfig

    layer = stored.get("transformer_layer_config") or stored
    supported = {
        "speculators_model_type": (stored, "eagle3"),
        "use_aux_hidden_state": (stored, True),
        "quantization_config": (stored, None),
        "num_hidden_layers": (layer, 1),
        "model_type": (layer, "llama"),
    }
    for key, (found, wanted) in supported.items():
        if found.get(key, wanted) != wanted:
            raise StartupError(f"{key} is {found[key]} in {source.model}, which eagle3 can't take.")
    if source.quantization:
        raise StartupError("An eagle3 drafter can't be quantized.")
    try:
        return LlamaConfig(**layer | {"architectures": ["Eagle3"], "num_hidden_layers": 1})
    except Exception as error:  # transformers' validators share no base class
        raise StartupError(f"The config.json of {source.model} is not valid: {error}") from None


def _window(source: Settings, config: llama.Config) -> int:
    """A Llama has none, but speculators trains with one if `layer_types` asks for it."""
    if getattr(config, "layer_types", None) != ["sliding_attention"]:
        return 0
    window = getattr(config, "sliding_window", None)
    if not isinstance(window, int) or window < 1:
        raise StartupError(
            f"In the config.json of {source.model}, sliding_attention needs a sliding_window "
            f"of 1 or more, not {window}."
        )
    return window


def _plain_name(stored: str) -> str:
    name = stored.removeprefix("model.").replace("midlayer.", "layers.0.")
    return name if name.startswith("lm_head") else f"model.{name}"


@dataclass(frozen=True)
class _WideAttention(Attention):
    """It reads an embedding and a feature side by side, so its output is half as wide."""

    def weights(self, shard: Shard) -> WeightTable:
        heads, size, outputs = self.heads(shard), self.head_size, self.hidden_size // 2
        inputs = self.num_heads * size, range(heads.start * size, heads.stop * size)
        out = row_parallel(f"{self.module}.o_proj", outputs, *inputs, self.out_bias, shard)
        return super().weights(shard) | out


@dataclass(frozen=True)
class Eagle3Joint(Joint):
    target_layers: tuple[int, ...]
    state_size: int
    state_norms: tuple[RmsNorm, ...]  # none, one for all the states together, or one for each
    embedding_norm: RmsNorm
    feature_norm: RmsNorm
    norm_before_residual: bool
    output_norm: RmsNorm | None  # if a drafted position's feature is taken after it
    draft_vocab: int  # Its head knows only the commonest tokens.
    target_vocab: int

    def weights(self, shard: Shard) -> WeightTable:
        shape = self.feature_norm.size, len(self.target_layers) * self.state_size
        table = {"fc": whole_matrix("model.fc.weight", *shape)}
        for norm in (*self.state_norms, self.embedding_norm, self.feature_norm):
            table |= norm.weights(shard)
        return table

    def other_shapes(self) -> dict[str, TensorShape]:
        return {"target_ids": TensorShape((self.draft_vocab,), "int64")}

    def check_others(self, checkpoint: Checkpoint) -> None:
        self._target_ids(checkpoint)

    def fill_others(self, checkpoint: Checkpoint | None, tensors: dict[str, Tensor]) -> None:
        tensors["target_ids"].copy_(self._target_ids(checkpoint))

    def _target_ids(self, checkpoint: Checkpoint | None) -> Tensor:
        import torch

        ids = torch.arange(self.draft_vocab)
        if checkpoint and (_TARGET_IDS in checkpoint or self.draft_vocab < self.target_vocab):
            ids += checkpoint.read(_TARGET_IDS, (self.draft_vocab,)).long()
            if ids.min() < 0 or ids.max() >= self.target_vocab:
                raise checkpoint.error(_TARGET_IDS, "names tokens that the target doesn't have")
        return ids

    def load(self, rank: RankWeights, target: Decoder) -> LoadedJoint:
        return _LoadedJoint(self, rank)


class _LoadedJoint(LoadedJoint):
    def __init__(self, spec: Eagle3Joint, rank: RankWeights) -> None:
        self._spec, self._rank, self._fc = spec, rank, rank.linear("fc")

    def features(self, states: Tensor) -> Tensor:
        import torch

        if norms := self._spec.state_norms:
            parts = zip(states.chunk(len(norms), dim=1), norms, strict=True)
            states = torch.cat([self._normalize(x.contiguous(), norm) for x, norm in parts], dim=1)
        return self._rank.ops.project(states, self._fc)

    def next_features(self, hidden: Tensor) -> Tensor:
        norm = self._spec.output_norm
        return self._normalize(hidden, norm) if norm else hidden

    def join(self, embeddings: Tensor, features: Tensor) -> Tensor:
        import torch

        spec = self._spec
        normed = self._normalize(features, spec.feature_norm)
        stream = normed if spec.norm_before_residual else features
        return torch.cat([self._normalize(embeddings, spec.embedding_norm), normed, stream], dim=1)

    def write_logits(self, logits: Tensor, by_target_token: Tensor) -> None:
        by_target_token.fill_(-float("inf"))
        by_target_token.index_copy_(1, self._rank.tensors["target_ids"], logits)

    def _normalize(self, x: Tensor, norm: RmsNorm) -> Tensor:
        return self._rank.ops.normalize(x, self._rank.norm(norm.module, norm.eps))
