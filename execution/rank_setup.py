"""What one rank is to hold and run, with the settings' defaults worked out. It needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from attention.choice import backends_for_layer, choose_backends, known_refusal
from attention.description import AttentionDescription
from contracts.arithmetic import ceil_div
from contracts.cache_kinds import CacheKind
from contracts.errors import StartupError
from contracts.hardware import Device, TensorShape
from contracts.settings import Settings
from contracts.shard import Shard
from kv.layout import LayerPlace, PoolLayout, cache_groups, pages_of_layer, place_layers
from modeling.adapters.slot_layout import SLOTS_TENSOR, AdaptedMatrix, slot_layout, slots_shape
from modeling.drafters.spec import PREFIX
from modeling.spec import Layer, ModelSpec
from modeling.weight_table import weight_shapes, weight_table

# Larger steps keep the GPU busy for longer than launching them takes, so they need no CUDA graph.
# A narrow model's layers end sooner.
GRAPH_TOKENS, NARROW_GRAPH_TOKENS = 1024, 2048
_NARROW_HIDDEN_SIZE = 3072
_KV_DTYPES = {"fp8": "float8_e4m3fn", "fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}


@dataclass(frozen=True, slots=True)
class RankSetup:
    """Everything that one rank's KV manager and workers need to know."""

    settings: Settings
    model: ModelSpec
    shard: Shard
    device: Device
    dtype: str
    # How many blocks a recurrent state takes. All ranks have the same block tables, so this is the
    # greatest of their `own_state_blocks`.
    state_blocks: int = 0

    @property
    def kv_dtype(self) -> str:
        return _KV_DTYPES.get(self.settings.kv_cache_dtype, self.dtype)

    @property
    def weight_kind(self) -> str:
        quantization = self.model.quantization
        return f"{self.dtype} and {quantization.method}" if quantization else self.dtype

    @property
    def context(self) -> int:
        return self.settings.max_model_len or self.model.context

    @property
    def step_tokens(self) -> int:
        settings = self.settings
        return min(settings.max_num_batched_tokens, settings.max_num_seqs * self.context)

    @property
    def graph_tokens(self) -> int:
        """The most tokens in a step that replays a graph."""
        is_narrow = self.model.hidden_size <= _NARROW_HIDDEN_SIZE
        return min(NARROW_GRAPH_TOKENS if is_narrow else GRAPH_TOKENS, self.step_tokens)

    @property
    def group_attention(self) -> dict[int, AttentionDescription]:
        """What each of its cache groups asks of a backend. Those of recurrences are left out."""
        groups: dict[int, AttentionDescription] = {}
        token_size = self.pool_layout.token_size
        for layer, place in zip(self.model.layers_of(self.shard), self.layer_places, strict=True):
            if own := layer.mixer.attention(self.shard):
                own = replace(own, strided=own.kv_heads * own.head_size < token_size)
                if groups.setdefault(place.group, own) != own:
                    raise StartupError(
                        f"{layer.mixer.module} has another shape of attention than earlier layers "
                        "with the same window, which Stillup can't serve."
                    )
        return groups

    @property
    def attention_kinds(self) -> list[AttentionDescription]:
        return list(dict.fromkeys(self.group_attention.values()))

    @property
    def backends(self) -> list[str]:
        """The attention backends that suit some of its layers, best first."""
        kinds, named = self.attention_kinds, self.settings.attention_backend
        if not kinds:
            return []
        if named:  # A named backend is refused only if no pipeline stage has a use for it either.
            for index, layer in enumerate(self.model.layers):
                if index not in self.shard.layers and (kind := layer.mixer.attention(self.shard)):
                    kinds.append(kind)
        return choose_backends(self.device, self.dtype, kinds, named)

    @property
    def planned_backends(self) -> dict[AttentionDescription, str]:
        """Each kind of layer's backend, if it passes its check in the worker."""
        allowed = self.backends
        return {
            kind: backends_for_layer(self.device, self.dtype, kind, allowed, known_refusal)[0]
            for kind in self.attention_kinds
        }

    @property
    def cache_groups(self) -> tuple[CacheKind, ...]:
        # All ranks have the same groups, so they all go by the first rank's share of the heads.
        page_counts = _page_counts(self.model.layers, replace(self.shard, tp_rank=0))
        return cache_groups(self.model.cache_kinds, self.state_blocks, page_counts)

    @property
    def layer_places(self) -> list[LayerPlace]:
        """Where each of its layers has its pages."""
        mixers = [layer.mixer for layer in self.model.layers_of(self.shard)]
        kinds = [mixer.cache for mixer in mixers]
        page_counts = _page_counts(self.model.layers_of(self.shard), self.shard)
        state_words = [mixer.state_words(self.shard) for mixer in mixers]
        return place_layers(self.cache_groups, kinds, page_counts, state_words)

    @property
    def own_state_blocks(self) -> int:
        layers = zip(self.model.layers_of(self.shard), self.layer_places, strict=True)
        words = max(
            place.first_word + layer.mixer.state_words(self.shard) for layer, place in layers
        )
        return ceil_div(words, self.pool_layout.block_words)

    @property
    def pool_layout(self) -> PoolLayout:
        pages = max(place.pages.stop for place in self.layer_places)
        layers = self.model.layers_of(self.shard)
        if pages == 0:
            # A stage of only recurrent layers has the blocks that one attention layer would need.
            layers = list(self.model.layers)
            pages = max(len(layer.mixer.token_shapes(self.shard)) for layer in layers)
        token_size = max(
            heads * size for layer in layers for heads, size in layer.mixer.token_shapes(self.shard)
        )
        return PoolLayout(
            pages, self.settings.block_size, token_size, self.kv_dtype, self._draft_layout
        )

    @property
    def drafter(self) -> "RankSetup | None":
        """The drafter as a model of its own, if it has weights."""
        model = self.model.drafter
        if model is None or self.settings.speculation is None:
            return None
        shard = replace(self.shard, layers=range(len(model.layers)))
        return replace(self, model=model, shard=shard, state_blocks=0)

    @property
    def draft_places(self) -> list[LayerPlace]:
        """A drafter's `layer_places`. Its groups have one block table, so they share each block."""
        width = self.pool_layout.pages
        places = []
        for place in self.layer_places:
            first = place.group * width + place.pages.start
            places.append(replace(place, pages=range(first, first + len(place.pages))))
        return places

    @property
    def _draft_layout(self) -> PoolLayout | None:
        if drafter := self.drafter:
            pages = max(place.pages.stop for place in drafter.draft_places)
            return replace(drafter.pool_layout, pages=pages)
        if self.settings.speculation and self.settings.speculation.method == "ngram":
            return PoolLayout(1, self.settings.block_size, 1, "int32")
        return None

    @property
    def slot_layout(self) -> dict[str, AdaptedMatrix]:
        return slot_layout(weight_table(self.model, self.shard), self.settings.max_lora_rank)

    @property
    def weight_shapes(self) -> dict[str, TensorShape]:
        shapes = {}
        if self.settings.enable_lora:  # They must come first, as `weights_checksum` says.
            slots = self.settings.max_loras
            shapes[SLOTS_TENSOR] = slots_shape(self.slot_layout, slots, self.dtype)
        shapes |= weight_shapes(self.model, self.shard, self.dtype, self.kv_dtype != self.dtype)
        return shapes | self._draft_shapes

    @property
    def _draft_shapes(self) -> dict[str, TensorShape]:
        if not (self.drafter and (model := self.model.drafter)):
            return {}
        shapes = weight_shapes(model, self.drafter.shard, self.dtype, self.kv_dtype != self.dtype)
        if model.joint:
            shapes |= model.joint.other_shapes()
        return {PREFIX + name: shape for name, shape in shapes.items()}

    @property
    def weight_bytes(self) -> int:
        return sum(shape.nbytes for shape in self.weight_shapes.values())


def _page_counts(layers: Sequence[Layer], shard: Shard) -> list[int]:
    """Of each of these layers, in a pool whose pages are as wide as their widest tensor."""
    sizes = [[heads * size for heads, size in layer.mixer.token_shapes(shard)] for layer in layers]
    token_size = max((size for own in sizes for size in own), default=0)
    return [pages_of_layer(own, token_size) for own in sizes]
