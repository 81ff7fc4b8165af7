"""Finding a model's files, in a folder or on the hub, and reading its config."""

import glob
import json
import logging
import os
import socket
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from contracts.errors import StartupError
from contracts.settings import Settings
from contracts.weight_schemes import Quantization
from modeling import models
from modeling.checkpoint.quantized.config import describe_quantization
from modeling.checkpoint.spellings import ROPE_BLOCKS, overridden, warn_of_two_bases
from modeling.checkpoint.tied_head import has_own_head
from modeling.layers.dual_chunk import with_dual_chunk
from modeling.spec import ModelSpec
from modeling.vision.families import describe_tower

if TYPE_CHECKING:
    from modeling.checkpoint.hub import Repository

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.txt", "*.tiktoken", "*.py"]
# Not *.safetensors: Mistral's repositories hold a second copy of the weights in their own format.
_WEIGHT_FILES = ["model*.safetensors", "gptq_model*.safetensors"]
_INDEX = "model.safetensors.index.json"
_WRAPPER_KEYS = ("architectures", "model_type", "text_config", "vision_config")
# Types that only a publisher's own code knows, and transformers' type of the same model.
_MODEL_TYPES = {"kimi_k2": "deepseek_v3"}
# transformers checks only that these are integers.
_SIZES = (
    *("vocab_size", "hidden_size", "num_hidden_layers", "max_position_embeddings"),
    *("num_attention_heads", "num_key_value_heads", "decoder_sparse_step", "query_pre_attn_scalar"),
)
_OLDER_QUANTIZATION_FILES = {"quantize_config": "gptq", "quant_config": "awq"}

log = logging.getLogger("stillup")


def model_folder(settings: Settings, weights: bool = False) -> Path:
    """The model's folder on this node, after downloading what is missing."""
    if weights and settings.load_format != "dummy":
        return _fetch_weights(settings, settings.revision, _SMALL_FILES)
    return _fetch(settings.model, settings.revision, settings, _SMALL_FILES)


def weights_folder(settings: Settings, commit: str | None) -> Path:
    """The weights of the commit that the engine started with. If cached, they need no hub."""
    if commit is None:
        return _local_folder(settings.model)
    snapshot = _repository(settings.model, settings).snapshot(commit)
    if not _has_all_weights(snapshot):
        snapshot = _fetch_weights(settings, commit, [_INDEX])
    return snapshot


def tokenizer_folder(settings: Settings) -> Path:
    if settings.tokenizer is None or settings.tokenizer == settings.model:
        return model_folder(settings)
    return _fetch(settings.tokenizer, None, settings, _SMALL_FILES)


def adapter_folder(source: str, settings: Settings, files: list[str]) -> Path:
    """At its latest commit, since loading an adapter again is how a new version is served."""
    return _fetch(source, None, settings, files, latest=True)


def weight_map(folder: Path) -> dict[str, Path]:
    """The file of each tensor, by a sharded checkpoint's index. Empty if there is no index."""
    index = read_json(folder / _INDEX) if (folder / _INDEX).exists() else {}
    files = index.get("weight_map", {})
    if not (isinstance(files, dict) and all(isinstance(file, str) for file in files.values())):
        raise StartupError(f"In {folder / _INDEX}, weight_map must give each tensor's file.")
    return {name: folder / file for name, file in files.items()}


def weight_files(folder: Path) -> list[Path]:
    return sorted(set(weight_map(folder).values()) or folder.glob("*.safetensors"))


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"Can't read {path}: {error}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object.")
    return content


def read_config(settings: Settings) -> dict[str, Any]:
    """`config.json` with the user's overrides. Quick: it imports no transformers."""
    stored, overrides = read_json(model_folder(settings) / "config.json"), settings.hf_overrides
    if isinstance(text_config := stored.get("text_config"), dict):
        outer = {key: value for key, value in overrides.items() if key not in ROPE_BLOCKS}
        config = stored | outer | {"text_config": _overridden_text(text_config, overrides)}
    else:
        config = overridden(stored, overrides)
    models.require_supported(config)
    return config


def read_text_config(settings: Settings) -> dict[str, Any]:
    """`read_config`, with the text model's keys at the top if a vision tower wraps it."""
    config = read_config(settings)
    if "text_config" not in config:
        return config
    # Such files leave out whatever has its default, which only transformers knows.
    given = {key: value for key, value in config.items() if value is not None}
    return transformers_config(settings).get_text_config().to_dict() | given


def read_quantization(settings: Settings) -> Quantization | None:
    config, folder = read_config(settings), model_folder(settings)
    found, source = config.get("quantization_config") or config.get("compression_config"), "config"
    found = found or (config.get("text_config") or {}).get("quantization_config")  # as in Kimi K2.5
    for name, method in _OLDER_QUANTIZATION_FILES.items():
        if not found and (folder / f"{name}.json").exists():
            found, source = {"quant_method": method} | read_json(folder / f"{name}.json"), name
    if found and not isinstance(found, dict):
        raise StartupError(f"In {folder / source}.json, quantization_config must be a JSON object.")
    side_file = folder / "hf_quant_config.json"
    if _is_modelopt(found) if found else side_file.exists():
        source = source if found else side_file.stem
        found = _modelopt(read_json(side_file) if side_file.exists() else {}, found or {})
    return describe_quantization(found or {}, f"{folder / source}.json", settings.quantization)


def read_model_spec(settings: Settings) -> ModelSpec:
    config = transformers_config(settings)
    warn_of_two_bases(read_config(settings))
    folder = model_folder(settings)
    tower = describe_tower(config, _processor_config(folder), weight_map(folder), settings)
    model = replace(
        models.describe(config),
        quantization=read_quantization(settings),
        tower=None if isinstance(tower, str) else tower,
        why_text_only=tower if isinstance(tower, str) else "",
        commit=commit_of(settings, folder),
    )
    loads_weights = settings.load_format != "dummy"
    if model.head.tied and loads_weights and has_own_head(weight_files(folder)):
        log.warning(
            "config.json ties lm_head to the embedding, but the checkpoint has a different "
            "lm_head. It is used, as in transformers."
        )
        model = replace(model, head=replace(model.head, tied=False))
    if entry := getattr(config.get_text_config(), "dual_chunk_attention_config", None):
        model = with_dual_chunk(model, entry, folder, settings.sparse_prefill)
    if settings.speculative_config:
        from modeling.drafters.choice import with_drafter  # which reads its files with this module

        model = with_drafter(model, settings)
    return model


def _processor_config(folder: Path) -> dict[str, Any] | None:
    """The image processor's settings, from where transformers 5 saves them, or else version 4."""
    newer, older = folder / "processor_config.json", folder / "preprocessor_config.json"
    found = read_json(newer).get("image_processor") if newer.exists() else None
    return found or (read_json(older) if older.exists() else None)


def commit_of(settings: Settings, folder: Path) -> str | None:
    return None if _is_folder(settings.model) else folder.name


def transformers_config(settings: Settings) -> Any:
    from transformers import AutoConfig

    config = read_config(settings)
    if known_type := _MODEL_TYPES.get(str(config.get("model_type"))):
        config["model_type"] = known_type
    try:
        _check_sizes(config.get("text_config") or config)
        return AutoConfig.for_model(**config)
    except Exception as error:  # transformers' validators share no base class
        raise StartupError(f"The config.json of {settings.model} is not valid: {error}") from None


def _check_sizes(config: dict[str, Any]) -> None:
    sizes = {key: config[key] for key in _SIZES if isinstance(config.get(key), int)}
    for key, size in sizes.items():
        if size <= 0:
            raise ValueError(f"{key} is {size}, not a positive number.")
    heads, kv_heads = sizes.get("num_attention_heads"), sizes.get("num_key_value_heads")
    if heads and kv_heads and heads % kv_heads:
        raise ValueError(f"num_key_value_heads is {kv_heads}, which doesn't divide {heads} heads.")


def _is_modelopt(config: dict[str, Any]) -> bool:
    if method := config.get("quant_method"):
        return str(method).lower().startswith("modelopt")
    return "quant_algo" in config or "quantization" in config


def _modelopt(side_file: dict[str, Any], in_config: dict[str, Any]) -> dict[str, Any]:
    """NVIDIA's exporter writes its settings to a file of its own, to config.json, or to both."""
    merged: dict[str, Any] = {}
    for settings in (side_file, in_config):
        nested = settings.get("quantization")
        merged |= nested if isinstance(nested, dict) else settings
    only_kv = merged.get("quant_algo", "") is None or merged.keys() == {"kv_cache_quant_algo"}
    return {} if only_kv else merged | {"quant_method": "modelopt"}


def _overridden_text(text_config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Overrides reach a wrapped text model whether or not they are under `text_config`."""
    nested = overrides.get("text_config", {})
    if not isinstance(nested, dict):
        raise StartupError("In hf_overrides, text_config must be a JSON object.")
    outer = {key: value for key, value in overrides.items() if key not in _WRAPPER_KEYS}
    return overridden(text_config, outer | nested)


def _has_all_weights(folder: Path) -> bool:
    if indexed := set(weight_map(folder).values()):
        return all(path.exists() for path in indexed)
    # Without their index, shards such as model-00001-of-00004 may be only some of them.
    return any("-of-" not in path.name for path in folder.glob("*model*.safetensors"))


def _is_folder(name: str) -> bool:
    # pathlib raises on an over-long name and on an unknown ~user, and a request can give either.
    return name.startswith(("/", ".", "~")) or os.path.isdir(name)  # noqa: PTH112


def _local_folder(name: str) -> Path:
    if not os.path.isdir(folder := os.path.expanduser(name)):  # noqa: PTH111, PTH112
        raise StartupError(f"{name} is not a folder on {socket.gethostname()}.")
    return Path(folder)


def _repository(name: str, settings: Settings) -> "Repository":
    from modeling.checkpoint.hub import (
        Repository,  # slow to import, and a local folder doesn't need it
    )

    return Repository(name, settings.download_dir, settings.hf_token)


def _fetch_weights(settings: Settings, revision: str | None, small_files: list[str]) -> Path:
    """The files that the index names, or those with the usual names if there is no index."""
    folder = _fetch(settings.model, revision, settings, small_files)
    if _is_folder(settings.model):
        return folder
    indexed = [glob.escape(str(p.relative_to(folder))) for p in set(weight_map(folder).values())]
    return _fetch(settings.model, revision, settings, indexed or _WEIGHT_FILES, _has_all_weights)


def _fetch(
    name: str,
    revision: str | None,
    settings: Settings,
    patterns: list[str],
    suffices: Callable[[Path], bool] = lambda snapshot: True,
    latest: bool = False,
) -> Path:
    """`suffices` says whether a cached snapshot will do when the hub doesn't answer."""
    if _is_folder(name):
        return _local_folder(name)

    from modeling.checkpoint.hub import summary_of

    try:
        return _repository(name, settings).fetch(revision or "main", patterns, suffices, latest)
    except Exception as error:  # the hub's errors and its HTTP library's share no base class
        raise StartupError(
            f"{name} is not a folder on {socket.gethostname()}, and the hub didn't provide it: "
            f"{summary_of(error)}. Check the name, and set HF_TOKEN for a private or gated model."
        ) from None
