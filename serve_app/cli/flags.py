"""Command-line flags, made from the settings model and read as vLLM reads them."""

import argparse
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, NoReturn, get_origin

import orjson
import yaml
from pydantic import Field, TypeAdapter

from contracts.errors import StartupError
from contracts.settings import Settings, Size, explain_unknown, setting_name
from contracts.vllm_flags import WITHOUT_EFFECT

_SHORT = {
    "enable_expert_parallel": ["-ep"],
    "tensor_parallel_size": ["-tp"],
    "pipeline_parallel_size": ["-pp"],
    "data_parallel_size": ["-dp"],
    "api_server_count": ["-asc"],
    "quantization": ["-q"],
    "speculative_config": ["-sc"],
    "compilation_config": ["-O", "-cc"],
}
_SWITCHES = {name for name, field in Settings.model_fields.items() if field.annotation is bool}
_SWITCHES |= {name for name, takes_value in WITHOUT_EFFECT.items() if not takes_value}
_LISTS = {
    name for name, field in Settings.model_fields.items() if get_origin(field.annotation) is list
}


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str) -> None:
        super().__init__(prog, description=description, allow_abbrev=False)

    def add_settings(self) -> None:
        self.add_argument("named_model", nargs="?", metavar="MODEL", help="The same as --model.")
        self.add_argument(
            "--config", metavar="FILE", help="YAML with flags. The command line wins."
        )
        self.add_argument(
            "--models",
            type=json_list,
            metavar="JSON",
            help="Several models, each a name or its own settings. Usually a list in --config.",
        )
        for name, field in Settings.model_fields.items():
            text = " ".join((field.description or "").split())
            if not field.is_required() and field.default not in (None, [], {}):
                text += f" Default: {field.default}."
            self._add_setting(name, text, several=name in _LISTS)
        for name in WITHOUT_EFFECT:
            self._add_setting(name, argparse.SUPPRESS, several=False)

    def read(self, words: Sequence[str]) -> argparse.Namespace:
        flags = self._parse(words)
        _warn_of_repeated_lists(words)
        if getattr(flags, "config", None):
            from_file = self._parse(list(_config_words(Path(flags.config))))
            from_file.model = None if flags.named_model else from_file.model
            return self._parse(words, from_file)
        return flags

    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{message[0].upper()}{message[1:]}")

    def _add_setting(self, name: str, text: str, several: bool) -> None:
        flags = ["--" + name.replace("_", "-"), *_SHORT.get(name, [])]
        if name in _SWITCHES:
            self.add_argument(*flags, action=argparse.BooleanOptionalAction, help=text)
        elif name == "hf_token":  # with no value, it asks for the saved login
            self.add_argument(*flags, nargs="?", const=True, metavar="VALUE", help=text)
        else:
            self.add_argument(*flags, nargs="+" if several else None, metavar="VALUE", help=text)

    def _parse(
        self, words: Sequence[str], onto: argparse.Namespace | None = None
    ) -> argparse.Namespace:
        flags, unknown = self.parse_known_args(_normalized(words), onto or argparse.Namespace())
        if unknown:
            word = next((word for word in unknown if word.startswith("-")), unknown[0])
            raise StartupError(explain_unknown(word.partition("=")[0], self._option_string_actions))
        return flags


def size(word: str) -> int:
    """For a flag that isn't a setting. argparse quotes this function's name in its error."""
    return TypeAdapter(Size).validate_python(word)


def port(word: str) -> int:
    return TypeAdapter(Annotated[int, Field(ge=0, lt=2**16)]).validate_python(word)


def json_list(word: str) -> list[Any]:
    return TypeAdapter(list[Any]).validate_json(word)


def given_settings(flags: argparse.Namespace) -> dict[str, Any]:
    values = {name: getattr(flags, name) for name in (*Settings.model_fields, *WITHOUT_EFFECT)}
    if values["model"] and flags.named_model:
        raise StartupError(f"Two models are named: {flags.named_model} and {values['model']}.")
    values["model"] = values["model"] or flags.named_model
    if flags.models is not None:
        return values | {"models": flags.models}
    if not values["model"]:
        raise StartupError("Name a model: a Hugging Face name, or a folder.")
    return values


def _warn_of_repeated_lists(words: Sequence[str]) -> None:
    """As in vLLM the last one counts, though whoever repeats such a flag often means them all."""
    flags = [word.partition("=")[0] for word in _normalized(words) if word.startswith("--")]
    for flag in dict.fromkeys(flags):
        if setting_name(flag) in _LISTS and flags.count(flag) > 1:
            logging.getLogger("stillup").warning(
                f"{flag} is repeated, and only the last one counts. Give all its values after one."
            )


def _normalized(words: Sequence[str]) -> list[str]:
    """Dashes for underscores, and a switch's `true` or `false` as its plain or `--no-` form."""
    normal: list[str] = []
    for word in words:
        flag, equals, value = word.partition("=")
        after_switch = normal and normal[-1][:2] == "--" and _is_switch(normal[-1])
        if after_switch and word.lower() in ("true", "false"):
            flag, equals, value = normal.pop(), "=", word
        if not flag.startswith("--"):
            normal.append(word)
            continue
        name = setting_name(flag)
        flag = "--" + name.replace("_", "-")
        if equals and _is_switch(name):
            if value.lower() not in ("true", "false"):
                raise StartupError(f"{flag} takes true or false, not {value}.")
            opposite = f"--{flag[5:]}" if name.startswith("no_") else f"--no-{flag[2:]}"
            normal.append(flag if value.lower() == "true" else opposite)
        else:
            normal.append(flag + equals + value)
    return normal


def _config_words(path: Path) -> Iterator[str]:
    config, as_written = _read_yaml(path)
    if not isinstance(config, dict):
        raise StartupError(f"{path} must hold lines such as `max-model-len: 4096`.")
    if "applications" in config:
        raise StartupError(f"{path} is a Serve config. Start it with `serve run {path}`.")
    for name, value in config.items():
        written = as_written.get(name, value)
        if setting_name(name) == "config":
            raise StartupError(f"{path} names another config file. Put all the flags in one.")
        if written == "" and setting_name(name) in ("api_key", "tenant_keys"):
            # A template leaves that when its variable is unset, and the server would be open.
            raise StartupError(f"In {path}, {name} is blank. Fill it in, or remove the line.")
        if isinstance(value, dict) or setting_name(name) == "models":
            yield f"--{name}={orjson.dumps(value, option=orjson.OPT_NON_STR_KEYS).decode()}"
        elif isinstance(value, list):
            if len(value) > 1 and setting_name(name) in Settings.model_fields.keys() - _LISTS:
                raise StartupError(f"In {path}, {name} takes one value, not a list.")
            # argparse would take a key that begins with a dash for a flag. Keys are stripped later.
            padding = " " if setting_name(name) == "api_key" else ""
            yield from [f"--{name}", *(f"{padding}{item}" for item in written)] if value else []
        elif value is not None:
            yield f"--{name}={value if _is_switch(name) else written}"


def _read_yaml(path: Path) -> tuple[Any, Any]:
    """Its content, and the same with every value as text, since to YAML 3.10 is 3.1."""
    try:
        content = path.expanduser().read_bytes()
        return yaml.safe_load(content) or {}, yaml.load(content, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a key
        mark = error.context_mark if "end of stream" in str(error.problem) else error.problem_mark
        place = f" at line {mark.line + 1}" if mark else ""
        message = f"{path} is not valid YAML{place}: {error.problem}."
        if "\N{NO-BREAK SPACE}".encode() in content:
            message += " It has no-break spaces, which must be plain ones."
        raise StartupError(message) from None
    except (OSError, yaml.YAMLError) as error:
        raise StartupError(f"Can't read {path}: {error}") from None


def _is_switch(flag: object) -> bool:
    return setting_name(flag).removeprefix("no_") in _SWITCHES
