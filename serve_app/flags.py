"""Command-line flags, made from the settings model."""

import argparse
import difflib
from collections.abc import Sequence
from typing import Any, NoReturn, get_origin

from contracts.errors import StartupError
from contracts.settings import Settings

_SHORT = {"tensor_parallel_size": "-tp", "pipeline_parallel_size": "-pp"}
_SWITCHES = {name for name, field in Settings.model_fields.items() if field.annotation is bool}


class Parser(argparse.ArgumentParser):
    """Reads flags as vLLM does: underscores are dashes, and switches take `=true` or `=false`."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def read(self, words: Sequence[str]) -> argparse.Namespace:
        flags, unknown = self.parse_known_args([_normalized(word) for word in words])
        if unknown:
            word = next((word for word in unknown if word.startswith("-")), unknown[0])
            name = word.partition("=")[0]
            near = difflib.get_close_matches(name, self._option_string_actions, n=1)
            self.error(f"unknown argument {name}." + (f" Did you mean {near[0]}?" if near else ""))
        return flags

    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{message[0].upper()}{message[1:]}")


def add_settings(parser: Parser) -> None:
    parser.add_argument("positional_model", nargs="?", metavar="MODEL", help="the same as --model")
    for name, field in Settings.model_fields.items():
        flag, text = "--" + name.replace("_", "-"), " ".join((field.description or "").split())
        if not field.is_required() and field.default not in (None, [], {}):
            text += f" Default: {field.default}."
        if name in _SWITCHES:
            parser.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
        else:
            names = [flag, _SHORT[name]] if name in _SHORT else [flag]
            several: Any = "+" if get_origin(field.annotation) is list else None
            parser.add_argument(*names, nargs=several, metavar="VALUE", help=text)


def given_settings(flags: argparse.Namespace) -> dict[str, Any]:
    values = {name: getattr(flags, name) for name in Settings.model_fields}
    values["model"] = values["model"] or flags.positional_model
    if not values["model"]:
        raise StartupError("Name a model: a Hugging Face name, or a folder.")
    return {name: value for name, value in values.items() if value is not None}


def _normalized(word: str) -> str:
    if not word.startswith("--"):
        return word
    flag, equals, value = word.partition("=")
    flag = flag.replace("_", "-")
    if equals and flag[2:].replace("-", "_") in _SWITCHES:
        if value.lower() not in ("true", "false"):
            raise StartupError(f"{flag} takes true or false, not {value}.")
        return flag if value.lower() == "true" else f"--no-{flag[2:]}"
    return flag + equals + value
