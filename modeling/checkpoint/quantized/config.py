"""Reading each format's configuration into rules for which layer is stored how."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from contracts.errors import StartupError
from contracts.weight_schemes import Codes, Quantization, Scheme
from modeling.checkpoint.wrappers import plain_name

Config = dict[str, Any]
Rules = Iterator[tuple[str, Scheme | None]]

_IN_LAYERS = r"model\.layers\."
# vLLM's names for a method together with one of its variants or kernels.
_OTHER_NAMES = {
    "gptq_marlin": "gptq",
    "awq_marlin": "awq",
    "modelopt_fp4": "modelopt",
    "modelopt_mixed": "modelopt",
}
_COMPRESSED_FP4 = {
    "mxfp4-pack-quantized": Scheme("mxfp4-pack-quantized", "fp4", 32),
    "nvfp4-pack-quantized": Scheme("nvfp4-pack-quantized", "fp4", 16),
}
# By `quant_algo`. Those that differ only in how they round activations are the same here.
_MODELOPT = {
    "FP8": Scheme("plain", "fp8"),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("plain", "fp8"),
    "FP8_PB_WO": Scheme("plain", "fp8", 128, 128),
    "NVFP4": Scheme("modelopt-nvfp4", "fp4", 16),
    "W4A16_NVFP4": Scheme("modelopt-nvfp4", "fp4", 16),
}


def describe_quantization(config: Config, source: str, asked: str | None) -> Quantization | None:
    """`config` came from the file `source`, and is empty for 16-bit weights."""
    names_weights = config.get("config_groups") or config.get("quant_algo")
    only_kv = config.get("kv_cache_scheme") and not names_weights
    found = str(config.get("quant_method")).lower() if config and not only_kv else None
    method = asked or found
    if method:
        method = _OTHER_NAMES.get(method, method)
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


def _mxfp4(config: Config) -> Rules:
    """As in transformers, only gpt-oss's stacked experts are stored so."""
    if names := config.get("modules_to_not_convert"):
        yield _modules_like(names), None
    yield rf"{_IN_LAYERS}.*\.experts$", Scheme("mxfp4", "fp4", 32)


def _modelopt(config: Config) -> Rules:
    # Another kind of cache would have KV scales that don't suit an FP8 pool.
    _require(
        "kv_cache_quant_algo", str(config.get("kv_cache_quant_algo") or "FP8").upper(), ("FP8",)
    )
    # The oldest exports have no such list, and leave only the head in 16 bits.
    if names := config.get("ignore", config.get("exclude_modules", ["lm_head"])):
        yield _modules_like(names), None
    if str(config["quant_algo"]).upper() != "MIXED_PRECISION":
        yield f"{_IN_LAYERS}|lm_head", _modelopt_scheme(config)
        return
    by_scheme: dict[Scheme, list[str]] = {}
    for name, entry in config["quantized_layers"].items():
        # A vision tower or a prediction layer isn't loaded, so it may be in any format.
        if re.match(f"{_IN_LAYERS}|lm_head", plain_name(name)):
            by_scheme.setdefault(_modelopt_scheme(entry), []).append(name)
    for scheme, modules in by_scheme.items():
        yield rf"{_any_of(modules)}(?:\.|$)", scheme


def _modelopt_scheme(entry: Config) -> Scheme:
    algorithm = str(entry["quant_algo"]).upper()
    _require("quant_algo", algorithm, tuple(_MODELOPT))
    scheme = _MODELOPT[algorithm]
    if scheme.codes == "fp4":
        _require("group_size", entry.get("group_size") or scheme.group, (scheme.group,))
    return scheme


def _modules_like(globs: list[str]) -> str:
    """A pattern for these modules and all inside them. In their names, * stands for anything."""
    either = _any_of(globs).replace(re.escape("*"), ".*")
    return rf"(?:.*\.)?{either}(?:\.|$)"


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
    scattered = str(weights.get("actorder")).lower() in ("group", "dynamic", "true")
    _require("format", storage, ("pack-quantized", *plain, *_COMPRESSED_FP4))
    if fp4 := _COMPRESSED_FP4.get(storage):
        _require("group_size", weights["group_size"], (fp4.group,))
        _require("symmetric", weights.get("symmetric", True), (True,))
        if scattered:
            raise ValueError("its FP4 groups are scattered by actorder")
        return fp4
    _require("strategy", weights["strategy"], ("tensor", "channel", "group", "block"))
    rows, group = weights.get("block_structure") or (1, weights.get("group_size") or 0)
    symmetric = weights.get("symmetric", True)
    if storage in plain:
        _require("num_bits", weights["num_bits"], (8,))
        _require("symmetric", symmetric, (True,))
        return Scheme("plain", "fp8" if weights["type"] == "float" else "int8", _group(group), rows)
    _require("type", weights["type"], ("int",))
    codes = _integers(weights["num_bits"])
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
    "mxfp4": _mxfp4,
    "modelopt": _modelopt,
}
