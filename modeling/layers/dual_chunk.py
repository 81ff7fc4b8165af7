"""Dual Chunk Attention, with sparse prefill: the mixer of Qwen's models of a million tokens.

`dual_chunk_attention_config` turns it on for any family, in place of each layer's attention.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, Field, PositiveInt, TypeAdapter, ValidationError

from attention.long_context.sizes import workspace_bytes
from contracts.cache_kinds import FullCache
from contracts.dual_chunk_config import DualChunk, SparsePrefill
from contracts.errors import StartupError
from contracts.hardware import Device
from contracts.shard import Shard
from modeling.layers.attention import Attention
from modeling.parallel.sharding import whole_model
from modeling.spec import ModelSpec

if TYPE_CHECKING:
    from attention.cache_group import AttentionGroup
    from attention.interface import AttentionBackend

SPARSE_FILE = "sparse_attention_config.json"
_Layers = TypeAdapter(list[dict[int, tuple[Literal["vertical_and_slash"], int, int, Any]]])


@dataclass(frozen=True)
class DualChunkAttention(Attention):
    config: DualChunk = field(kw_only=True)

    def attention_group(
        self, backend: AttentionBackend, shard: Shard, device: Device
    ) -> AttentionGroup:
        from attention.long_context.cache_group import DualChunkGroup

        own = shard.layers, self.heads(shard)
        return DualChunkGroup(backend, *self.rope_tables(), self.config, *own, device)

    def workspace_bytes(self, shard: Shard, step_tokens: int, context: int) -> int:
        heads, sparse = len(self.heads(shard)), self.config.sparse is not None
        return workspace_bytes(heads, self.head_size, step_tokens, context, sparse)

    def cache_key(self, prompt_length: int) -> bytes:
        return self.config.cache_key(prompt_length)

    def prefills_sparsely(self, prompt_length: int) -> bool:
        return self.config.is_sparse(prompt_length)


def with_dual_chunk(model: ModelSpec, entry: Any, folder: Path, sparse: bool) -> ModelSpec:
    """`entry` is the config's `dual_chunk_attention_config`."""
    mixers = [layer.mixer for layer in model.layers]
    if not all(type(mixer) is Attention and not mixer.sinks for mixer in mixers):
        raise StartupError(
            f"dual_chunk_attention_config can't be used with {model.architecture}, whose layers "
            "have other than plain attention."
        )
    config = _read_config(entry, model, folder, sparse)
    layers = tuple(
        replace(layer, mixer=DualChunkAttention(**vars(layer.mixer), config=config))
        for layer in model.layers
    )
    return replace(model, layers=layers)


class _Config(BaseModel):
    chunk_size: PositiveInt
    local_size: Annotated[int, Field(ge=0)]
    original_max_position_embeddings: PositiveInt | None = None
    sparse_attention_enabled: bool | None = None
    sparse_attention_threshold: Annotated[int, Field(ge=0)] = 32768
    sparse_attention_last_q: Annotated[int, Field(ge=1, le=128)] = 64


def _read_config(entry: Any, model: ModelSpec, folder: Path, sparse: bool) -> DualChunk:
    try:
        config = _Config.model_validate(entry)
    except ValidationError as error:
        raise _invalid("dual_chunk_attention_config", error) from None
    if config.local_size >= config.chunk_size:
        raise StartupError("In dual_chunk_attention_config, local_size must be below chunk_size.")
    if set(model.cache_kinds) != {FullCache()}:
        raise StartupError("dual_chunk_attention_config can't be used with a sliding window.")
    path, enabled, prefill = folder / SPARSE_FILE, config.sparse_attention_enabled, None
    if sparse and (path.exists() if enabled is None else enabled):
        options = config.sparse_attention_threshold, config.sparse_attention_last_q
        prefill = SparsePrefill(_budgets(path, model), *options)
    chunk = config.chunk_size - config.local_size
    return DualChunk(config.chunk_size, chunk, config.original_max_position_embeddings, prefill)


def _budgets(path: Path, model: ModelSpec) -> tuple[tuple[tuple[int, int], ...], ...]:
    try:
        layers = _Layers.validate_json(path.read_text("utf-8-sig"))
    except (OSError, UnicodeError) as error:
        raise StartupError(f"Can't read {path} as UTF-8: {error}") from None
    except ValidationError as error:
        raise _invalid(path, error) from None
    heads = model.layers[0].mixer.heads(whole_model(model))
    if [sorted(layer) for layer in layers] != [list(heads)] * len(model.layers):
        raise StartupError(f"{path} must list {len(model.layers)} layers of {len(heads)} heads.")
    # A budget of 30 columns would be the sinks alone, and stands for 100 more.
    return tuple(
        tuple((130 if layer[head][1] == 30 else layer[head][1], layer[head][2]) for head in heads)
        for layer in layers
    )


def _invalid(source: object, error: ValidationError) -> StartupError:
    problem = error.errors()[0]
    return StartupError(f"In {source}, at {list(problem['loc'])}: {problem['msg']}.")
