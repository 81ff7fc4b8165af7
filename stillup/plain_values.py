"""A script's values as the plain ones that JSON has.

An object of the script's own class can't be unpickled in the engine's process, and NumPy's and
PyTorch's numbers are not Python's.
"""

import os
from collections.abc import Mapping
from enum import Enum
from typing import Any

from contracts.errors import RequestError

_PLAIN_TYPES = frozenset({int, str, float, bool, type(None)})


def plain(value: Any) -> Any:
    if type(value) in _PLAIN_TYPES:
        return value
    if isinstance(value, list | tuple | set | frozenset):
        return [plain(item) for item in value]
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, Enum):
        return plain(value.value)
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if isinstance(value, str):
        return str(value)
    raise RequestError(f"Give text, numbers, lists or dictionaries in place of {value!r:.200}.")


def plain_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Paths and torch's types as the text that a flag would have."""
    written = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in settings.items()
    }
    if written.get("dtype") is not None:
        written["dtype"] = str(written["dtype"]).removeprefix("torch.")
    return written
