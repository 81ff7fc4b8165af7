"""Keys that a config can spell in two ways, which users mix when they edit or override one.

transformers 4 wrote `rope_theta` and `rope_scaling`, and version 5 puts both in `rope_parameters`.
Version 5 also saves the `layer_types` that it derives, and these then win over their sources.
"""

import logging
from typing import Any

from contracts.errors import StartupError

ROPE_BLOCKS = ("rope_scaling", "rope_parameters")
_BASICS = ("rope_theta", "partial_rotary_factor")
_WINDOW_SWITCHES = ("use_sliding_window", "max_window_layers")
_GEMMA_BASES = {"rope_theta": "full_attention", "rope_local_base_freq": "sliding_attention"}


def overridden(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """An override in either spelling wins, and keeps the model's own base."""
    config = _with_base_kept(config)
    if not overrides.keys().isdisjoint(_WINDOW_SWITCHES) and "max_window_layers" in config:
        config = {key: value for key, value in config.items() if key != "layer_types"}
    merged = config | overrides
    if config.get("model_type") == "gemma3_text":
        # transformers gives any scaling to its full layers' RoPE alone.
        return _with_gemma_bases(merged, overrides)
    if overrides.keys().isdisjoint(ROPE_BLOCKS + _BASICS):
        return merged
    old, new = _block(config), _block(overrides)
    if not (isinstance(old, dict) and isinstance(new, dict)):
        raise StartupError(f"{' and '.join(ROPE_BLOCKS)} must be JSON objects.")
    scaling = old if overrides.keys().isdisjoint(ROPE_BLOCKS) else new
    basics = _basics(config | old | new | overrides)
    merged.pop("rope_scaling", None)
    return merged | basics | {"rope_parameters": scaling | basics}


def warn_of_two_bases(config: dict[str, Any]) -> None:
    text_config = config.get("text_config") or config
    if not isinstance(block := _block(text_config), dict):
        return
    if isinstance(block.get("full_attention"), dict):
        block = block["full_attention"]
    outer, inner = text_config.get("rope_theta"), block.get("rope_theta")
    if outer and inner and outer != inner:
        logging.getLogger("stillup").warning(
            f"config.json has a rope_theta of {outer}, and one of {inner} among its RoPE "
            "parameters. The second is used, as in transformers."
        )


def _with_base_kept(config: dict[str, Any]) -> dict[str, Any]:
    """Given both blocks, transformers drops `rope_parameters`, and takes its own default base."""
    parameters = config.get("rope_parameters")
    if config.get("rope_scaling") and isinstance(parameters, dict):
        return _basics(parameters) | config
    return config


def _with_gemma_bases(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    for key, layer_type in _GEMMA_BASES.items():
        ropes = config.get("rope_parameters")
        if key in overrides and isinstance(ropes, dict) and isinstance(ropes.get(layer_type), dict):
            rope = ropes[layer_type] | {"rope_theta": overrides[key]}
            config = config | {"rope_parameters": ropes | {layer_type: rope}}
    return config


def _block(config: dict[str, Any]) -> Any:
    return config.get("rope_scaling") or config.get("rope_parameters") or {}


def _basics(source: dict[str, Any]) -> dict[str, Any]:
    return {name: source[name] for name in _BASICS if name in source}
