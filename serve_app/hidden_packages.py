"""Stillup's packages have plain names, which a file in the user's own folder may have too."""

from collections.abc import Iterable
from importlib.machinery import PathFinder
from pathlib import Path

from contracts.errors import StartupError

_PACKAGES = (
    "actors",
    "attention",
    "contracts",
    "execution",
    "gpu_ops",
    "kv",
    "modeling",
    "scheduling",
)


def refuse_hidden_packages(folders: Iterable[str]) -> None:
    """The engine's processes look in these folders first."""
    for folder in folders:
        if Path(folder, "serve_app").is_dir():
            continue  # These are Stillup's own.
        for name in _PACKAGES:
            spec = PathFinder.find_spec(name, [str(Path(folder).absolute())])
            if spec and spec.origin:
                raise StartupError(
                    f"{spec.origin} hides Stillup's package {name}. "
                    "Rename it, or work in another folder."
                )
