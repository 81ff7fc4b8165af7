"""Finding a model's files, in a folder or on the hub, and reading its config."""

import json
import socket
from dataclasses import replace
from pathlib import Path
from typing import Any

from contracts.errors import StartupError
from contracts.model import ModelSpec
from contracts.quantization import Quantization
from contracts.settings import Settings
from modeling import architectures
from modeling.long_context import describe_dual_chunk
from modeling.quantization import describe_quantization

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.txt", "*.tiktoken", "*.py"]
# Not *.safetensors: Mistral's repositories hold a second copy of the weights in their own format.
_WEIGHT_FILES = ["model*.safetensors", "gptq_model*.safetensors"]
_ROPE_BLOCKS = ("rope_scaling", "rope_parameters")
_ROPE_BASICS = ("rope_theta", "partial_rotary_factor")
_OLDER_QUANTIZATION_FILES = {"quantize_config": "gptq", "quant_config": "awq"}


def model_folder(settings: Settings, weights: bool = False) -> Path:
    """The model's folder on this node, after downloading what is missing."""
    weights = weights and settings.load_format != "dummy"
    patterns = _SMALL_FILES + _WEIGHT_FILES if weights else _SMALL_FILES
    return _fetch(settings.model, settings.revision, settings.download_dir, patterns)


def tokenizer_folder(settings: Settings) -> Path:
    if settings.tokenizer is None:
        return model_folder(settings)
    return _fetch(settings.tokenizer, None, settings.download_dir, _SMALL_FILES)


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
    config = _overridden(read_json(model_folder(settings) / "config.json"), settings.hf_overrides)
    architectures.require_supported(config.get("architectures"))
    return config


def read_quantization(settings: Settings) -> Quantization | None:
    config, folder = read_config(settings), model_folder(settings)
    found, source = config.get("quantization_config") or config.get("compression_config"), "config"
    for name, method in _OLDER_QUANTIZATION_FILES.items():
        if not found and (folder / f"{name}.json").exists():
            found, source = {"quant_method": method} | read_json(folder / f"{name}.json"), name
    return describe_quantization(found or {}, f"{folder / source}.json", settings.quantization)


def read_model_spec(settings: Settings) -> ModelSpec:
    from transformers import AutoConfig

    try:
        config = AutoConfig.for_model(**read_config(settings))
    except StartupError:
        raise
    except Exception as error:  # transformers' validators share no base class
        raise StartupError(f"The config.json of {settings.model} is not valid: {error}") from None
    model = replace(architectures.describe(config), quantization=read_quantization(settings))
    if entry := getattr(config, "dual_chunk_attention_config", None):
        dual = describe_dual_chunk(entry, model, model_folder(settings), settings.sparse_prefill)
        model = replace(model, dual_chunk=dual)
    return model


def _overridden(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """RoPE has two spellings. An override in either wins, and keeps the model's own base."""
    merged = config | overrides
    if overrides.keys().isdisjoint(_ROPE_BLOCKS + _ROPE_BASICS):
        return merged
    old, new = (
        d.get("rope_scaling") or d.get("rope_parameters") or {} for d in (config, overrides)
    )
    if not (isinstance(old, dict) and isinstance(new, dict)):
        raise StartupError(f"{' and '.join(_ROPE_BLOCKS)} must be JSON objects.")
    scaling = old if overrides.keys().isdisjoint(_ROPE_BLOCKS) else new
    sources = config | old | new | overrides
    basics = {name: sources[name] for name in _ROPE_BASICS if name in sources}
    merged.pop("rope_scaling", None)
    return merged | basics | {"rope_parameters": scaling | basics}


def _fetch(name: str, revision: str | None, cache: str | None, patterns: list[str]) -> Path:
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    missing = f"{name} is not a folder on {socket.gethostname()}"
    if name.startswith(("/", ".", "~")):
        raise StartupError(f"{missing}.")

    from huggingface_hub import snapshot_download

    try:
        return Path(
            snapshot_download(name, revision=revision, cache_dir=cache, allow_patterns=patterns)
        )
    except Exception as error:  # the hub's and its HTTP library's
        # Offline, a cache that another program filled may lack files that aren't needed.
        if cached := getattr(error, "snapshot_path", None):
            return Path(cached)
        reason = str(error).strip().partition("\n")[0]
        raise StartupError(
            f"{missing}, and the hub didn't provide it: {reason} "
            "Check the name, and set HF_TOKEN for a private or gated model."
        ) from None
