"""How a rank's tensor is made of slices of a checkpoint's, and its form in memory."""

import math
from collections.abc import Container
from dataclasses import dataclass, replace

from contracts.arithmetic import ceil_div
from contracts.hardware import TensorShape
from contracts.shard import Shard
from contracts.weight_schemes import BLOCK_INPUTS, Scheme

_SCALE_ENDINGS = ("scales", "weight_scale", "weight_scale_inv")


@dataclass(frozen=True, slots=True)
class Slice:
    """A rank's part of one checkpoint tensor: `span`, along `axis` of a tensor of shape `whole`."""

    name: str
    whole: tuple[int, ...]
    span: range
    axis: int = 0
    # A stacked tensor holds `stack` experts' matrices of shape `whole`, and this is `expert`'s.
    stack: int = 0
    expert: int = 0
    transposed: bool = False  # The file has each of those matrices with its two axes swapped.
    tap: int | None = None  # For a convolution, the one index of the last axis that is taken.

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def spans(self) -> list[range]:
        spans = [self.span if n == self.axis else range(size) for n, size in enumerate(self.whole)]
        return spans if self.tap is None else [*spans[:-1], range(self.tap, self.tap + 1)]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.spans))

    def of_expert(self, expert: int) -> "Slice":
        return replace(self, name=self.name.format(expert), expert=expert)


@dataclass(frozen=True, slots=True)
class Weight:
    """One tensor of a rank: its slices, joined along their first axis."""

    slices: list[Slice]
    other_slices: list[Slice] | None = None  # the same values in another layout of checkpoint
    experts: range | None = None  # If set, the slices are repeated for each of these in turn.
    dtype: str | None = None  # if it isn't the engine's
    offset: float = 0.0  # It is added to the values as they load.
    factor: float = 1.0  # It multiplies them, after that.
    quantizable: bool = True
    adaptable: bool = False  # Whatever uses it applies LoRA, as `TorchOps.project` does.
    # The name of a matrix with the same inputs. If neither is quantized, this one's rows are added
    # to that one's, which saves a product.
    follows: str | None = None
    scheme: Scheme | None = None  # how it is quantized, once the checkpoint's config has said
    # For one that isn't quantizable: how the checkpoint may have quantized it all the same.
    stored_scheme: Scheme | None = None

    @property
    def matrices(self) -> list[list[Slice]]:
        """Each expert's slices. A weight without experts has one such list."""
        if self.experts is None:
            return [self.slices]
        return [[each.of_expert(expert) for each in self.slices] for expert in self.experts]

    def as_stored(self, names: Container[str]) -> "Weight":
        """In the layout of a checkpoint that has these tensors."""
        if self.other_slices and self.other_slices[0].name in names:
            return replace(self, slices=self.other_slices)
        return self

    def must_be_unpacked(self, names: Container[str]) -> bool:
        """Whether a checkpoint with these tensors has quantized a weight that isn't quantizable."""
        scales = (f"{self.slices[0].module}.{end}" for end in _SCALE_ENDINGS)
        return self.stored_scheme is not None and any(name in names for name in scales)

    @property
    def shape(self) -> tuple[int, ...]:
        rows = sum(each.shape[0] for each in self.slices)
        return rows * (1 if self.experts is None else len(self.experts)), *self.slices[0].shape[1:]

    @property
    def columns(self) -> tuple[int, range]:
        """A matrix's inputs in the checkpoint, and this rank's."""
        return self.slices[0].whole[1], self.slices[0].spans[1]

    @property
    def padded_inputs(self) -> int:
        return ceil_div(self.shape[1], BLOCK_INPUTS) * BLOCK_INPUTS

    @property
    def group(self) -> int:
        """In memory. It is smaller than the checkpoint's where a split falls inside a group."""
        stored = self.scheme and self.scheme.group
        return math.gcd(stored, self.columns[1].start) if stored else self.padded_inputs

    def tensors(self, dtype: str) -> dict[str, TensorShape]:
        """By the endings of their names. `gpu_ops/weight_layout.py` has the layout."""
        if (scheme := self.scheme) is None:
            return {"": TensorShape(self.shape, self.dtype or dtype)}
        (outputs, inputs), padded = self.shape, self.padded_inputs
        by_group = (ceil_div(padded, self.group), outputs)
        tensors = {"": TensorShape((outputs, padded * scheme.bits // 8), "uint8")}
        if scheme.codes == "fp8":
            tensors[".factors"] = TensorShape((*by_group, 1), "float32")
        elif scheme.codes == "fp4":
            by_block = (padded // BLOCK_INPUTS, outputs, BLOCK_INPUTS // self.group)
            tensors[".factors"] = TensorShape(by_block, "uint8")
            tensors[".output_scales"] = TensorShape((outputs,), "float32")
        else:
            tensors[".factors"] = TensorShape((*by_group, 2), dtype)
        if scheme.act_order:
            shape = (inputs,) if self.experts is None else (len(self.experts), inputs)
            tensors[".order"] = TensorShape(shape, "int32")
        return tensors


WeightTable = dict[str, Weight]


def whole_tensor(name: str, size: int, dtype: str | None = None, offset: float = 0.0) -> Weight:
    """A vector that every rank holds all of."""
    return Weight([Slice(name, (size,), range(size))], dtype=dtype, offset=offset)


def whole_matrix(name: str, outputs: int, inputs: int) -> Weight:
    """The same for a matrix, which is kept in floats."""
    return Weight([Slice(name, (outputs, inputs), range(outputs))], quantizable=False)


def column_parallel(
    name: str, sources: list[tuple[str, int, range]], inputs: int, bias: bool
) -> WeightTable:
    """One matrix for several projections of one input, whose outputs the ranks split.

    Each source is a module of the checkpoint, its number of outputs, and this rank's.
    """
    slices = [Slice(f"{module}.weight", (outputs, inputs), own) for module, outputs, own in sources]
    table = {name: Weight(slices, adaptable=True)}
    if bias:
        biases = [Slice(f"{module}.bias", (outputs,), own) for module, outputs, own in sources]
        table[f"{name}.bias"] = Weight(biases)
    return table


def row_parallel(
    module: str, outputs: int, inputs: int, own: range, bias: bool, shard: Shard
) -> WeightTable:
    """A projection whose inputs the ranks split. Their results are summed, so one adds the bias."""
    columns = Slice(f"{module}.weight", (outputs, inputs), own, axis=1)
    table = {module: Weight([columns], adaptable=True)}
    if bias and shard.tp_rank == 0:
        table[f"{module}.bias"] = whole_tensor(f"{module}.bias", outputs)
    return table
