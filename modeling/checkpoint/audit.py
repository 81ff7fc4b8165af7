"""Accounting for every tensor in a checkpoint: it is used, known to be skippable, or reported."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import chain

from contracts.weight_schemes import Storage
from modeling.checkpoint.slices import WeightTable

_GPTQ = ("qweight", "qzeros", "scales", "g_idx")
_SCALES = ("weight_scale", "weight_scale_inv", "weight_zero_point", "weight_g_idx")
# The tensors that stand for a quantized layer's weight.
_PARTS: dict[Storage, tuple[str, ...]] = {
    "gptq": _GPTQ,
    "gptq_v2": _GPTQ,
    "awq": ("qweight", "qzeros", "scales"),
    "pack-quantized": ("weight_packed", "weight_shape", *_SCALES),
    "plain": ("weight", *_SCALES),
    "modelopt-nvfp4": ("weight", "weight_scale", "weight_scale_2"),
    "mxfp4-pack-quantized": ("weight_packed", "weight_scale"),
    "nvfp4-pack-quantized": ("weight_packed", "weight_scale", "weight_global_scale"),
}
_SKIPPABLE = re.compile(
    # RoPE's tables are computed from the config.
    r".*\.rotary_emb\.(inv_freq|cos_cached|sin_cached)"
    # These scale activations, which aren't rounded by fixed scales, or else an FP8 KV pool.
    r"|.*\.(input|input_global|output|act|q|k|v|kv|prob)_(scale|zero_point)"
)
_NAMES_SHOWN = 4


@dataclass(frozen=True)
class Audit:
    """transformers leaves out a tensor that has no place, and takes a missing bias for zero."""

    unused: list[str]
    missing_biases: list[str]

    def warnings(self) -> list[str]:
        warnings = []
        if self.unused:
            warnings.append(
                "config.json has no place for these tensors of the checkpoint, so they are not "
                f"used, as in transformers: {_listed(self.unused)}."
            )
        if self.missing_biases:
            warnings.append(
                "The checkpoint lacks these biases that config.json implies, so they are zero, "
                f"as in transformers: {_listed(self.missing_biases)}."
            )
        return warnings


def audit_tensors(table: WeightTable, names: Collection[str]) -> Audit:
    """`table` is the whole model's. Any other tensor that is missing fails as it is loaded."""
    expected: set[str] = set()
    for weight in table.values():
        stored = weight.as_stored(names)
        scheme = stored.stored_scheme if stored.must_be_unpacked(names) else stored.scheme
        for part in chain.from_iterable(stored.matrices):
            if scheme and scheme.storage == "mxfp4":
                expected.update((f"{part.name}_blocks", f"{part.name}_scales"))
            elif scheme and not part.stack:
                expected.update(f"{part.module}.{end}" for end in _PARTS[scheme.storage])
            else:
                expected.add(part.name)
    unused = [name for name in names if name not in expected and not _SKIPPABLE.fullmatch(name)]
    missing = [name for name in expected if name.endswith(".bias") and name not in names]
    return Audit(sorted(unused), sorted(missing))


def _listed(names: Iterable[str]) -> str:
    """With one entry for the tensors that differ only in their layer."""
    kinds: dict[str, list[str]] = {}
    for name in names:
        kinds.setdefault(re.sub(r"\.\d+\.", ".", name, count=1), []).append(name)
    entries = [
        f"{first} (and in {len(others)} more layers)" if others else first
        for first, *others in kinds.values()
    ]
    hidden = len(entries) - _NAMES_SHOWN
    return ", ".join(entries[:_NAMES_SHOWN]) + (f" and {hidden} more" if hidden > 0 else "")
