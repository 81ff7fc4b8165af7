"""One rank's adapter slots as its KV manager fills them, and the adapters that wait on the host."""

from collections import OrderedDict
from typing import NamedTuple

import torch
from torch import Tensor

from execution.memory.integrity import checksum
from execution.rank_setup import RankSetup
from gpu_ops.selection import ops_for
from modeling.adapters.peft_folder import AdapterWeights, as_float32


class _Filled(NamedTuple):
    image: Tensor
    checksum: int


class AdapterStore:
    """An *image* is this rank's share of an adapter, in host memory and in a slot's layout."""

    def __init__(self, setup: RankSetup, slots: Tensor) -> None:
        self._layout, self._slots, self._ops = setup.slot_layout, slots, ops_for(setup.device)
        self._most_images = setup.settings.max_cpu_loras or 4 * len(slots)
        self._images: OrderedDict[bytes, Tensor] = OrderedDict()  # least recently used first
        self._filled: dict[int, _Filled] = {}

    def has_image(self, digest: bytes) -> bool:
        return digest in self._images

    def add_image(self, digest: bytes, weights: AdapterWeights) -> None:
        image = torch.zeros(self._slots.shape[1], dtype=self._slots.dtype)
        for matrix in self._layout.values():
            a, b = matrix.views(image)
            parts = matrix.projections, a.split(matrix.rank), b.split(matrix.widths, 1)
            for slices, own_a, own_b in zip(*parts, strict=True):
                if factors := weights.get(slices[0].module):
                    # Ranks that split the inputs each add their share, and then sum as usual.
                    inputs, rank = slices[0].spans[1], len(factors.a)
                    whole_a, whole_b = (torch.from_numpy(as_float32(x)) for x in factors[:2])
                    outputs = [whole_b[each.spans[0].start : each.spans[0].stop] for each in slices]
                    own_a[:rank] = whole_a[:, inputs.start : inputs.stop]
                    own_b[:rank] = torch.cat(outputs).T * factors.scale
        self._images[digest] = image
        if len(self._images) > self._most_images:
            self._images.popitem(last=False)

    def fill(self, slot: int, digest: bytes) -> None:
        """No running request may have that slot. Workers can read it once this returns."""
        self._images.move_to_end(digest)
        self._copy(slot, self._images[digest])

    def verify(self) -> bool:
        """Whether the slots were as they had been filled. Any that wasn't is filled again."""
        damaged = [n for n, own in self._filled.items() if self._checksum(n) != own.checksum]
        for slot in damaged:
            self._copy(slot, self._filled[slot].image)
        return not damaged

    def _copy(self, slot: int, image: Tensor) -> None:
        self._slots[slot].copy_(image)
        self._filled[slot] = _Filled(image, self._checksum(slot))

    def _checksum(self, slot: int) -> int:
        return checksum(self._slots[slot], self._ops)
