"""How a checkpoint stores each of its linear layers."""

import functools
import re
from dataclasses import dataclass
from typing import Literal

Codes = Literal["int4", "int8", "fp4", "fp8"]
# "plain" is one code an element, or 16-bit weights that are quantized as they load.
# "mxfp4" is gpt-oss's stacked experts, and the "pack-quantized" ones are compressed-tensors'.
Storage = Literal[
    "gptq",
    "gptq_v2",
    "awq",
    "pack-quantized",
    "plain",
    "mxfp4",
    "modelopt-nvfp4",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
]

# In memory, a row of codes is a whole number of blocks of this many inputs.
BLOCK_INPUTS = 128

# `re` itself keeps only 512 patterns, and a config may have one for each module.
_compiled = functools.cache(re.compile)


@dataclass(frozen=True, slots=True)
class Scheme:
    storage: Storage
    codes: Codes
    group: int = 0  # inputs that share a scale; 0 is the whole row
    scale_rows: int = 1  # outputs that share one
    act_order: bool = False  # a group's inputs are scattered, and a tensor lists them
    symmetric: bool = True

    @property
    def bits(self) -> int:
        return 4 if self.codes in ("int4", "fp4") else 8


@dataclass(frozen=True, slots=True)
class Quantization:
    method: str
    # Patterns for the start of a module's name. The first that matches decides.
    rules: tuple[tuple[str, Scheme | None], ...]

    @property
    def has_act_order(self) -> bool:
        return any(scheme.act_order for _, scheme in self.rules if scheme)

    def scheme_of(self, *names: str) -> Scheme | None:
        """For a module that the config may know by any of these names."""
        for pattern, scheme in self.rules:
            if any(map(_compiled(pattern).match, names)):
                return scheme
        return None
