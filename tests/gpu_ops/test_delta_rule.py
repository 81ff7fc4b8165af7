"""The gated delta rule: the twin against the paper's recurrence, and the kernels against both."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from contracts.arithmetic import ceil_div
from gpu_ops.recurrence.delta_rule import DeltaRule
from gpu_ops.recurrence.step import RECORD, RecurrentStep, build_worklist, tile_tokens
from gpu_ops.torch_ops import Norm, TorchOps
from gpu_ops.triton_ops import TritonOps
from tests.support.hardware import DEVICE, GPU, KERNEL_DTYPES, TOLERANCE, relative_error

SLOTS, BLOCK_PAGES, WIDTH = 8, 3, 4
twin, fused = TorchOps(), TritonOps()


class Case:
    """A rank's second recurrent layer, in a pool of NaN whose blocks are dealt at random."""

    def __init__(self, dtype, size=16, page_words=64, key_heads=1, heads=2, value_size=None):
        torch.manual_seed(0)
        value_size = value_size or size
        self.channels = 2 * key_heads * size + heads * value_size
        self.words = heads * size * value_size + WIDTH * self.channels
        conv, gain = random(WIDTH, self.channels).to(dtype), random(value_size).to(dtype)
        # The first head remembers for hundreds of tokens, and the last for one or two.
        dt_bias = torch.linspace(-6, 0, heads, device=DEVICE)
        self.layer = DeltaRule(
            key_heads, size, conv, random(heads), dt_bias, gain, 1e-6, self.words
        )
        blocks = ceil_div(3 * self.words, BLOCK_PAGES * page_words)
        self.tables = 1 + torch.randperm(SLOTS * blocks).view(SLOTS, blocks).to(DEVICE, torch.int32)
        self.pool = torch.full((BLOCK_PAGES, 1 + SLOTS * blocks, page_words), torch.nan).to(DEVICE)
        self.inputs = random(SLOTS, 700, self.channels + heads * (value_size + 2)).to(dtype)

    def run(self, ops, chunks, padding=0):
        """Slot n takes chunk n, which is (start, count). Returns each chunk's output."""
        starts, counts = np.array(chunks).T
        decodes = int(np.cumprod(counts == 1).sum())
        tile = tile_tokens(self.inputs.dtype)
        listed = build_worklist(np.arange(len(chunks)), starts, counts, decodes, tile)
        work = torch.ones(len(listed) + padding, RECORD, dtype=torch.int32, device=DEVICE)
        work[: len(listed)] = torch.from_numpy(listed)
        step = RecurrentStep(decodes, counts[decodes:].tolist(), work, self.tables)
        rows = [self.inputs[n, start : start + count] for n, (start, count) in enumerate(chunks)]
        x = F.pad(torch.cat(rows), (0, 0, 0, padding), value=torch.nan)
        qkvz, ba = (part.contiguous() for part in x.tensor_split([-2 * self.layer.heads], dim=1))
        out = ops.delta_rule(qkvz, ba, self.layer, step, self.pool)
        return out[: counts.sum()].split(counts.tolist())

    def expected(self, slot, count):
        """One token at a time, in float64."""
        layer, x = self.layer, self.inputs[slot, :count].double()
        heads, keys = layer.heads, layer.key_heads * layer.key_size
        qkv, z, b, a = x.split([self.channels, heads * layer.value_size, heads, heads], dim=1)
        conv = layer.conv.T.double()[:, None]
        qkv = F.silu(F.conv1d(F.pad(qkv.T, (WIDTH - 1, 0)), conv, groups=self.channels)).T
        q, k, v = qkv.tensor_split([keys, 2 * keys], dim=1)
        q, k = (y.view(count, layer.key_heads, -1) for y in (q, k))
        q, k = (y / (y.square().sum(2, keepdim=True) + 1e-6).sqrt() for y in (q, k))
        q, k = (y.repeat_interleave(heads // layer.key_heads, dim=1) for y in (q, k))
        decays = (-layer.a_log.exp() * F.softplus(a + layer.dt_bias)).exp()
        state, reads = x.new_zeros(heads, layer.key_size, layer.value_size), []
        for t in range(count):
            state = state * decays[t, :, None, None]
            missing = v[t].view(heads, -1) - torch.einsum("hkv,hk->hv", state, k[t])
            state = state + torch.einsum("h,hk,hv->hkv", b[t].sigmoid(), k[t], missing)
            reads.append(torch.einsum("hkv,hk->hv", state, q[t]) / layer.key_size**0.5)
        normed = F.rms_norm(torch.stack(reads), (layer.value_size,), eps=layer.eps) * layer.gain
        return normed.flatten(1) * F.silu(z)

    def worst_error(self, ops, steps, padding=0):
        """`steps` gives each slot's number of tokens in each step."""
        done, outputs = [0] * SLOTS, [[] for _ in range(SLOTS)]
        for counts in steps:
            chunks = list(zip(done, counts, strict=False))
            for slot, out in enumerate(self.run(ops, chunks, padding)):
                outputs[slot].append(out)
                done[slot] += len(out)
        errors = [
            relative_error(part, expected)
            for slot, parts in enumerate(outputs)
            if parts
            for part, expected in zip(
                parts, self.expected(slot, done[slot]).split(list(map(len, parts))), strict=True
            )
        ]
        return torch.tensor(errors).max().item()

    def changed_words(self, slot):
        return self.pool[:, self.tables[slot]].transpose(0, 1).flatten().isfinite().nonzero()[:, 0]


def random(*shape):
    return torch.randn(*shape, device=DEVICE)


# Chunks shorter than the convolution, one of a single token among prompts, and ragged tiles.
STEPS = [(1, 2, 67), (1, 1, 2), (1, 19, 1), (1, 1, 1)]


@pytest.mark.parametrize("sizes", [{}, {"size": 12, "value_size": 20, "key_heads": 2, "heads": 6}])
def test_the_twin_follows_the_recurrence(sizes):
    case = Case(torch.float32, **sizes)
    assert case.worst_error(twin, [*STEPS, (1, 1, 600, 3), (1, 1, 1, 1)], padding=20) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
def test_the_kernels_follow_the_recurrence(dtype):
    # In float32, the pages end in the middle of the state's rows.
    case = Case(dtype, page_words=40 if dtype == torch.float32 else 64)
    assert case.worst_error(fused, STEPS, padding=3) < TOLERANCE[dtype]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", KERNEL_DTYPES if GPU else [torch.float16], ids=str)
def test_the_kernels_with_published_heads_and_more_chunks_than_their_grid(dtype):
    heads = {"key_heads": 16, "heads": 48} if GPU else {"heads": 1}
    case = Case(dtype, size=128, page_words=8192, **heads)
    steps = [(2, 3, 2, 5, 2, 333 if GPU else 4), (1,) * 6]
    assert case.worst_error(fused, steps) < TOLERANCE[dtype]


@pytest.mark.parametrize("ops", [twin, fused], ids=["twin", "kernels"])
def test_only_the_layers_own_words_of_real_requests_are_written(ops):
    case = Case(torch.float16, page_words=48)
    case.tables[[0, 2]] = 0  # These two are made up, so they have the scratch block alone.
    case.run(ops, [(0, 1), (0, 1), (0, 5), (0, 5)], padding=2)
    assert case.changed_words(3).tolist() == list(range(case.words, 2 * case.words))
    written = len(case.changed_words(1)) + case.words
    assert case.pool[:, 0].isnan().all() and case.pool.isfinite().sum() == written


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
def test_the_gates(dtype):
    values, wide = random(3, 2100).to(dtype), random(3, 2200).to(dtype)
    got = fused.sigmoid_gate(values.clone(), wide[:, 100:])
    assert relative_error(got, twin.sigmoid_gate(values, wide[:, 100:])) < TOLERANCE[dtype]
    gate = wide, Norm(random(2200).to(dtype), 1e-6), random(1, 2200).to(dtype) / 40
    got = fused.gate_rows(values.clone(), *gate)
    assert relative_error(got, twin.gate_rows(values, *gate)) < TOLERANCE[dtype]
