"""All the tensors that a rank holds, gathered from its parts."""

from dataclasses import replace

from contracts.errors import StartupError
from contracts.hardware import TensorShape
from contracts.shard import Shard
from contracts.weight_schemes import Quantization, Scheme
from modeling.checkpoint.slices import Weight, WeightTable
from modeling.checkpoint.wrappers import spellings
from modeling.spec import ModelSpec


def weight_table(model: ModelSpec, shard: Shard) -> WeightTable:
    table: WeightTable = {}
    for part in model.parts_of(shard):
        table |= part.weights(shard)
    return _joined(with_schemes(table, model.quantization))


def with_schemes(table: WeightTable, quantization: Quantization | None) -> WeightTable:
    if quantization is None:
        return table
    return {name: _with_scheme(quantization, weight) for name, weight in table.items()}


def _joined(table: WeightTable) -> WeightTable:
    """With each weight that follows another made part of it, where both are plain floats."""
    for name, weight in list(table.items()):
        if (first := weight.follows) and not (table[first].scheme or weight.stored_scheme):
            table[first] = replace(table[first], slices=table[first].slices + weight.slices)
            del table[name]
    return table


def weight_shapes(
    model: ModelSpec, shard: Shard, dtype: str, fp8_kv: bool
) -> dict[str, TensorShape]:
    shapes = {
        name + ending: shape
        for name, weight in weight_table(model, shard).items()
        for ending, shape in weight.tensors(dtype).items()
    }
    if fp8_kv:
        for layer in model.layers_of(shard):
            if layer.mixer.token_shapes(shard):
                kv_heads = len(layer.mixer.kv_heads(shard))
                shapes[f"{layer.mixer.module}.kv_scales"] = TensorShape((2, kv_heads), "float32")
    return shapes


def _with_scheme(quantization: Quantization, weight: Weight) -> Weight:
    scheme = _scheme(quantization, weight)
    if weight.quantizable:
        return replace(weight, scheme=scheme)
    return replace(weight, stored_scheme=scheme)


def _scheme(quantization: Quantization, weight: Weight) -> Scheme | None:
    first = weight.slices[0]
    if len(first.whole) < 2:
        return None
    if first.stack and quantization.method not in ("fp8", "mxfp4"):
        return None  # Other quantizers only replace linear layers, which stacked experts aren't.
    # One expert stands for all. If another is stored otherwise, its tensors will fail to load.
    modules = [each.of_expert(0).module for each in weight.slices]
    scheme, *others = (quantization.scheme_of(*spellings(module)) for module in modules)
    if any(other != scheme for other in others):
        names = ", ".join(modules)
        raise StartupError(f"{names} are computed as one, but config.json quantizes them unalike.")
    return scheme
