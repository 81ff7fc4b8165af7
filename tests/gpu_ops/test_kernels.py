"""Each Triton kernel against its torch twin: on the GPU if there is one, else interpreted."""

import numpy as np
import pytest
import torch

from contracts.steps import NO_TOKEN
from gpu_ops.cpu_ops import CpuOps
from gpu_ops.noise import noise_keys
from gpu_ops.torch_ops import LatentForm, Linear, Norm, TorchOps
from gpu_ops.triton_ops import TritonOps
from tests.support.hardware import DEVICE, GPU, KERNEL_DTYPES, TOLERANCE, relative_error

twin, fused = TorchOps(), TritonOps()
each_dtype = pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random(*shape, dtype=torch.float32):
    return torch.randn(*shape, device=DEVICE).to(dtype)


@each_dtype
@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("biased", [False, True])
def test_projections(dtype, rows, biased):
    check_projections(fused, dtype, rows, biased, outputs=22 if biased else 24)


@pytest.mark.skipif(GPU, reason="for the CPU")
@pytest.mark.parametrize("rows", [1, 7, 40])
@pytest.mark.parametrize("biased", [False, True])
def test_large_projections_on_the_cpu(rows, biased):
    check_projections(CpuOps(), torch.float32, rows, biased, outputs=200)


@pytest.mark.skipif(not GPU, reason="too slow to interpret")
def test_projections_with_the_tiling_for_many_outputs():
    check_projections(fused, KERNEL_DTYPES[0], rows=1, biased=True, outputs=2054)


def check_projections(tested, dtype, rows, biased, outputs):
    inputs = 1200
    x, norm = random(rows, inputs, dtype=dtype), Norm(random(inputs, dtype=dtype), 1e-5)
    bias = random(outputs, dtype=dtype) if biased else None
    linear = Linear(random(outputs, inputs, dtype=dtype) / 30, bias, successor=random(5000))
    residual = random(rows, outputs, dtype=dtype)

    def everything(ops):
        summed = residual.clone()
        ops.project_onto(summed, x, linear)
        plain, normed = ops.project(x, linear), ops.project(x, linear, norm)
        silu, gelu = (ops.project_gated(x, linear, norm, gelu) for gelu in (False, True))
        return plain, normed, silu, gelu, summed

    for got, expected in zip(everything(tested), everything(twin), strict=True):
        assert got.shape == expected.shape
        assert relative_error(got, expected) < TOLERANCE[dtype]


@each_dtype
@pytest.mark.parametrize(
    ("size", "normed", "interleaved", "turned"),
    [(64, "", 0, None), (24, "qkv", 0, None), (24, "qk", 1, None), (24, "qk", 0, 8)],
)
def test_rope_and_kv_write(dtype, size, normed, interleaved, turned):
    qkv, rotations = random(5, (9 + 2 * 3) * size, dtype=dtype), random(5, size // 2, 2)
    columns = torch.tensor([[7, 0], [2, 0], [-1, 0], [30, 0], [16, 0]], device=DEVICE).int()
    slot_mapping = columns[:, 0]
    norms = tuple(Norm(random(size, dtype=dtype), 1e-6) for _ in "qk") if normed else None

    def run(ops):
        pool = qkv.new_zeros(2, 4, 8, 3, size)
        options = norms, None, interleaved, turned, "v" in normed
        return ops.rotate_and_store(qkv.clone(), rotations, slot_mapping, *pool, *options), pool

    for got, expected in zip(run(fused), run(twin), strict=True):
        assert relative_error(got, expected) < TOLERANCE[dtype]


@pytest.mark.parametrize("ops", [twin, fused], ids=["torch", "triton"])
def test_checksums_notice_a_bit_a_swap_and_zeros(ops):
    pages = torch.randint(-(2**31), 2**31, (2, 5, 5000), dtype=torch.int32, device=DEVICE)
    blocks = torch.tensor([4, 1, 2, 3], device=DEVICE)
    before = ops.checksums(pages, blocks)
    assert torch.equal(before, twin.checksums(pages, blocks))
    pages[0, 4, 4999] ^= 1
    pages[1, 1, :2] = pages[1, 1, :2].flip(0)
    pages[:, 3] = 0
    after = ops.checksums(pages, blocks)
    assert (after != before).tolist() == [[True, False], [False, True], [False] * 2, [True] * 2]
    assert after[3].ne(0).all()


@pytest.mark.parametrize("ops", [twin, fused], ids=["torch", "triton"])
def test_copied_blocks_are_sealed_and_no_others_change(ops):
    before = torch.randint(-(2**31), 2**31, (2, 6, 5000), dtype=torch.int32, device=DEVICE)
    pages, sums = before.clone(), torch.zeros(6, 2, dtype=torch.int64, device=DEVICE)
    ops.copy_blocks(pages, sums, torch.tensor([[4, 1], [2, 5], [4, 3]], device=DEVICE))
    assert torch.equal(pages, before[:, [0, 4, 2, 4, 4, 2]])
    targets = torch.tensor([1, 3, 5], device=DEVICE)
    assert torch.equal(sums[targets], twin.checksums(pages, targets))
    assert not sums[[0, 2, 4]].any()


FILTERS = [  # temperature, top-k, top-p, min-p
    (1.0, 0, 1.0, 0.0),
    (0.0, 5, 0.5, 0.0),
    (1.0, 7, 1.0, 0.0),
    (0.7, 0, 0.8, 0.0),
    (1.5, 40, 0.6, 0.0),
    (1.0, 0, 1.0, 0.1),
    (1.0, 0, 1e-4, 0.0),
    (0.01, 3, 0.99, 1.0),
]


@each_dtype
def test_filters_keep_the_same_tokens(dtype):
    logits = random(len(FILTERS), 128256 if GPU else 9000, dtype=dtype) * 3
    logits[:, 100:200] = -torch.inf
    filters = torch.tensor(FILTERS, device=DEVICE)
    kept = [(logits >= ops.logit_floors(logits, filters)[:, None]) for ops in (fused, twin)]
    counts = [(mask & logits.isfinite()).sum(1) for mask in kept]
    # Sums in another order may move the nucleus's edge by a token.
    assert (counts[0] - counts[1]).abs().max() <= 1


@each_dtype
def test_sampling_draws_the_same_tokens(dtype):
    rows = 24
    logits = random(rows, 5000, dtype=dtype) * 2
    logits[0], logits[1, 4321], logits[2, 7] = torch.nan, torch.nan, torch.inf
    logits[3, :4000] = -torch.inf
    temperatures = torch.tensor([1.0, 0.0, 0.5, 2.0] * (rows // 4), device=DEVICE)
    floors = torch.tensor([-torch.inf, -torch.inf, 3.0] * (rows // 3), device=DEVICE)
    keys = torch.from_numpy(noise_keys(np.arange(rows, dtype=np.uint64), np.full(rows, 9)))
    got, expected = (
        ops.sample(logits, temperatures, floors, keys.to(DEVICE)) for ops in (fused, twin)
    )
    assert got.tolist() == expected.tolist()
    assert got[:3].tolist() == [NO_TOKEN] * 3 and got[3:].min() >= 0


@pytest.mark.parametrize("kv_dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_fp8_writes_round_and_saturate_as_torch_does(kv_dtype):
    magnitudes = 10 ** torch.linspace(-7, 6, 8, device=DEVICE)[:, None]
    qkv, slot_mapping = random(8, 8 * 64) * magnitudes, torch.arange(8, device=DEVICE).int()
    unturned = torch.tensor([1.0, 0.0], device=DEVICE).repeat(8, 32, 1)
    scales = torch.tensor([[1.0, 0.25], [4.0, 2.0]], device=DEVICE)

    def run(ops):
        pool = torch.zeros(2, 1, 8, 2, 64, device=DEVICE).to(kv_dtype)
        return ops.rotate_and_store(
            qkv.clone(), unturned, slot_mapping, *pool, None, scales
        ), pool.float()

    assert all(map(torch.equal, run(fused), run(twin)))


def test_penalties_and_masks():
    vocab = 5001
    logits, rows = random(4, vocab), torch.tensor([[3, 0], [1, 2]], device=DEVICE)
    seen = torch.randint(0, 7, (3, vocab), dtype=torch.int16, device=DEVICE)
    penalties = torch.tensor([[0.5, -1, 1.3], [-2, 0.1, 0.25]], device=DEVICE)
    bits = torch.randint(-(2**31), 2**31, (2, 160), device=DEVICE).int()
    results = logits.clone(), logits.clone()
    for ops, result in zip((twin, fused), results, strict=True):
        ops.penalize(result, rows, seen, penalties)
        ops.mask(result, rows[:, 1].contiguous(), bits)
    torch.testing.assert_close(*results)
    assert results[0][0].isinf().any() and not torch.equal(results[0][3], logits[3])


@each_dtype
def test_the_gate_with_gelu(dtype):
    gate_up = random(3, 2 * 100, dtype=dtype) * 3
    got, expected = (ops.gate(gate_up, gelu=True) for ops in (fused, twin))
    assert relative_error(got, expected) < TOLERANCE[dtype]


@each_dtype
@pytest.mark.parametrize("two_terms", [False, True])
def test_adding_a_normalized_sum_and_the_soft_cap(dtype, two_terms):
    x, first, second = random(3, 3, 100, dtype=dtype) * 3
    norms = [Norm(random(100, dtype=dtype), eps) for eps in (1e-6, 0.5, 2.0)]
    terms = [(first, norms[1]), (second, norms[2])] if two_terms else [(first, None)]
    scalar = random(1, dtype=dtype) if two_terms else None

    def run(ops):
        logits = x.clone()
        ops.soft_cap(logits, 2.0)
        return ops.add_normalized(x.clone(), terms, norms[0], scalar), logits

    for got, expected in zip(run(fused), run(twin), strict=True):
        assert relative_error(got, expected) < TOLERANCE[dtype]


@each_dtype
@pytest.mark.parametrize(("tokens", "interleaved", "fp8"), [(3, True, False), (35, False, True)])
def test_either_side_of_latent_attention(dtype, tokens, interleaved, fp8):
    heads, plain, rotary, size, value = (20, 192, 64, 512, 256) if GPU else (2, 40, 12, 72, 24)
    up = random(heads, plain + value, size, dtype=dtype) / 8
    norm, kv_scale = Norm(random(size, dtype=dtype), 1e-6), random(1).abs() if fp8 else None
    form = LatentForm(norm, up[:, :plain], up[:, plain:], interleaved, 1.5, kv_scale)
    queries = random(tokens, heads, plain + rotary, dtype=dtype)
    compressed = random(tokens, 16 + size + rotary, dtype=dtype)[:, 16:]
    attended = random(tokens, heads, size + 16, dtype=dtype)[:, :, :size]
    rotations, slot_mapping = random(tokens, rotary // 2, 2), torch.arange(tokens, 0, -1).int()
    slot_mapping[1] = -1

    def run(ops):
        pool = random(5, 8, 1, size + rotary).zero_().to(torch.float8_e4m3fn if fp8 else dtype)
        slots = slot_mapping.to(DEVICE)
        absorbed = ops.absorb_and_store(queries, compressed, rotations, slots, pool, form)
        return absorbed, ops.expand_values(attended, form), pool.float()

    tolerances = TOLERANCE[dtype], TOLERANCE[dtype], 3e-2 if fp8 else TOLERANCE[dtype]
    for got, expected, tolerance in zip(run(fused), run(twin), tolerances, strict=True):
        assert relative_error(got, expected) < tolerance
