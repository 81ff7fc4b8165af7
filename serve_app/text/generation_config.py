"""The sampling defaults, from `generation_config.json` and the user's overrides."""

import logging
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from contracts.errors import RequestError, StartupError
from contracts.setting_values import SAMPLING_DEFAULTS
from contracts.settings import Settings
from modeling.checkpoint.files import model_folder, read_json, read_text_config
from serve_app.api.fields import checked
from serve_app.api.neutral.requests import GenerationRequest

_FILE = "generation_config.json"
# They would change transformers' answers, and are not applied here.
_NOT_APPLIED = (
    "max_new_tokens",
    "min_new_tokens",
    "min_length",
    "num_beams",
    "epsilon_cutoff",
    "eta_cutoff",
    "presence_penalty",
    "frequency_penalty",
    "typical_p",
    "no_repeat_ngram_size",
    "bad_words_ids",
    "suppress_tokens",
    "begin_suppress_tokens",
    "sequence_bias",
    "stop_strings",
)
_NEUTRAL = {"num_beams": 1, "typical_p": 1}  # The others do nothing if they are 0 or empty.

T = TypeVar("T")

log = logging.getLogger("stillup")


def end_token_ids(settings: Settings) -> list[int]:
    """The model's own, wherever the sampling defaults come from."""
    given = (read_text_config(settings) | _own_config(settings)).get("eos_token_id")
    listed = given if isinstance(given, list) else [given]
    ids = [_read_as(int, token, "eos_token_id") for token in listed if token is not None]
    return [token for token in ids if token >= 0]


def sampling_defaults(settings: Settings) -> dict[str, Any]:
    """The values for the fields that a request leaves out. It logs them."""
    config, overrides = _chosen_config(settings), settings.override_generation_config
    defaults = _checked(
        {name: value for name, value in config.items() if name not in overrides}, _FILE
    )
    defaults |= _checked(overrides, "override_generation_config")
    # A temperature that the user gives is a wish to sample, whatever the model's file says.
    samples = True
    if "temperature" not in overrides and config.get("do_sample") is not None:
        samples = _read_as(bool, config["do_sample"], "do_sample")
    if not overrides.get("do_sample", samples):
        defaults["temperature"] = 0.0

    listed = ", ".join(f"{name} {value}" for name, value in ({"temperature": 1} | defaults).items())
    message = f"Sampling defaults: {listed}."
    if settings.max_new_tokens:
        message += f" Answers are cut at {settings.max_new_tokens} tokens."
    asked = {name for name, value in config.items() if value and value != _NEUTRAL.get(name)}
    if left_out := [name for name in _NOT_APPLIED if name in asked and name not in overrides]:
        message += f" Not applied from {_FILE}: {', '.join(left_out)}."
    log.info(message)
    return defaults


def _own_config(settings: Settings) -> dict[str, Any]:
    path = model_folder(settings) / _FILE
    return read_json(path) if path.exists() else {}


def _chosen_config(settings: Settings) -> dict[str, Any]:
    if settings.generation_config == "vllm":
        return {}
    if settings.generation_config == "auto":
        return _own_config(settings)
    return read_json(Path(settings.generation_config).expanduser() / _FILE)


def _checked(config: dict[str, Any], source: str) -> dict[str, Any]:
    given = {name: config[name] for name in SAMPLING_DEFAULTS if config.get(name) is not None}
    try:
        return checked(GenerationRequest, given).model_dump(include=set(given))
    except RequestError as error:
        raise StartupError(f"In {source}, {str(error).rstrip('.')}.") from None


def _read_as(kind: type[T], value: Any, name: str) -> T:
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        reason = error.errors()[0]["msg"]
        raise StartupError(f"The model's {name} can't be {value!r}: {reason}.") from None
