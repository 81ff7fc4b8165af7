"""Which adapter a prompt is for."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class LoRARequest:
    """As vLLM's. Without a path, it names one of `lora_modules`."""

    lora_name: str
    lora_int_id: int = 0
    lora_path: str | os.PathLike[str] | None = None
    load_inplace: bool = False  # Its files are read again at each call, and not only the first.
