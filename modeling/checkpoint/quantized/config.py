"""Reading each format's configuration into rules for which layer is stored how."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from contracts.errors import StartupError
from contracts.weight_schemes import Codes, Quantization, Scheme

Config = dict[str, Any]
Rules = Iterator[tuple[str, Scheme | None]]

_IN_LAYERS = r"model\.layers\."


def describe_quantization(config: Config, source: str, asked: str | None) -> Quantization | None:
    """`config` came from the file `source`, and is empty for 16-bit weights."""
    only_kv = config.get("kv_cache_scheme") and not config.get("config_groups")
    found = str(config.get("quant_method")).lower() if config and not only_kv else None
    method = asked.removesuffix("_marlin") if asked else found
    if found and found not in _READERS:
        raise StartupError(
            f"The quantization in {source} is not supported: quant_method is {found}, not "
            f"{' or '.join(_READERS)}. Use such a checkpoint, or the 16-bit one with -q fp8."
        )
    if method != found and (found or method != "fp8"):
        raise StartupError(
            f"quantization is {asked}, but the checkpoint is {found or 'not quantized'}. "
            "Leave quantization unset."
        )
    if method is None:
        return None
    try:
        rules = tuple(_READERS[method](config))
        for pattern, _ in rules:
            re.compile(pattern)
    except (KeyError, TypeError, ValueError, AttributeError, re.error) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else error
        raise StartupError(f"The quantization in {source} is not supported: {problem}.") from None
    return Quantization(method, rules)


def _gptq(config: Config) -> Rules:
    storage = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
    _require("checkpoint_format", storage, ("gptq", "gptq_v2"))

    def scheme(entry: Config) -> Scheme:
        group = _group(entry["group_size"])
        return Scheme(
            "gptq" if storage == "gptq" else "gptq_v2",
            _integers(entry["bits"]),
            group,
            act_order=bool(entry.get("desc_act") and group),
        )

    for pattern, changes in (config.get("dynamic") or {}).items():
        if pattern.startswith("-:"):
            yield pattern[2:], None
        else:
            yield f"(?={_IN_LAYERS})(?:{pattern.removeprefix('+:')})", scheme(config | changes)
    listed = [name for names in config.get("modules_in_block_to_quantize") or () for name in names]
    yield f"{_IN_LAYERS}.*{_any_of(listed)}$", scheme(config)
    if config.get("lm_head"):
        yield "lm_head", scheme(config)


def _awq(config: Config) -> Rules:
    _require("version", str(config.get("version", "gemm")).lower(), ("gemm",))
    _require("bits", config.get("bits", config.get("w_bit")), (4,))
    _require("zero_point", config.get("zero_point", True), (True,))
    if parts := config.get("modules_to_not_convert"):
        yield f".*{_any_of(parts)}", None
    group = _group(config.get("q_group_size") or config["group_size"])
    yield _IN_LAYERS, Scheme("awq", "int4", group)


def _fp8(config: Config) -> Rules:
    if names := config.get("ignored_layers") or config.get("modules_to_not_convert"):
        yield rf"(?:.*\.)?{_any_of(names)}(?:\.|$)", None
    rows, group = config.get("weight_block_size") or (1, 0)
    yield _IN_LAYERS, Scheme("plain", "fp8", _group(group), rows)


def _compressed_tensors(config: Config) -> Rules:
    sparsity = (config.get("sparsity_config") or {}).get("format", "dense")
    _require("sparsity_config.format", sparsity, ("dense",))
    if config.get("transform_config"):
        raise ValueError("it has a transform_config")
    yield from _target_rules(config.get("ignore") or [], None)
    everywhere = None
    for entry in config["config_groups"].values():
        scheme = _compressed_scheme(entry["weights"], entry.get("format") or config["format"])
        if "Linear" in entry["targets"]:
            everywhere = scheme
        yield from _target_rules([name for name in entry["targets"] if name != "Linear"], scheme)
    yield f"{_IN_LAYERS}|lm_head", everywhere


def _target_rules(targets: list[str], scheme: Scheme | None) -> Rules:
    """In compressed-tensors, a target is a module's whole name, or a pattern after `re:`."""
    if names := [target for target in targets if not target.startswith("re:")]:
        yield f"{_any_of(names)}$", scheme
    for target in targets:
        if target.startswith("re:"):
            yield target.removeprefix("re:"), scheme


def _compressed_scheme(weights: Config, storage: str) -> Scheme:
    plain = ("float-quantized", "int-quantized", "naive-quantized")
    _require("format", storage, ("pack-quantized", *plain))
    _require("strategy", weights["strategy"], ("tensor", "channel", "group", "block"))
    rows, group = weights.get("block_structure") or (1, weights.get("group_size") or 0)
    symmetric = weights.get("symmetric", True)
    if storage in plain:
        _require("num_bits", weights["num_bits"], (8,))
        _require("symmetric", symmetric, (True,))
        return Scheme("plain", "fp8" if weights["type"] == "float" else "int8", _group(group), rows)
    _require("type", weights["type"], ("int",))
    codes = _integers(weights["num_bits"])
    scattered = str(weights.get("actorder")).lower() in ("group", "dynamic", "true")
    return Scheme("pack-quantized", codes, _group(group), rows, scattered, symmetric)


def _any_of(names: list[str]) -> str:
    """One pattern for them all, since a large model's config may list a thousand."""
    return f"(?:{'|'.join(map(re.escape, names))})"


def _integers(bits: Any) -> Codes:
    _require("the number of bits", bits, (4, 8))
    return "int4" if bits == 4 else "int8"


def _group(size: Any) -> int:
    if not isinstance(size, int):
        raise ValueError(f"the group size is {size!r}, not a number")
    return max(size, 0)


def _require(name: str, value: Any, allowed: tuple[Any, ...]) -> None:
    if value not in allowed:
        raise ValueError(f"{name} is {value}, not {' or '.join(map(str, allowed))}")


_READERS: dict[str, Callable[[Config], Rules]] = {
    "gptq": _gptq,
    "awq": _awq,
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
}
