"""One rank's tensors, in the forms that the operations take them."""

from dataclasses import dataclass, field

from torch import Tensor

from contracts.shard import Shard
from gpu_ops.lora import Lora
from gpu_ops.torch_ops import Linear, Norm, TorchOps
from gpu_ops.weight_layout import Packing
from modeling.checkpoint.slices import WeightTable
from modeling.parallel.collectives import Collectives


@dataclass(frozen=True)
class RankWeights:
    shard: Shard
    table: WeightTable
    tensors: dict[str, Tensor]
    ops: TorchOps
    collectives: Collectives
    loras: dict[str, Lora] = field(default_factory=dict)  # by the name of the matrix

    def norm(self, name: str, eps: float) -> Norm:
        return Norm(self.tensors[name], eps)

    def linear(self, name: str, next_weight: str | None = None) -> Linear:
        weight, tensors = self.table[name], self.tensors
        packing = None
        if weight.scheme:
            factors, order = tensors[f"{name}.factors"], tensors.get(f"{name}.order")
            codes, scales = weight.scheme.codes, tensors.get(f"{name}.output_scales")
            packing = Packing(codes, weight.shape[1], weight.group, factors, order, scales)
        successor = tensors[next_weight] if next_weight else None
        bias, lora = tensors.get(f"{name}.bias"), self.loras.get(name)
        return Linear(tensors[name], bias, packing, successor, lora)

    def project_split_inputs(
        self, x: Tensor, linear: Linear, widths: list[int], onto: Tensor | None
    ) -> Tensor:
        """This rank's share of a row-parallel product. `widths` are those of all ranks' `x`."""
        if not linear.is_sorted:
            return self.ops.project(x, linear, onto=onto)
        # In act order, a rank's quantization groups have inputs from every rank. Its LoRA doesn't.
        joined = self.collectives.join_columns(x, widths)
        out = self.ops.project(joined, linear._replace(lora=None), onto=onto)
        return self.ops.add_lora(out, x, lora) if (lora := linear.active_lora) else out
