"""Filling a rank's weights from safetensors files, reading only its own slices."""

import zlib
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from contracts.errors import StartupError
from contracts.model import Shard
from modeling.files import read_json
from modeling.weights import Cut, WeightTable

_READERS = 4
_KV_SCALES = ("{0}_scale", "{0}_proj.{0}_scale", "{0}_proj.output_scale", "kv_scale")

Target = tuple[Cut, torch.Tensor]


def load_checkpoint(folder: Path, table: WeightTable, weights: dict[str, torch.Tensor]) -> None:
    file_of = _locate_tensors(folder)
    by_file: dict[Path, list[Target]] = defaultdict(list)
    for cut, target in _targets(table, weights):
        if cut.name not in file_of:
            raise StartupError(f"The checkpoint in {folder} has no tensor {cut.name}.")
        by_file[file_of[cut.name]].append((cut, target))
    with ThreadPoolExecutor(_READERS) as readers:
        list(readers.map(_read_file, by_file.keys(), by_file.values()))


def load_kv_scales(folder: Path | None, shard: Shard, weights: dict[str, torch.Tensor]) -> None:
    """For an FP8 pool: the checkpoint's scales for K and V, or else 1."""
    file_of = _locate_tensors(folder) if folder else {}
    for layer in shard.layers:
        for kind, target in zip("kv", weights[f"{layer}.kv_scales"], strict=True):
            target.fill_(1)
            names = (f"model.layers.{layer}.self_attn.{alias.format(kind)}" for alias in _KV_SCALES)
            if name := next((name for name in names if name in file_of), None):
                with _open(file_of[name]) as file:
                    scales = file.get_tensor(name).flatten()
                if not (scales.isfinite() & (scales > 0)).all():
                    raise StartupError(f"{name} in {file_of[name]} is not a positive scale.")
                target.copy_(scales[list(shard.kv_heads)] if len(scales) > 1 else scales)


def fill_randomly(table: WeightTable, weights: dict[str, torch.Tensor]) -> None:
    """Weights for measuring speed. They repeat, so a reload restores them."""
    for cut, target in _targets(table, weights):
        if cut.name.endswith("norm.weight"):
            target.fill_(1)
        else:
            seed = zlib.crc32(f"{cut.name}{cut.span.start}".encode())
            generator = torch.Generator(target.device).manual_seed(seed)
            target.normal_(std=cut.whole[-1] ** -0.5, generator=generator)


def _targets(table: WeightTable, weights: dict[str, torch.Tensor]) -> Iterator[Target]:
    for name, cuts in table.items():
        yield from zip(cuts, weights[name].split([cut.shape[0] for cut in cuts]), strict=True)


def _locate_tensors(folder: Path) -> dict[str, Path]:
    index = folder / "model.safetensors.index.json"
    if index.exists():
        return {name: folder / file for name, file in read_json(index)["weight_map"].items()}
    file_of: dict[str, Path] = {}
    for path in sorted(folder.glob("*.safetensors")):
        with _open(path) as file:
            file_of |= dict.fromkeys(file.keys(), path)
    if not file_of:
        raise StartupError(f"{folder} has no .safetensors files, the only format Stillup reads.")
    return file_of


def _read_file(path: Path, targets: list[Target]) -> None:
    with _open(path) as file:
        for cut, target in targets:
            source = file.get_slice(cut.name)
            if (shape := tuple(source.get_shape())) != cut.whole:
                raise StartupError(
                    f"{cut.name} in {path} has shape {shape}, but config.json implies {cut.whole}."
                )
            span = slice(cut.span.start, cut.span.stop)
            target.copy_(source[:, span] if cut.axis else source[span])


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise StartupError(f"Can't read {path}: {error}. Download it again.") from None
