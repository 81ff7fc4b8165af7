"""What a safetensors file says of its tensors, read without torch so that planning can use it."""

import json
from pathlib import Path
from typing import Any

from modeling.checkpoint.wrappers import plain_name

_LONGEST_HEADER = 10**8  # safetensors' own limit


def read_header(path: Path) -> tuple[dict[str, Any], int]:
    """Each tensor's entry by its plain name, and the byte that their offsets count from."""
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length)) if length < _LONGEST_HEADER else {}
    except (OSError, ValueError):
        return {}, 0  # loading the weights will name the broken file
    return {plain_name(name): entry for name, entry in header.items()}, 8 + length
