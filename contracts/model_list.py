"""A Serve config's `args`: one model's settings, or a list of models with what they share."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from contracts.errors import StartupError
from contracts.settings import Settings, parse_settings, setting_name

# One ingress serves all the models, so these can't differ among them.
SERVER_WIDE = (
    "allowed_origins",
    "api_key",
    "api_server_count",
    "enable_log_requests",
    "max_body_mib",
    "otlp_traces_endpoint",
    "root_path",
    *("ssl_ca_certs", "ssl_cert_reqs", "ssl_certfile", "ssl_ciphers", "ssl_keyfile"),
    "tenant_keys",
    "uvicorn_log_level",
)
_NAMES = ("model", "served_model_name")


def has_model_list(args: Mapping[str, Any]) -> bool:
    return "models" in _by_setting(args)


def parse_models(args: Mapping[str, Any]) -> list[Settings]:
    """The settings beside `models` are defaults for each entry."""
    shared = _by_setting(args)
    if "models" not in shared:
        return [parse_settings(args)]
    entries = shared.pop("models")
    if not isinstance(entries, list) or not entries:
        raise StartupError("models must be a list, with an entry such as `- model: NAME` for each.")
    for name in _NAMES:
        if name in shared:
            raise StartupError(f"With a list of models, {name} goes in each entry, not beside it.")
    models = [_parse_entry(entry, shared, number) for number, entry in enumerate(entries, 1)]
    for name, count in Counter(name for model in models for name in set(model.names)).items():
        if count > 1:
            raise StartupError(f"Two models are named {name}. Give each a served_model_name.")
    return models


def _parse_entry(entry: Any, shared: dict[str, Any], number: int) -> Settings:
    try:
        if not isinstance(entry, Mapping | str):
            raise StartupError("It must be a model's name, or settings such as `model: NAME`.")
        own = {"model": entry} if isinstance(entry, str) else _by_setting(entry)
        for name in SERVER_WIDE:
            if name in own:
                raise StartupError(f"{name} is for the whole server. Put it beside models.")
        return parse_settings(shared | own)
    except StartupError as error:
        raise StartupError(f"In entry {number} of models: {error}") from None


def _by_setting(values: Mapping[str, Any]) -> dict[str, Any]:
    return {setting_name(name): value for name, value in values.items() if value is not None}
