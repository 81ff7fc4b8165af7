"""Multi-token prediction: a further layer in the target's own checkpoint (DeepSeek-AI, 2024).

It reads the target's last hidden state, and uses its embedding and head. Of several such layers,
the first makes all the drafts.
"""

from __future__ import annotations

from dataclasses import dataclass, fields, is_dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from contracts.errors import StartupError
from contracts.settings import Settings
from contracts.shard import Shard
from modeling import models
from modeling.checkpoint.files import model_folder, transformers_config, weight_files, weight_map
from modeling.checkpoint.headers import read_header
from modeling.checkpoint.slices import WeightTable, whole_matrix
from modeling.drafters.spec import DrafterSpec, Joint, LoadedJoint
from modeling.layers.norm import RmsNorm
from modeling.models import llama
from modeling.spec import Layer, ModelSpec

if TYPE_CHECKING:
    from torch import Tensor

    from modeling.decoder import Decoder
    from modeling.layers.rank_weights import RankWeights


class _Names(NamedTuple):
    """Of a family's modules. All but the first follow `root`."""

    root: str
    layer: str
    embedding_norm: str
    feature_norm: str
    projection: str
    final_norm: str


_QWEN = _Names("mtp", ".layers.0", ".pre_fc_norm_embedding", ".pre_fc_norm_hidden", ".fc", ".norm")
_DEEPSEEK = _Names("", "", ".enorm", ".hnorm", ".eh_proj", ".shared_head.norm")
# What the layer is, in the lists of a config that has an entry for each layer.
_LAYER_TYPES = {"layer_types": "full_attention", "mlp_layer_types": "sparse"}


def describe(source: Settings, target: ModelSpec, settings: Settings) -> DrafterSpec:
    config, count = transformers_config(settings), len(target.layers)
    text = config.get_text_config()
    if getattr(text, "mtp_num_hidden_layers", 0) and "mtp." in target.skipped_tensors:
        names = _QWEN
    elif getattr(text, "num_nextn_predict_layers", 0):
        names = _DEEPSEEK._replace(root=llama.prefix(count))
    else:
        raise StartupError(f"The config.json of {settings.model} has no layer for mtp. Try ngram.")
    root, stored = names.root, _stored_names(settings)
    if stored and not any(f"{root}." in name for name in stored):
        raise StartupError(f"{settings.model} was saved without {root}, which mtp needs.")

    def norm(name: str) -> RmsNorm:
        return replace(target.final_norm, module=root + name)

    layer = _moved(_further_layer(config, count), llama.prefix(count), root + names.layer)
    joint = MtpJoint(
        target_layers=(count,),
        embedding_norm=norm(names.embedding_norm),
        feature_norm=norm(names.feature_norm),
        projection=root + names.projection,
        output_norm=norm(names.final_norm),
    )
    others = [*target.skipped_tensors, *(f"{llama.prefix(index)}." for index in range(count))]
    others += ["model.embed_tokens.", "model.norm.", "lm_head."]
    copies = f"{root}.embed_tokens.", f"{root}.shared_head.head."
    model = replace(
        target,
        layers=(layer,),
        tower=None,
        final_norm=joint.output_norm,
        skipped_tensors=(*(start for start in others if start != f"{root}."), *copies),
    )
    return DrafterSpec(**vars(model), source=settings, joint=joint, shares_vocabulary=True)


def _stored_names(settings: Settings) -> list[str]:
    """Empty if the weights won't be read, or have no index and are still to be downloaded."""
    if settings.load_format == "dummy":
        return []
    folder = model_folder(settings)
    if indexed := weight_map(folder):
        return list(indexed)
    return [name for path in weight_files(folder) for name in read_header(path)[0]]


def _further_layer(config: llama.Config, count: int) -> Layer:
    text = config.get_text_config()
    text.num_hidden_layers = count + 1
    for key, kind in _LAYER_TYPES.items():
        if types := getattr(text, key, None):
            setattr(text, key, [*types[:count], kind])
    return models.describe(config).layers[-1]


def _moved(part: Any, old: str, new: str) -> Any:
    """The same part, with its tensors under another module of the checkpoint."""
    if isinstance(part, str) and part.startswith(old):
        return new + part.removeprefix(old)
    if isinstance(part, dict):
        return {key: _moved(value, old, new) for key, value in part.items()}
    if is_dataclass(part) and not isinstance(part, type):
        values = {field.name: getattr(part, field.name) for field in fields(part)}
        return replace(part, **_moved(values, old, new))
    return part


@dataclass(frozen=True)
class MtpJoint(Joint):
    target_layers: tuple[int, ...]
    embedding_norm: RmsNorm
    feature_norm: RmsNorm
    projection: str
    output_norm: RmsNorm

    def weights(self, shard: Shard) -> WeightTable:
        size = self.feature_norm.size
        table = {self.projection: whole_matrix(f"{self.projection}.weight", size, 2 * size)}
        return table | self.embedding_norm.weights(shard) | self.feature_norm.weights(shard)

    def load(self, rank: RankWeights, target: Decoder) -> LoadedJoint:
        return _LoadedJoint(self, rank, target)


class _LoadedJoint(LoadedJoint):
    """A feature is what a head would read: a hidden state after the final norm."""

    def __init__(self, spec: MtpJoint, rank: RankWeights, target: Decoder) -> None:
        self._ops, self._projection = rank.ops, rank.linear(spec.projection)
        self._embedding_norm = spec.embedding_norm.load(rank)
        self._feature_norm = spec.feature_norm.load(rank)
        self._target_norm, self._output_norm = target.final_norm, spec.output_norm.load(rank)

    def features(self, states: Tensor) -> Tensor:
        return self._ops.normalize(*self._target_norm(states))

    def next_features(self, hidden: Tensor) -> Tensor:
        return self._ops.normalize(*self._output_norm(hidden))

    def join(self, embeddings: Tensor, features: Tensor) -> Tensor:
        import torch

        normed = self._embedding_norm(embeddings), self._feature_norm(features)
        joined = torch.cat([self._ops.normalize(*each) for each in normed], dim=1)
        return self._ops.project(joined, self._projection)
