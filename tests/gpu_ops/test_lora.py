"""LoRA's kernels and their twin, against each row's own product in float64."""

import numpy as np
import pytest
import torch

from gpu_ops.lora import TILE_ROWS, Lora, LoraBatch
from gpu_ops.torch_ops import Linear, Norm, TorchOps
from gpu_ops.triton_ops import TritonOps
from tests.support.hardware import DEVICE, GPU, KERNEL_DTYPES, TOLERANCE, relative_error

SLOTS = 3
WIDE = 40_000 if GPU else 1000


def random_lora(widths, inputs, rank, dtype, row_slots, device=DEVICE):
    torch.manual_seed(0)
    a = torch.randn(SLOTS, len(widths) * rank, inputs) / inputs**0.5
    b = torch.randn(SLOTS, rank, sum(widths)) / rank**0.5
    batch = LoraBatch(SLOTS, len(row_slots), device)
    batch.prepare(np.array(row_slots), np.ones(len(row_slots), int), len(row_slots))
    projection_of = torch.arange(len(widths)).repeat_interleave(torch.tensor(widths)).int()
    return Lora(a.to(device, dtype), b.to(device, dtype), widths, projection_of.to(device), batch)


def updates(x, lora, row_slots):
    rows = []
    for row, slot in zip(x.double(), row_slots, strict=True):
        shrunk = (lora.a[slot].double() @ row).chunk(len(lora.widths))
        columns = lora.b[slot].double().split(lora.widths, 1)
        rows.append(torch.cat([s @ b for s, b in zip(shrunk, columns, strict=True)]) * (slot >= 0))
    return torch.stack(rows)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES if GPU else [torch.float32], ids=str)
@pytest.mark.parametrize("ops", [TorchOps(), TritonOps()], ids=["torch", "triton"])
@pytest.mark.parametrize(
    ("form", "widths", "rank", "row_slots"),
    [
        ("plain", [56, 40, 8, 4], 64, [2, -1, 0] + [2] * 17),
        ("gated", [72, 72], 16, [1, -1, 1]),
        ("onto", [96], 128, [0]),
        # So wide that a program takes several turns, some of which are of two projections.
        ("plain", [WIDE + 72, 200, 40], 16, [0, 1, 2, -1]),
        ("gated", [WIDE, WIDE], 16, [0, 1, 2, -1]),
    ],
)
def test_each_row_gets_its_own_adapter(ops, dtype, form, widths, rank, row_slots):
    lora = random_lora(widths, 300, rank, dtype, row_slots)
    x = torch.randn(len(row_slots), 300).to(DEVICE, dtype)
    weight = (torch.randn(sum(widths), 300) / 17).to(DEVICE, dtype)
    norm = None if form == "onto" else Norm(torch.rand(300).to(DEVICE, dtype) + 0.5, 1e-5)
    onto = torch.ones(len(x), len(weight)).to(DEVICE, dtype) if form == "onto" else None
    normed = TorchOps().normalize(x.double(), norm) if norm else x.double()
    expected = normed @ weight.double().T + updates(normed, lora, row_slots) + (form == "onto")
    if form == "gated":
        expected = TorchOps().gate(expected)
    got = ops.project(x, Linear(weight, lora=lora), norm, form == "gated", onto)
    assert relative_error(got, expected) < TOLERANCE[dtype]
    assert onto is None or got is onto


@pytest.mark.parametrize("counts", [[1, 1, 1, 1], [17, 17, 17, 17], [0, 64, 0, 0], [5, 0, 33, 1]])
def test_the_work_list_has_every_row_once_with_its_adapter(counts):
    rows, slots = sum(counts) + 3, np.array([1, 2, -1, 0])
    batch = LoraBatch(SLOTS, 128, torch.device("cpu"))
    batch.prepare(slots, np.array(counts), rows)
    tiles = batch.tiles[: batch.tile_count(rows)].tolist()
    listed = sorted((row, slot) for slot, *own in tiles for row in own if row >= 0)
    assert listed == list(enumerate([*np.repeat(slots, counts), -1, -1, -1]))
    assert len(tiles) <= rows // TILE_ROWS + SLOTS + 1
