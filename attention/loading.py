"""Importing a backend, and checking it on the real device before it serves."""

import logging
import pkgutil
import traceback

import numpy as np
import torch
from torch import Tensor

from attention.choice import BACKENDS, known_refusal
from attention.description import AttentionDescription
from attention.interface import AttentionBackend, AttentionBatch, AttentionSetup
from contracts.arithmetic import ceil_div
from contracts.errors import StartupError

_TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 3e-2}


def first_working(names: list[str], setup: AttentionSetup) -> tuple[str, AttentionBackend]:
    """The first backend that imports, compiles and gives the right numbers on this device."""
    problems = []
    for name in names:
        try:
            backend = load_backend(name, setup)
            _check(backend)
        except Exception as error:  # whatever a library may raise
            reason = traceback.format_exception_only(error)[0].strip().partition("\n")[0]
            problems.append(f"The attention backend {name} doesn't work here: {reason[:300]}.")
        else:
            for problem in problems:
                logging.getLogger("stillup").warning(f"{problem} Using {name}.")
            return name, backend
    raise StartupError(f"{' '.join(problems)} Leave attention_backend unset, or use torch.")


def layer_refusal(name: str, layer: AttentionDescription) -> str | None:
    """Why a backend can't serve this kind of layer. A plug-in is imported, and asked."""
    if name in BACKENDS:
        return known_refusal(name, layer)
    try:
        return _backend_class(name).refusal(layer)
    except Exception:  # `first_working` meets an import's error again, and reports it.
        return None


def load_backend(name: str, setup: AttentionSetup) -> AttentionBackend:
    return _backend_class(name)(setup)


def _backend_class(name: str) -> type[AttentionBackend]:
    backend = pkgutil.resolve_name(BACKENDS[name].path if name in BACKENDS else name)
    if not (isinstance(backend, type) and issubclass(backend, AttentionBackend)):
        raise TypeError("it is not a subclass of attention.interface.AttentionBackend")
    return backend


def _check(backend: AttentionBackend) -> None:
    """Compare a small decode and prefill with plain float32 arithmetic."""
    setup = backend.setup
    length = min(40, setup.table_width * setup.block_size)
    count = min(length, setup.max_tokens, 9)
    for window in setup.windows:
        for chunks in ([(length - 1, 1)], [(length - count, count)]):
            if not (error := attention_error(backend, chunks, window)) < _TOLERANCE[setup.dtype]:
                raise ArithmeticError(f"its results are wrong (relative error {error:.2g})")


def attention_error(
    backend: AttentionBackend,
    pieces: list[tuple[int, int]],  # (start, count) of each chunk, decodes first
    window: int = 0,
    shared_blocks: int = 0,
    padding: int = 0,  # rows, as for a CUDA graph
) -> float:
    """The largest relative error of a chunk, on scattered blocks with NaN in unused entries."""
    setup = backend.setup
    size, device = setup.block_size, setup.device
    starts, counts = np.array(pieces).T
    needs = ceil_div(starts + counts, size)
    order = np.random.default_rng(0).permutation(needs.sum()) + 1
    tables = np.zeros((len(pieces), setup.table_width), np.int32)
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
    slot_mappings = [
        torch.tensor((table[:, None] * size + np.arange(size)).ravel()[:length], device=device)
        for table, length in zip(tables, starts + counts, strict=True)
    ]
    unused = torch.ones(flat.shape[1], dtype=torch.bool, device=device)
    unused[torch.cat(slot_mappings)] = False
    flat[:, unused] = torch.nan
    pool = pool.to(setup.kv_dtype)
    flat = pool.float().flatten(1, 2)

    if window:  # The pages behind it are freed, and read as the scratch block, which is zeros.
        pool[:, 0].view(torch.uint8).zero_()
        for table, start in zip(tables, starts, strict=True):
            table[: max(0, start + 1 - window) // size] = 0
    rows = counts.sum() + padding
    decodes = int((counts == 1).cumprod().sum())
    slots, on_device = np.arange(len(pieces)), torch.tensor(tables, device=device)
    backend.prepare(
        AttentionBatch(slots, starts, counts, decodes, int(rows), tables, on_device, padding > 0)
    )
    # As in a step, a kernel writes the queries between the upload of the batch and the attention,
    # which may start early and read the batch. They are strided, as part of a fused projection.
    queries = random(rows, setup.heads + 2 * setup.kv_heads)[:, : setup.heads]
    keys, values = _as_the_layer_has_them(pool, setup)
    if setup.sinks:  # Some of them outweigh a short request's keys, and some are lost in them.
        sinks = torch.linspace(5, -2, setup.heads, device=device)
        out = backend.attend_with_sinks(queries, keys, values, window, sinks)
    else:
        sinks, out = None, backend.attend(queries, keys, values, window)
    errors = []
    for first, count, own in zip(counts.cumsum() - counts, counts, slot_mappings, strict=True):
        some = slice(first, first + count)
        k = flat[0, own]
        v = k[..., : setup.value_size] if setup.latent_values else flat[1, own]
        expected = _dense_attention(queries[some].float(), k, v, window, sinks)
        errors.append((out[some] - expected).norm() / expected.norm())
    return torch.stack(errors).max().item()


def _as_the_layer_has_them(pool: Tensor, setup: AttentionSetup) -> tuple[Tensor, Tensor]:
    if setup.strided:  # The gaps are all ones, which is NaN in every type.
        in_bytes = pool.view(torch.uint8)
        with_gaps = torch.cat([in_bytes, torch.full_like(in_bytes, 255)], dim=3)
        pool = with_gaps.view(pool.dtype)[:, :, :, : setup.kv_heads]
    return pool[0], pool[0, ..., : setup.value_size] if setup.latent_values else pool[1]


def _dense_attention(
    q: Tensor, k: Tensor, v: Tensor, window: int, sinks: Tensor | None = None
) -> Tensor:
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    positions = torch.arange(len(k), device=q.device)
    behind = positions[-len(q) :, None] - positions
    hidden = (behind < 0) | (behind >= (window or len(k)))
    scores = torch.einsum("qhd,khd->hqk", q, k) * q.shape[2] ** -0.5
    scores = scores.masked_fill(hidden, -torch.inf)
    log_sums = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        log_sums = log_sums.logaddexp(sinks[:, None, None])
    return torch.einsum("hqk,khd->qhd", (scores - log_sums).exp(), v)
