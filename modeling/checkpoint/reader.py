"""A folder of safetensors files, from which slices of tensors are read."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from contracts.errors import StartupError
from modeling.checkpoint.files import weight_files, weight_map
from modeling.checkpoint.slices import Slice
from modeling.checkpoint.wrappers import plain_name

# Opening a file parses its whole header, which takes half a second for a quantized model whose
# experts are all in one file. So a file with more tensors than this is opened only once.
_MANY_TENSORS = 4096


class Checkpoint:
    """Most files are mapped only while they are read, so the process holds little of them."""

    def __init__(self, folder: Path, plain_name: Callable[[str], str] = plain_name) -> None:
        self._folder = folder
        self._closing: ExitStack | None = None
        self._open_files: dict[Path, Any] = {}
        indexed = weight_map(folder)
        self._file_of: dict[str, Path] = {}
        for path in weight_files(folder):
            try:
                with _reading(path):
                    file = safe_open(path, framework="pt")
                names = file.keys()
                self._file_of |= dict.fromkeys(names, path)
                if len(names) > _MANY_TENSORS:
                    self._open_files[path] = file
            except StartupError:
                if not indexed:  # otherwise the error comes later, and names the tensor too
                    raise
        self._file_of |= indexed
        self._stored_name = {plain_name(name): name for name in self._file_of}
        self._file_of = {plain_name(name): path for name, path in self._file_of.items()}
        if not self._file_of:
            raise StartupError(
                f"{folder} has no .safetensors files, the only format Stillup reads."
            )

    def __contains__(self, name: object) -> bool:
        return name in self._file_of

    @property
    def names(self) -> set[str]:
        return set(self._file_of)

    @contextmanager
    def keeping_files_open(self) -> Iterator["Checkpoint"]:
        """A reader for one thread. Opening a file for each of a layer's experts would be slow."""
        reader = copy.copy(self)
        with ExitStack() as reader._closing:
            reader._open_files = dict(self._open_files)
            yield reader

    def read(self, name: str, shape: tuple[int, ...] | None, *spans: range) -> Tensor:
        """The part that `spans` mark on its first axes. It must have `shape`, if one is given."""
        if name not in self._file_of:
            raise StartupError(f"The checkpoint in {self._folder} has no tensor {name}.")
        path = self._file_of[name]
        with _reading(path, f"{name} from "), ExitStack() as closing:
            file = self._open_files.get(path)
            if file is None:
                file = (self._closing or closing).enter_context(safe_open(path, framework="pt"))
            if self._closing:
                self._open_files[path] = file
            source = file.get_slice(self._stored_name[name])
            if shape and (found := tuple(source.get_shape())) != shape:
                raise self.error(name, f"has shape {found}, but config.json implies {shape}")
            if not spans:
                return file.get_tensor(self._stored_name[name])
            covered = source[tuple(slice(span.start, span.stop) for span in spans)]
            return covered[tuple(slice(None, None, span.step) for span in spans)]

    def read_floats(self, name: str, shape: tuple[int, ...], *spans: range) -> Tensor:
        tensor = self.read(name, shape, *spans)
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise self.wrong_type(name, tensor.dtype, "16 or 32-bit floats")
        return tensor

    def read_slice(self, part: Slice) -> Tensor:
        if not part.stack:
            return self.read_floats(part.name, part.whole, *part.spans)
        expert = range(part.expert, part.expert + 1)
        if part.transposed:
            shape = (part.stack, *reversed(part.whole))
            return self.read_floats(part.name, shape, expert, *reversed(part.spans))[0].T
        return self.read_floats(part.name, (part.stack, *part.whole), expert, *part.spans)[0]

    def wrong_type(self, name: str, dtype: torch.dtype, implied: str) -> StartupError:
        return self.error(name, f"is {dtype}, but config.json implies {implied}")

    def error(self, name: str, problem: str) -> StartupError:
        return StartupError(f"{self._stored_name[name]} in {self._file_of[name]} {problem}.")


@contextmanager
def _reading(path: Path, what: str = "") -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError) as error:
        raise StartupError(f"Can't read {what}{path}: {error}. Download it again.") from None
