"""Filling a rank's weights from its own slices of a checkpoint."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor

from contracts.shard import Shard
from modeling.checkpoint.audit import audit_tensors
from modeling.checkpoint.quantized.formats import StoredLinear
from modeling.checkpoint.quantized.repacking import repack
from modeling.checkpoint.reader import Checkpoint
from modeling.checkpoint.slices import Slice, Weight, WeightTable
from modeling.checkpoint.tied_head import EMBEDDING, HEAD
from modeling.parallel.sharding import whole_model
from modeling.spec import ModelSpec
from modeling.weight_table import weight_table

_READERS = 4
_KV_SCALES = ("{0}_scale", "{0}_proj.{0}_scale", "{0}_proj.output_scale", "kv_scale")

Tensors = dict[str, Tensor]


def checkpoint_warnings(checkpoint: Checkpoint, model: ModelSpec) -> list[str]:
    """Where the whole checkpoint and its config disagree."""
    names = {name for name in checkpoint.names if not name.startswith(model.skipped_tensors)}
    if model.tower:
        names |= {name for name in checkpoint.names if name.startswith(model.tower.prefixes)}
    if model.head.tied:
        names.discard(HEAD)
    audit = audit_tensors(weight_table(model, whole_model(model)), names)
    # Older GPTQ exports give every layer a bias of zeros, which changes nothing.
    with checkpoint.keeping_files_open() as reader:
        unused = [n for n in audit.unused if not n.endswith(".bias") or reader.read(n, None).any()]
    return replace(audit, unused=unused).warnings()


def check_weights(checkpoint: Checkpoint, table: WeightTable, tied_embeddings: bool) -> None:
    """Refuse a tensor that is missing, or has the wrong shape or type, as loading would.

    Only one row or column of each is read, so it takes moments.
    """
    for weight in table.values():
        weight = weight.as_stored(checkpoint)
        scheme = weight.stored_scheme if weight.must_be_unpacked(checkpoint) else weight.scheme
        with checkpoint.keeping_files_open() as reader:
            for part in chain.from_iterable(weight.matrices):
                first = replace(part, span=part.span[:1])
                if scheme and (not part.stack or scheme.storage == "mxfp4"):
                    (outputs, inputs), cpu = part.whole, torch.device("cpu")
                    stacked = part if part.stack else None
                    linear = StoredLinear(
                        reader, part.module, outputs, inputs, scheme, cpu, stacked
                    )
                    linear.unpack(range(1), range(inputs))
                elif part.name == EMBEDDING and tied_embeddings:
                    _read_tied(reader, first)
                else:
                    reader.read_slice(first)


def load_weights(
    checkpoint: Checkpoint, table: WeightTable, tensors: Tensors, tied_embeddings: bool
) -> None:
    def load(name: str, weight: Weight) -> None:
        weight = weight.as_stored(checkpoint)
        with checkpoint.keeping_files_open() as reader:
            if weight.scheme:
                repack(reader, name, weight, tensors)
            elif weight.must_be_unpacked(checkpoint):
                tensors[name].copy_(
                    torch.cat([_unpacked(reader, weight, s) for s in weight.slices])
                )
            else:
                _copy(reader, weight, tensors[name], tied_embeddings)

    with ThreadPoolExecutor(_READERS) as readers:
        list(readers.map(load, table, table.values()))


def load_kv_scales(
    checkpoint: Checkpoint | None, model: ModelSpec, shard: Shard, tensors: Tensors
) -> None:
    """For an FP8 pool: the checkpoint's scales for K and V, or else 1."""
    for layer in model.layers_of(shard):
        if not layer.mixer.token_shapes(shard):
            continue
        module, kv_heads = layer.mixer.module, list(layer.mixer.kv_heads(shard))
        for kind, target in zip("kv", tensors[f"{module}.kv_scales"], strict=True):
            target.fill_(1)
            names = (f"{module}.{alias.format(kind)}" for alias in _KV_SCALES)
            if checkpoint and (name := next(filter(checkpoint.__contains__, names), None)):
                scales = checkpoint.read(name, None).flatten()
                if not (scales.isfinite() & (scales > 0)).all():
                    raise checkpoint.error(name, "is not a positive scale")
                target.copy_(scales[kv_heads] if len(scales) > 1 else scales)
                if kind == "k":
                    target.mul_(layer.mixer.key_gain)


def _copy(checkpoint: Checkpoint, weight: Weight, target: Tensor, tied_embeddings: bool) -> None:
    slices = list(chain.from_iterable(weight.matrices))
    for part, rows in zip(slices, target.split([part.shape[0] for part in slices]), strict=True):
        if part.name.endswith(".bias") and part.name not in checkpoint:
            rows.zero_()
        elif part.name == EMBEDDING and tied_embeddings:
            rows.copy_(_read_tied(checkpoint, part))
        elif weight.offset or weight.factor != 1:
            rows.copy_((checkpoint.read_slice(part).float() + weight.offset) * weight.factor)
        else:
            rows.copy_(checkpoint.read_slice(part))


def _unpacked(checkpoint: Checkpoint, weight: Weight, part: Slice) -> Tensor:
    """Some quantizers take a router for any other linear layer, but the kernels need its floats."""
    scheme, cpu = weight.stored_scheme, torch.device("cpu")
    assert scheme
    (outputs, inputs), rows = part.whole, part.span
    whole = StoredLinear(checkpoint, part.module, outputs, inputs, scheme, cpu).to_floats()
    return whole[rows.start : rows.stop]


def _read_tied(checkpoint: Checkpoint, part: Slice) -> Tensor:
    """A matrix that is both the embedding and the head may be saved under either name, or both."""
    names = [name for name in (EMBEDDING, HEAD) if name in checkpoint] or [EMBEDDING]
    matrix, *copies = (checkpoint.read_slice(replace(part, name=name)) for name in names)
    if copies and not torch.equal(matrix, copies[0]):
        # Memory was planned for one matrix, on a node that didn't have these files to look at.
        raise checkpoint.error(
            HEAD,
            "differs from the embedding, which config.json ties it to. "
            """Add --hf-overrides '{"tie_word_embeddings": false}'""",
        )
    return matrix
