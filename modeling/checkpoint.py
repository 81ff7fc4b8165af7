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
from modeling.files import read_json
from modeling.weights import Cut, WeightTable

_READERS = 4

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
