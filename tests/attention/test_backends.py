"""One conformance suite for every installed backend, against dense float32 attention."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from attention import triton_backend, worklist
from attention.choice import BACKENDS, Need
from attention.description import AttentionDescription
from attention.interface import AttentionSetup
from attention.loading import attention_error, load_backend
from execution.startup.devices import describe_device
from gpu_ops.kernels.chips import chip
from tests.support.hardware import DEVICE, GPU, KERNEL_DTYPES, TOLERANCE

HALF = KERNEL_DTYPES[0]
GROUPED, ODD = (8, 2, 128), (9, 3, 64)  # heads, KV heads, head size
# (start, count) chunks: lengths on and beside page edges, cached prefixes, and a long decode.
MIXED = [(0, 1), (15, 1), (16, 1), (700, 1), (0, 16), (0, 75), (48, 17), (130, 62), (31, 1)]

# Heads of 128 have a kernel of their own on Hopper.
each_kernel = pytest.mark.parametrize("shape", [ODD, (7, 1, 128)] if GPU else [ODD], ids=str)


# Without a GPU, Triton's kernels run in its interpreter, which takes seconds for each case.
NAMES = [
    pytest.param(name, marks=[pytest.mark.slow] if name == "triton" else []) for name in BACKENDS
]


@pytest.fixture(params=NAMES)
def backend(request):
    name = request.param

    def make(shape, dtype=HALF, kv_dtype=None, block_size=16, window=0, values=0, **features):
        layer = AttentionDescription(*shape, values or shape[2], window, **features)
        need = Need(describe_device(DEVICE.type), str(dtype).removeprefix("torch."), named=True)
        refusal = BACKENDS[name].layer_refusal(layer)
        if GPU or name != "triton":
            refusal = BACKENDS[name].refusal(need, [layer])
        if refusal:
            pytest.skip(f"{name} {refusal}")
        pool = block_size, dtype, kv_dtype or dtype, DEVICE
        limits = 48, 4096, 4096 // block_size, frozenset([window])
        return load_backend(name, AttentionSetup(*shape, *pool, *limits, values, **features))

    return make


@pytest.mark.slow
@pytest.mark.parametrize("kv_dtype", [HALF, torch.float8_e4m3fn], ids=["16-bit", "e4m3"])
@pytest.mark.parametrize("shape", [GROUPED, ODD], ids=["128", "64"])
def test_mixed_steps_and_decodes(backend, shape, kv_dtype):
    attention = backend(shape, kv_dtype=kv_dtype)
    for chunks in (MIXED, [(1023, 1)], [(600, 1)], MIXED[:4]):
        assert attention_error(attention, chunks) < TOLERANCE[HALF]
    if "decode" in attention.graphs:
        assert attention_error(attention, MIXED[:3], padding=5) < TOLERANCE[HALF]


# The families' shapes take minutes in the interpreter, so without a GPU they have fewer heads.
FAMILIES = {
    "sinks": ((64, 8, 64) if GPU else (4, 2, 64), {"sinks": True}),
    "sinks in a window": ((64, 8, 64) if GPU else (3, 1, 64), {"sinks": True, "window": 128}),
    "256": ((24, 4, 256) if GPU else (6, 1, 256), {}),
    "256 in a window": ((16, 8, 256) if GPU else (1, 1, 256), {"window": 160}),
    "512, strided": ((16, 2, 512) if GPU else (2, 1, 512), {"strided": True}),
    "latent": ((20, 1, 576) if GPU else (5, 1, 576), {"values": 512}),
    "latent, many heads": ((128, 1, 576) if GPU else (40, 1, 264), {"values": 512 if GPU else 256}),
}


@pytest.mark.parametrize("kv_dtype", [HALF, torch.float8_e4m3fn][: 1 + GPU], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_other_kinds_of_layer(backend, family, kv_dtype):
    shape, features = FAMILIES[family]
    attention = backend(shape, kv_dtype=kv_dtype, **features)
    chunks = MIXED if GPU else [(0, 1), (200, 1), (0, 3), (140, 5)]
    assert attention_error(attention, chunks, features.get("window", 0)) < TOLERANCE[HALF]


@pytest.mark.skipif(not GPU, reason="too slow to interpret")
@pytest.mark.parametrize("family", FAMILIES)
def test_other_kinds_of_layer_with_long_contexts(backend, family):
    """These steps cut a decode's keys, cut a prompt's, fill the GPU, and share a prefix."""
    shape, features = FAMILIES[family]
    attention, window = backend(shape, **features), features.get("window", 0)
    for chunks in ([(4000, 1)], [(2000, 1), (3900, 7)], [(90, 1), (1000, 1500)]):
        assert attention_error(attention, chunks, window) < TOLERANCE[HALF]
    sharers = [(1024 + 9 * n, 1) for n in range(36)]
    assert attention_error(attention, sharers, window, shared_blocks=64) < TOLERANCE[HALF]


def test_e5m2(backend):
    assert attention_error(backend(ODD, kv_dtype=torch.float8_e5m2), MIXED) < TOLERANCE[HALF]


def test_float32_with_an_unusual_head_size(backend):
    assert attention_error(backend((2, 2, 24), torch.float32), MIXED) < TOLERANCE[torch.float32]


@each_kernel
def test_sliding_window(backend, shape):
    assert attention_error(backend(shape, window=50), MIXED, 50) < TOLERANCE[HALF]


@each_kernel
@pytest.mark.parametrize("block_size", [1, 24, 48] if GPU else [1, 24])
def test_other_block_sizes(backend, shape, block_size):
    assert attention_error(backend(shape, block_size=block_size), MIXED[:6]) < TOLERANCE[HALF]


@pytest.mark.skipif(not GPU, reason="too slow to interpret")
@pytest.mark.parametrize(("dtype", "window"), [(HALF, 0), (torch.float16, 300)], ids=str)
def test_a_large_prompt(backend, dtype, window):
    attention = backend(GROUPED, dtype, window=window)
    assert attention_error(attention, [(90, 1), (1000, 2500)], window) < TOLERANCE[dtype]


@pytest.mark.parametrize("window", [0, 1550])
@pytest.mark.parametrize("shape", [(8, 1, 128), (7, 1, 64)] if GPU else [(7, 1, 64)], ids=str)
def test_a_short_chunk_of_a_long_prompt_on_one_kv_head(backend, shape, window):
    """Stillup's kernels cut its keys into ranges, of which only one may count the sinks."""
    attention = backend(shape, window=window, sinks=shape[2] == 64)
    chunks = [(200, 1), (0, 5), (1700, 8), (3, 2)]
    assert attention_error(attention, chunks, window) < TOLERANCE[HALF]
    if hasattr(attention, "grain"):
        work = worklist.build_worklist(attention.batch, attention.grain)
        assert work[3] >= 8, "the chunk's rows are merged"


@pytest.mark.parametrize("window", [0, 500])
@pytest.mark.parametrize("shape", [(8, 1, 128), (6, 2, 24)] if GPU else [(3, 1, 24)], ids=str)
def test_a_decode_with_dozens_of_spans(backend, shape, window, monkeypatch):
    monkeypatch.setattr(triton_backend, "chip", lambda device: replace(chip(device), processors=24))
    attention = backend(shape, window=window)
    chunks = [(3000 if GPU else 800, 1), (150, 1), (3, 1)]
    assert attention_error(attention, chunks, window) < TOLERANCE[HALF]


@pytest.mark.parametrize("shape", [(32, 8, 128), (24, 8, 64)] if GPU else [(3, 1, 24)], ids=str)
def test_spans_that_merge_their_own_partials(backend, shape, monkeypatch):
    """Stillup's kernels do so with many KV heads, which would be slow to interpret."""
    monkeypatch.setattr(triton_backend, "_MANY_KV_HEADS", shape[1])
    monkeypatch.setattr(worklist, "_MIN_SAVED_READS", 0)
    attention = backend(shape, sinks=shape[2] < 128)
    sharers = [(260, 1), (270, 1), (500, 1), (256, 1), (256, 3)]
    assert attention_error(attention, sharers, shared_blocks=16) < TOLERANCE[HALF]
    assert attention_error(attention, [(3, 1), (600, 1)]) < TOLERANCE[HALF]


@pytest.mark.parametrize("size", [64, 128] if GPU else [64])
def test_decodes_that_share_a_prefix(backend, size):
    attention = backend((4, 1, size))
    chunks = [(528 + 9 * n, 1) for n in range(36)] + [(528, 20)]
    assert attention_error(attention, chunks, shared_blocks=33) < TOLERANCE[HALF]
    if hasattr(attention, "grain"):
        work = worklist.build_worklist(attention.batch, attention.grain)
        spans = work[worklist.RECORD : (1 + work[0]) * worklist.RECORD].reshape(work[0], -1)
        assert np.all(spans[:, 2] >= 528), "the shared keys are read by tiles alone"


@pytest.mark.parametrize("window", [0, 50])
def test_decodes_advance_without_being_prepared_again(backend, window):
    attention, steps = backend(ODD, window=window), 5
    prepare = attention.prepare

    def prepare_earlier_and_advance(batch):
        attention.prepare = prepare
        batch = replace(batch, starts=batch.starts - steps)
        prepare(batch)
        for _ in range(steps):
            attention.advance(batch := batch.advanced())

    attention.prepare = prepare_earlier_and_advance
    assert attention_error(attention, [(5, 1), (18, 1), (700, 1)], window) < TOLERANCE[HALF]


def test_decodes_skip_ahead_by_counts_on_the_device(backend):
    attention, counts = backend(ODD), np.array([4, 0, 15], np.int32)
    prepare = attention.prepare

    def prepare_earlier_and_skip(batch):
        attention.prepare = prepare
        prepare(earlier := replace(batch, starts=batch.starts - counts - 1))
        moved = attention.skip_ahead(earlier, torch.tensor(counts, device=batch.tables.device))
        attention.advance(moved.advanced())

    attention.prepare = prepare_earlier_and_skip
    assert attention_error(attention, [(5, 1), (18, 1), (700, 1)], 0) < TOLERANCE[HALF]
