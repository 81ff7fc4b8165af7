"""One conformance suite for every backend, against dense float32 attention."""

import numpy as np
import pytest
import torch

from attention import worklist
from attention.interface import AttentionSetup
from attention.loading import attention_error, load_backend
from tests.support.hardware import DEVICE, KERNEL_DTYPES, TOLERANCE

WIDTH = 64
SHAPES = {"grouped-128": (8, 2, 128), "odd-64": (9, 3, 64), "plain-24": (2, 2, 24)}
# (start, count) pieces: lengths on and beside page edges, cached prefixes, and a long decode.
MIXED = [(0, 1), (15, 1), (16, 1), (700, 1), (0, 16), (0, 75), (48, 17), (130, 62), (31, 1)]

each_backend = pytest.mark.parametrize("name", ["torch", "triton"])


def backend(name, shape, dtype=KERNEL_DTYPES[0], block_size=16, windowed=False):
    return load_backend(name, AttentionSetup(*shape, block_size, dtype, DEVICE, 48, 256, windowed))


@each_backend
@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_mixed_prefill_and_decode(name, shape, dtype):
    assert attention_error(backend(name, shape, dtype), MIXED, WIDTH) < TOLERANCE[dtype]


@each_backend
def test_a_long_decode_twice(name):
    attention = backend(name, SHAPES["odd-64"])
    for length in (1023, 600):
        assert attention_error(attention, [(length, 1)], WIDTH) < TOLERANCE[KERNEL_DTYPES[0]]


@each_backend
@pytest.mark.parametrize("window", [1, 50, 300])
def test_sliding_window(name, window):
    attention = backend(name, SHAPES["plain-24"], windowed=True)
    assert attention_error(attention, MIXED, WIDTH, window) < TOLERANCE[KERNEL_DTYPES[0]]


@each_backend
@pytest.mark.parametrize("block_size", [1, 24])
def test_other_block_sizes(name, block_size):
    attention = backend(name, SHAPES["plain-24"], block_size=block_size)
    assert attention_error(attention, MIXED, 800) < TOLERANCE[KERNEL_DTYPES[0]]


@each_backend
def test_decodes_that_share_a_prefix(name):
    attention = backend(name, (4, 1, 64))
    pieces = [(528 + 9 * n, 1) for n in range(36)] + [(528, 20)]
    assert attention_error(attention, pieces, WIDTH, 0, 33) < TOLERANCE[KERNEL_DTYPES[0]]
    if name == "triton":
        work = worklist.build_worklist(attention.batch, attention.grain)
        spans = work[worklist.RECORD :].reshape(-1, worklist.RECORD)[: work[0]]
        assert np.all(spans[:, 2] >= 528), "the shared keys are read by tiles alone"


def test_a_wrong_result_is_noticed():
    attention = backend("torch", SHAPES["plain-24"], torch.float32)
    right = attention.attend
    attention.attend = lambda q, k, v, window: right(q, v, k, window)
    assert attention_error(attention, MIXED, WIDTH) > 0.5
