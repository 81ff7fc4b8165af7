"""Filling a rank's share of a drafter's weights."""

from torch import Tensor

from contracts.errors import StartupError
from contracts.shard import Shard
from modeling.checkpoint.dummy import fill_randomly
from modeling.checkpoint.files import weights_folder
from modeling.checkpoint.fill_weights import (
    check_weights,
    checkpoint_warnings,
    load_kv_scales,
    load_weights,
)
from modeling.checkpoint.reader import Checkpoint
from modeling.checkpoint.tied_head import EMBEDDING
from modeling.drafters.spec import DrafterSpec, own_tensors
from modeling.parallel.sharding import whole_model
from modeling.weight_table import weight_table


def open_drafter(model: DrafterSpec) -> Checkpoint | None:
    """Its checkpoint, with every tensor checked. None for dummy weights."""
    if model.source.load_format == "dummy":
        return None
    checkpoint = Checkpoint(weights_folder(model.source, model.commit), model.plain_name)
    # A tensor that is left out would only show as drafts that are seldom accepted.
    if problems := checkpoint_warnings(checkpoint, model):
        raise StartupError(f"The drafter in {model.source.model} is refused. {problems[0]}")
    table = weight_table(model, whole_model(model))
    if _borrows_embedding(model, checkpoint):
        del table["embedding"]
    check_weights(checkpoint, table, model.head.tied)
    if model.joint:
        model.joint.check_others(checkpoint)
    return checkpoint


def load_drafter(
    checkpoint: Checkpoint | None,
    model: DrafterSpec,
    shard: Shard,
    with_targets: dict[str, Tensor],
    fp8_kv: bool,
) -> None:
    """`with_targets` has the target's tensors too, which must have been filled."""
    table, tensors = weight_table(model, shard), own_tensors(with_targets)
    if checkpoint is None:
        fill_randomly(table, tensors)
    else:
        if _borrows_embedding(model, checkpoint):
            del table["embedding"]
            tensors["embedding"].copy_(with_targets["embedding"])
        load_weights(checkpoint, table, tensors, model.head.tied)
    if model.joint:
        model.joint.fill_others(checkpoint, tensors)
    if fp8_kv:
        load_kv_scales(checkpoint, model, shard, tensors)


def _borrows_embedding(model: DrafterSpec, checkpoint: Checkpoint) -> bool:
    return model.may_borrow_embedding and EMBEDDING not in checkpoint
