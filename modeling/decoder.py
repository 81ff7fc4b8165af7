"""The forward pass of one rank's share of a model. The family's file says what a layer does."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from attention.cache_group import MixerGroup, attention_groups
from kv.layout import LayerPlace
from modeling.layers.interface import ForwardBatch, LoadedLayer
from modeling.layers.rank_weights import RankWeights
from modeling.spec import Layer, ModelSpec


class Decoder:
    def __init__(
        self,
        model: ModelSpec,
        rank: RankWeights,
        layer_places: Sequence[LayerPlace],  # of each of the rank's layers, in the KV pool
        groups: dict[int, MixerGroup],  # by cache group
    ) -> None:
        self.rank, self._forward_layer = rank, model.forward
        self._groups = attention_groups(groups)
        self._specs = model.layers_of(rank.shard)
        self._layers = [
            _load_layer(layer, rank, groups[place.group], place)
            for layer, place in zip(self._specs, layer_places, strict=True)
        ]
        # The step sizes at which some part turns to other kernels.
        self.warm_up_rows = set(rank.ops.warm_up_rows(model.quantization is not None))
        for group in groups.values():
            self.warm_up_rows.update(group.warm_up_rows)
        for layer in self._layers:
            self.warm_up_rows.update(*(part.warm_up_rows for part in layer.feed_forwards))
        # For a drafter: buffers that get the residual stream as it enters these layers, or as it
        # leaves the last, under the number of layers.
        self.taps: dict[int, Tensor] = {}
        if rank.shard.first_stage:
            self.embed = model.embedding.load(rank)
        if rank.shard.last_stage:
            self.final_norm, self._head = model.final_norm.load(rank), model.head.load(rank)

    def forward(
        self,
        hidden: Tensor,  # [tokens, hidden size], updated in place
        positions: Tensor,
        slot_mappings: dict[int, Tensor],
        pages: Tensor,
        kept_rows: Tensor | None = None,  # the only rows to return; the rest just leave their KV
    ) -> Tensor:
        distinct = {group.rope_key: group for group in self._groups.values()}
        computed = {key: group.rotations(positions) for key, group in distinct.items()}
        rotations = {number: computed[group.rope_key] for number, group in self._groups.items()}
        batch = ForwardBatch(pages, slot_mappings, rotations)
        if self.taps:
            return self._forward_tapped(hidden, batch, kept_rows)
        for layer in self._layers[:-1]:
            hidden = self._forward_layer(layer, hidden, batch)
        return self._forward_layer(self._layers[-1], hidden, batch._replace(kept_rows=kept_rows))

    def _forward_tapped(
        self, hidden: Tensor, batch: ForwardBatch, kept_rows: Tensor | None
    ) -> Tensor:
        end = len(self._layers)
        for index, layer in enumerate(self._layers):
            if index in self.taps:
                self.taps[index][: len(hidden)] = hidden
            if index == end - 1 and end not in self.taps:
                return self._forward_layer(layer, hidden, batch._replace(kept_rows=kept_rows))
            hidden = self._forward_layer(layer, hidden, batch)
        self.taps[end][: len(hidden)] = hidden
        return hidden if kept_rows is None else hidden[kept_rows]

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(self.final_norm(hidden))

    @property
    def fits_graphs(self) -> bool:
        return all(part.fits_graphs for layer in self._layers for part in layer.feed_forwards)

    @contextmanager
    def shortened(self) -> Iterator[None]:
        """Run only one layer of each form, and the last, which is enough to meet every kernel."""
        layers = self._layers
        forms = [(spec.mixer.cache, type(spec.feed_forward)) for spec in self._specs]
        self._layers = [*dict(zip(forms, layers, strict=True)).values(), layers[-1]]
        try:
            yield
        finally:
            self._layers = layers


def _load_layer(
    layer: Layer, rank: RankWeights, group: MixerGroup, place: LayerPlace
) -> LoadedLayer:
    return LoadedLayer(
        mixer=layer.mixer.load(rank, group, place, next_weight=layer.feed_forward.first_weight),
        feed_forward=layer.feed_forward.load(rank),
        norms={name: norm.load(rank) for name, norm in layer.norms.items()},
        beside=layer.beside.load(rank) if layer.beside else None,
        scalar=layer.scalar.load(rank) if layer.scalar else None,
    )
