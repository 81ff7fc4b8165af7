"""Adding a part's output to the residual stream."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

    from modeling.layers.norm import LoadedNorm
    from modeling.parallel.collectives import Collectives


class Branch(NamedTuple):
    """A part's output, not yet computed, so that its last product can do the addition too."""

    # Computes this rank's share of the output. Given a tensor, it adds the share to it in place.
    compute: Callable[[Tensor | None], Tensor]
    collectives: Collectives
    rows: Tensor | None = None  # the rows of the stream that the output is for, if not all


def residual(x: Tensor, branch: Branch, scale: float = 1.0) -> Tensor:
    """`x + scale * branch`. It is done in place, unless the branch leaves rows out."""
    x = _kept_rows(x, branch)
    if len(x) == 0:
        return x
    if branch.collectives.tp_size == 1 and scale == 1:
        return branch.compute(x)
    return x.add_(_output(branch), alpha=scale)


def normed_residual(
    x: Tensor, branch: Branch, norm: LoadedNorm, scalar: Tensor | None = None
) -> Tensor:
    """`(x + norm(branch)) * scalar`, in place like `residual`."""
    x = _kept_rows(x, branch)
    return norm.add_onto(x, [(_output(branch), None)], scalar) if len(x) else x


def normed_residual_of_sum(
    x: Tensor, terms: Sequence[tuple[Branch, LoadedNorm]], norm: LoadedNorm, scalar: Tensor | None
) -> Tensor:
    """The same for a sum of branches that keep all rows, each after a norm of its own."""
    if len(x) == 0:
        return x
    return norm.add_onto(x, [own_norm(_output(branch)) for branch, own_norm in terms], scalar)


def _kept_rows(x: Tensor, branch: Branch) -> Tensor:
    return x if branch.rows is None else x.index_select(0, branch.rows)


def _output(branch: Branch) -> Tensor:
    return branch.collectives.sum(branch.compute(None))
