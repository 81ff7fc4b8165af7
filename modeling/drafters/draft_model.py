"""A draft model: an ordinary, smaller checkpoint with the target's tokenizer."""

from pathlib import Path
from typing import Any

from contracts.cache_kinds import StateCache
from contracts.errors import StartupError
from contracts.settings import Settings
from modeling.checkpoint.files import (
    model_folder,
    read_config,
    read_json,
    read_model_spec,
    tokenizer_folder,
)
from modeling.drafters.spec import DrafterSpec
from modeling.spec import ModelSpec


def describe(source: Settings, target: ModelSpec, settings: Settings) -> DrafterSpec:
    model, name = read_model_spec(source), f"The draft model {source.model}"
    if model.vocab_size != target.vocab_size:
        raise StartupError(
            f"{name} has a vocabulary of {model.vocab_size}, but the target's is "
            f"{target.vocab_size}. It needs the same tokenizer and vocab_size."
        )
    own, targets = _vocabulary(model_folder(source)), _vocabulary(tokenizer_folder(settings))
    if own and targets and own != targets:
        raise StartupError(f"{name} numbers its tokens otherwise. It needs the target's tokenizer.")
    if StateCache() in model.cache_kinds:
        raise StartupError(f"{name} has recurrent layers, which a drafter can't. Try mtp.")
    if read_config(source).get("dual_chunk_attention_config"):
        raise StartupError(f"{name} has Dual Chunk Attention, which a drafter can't.")
    return DrafterSpec(**vars(model), source=source)


def _vocabulary(folder: Path) -> Any:
    """Without the special tokens, which often differ within a family."""
    file = folder / "tokenizer.json"
    return read_json(file).get("model", {}).get("vocab") if file.exists() else None
