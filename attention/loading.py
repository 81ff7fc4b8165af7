"""Importing a backend, and checking it on the real device before it serves."""

import pkgutil

import numpy as np
import torch
from torch import Tensor

from attention.choice import BACKENDS
from attention.interface import AttentionBackend, AttentionBatch, AttentionSetup
from contracts.errors import StartupError

_TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 3e-2}


def load_backend(name: str, setup: AttentionSetup) -> AttentionBackend:
    try:
        backend = pkgutil.resolve_name(BACKENDS[name].path if name in BACKENDS else name)
    except (ImportError, AttributeError, ValueError) as error:
        raise StartupError(f"Can't import the attention backend {name}: {error}.") from None
    if not (isinstance(backend, type) and issubclass(backend, AttentionBackend)):
        raise StartupError(f"{name} is not a subclass of attention.interface.AttentionBackend.")
    return backend(setup)


def check_backend(name: str, backend: AttentionBackend, table_width: int, window: int) -> None:
    """Compare a small decode and prefill with plain float32 arithmetic."""
    setup = backend.setup
    length = min(40, table_width * setup.block_size)
    count = min(length, setup.max_tokens, 9)
    for pieces in ([(length - 1, 1)], [(length - count, count)]):
        error = attention_error(backend, pieces, table_width, window)
        if not error < _TOLERANCE[setup.dtype]:
            raise StartupError(
                f"The attention backend {name} computes wrong results on this device "
                f"(relative error {error:.2g}). Choose another with attention_backend."
            )


def attention_error(
    backend: AttentionBackend,
    pieces: list[tuple[int, int]],  # (start, count), decodes first
    table_width: int,
    window: int = 0,
    shared_blocks: int = 0,
) -> float:
    """The largest relative error of a piece, on scattered blocks with NaN in unused places."""
    setup = backend.setup
    size, device = setup.block_size, setup.device
    starts, counts = np.array(pieces).T
    needs = -(-(starts + counts) // size)
    order = np.random.default_rng(0).permutation(needs.sum()) + 1
    tables = np.zeros((len(pieces), table_width), np.int32)
    for table, blocks in zip(tables, np.split(order, needs.cumsum()[:-1]), strict=True):
        table[: len(blocks)] = blocks
    tables[:, :shared_blocks] = tables[0, :shared_blocks]

    generator = torch.Generator(device).manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(*shape, setup.head_size, generator=generator, device=device).to(
            setup.dtype
        )

    pool = random(2, len(order) + 1, size, setup.kv_heads)
    flat = pool.flatten(1, 2)
    places = [
        torch.tensor((table[:, None] * size + np.arange(size)).ravel()[:length], device=device)
        for table, length in zip(tables, starts + counts, strict=True)
    ]
    unused = torch.ones(flat.shape[1], dtype=torch.bool, device=device)
    unused[torch.cat(places)] = False
    flat[:, unused] = torch.nan
    # Strided as in the model, where Q is the first part of a fused projection.
    queries = random(counts.sum(), setup.heads + 2 * setup.kv_heads)[:, : setup.heads]

    decodes = int((counts == 1).cumprod().sum())
    slots, on_device = np.arange(len(pieces)), torch.tensor(tables, device=device)
    backend.prepare(AttentionBatch(slots, starts, counts, decodes, len(queries), tables, on_device))
    out = backend.attend(queries, pool[0], pool[1], window)
    errors = []
    sizes = counts.tolist()
    for q, got, own in zip(queries.split(sizes), out.split(sizes), places, strict=True):
        expected = _dense_attention(q.float(), flat[0, own].float(), flat[1, own].float(), window)
        errors.append((got - expected).norm() / expected.norm())
    return torch.stack(errors).max().item()


def _dense_attention(q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    positions = torch.arange(len(k), device=q.device)
    behind = positions[-len(q) :, None] - positions
    hidden = (behind < 0) | (behind >= (window or len(k)))
    scores = torch.einsum("qhd,khd->hqk", q, k) * q.shape[2] ** -0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), v)
