"""Reading an adapter as PEFT saves it, and checking it against a model. It needs no torch."""

import hashlib
import json
import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from contracts.errors import AdapterError, StartupError
from contracts.settings import Settings
from modeling.adapters.peft_config import MERGE_INSTEAD, PeftConfig, read_peft_config
from modeling.checkpoint.files import adapter_folder, read_model_spec
from modeling.checkpoint.wrappers import VISION_TENSORS, plain_name
from modeling.parallel.sharding import whole_model
from modeling.spec import ModelSpec
from modeling.weight_table import weight_table

CONFIG_FILE, TENSOR_FILE = "adapter_config.json", "adapter_model.safetensors"
_TENSOR_NAME = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
# numpy has no bfloat16, so such a tensor stays as its bits.
_DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16}
_LARGEST_VALUE = float(np.finfo(np.float16).max)
_TOWERS = (*VISION_TENSORS, "model.visual.")

log = logging.getLogger("stillup")


class Factors(NamedTuple):
    """One module's update is scale * B A."""

    a: np.ndarray  # [rank, inputs]
    b: np.ndarray  # [outputs, rank]
    scale: float


AdapterWeights = dict[str, Factors]  # by the module's name in a checkpoint of the text model


@dataclass(frozen=True)
class AdapterSummary:
    """All of an adapter but its values."""

    digest: bytes  # of its tensors and their scales
    config: PeftConfig
    shapes: dict[str, tuple[int, int]]  # the outputs and inputs of each module that it changes
    rank: int  # the highest
    unlisted: list[str]  # modules that it has tensors for, though its config leaves them out

    def check_fits(self, model: ModelSpec, max_rank: int) -> None:
        if self.rank > max_rank:
            raise AdapterError(
                f"Its rank is {self.rank}, but max_lora_rank is {max_rank}. Raise that."
            )
        adaptable = adaptable_modules(model)
        for module, shape in self.shapes.items():
            if module not in adaptable:
                raise AdapterError(_why_not(module, model))
            if shape != adaptable[module]:
                raise AdapterError(
                    f"It is of another model: its {module} has shape {shape}, but this model's "
                    f"has {adaptable[module]}."
                )
        targets = tuple(self.config.targets_in_every_layer)
        layers = _depth([module for module in adaptable if module.endswith(targets)])
        if _depth(list(self.shapes)) < layers:
            raise AdapterError(
                f"It is of another model: it has {_depth(list(self.shapes))} layers, but this "
                f"model has {layers}."
            )

    def warn_of_mismatches(self, name: str, settings: Settings) -> None:
        """They are no errors. A copy of a model has another name, and trainers' names differ."""
        if self.unlisted:
            log.warning(
                f"The adapter {name} has tensors for {self.unlisted[0]}, which its config leaves "
                "out. All its tensors are applied, where PEFT would drop such ones."
            )
        base = self.config.base_model_name_or_path
        if base and Path(base).name.lower() not in settings.model.lower():
            log.warning(f"The adapter {name} was trained on {base}, and runs on {settings.model}.")


def check_listed_adapters(models: list[Settings]) -> None:
    """Before deploying, and not in a replica, whose restart a bad adapter mustn't prevent."""
    names = {name for settings in models for name in settings.names}
    for settings in (settings for settings in models if settings.lora_modules):
        model = read_model_spec(settings)
        for name, path in settings.lora_modules:
            try:
                if name in names:
                    raise AdapterError("A model or another adapter has that name.")
                summary, _ = read_adapter(path, settings)
                summary.check_fits(model, settings.max_lora_rank)
            except AdapterError as error:
                raise StartupError(f"The adapter {name} can't be served. {error}") from None
            summary.warn_of_mismatches(name, settings)
            names.add(name)


def read_adapter(source: str, settings: Settings) -> tuple[AdapterSummary, AdapterWeights]:
    """`source` is a folder, or a name on the hub. Nothing reads its files again after this."""
    try:
        folder = adapter_folder(source, settings, [CONFIG_FILE, TENSOR_FILE])
        config = read_peft_config(folder / CONFIG_FILE)
    except StartupError as error:
        raise AdapterError(str(error)) from None
    if not (folder / TENSOR_FILE).exists():
        raise AdapterError(f"{source} has no {TENSOR_FILE}, the only format Stillup reads.")
    tensors = _read_safetensors(folder / TENSOR_FILE)
    weights, digest, unlisted = {}, hashlib.sha256(), []
    for module, (a, b) in sorted(_by_module(tensors).items()):
        # PEFT adapts a tower too if its modules have the targets' names. Text leaves its B at zero.
        if plain_name(module).startswith(_TOWERS) and not b.any():
            continue
        weights[plain_name(module)] = factors = Factors(a, b, config.scale(module))
        _check_factors(module, factors, config.rank(module))
        if config.leaves_out(module):
            unlisted.append(module)
        digest.update(f"{module} {factors.scale} {a.shape} {a.dtype} {b.shape} {b.dtype}".encode())
        digest.update(a.data)
        digest.update(b.data)
    shapes = {module: (len(b), a.shape[1]) for module, (a, b, _) in weights.items()}
    rank = max((len(factors.a) for factors in weights.values()), default=0)
    return AdapterSummary(digest.digest(), config, shapes, rank, unlisted), weights


def adaptable_modules(model: ModelSpec) -> dict[str, tuple[int, ...]]:
    """With their outputs and inputs."""
    weights = weight_table(model, whole_model(model)).values()
    return {s.module: s.whole for weight in weights if weight.adaptable for s in weight.slices}


def as_float32(values: np.ndarray) -> np.ndarray:
    if values.dtype == _DTYPES["BF16"]:
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32)


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    """The library's own reader for numpy can't take bfloat16, and maps a file that may change."""
    try:
        content = path.read_bytes()
        start = 8 + int.from_bytes(content[:8], "little")
        header = json.loads(content[8:start])
        header.pop("__metadata__", None)
        tensors = {}
        for name, entry in header.items():
            if entry["dtype"] not in _DTYPES:
                raise AdapterError(f"{name} is {entry['dtype']}, not 16 or 32-bit floats.")
            stored = memoryview(content)[start:][slice(*entry["data_offsets"])]
            tensors[name] = np.frombuffer(stored, _DTYPES[entry["dtype"]]).reshape(entry["shape"])
    except OSError as error:
        raise AdapterError(f"Can't read {path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise AdapterError(f"{path} is damaged or cut short. Save or download it again.") from None
    return tensors


def _by_module(tensors: dict[str, np.ndarray]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    found: dict[str, dict[str, np.ndarray]] = {}
    for name, tensor in tensors.items():
        if not (match := _TENSOR_NAME.fullmatch(name)):
            raise AdapterError(
                f"It has the tensor {name}, but only lora_A and lora_B of attention and dense "
                f"projections are supported. {MERGE_INSTEAD}"
            )
        found.setdefault(match[1], {})[match[2]] = tensor
    if not found:
        raise AdapterError(f"Its {TENSOR_FILE} has no tensors.")
    for module, pair in found.items():
        if len(pair) < 2:
            raise AdapterError(f"It has only one of lora_A and lora_B for {module}.")
    return {module: (pair["A"], pair["B"]) for module, pair in found.items()}


def _check_factors(module: str, factors: Factors, rank: int) -> None:
    a, b, scale = factors
    if (a.ndim, b.ndim) != (2, 2) or len(a) != rank or b.shape[1] != rank:
        raise AdapterError(
            f"{CONFIG_FILE} gives {module} rank {rank}, but its tensors have shapes {a.shape} "
            f"and {b.shape}."
        )
    # In plain torch, an infinity in one slot would reach the rows of the others.
    for values in (as_float32(a), as_float32(b) * scale):
        if not (np.abs(values) <= _LARGEST_VALUE).all():
            raise AdapterError(f"Its weights for {module} are NaN, infinite or far too large.")


def _why_not(module: str, model: ModelSpec) -> str:
    table = weight_table(model, whole_model(model))
    known = {each.module for weight in table.values() for each in weight.slices}
    if ".experts" in module:
        return f"It changes {module}, but adapters on experts are not supported. {MERGE_INSTEAD}"
    if module in known or module == "lm_head" or module.startswith(_TOWERS):
        return f"It changes {module}, on which adapters are not supported. {MERGE_INSTEAD}"
    return f"It is of another model: it changes {module}, which this model doesn't have."


def _depth(modules: list[str]) -> int:
    """One more than the highest number of a layer."""
    numbers = (re.search(r"\.layers\.(\d+)\.", module) for module in modules)
    return max((int(number[1]) + 1 for number in numbers if number), default=0)
