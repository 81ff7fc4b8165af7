"""Reading `dual_chunk_attention_config` and `sparse_attention_config.json`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PositiveInt, TypeAdapter, ValidationError

from contracts.errors import StartupError
from contracts.long_context import DualChunk, SparsePrefill
from contracts.model import ModelSpec

SPARSE_FILE = "sparse_attention_config.json"
_Layers = TypeAdapter(list[dict[int, tuple[Literal["vertical_and_slash"], int, int, Any]]])


class _Config(BaseModel):
    chunk_size: PositiveInt
    local_size: Annotated[int, Field(ge=0)]
    original_max_position_embeddings: PositiveInt | None = None
    sparse_attention_enabled: bool | None = None
    sparse_attention_threshold: Annotated[int, Field(ge=0)] = 32768
    sparse_attention_last_q: Annotated[int, Field(ge=1, le=128)] = 64


def describe_dual_chunk(entry: Any, model: ModelSpec, folder: Path, sparse: bool) -> DualChunk:
    try:
        config = _Config.model_validate(entry)
    except ValidationError as error:
        raise _invalid("dual_chunk_attention_config", error) from None
    if config.local_size >= config.chunk_size:
        raise StartupError("In dual_chunk_attention_config, local_size must be below chunk_size.")
    if any(model.windows):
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
    heads = range(model.heads)
    if [sorted(layer) for layer in layers] != [list(heads)] * model.layers:
        raise StartupError(f"{path} must list {model.layers} layers of {model.heads} heads.")
    # A budget of 30 columns would be the sinks alone, and stands for 100 more.
    return tuple(
        tuple((130 if layer[head][1] == 30 else layer[head][1], layer[head][2]) for head in heads)
        for layer in layers
    )


def _invalid(source: object, error: ValidationError) -> StartupError:
    problem = error.errors()[0]
    return StartupError(f"In {source}, at {list(problem['loc'])}: {problem['msg']}.")
