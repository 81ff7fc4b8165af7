"""A mixture of experts: a router sends each token to a few of many gated MLPs.

Tensor-parallel ranks each take some columns of every expert, or, with expert parallelism, some
whole experts. Either way a rank computes a partial sum, and the layer's one all-reduce adds them.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from contracts.router_config import Activation, Routing
from contracts.shard import Shard
from modeling.checkpoint.slices import Slice, Weight, WeightTable, whole_tensor
from modeling.layers.interface import FeedForward, LoadedFeedForward, Normed
from modeling.layers.mlp import GatedMlp
from modeling.layers.residual import Branch
from modeling.parallel.splits import split_expert_columns, split_experts

if TYPE_CHECKING:
    from torch import Tensor

    from modeling.layers.rank_weights import RankWeights


class SeparateExperts(NamedTuple):
    """The tensors' names in a checkpoint with three for each expert, whose number replaces {}."""

    router: str
    gate: str
    up: str
    down: str


class StackedExperts(NamedTuple):
    """The tensors' names in a checkpoint that stacks the experts along a first axis."""

    router: str
    gate_up: str  # [experts, 2 * intermediate size, hidden size], with the gate first
    down: str  # [experts, hidden size, intermediate size]


class InterleavedExperts(NamedTuple):
    """gpt-oss's names. Gates are the even outputs and ups the odd, and `NAME_bias` is a bias."""

    router: str
    gate_up: str  # [experts, hidden size, 2 * intermediate size]
    down: str  # [experts, intermediate size, hidden size]


Layout = SeparateExperts | StackedExperts | InterleavedExperts

# Most families are published in the first layout. transformers can also save them in the second.
SEPARATE = SeparateExperts(
    "mlp.gate.weight",
    "mlp.experts.{}.gate_proj.weight",
    "mlp.experts.{}.up_proj.weight",
    "mlp.experts.{}.down_proj.weight",
)
STACKED = StackedExperts("mlp.gate.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj")


@dataclass(frozen=True)
class MixtureOfExperts(FeedForward):
    layer: str  # The layouts' names are relative to this, such as model.layers.0.
    hidden_size: int
    intermediate_size: int  # of one expert
    routing: Routing
    layout: Layout = SEPARATE
    # It is read instead if the checkpoint has its tensors. Interleaved experts have no other.
    other_layout: StackedExperts = STACKED
    router_bias: str | None = None  # the name of a tensor that shifts the choice of experts
    shared_expert: GatedMlp | None = None  # Every token passes through it too.
    # The name of a one-row matrix. The sigmoid of its product scales the shared expert's output.
    shared_gate: str | None = None
    activation: Activation = "silu"
    logit_bias: str | None = None  # the name of a tensor that is added to the router's logits
    expert_scales: str | None = None  # the name of a tensor that multiplies each expert's weight
    # The name of a gain. With it, the router has a norm of its own in place of the experts' norm,
    # whose result it also divides by the root of the hidden size.
    router_gain: str | None = None

    @property
    def first_weight(self) -> str:
        return self.shared_expert.first_weight if self.shared_expert else f"{self.layer}.router"

    def experts(self, shard: Shard) -> range:
        if shard.expert_parallel:
            return split_experts(self.routing.experts, shard.tp_size)[shard.tp_rank]
        return range(self.routing.experts)

    def columns(self, shard: Shard) -> range:
        if shard.expert_parallel:
            return range(self.intermediate_size)
        return split_expert_columns(self.intermediate_size, shard.tp_size)[shard.tp_rank]

    def weights(self, shard: Shard) -> WeightTable:
        layer, held = self.layer, self.experts(shard)
        router, gate_up, down = self._slices(self.layout, shard)
        other = self.layout if isinstance(self.layout, InterleavedExperts) else self.other_layout
        other_router, other_gate_up, other_down = self._slices(other, shard)
        table = {
            f"{layer}.router": Weight(router, other_slices=other_router, quantizable=False),
            f"{layer}.experts.gate_up": Weight(gate_up, other_slices=other_gate_up, experts=held),
            f"{layer}.experts.down": Weight(down, other_slices=other_down, experts=held),
        }
        table |= self._router_vectors()
        if isinstance(self.layout, InterleavedExperts):
            table |= self._biases(gate_up, down[0], shard)
        if self.shared_expert:
            table |= self.shared_expert.weights(shard)
        if self.shared_gate:
            row = Slice(f"{layer}.{self.shared_gate}", (1, self.hidden_size), range(1))
            table[f"{layer}.shared_gate"] = Weight([row], quantizable=False)
        return table

    def _router_vectors(self) -> WeightTable:
        """They are float32, since rounding them to 16 bits would choose other experts."""
        layer, count, hidden = self.layer, self.routing.experts, self.hidden_size
        by_expert = {
            "router_bias": self.router_bias,
            "logit_bias": self.logit_bias,
            "expert_scales": self.expert_scales,
        }
        table = {
            f"{layer}.{role}": whole_tensor(f"{layer}.{name}", count, dtype="float32")
            for role, name in by_expert.items()
            if name
        }
        if self.router_gain:
            gain = whole_tensor(f"{layer}.{self.router_gain}", hidden, dtype="float32")
            table[f"{layer}.router_gain"] = replace(gain, factor=hidden**-0.5)
        return table

    def _biases(self, gate_up: list[Slice], down: Slice, shard: Shard) -> WeightTable:
        def bias_of(matrix: Slice) -> Slice:
            outputs = matrix.spans[0]
            return Slice(f"{matrix.name}_bias", matrix.whole[:1], outputs, stack=matrix.stack)

        name, held = f"{self.layer}.experts", self.experts(shard)
        table = {f"{name}.gate_up.bias": Weight(list(map(bias_of, gate_up)), experts=held)}
        # Ranks that share an expert sum their results, so one adds the bias. The last is the one
        # that a split never leaves without columns.
        if shard.expert_parallel or shard.tp_rank == shard.tp_size - 1:
            table[f"{name}.down.bias"] = Weight([bias_of(down)], experts=held)
        return table

    def _slices(self, layout: Layout, shard: Shard) -> tuple[list[Slice], list[Slice], list[Slice]]:
        """Those of the router, of one expert's gate and up, and of one expert's down."""
        layer, count, own = self.layer, self.routing.experts, self.columns(shard)
        hidden, size = self.hidden_size, self.intermediate_size
        router = Slice(f"{layer}.{layout.router}", (count, hidden), range(count))
        if isinstance(layout, SeparateExperts):
            names = layout.gate, layout.up
            gate_up = [Slice(f"{layer}.{name}", (size, hidden), own) for name in names]
            down = Slice(f"{layer}.{layout.down}", (hidden, size), own, axis=1)
        elif isinstance(layout, InterleavedExperts):
            name, stored = f"{layer}.{layout.gate_up}", partial(Slice, stack=count, transposed=True)
            spans = (range(2 * own.start + odd, 2 * own.stop, 2) for odd in (0, 1))
            gate_up = [stored(name, (2 * size, hidden), span) for span in spans]
            down = stored(f"{layer}.{layout.down}", (hidden, size), own, axis=1)
        else:
            name, ups = f"{layer}.{layout.gate_up}", range(size + own.start, size + own.stop)
            gate_up = [Slice(name, (2 * size, hidden), span, stack=count) for span in (own, ups)]
            down = Slice(f"{layer}.{layout.down}", (hidden, size), own, axis=1, stack=count)
        return [router], gate_up, [down]

    def activation_size(self, shard: Shard) -> int:
        routed = self.routing.top_k * (len(self.columns(shard)) + self.hidden_size)
        return routed + (self.shared_expert.activation_size(shard) if self.shared_expert else 0)

    def load(self, rank: RankWeights) -> LoadedMixture:
        return LoadedMixture(self, rank)


class LoadedMixture(LoadedFeedForward):
    def __init__(self, spec: MixtureOfExperts, rank: RankWeights) -> None:
        from gpu_ops.experts import Experts, Router

        self._rank, layer = rank, spec.layer
        self._router = Router(
            spec.routing,
            rank.tensors[f"{layer}.router"],
            bias=rank.tensors.get(f"{layer}.router_bias"),
            logit_bias=rank.tensors.get(f"{layer}.logit_bias"),
            expert_scales=rank.tensors.get(f"{layer}.expert_scales"),
        )
        self._router_gain = rank.tensors.get(f"{layer}.router_gain")
        gate_up = rank.linear(f"{layer}.experts.gate_up")
        down = rank.linear(f"{layer}.experts.down")
        self._experts = Experts(gate_up, down, spec.experts(rank.shard), spec.activation)
        self._shared = spec.shared_expert.load(rank) if spec.shared_expert else None
        self._shared_gate = rank.tensors.get(f"{layer}.shared_gate")
        self.fits_graphs = rank.ops.experts_fit_graphs
        self.warm_up_rows = rank.ops.expert_warm_up_rows(self._router, self._experts)

    def __call__(self, normed: Normed) -> Branch:
        ops, shared, router = self._rank.ops, self._shared, self._router
        if self._router_gain is not None:
            router = router._replace(norm=normed.norm._replace(gain=self._router_gain))

        def compute(onto: Tensor | None) -> Tensor:
            if shared is None:
                return ops.mix_experts(normed.x, normed.norm, router, self._experts, onto)
            # `onto` may be the input itself, so the shared expert reads that first.
            activations = shared.gate_up(normed)
            if self._shared_gate is not None:
                activations = ops.gate_rows(activations, *normed, self._shared_gate)
            routed = ops.mix_experts(normed.x, normed.norm, router, self._experts, onto)
            return shared.down(activations, onto=routed)

        return Branch(compute, self._rank.collectives)
