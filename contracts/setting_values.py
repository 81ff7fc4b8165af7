"""How the values of settings are read, in the forms that vLLM's users and YAML give them."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationInfo

_SUFFIXES = {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2, "g": 1000**3, "G": 1024**3}
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
# These are not variables for a template: a request sets them, or they steer transformers.
_NOT_TEMPLATE_VARIABLES = (
    "add_generation_prompt",
    "chat_template",
    "continue_final_message",
    "conversation",
    "messages",
    "return_assistant_tokens_mask",
    "tokenize",
    "tools",
)


def size(value: Any) -> Any:
    """Read sizes as vLLM does: 32k is 32,000 and 32K is 32,768."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kKmMgG])", value) if isinstance(value, str) else None
    if isinstance(value, str) and not match and re.search(r"[a-zA-Z,]", value):
        raise ValueError("write digits alone, or a size such as 32k or 4G")
    return round(float(match[1]) * _SUFFIXES[match[2]]) if match else value


def unless_auto(value: Any) -> Any:
    """vLLM's `auto` and -1 ask for what fits, which is the default here."""
    return None if str(value).lower() in ("auto", "-1") else value


def hub_token(value: Any) -> Any:
    """An HTTP library would refuse any other characters, in an error that quotes the token."""
    if str(value).lower() == "true":
        return None  # It is vLLM's way to ask for the saved token, which is the default here.
    if isinstance(value, str) and not re.fullmatch(r"[!-~]*", stripped(value)):
        raise ValueError("it has spaces or unusual characters")
    return stripped(value) or None


def lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def stripped(value: Any) -> Any:
    """A key that was read from a file may bring that file's line ending and BOM."""
    return value.removeprefix("\N{BYTE ORDER MARK}").strip() if isinstance(value, str) else value


def dtype(value: Any) -> Any:
    return _DTYPE_ALIASES.get(value.lower(), value.lower()) if isinstance(value, str) else value


def from_json(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def with_exponents_read(value: Any) -> Any:
    """PyYAML, which reads Serve configs too, takes a number such as 1e6 for text."""
    if isinstance(value, dict):
        return {key: with_exponents_read(entry) for key, entry in value.items()}
    if isinstance(value, str) and re.fullmatch(r"-?\d+(\.\d*)?[eE][-+]?\d+", value):
        return float(value)
    return value


def template_variables(variables: dict[str, Any]) -> dict[str, Any]:
    for name in variables:
        if name in _NOT_TEMPLATE_VARIABLES:
            raise ValueError(f"{name} can't be given a default")
    return variables


def generation_overrides(overrides: dict[str, Any]) -> dict[str, Any]:
    """The sampling values are checked later, by the rules for a request's."""
    known = (*SAMPLING_DEFAULTS, "do_sample", "max_new_tokens")
    for name, value in overrides.items():
        if name not in known:
            raise ValueError(f"{name} is not one of {', '.join(known)}")
        if name == "do_sample" and not isinstance(value, bool):
            raise ValueError("do_sample must be true or false")
        is_count = type(value) is int and value > 0
        if name == "max_new_tokens" and not (is_count or value is None):
            raise ValueError("max_new_tokens must be a whole number above 0")
    return overrides


def media_limits(value: Any) -> Any:
    """vLLM takes JSON, in which a limit may be an object with a count, and once took `image=2`."""
    if isinstance(value, str) and not value.lstrip().startswith("{"):
        return dict(entry.strip().lower().partition("=")[::2] for entry in value.split(","))
    limits = from_json(value)
    if not isinstance(limits, dict):
        return limits
    return {kind: n.get("count") if isinstance(n, dict) else n for kind, n in limits.items()}


def hosts(value: Any) -> Any:
    names = [host.strip().lower() for word in listed(value) for host in str(word).split(",")]
    for host in names:
        if not re.fullmatch(r"[\w.-]+|[\da-f]*:[\da-f]*:[\da-f:]*", host):
            raise ValueError("write each host's name alone, with no scheme, port or wildcard")
    return names


def at_most_ranks(gpus: int | None, info: ValidationInfo) -> int | None:
    sizes = [info.data.get(f"{kind}_parallel_size") for kind in ("tensor", "pipeline")]
    if gpus and sizes[0] and sizes[1] and gpus > sizes[0] * sizes[1]:
        raise ValueError(f"the parallel sizes give an engine only {sizes[0] * sizes[1]}")
    return gpus


def listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def origins(value: Any) -> Any:
    """vLLM takes them as one word of JSON."""
    return [origin for word in listed(value) for origin in listed(_json_list(word))]


def _json_list(word: Any) -> Any:
    return json.loads(word) if isinstance(word, str) and word.startswith("[") else word


class LoraModule(NamedTuple):
    name: str
    path: str


def lora_modules(value: Any) -> Any:
    """vLLM takes each as `name=path`, or as JSON with a name and a path."""
    modules: dict[str, LoraModule] = {}
    for entry in listed(value):
        name = path = None
        if isinstance(entry, LoraModule):
            name, path = entry
        elif isinstance(entry, dict) or str(entry).startswith("{"):
            name, path = from_json(entry).get("name"), from_json(entry).get("path")
        elif isinstance(entry, str):
            name, _, path = entry.partition("=")
        if not (name and path):
            raise ValueError("write each as name=path")
        if str(name) in modules:
            raise ValueError(f"{name} comes twice")
        modules[str(name)] = LoraModule(name, path)
    return list(modules.values())


def tenant_keys(value: Any) -> Any:
    """No message may quote a value, since any of them might be a key."""
    try:
        tenants = from_json(stripped(value))
    except ValueError:
        tenants = None
    if not isinstance(tenants, dict):
        raise ValueError('write it as JSON, such as {"NAME": "KEY", "OTHER": ["KEY", "KEY"]}')
    if not all(re.fullmatch(r"[\w.@-]{1,64}", str(name), re.ASCII) for name in tenants):
        raise ValueError("a name is up to 64 letters, digits and any of _.@-")
    keys = [key for given in tenants.values() for key in listed(given) or [None]]
    if not all(isinstance(key, str) and stripped(key) for key in keys):
        raise ValueError("each name needs a key, which is text in quotes")
    if len(set(map(stripped, keys))) < len(keys):
        raise ValueError("a key is given twice")
    return {name: [stripped(key) for key in listed(given)] for name, given in tenants.items()}


def full_path(path: str) -> str:
    return str(Path(path).expanduser().absolute())
