"""What a rank's workers take of their GPU, besides the weights and the KV pool."""

import math
from dataclasses import dataclass

from attention.choice import FLASHINFER_WORKSPACE_BYTES, GATHERED_KEYS
from attention.description import AttentionDescription
from contracts.hardware import DTYPE_BYTES
from execution.rank_setup import RankSetup
from modeling.weight_table import weight_table

SWAP_STAGING_BYTES = 128 * 2**20
_GRAPH_BYTES = 192 * 2**20  # the driver's own, for all of a worker's graphs
_IDLE_BYTES = 900 * 2**20


@dataclass(frozen=True)
class Footprint:
    """The part that start-up measures, for a rank's worker and its standby."""

    idle: int = 0  # their contexts, kernels and buffers
    activations: int = 0  # more, in the largest step


def estimate_footprint(rank: RankSetup) -> Footprint:
    """For planning. A real start measures it."""
    model, settings = rank.model, rank.settings
    layers = model.layers_of(rank.shard)
    token = max(
        part.activation_size(rank.shard) for layer in layers for part in layer.feed_forwards
    )
    for kind in rank.attention_kinds:  # Queries absorbed into a latent can outweigh the MLP.
        token = max(token, kind.heads * (kind.head_size + kind.value_size))
    token += 4 * model.hidden_size
    elements = rank.step_tokens * token + settings.max_num_seqs * model.vocab_size
    # A large step unpacks one quantized matrix at a time. Experts are multiplied as they are.
    weights = weight_table(model, rank.shard).values()
    elements += max((math.prod(w.shape) for w in weights if w.scheme and not w.experts), default=0)
    return Footprint(_IDLE_BYTES * (1 + settings.standby), elements * DTYPE_BYTES[rank.dtype])


def working_bytes(rank: RankSetup, footprint: Footprint) -> int:
    """The footprint, and all that comes after its measurement or that only rare steps need."""
    settings = rank.settings
    each_worker = max(
        layer.mixer.workspace_bytes(rank.shard, rank.step_tokens, rank.context)
        for layer in rank.model.layers_of(rank.shard)
    )
    if not settings.enforce_eager:
        each_worker += footprint.activations * rank.graph_tokens // rank.step_tokens + _GRAPH_BYTES
        if settings.enable_lora:  # Steps with adapters have graphs of their own.
            each_worker += _GRAPH_BYTES
    if settings.swap_space:
        each_worker += SWAP_STAGING_BYTES
    workers = 2 if settings.standby else 1
    return footprint.idle + footprint.activations + workers * each_worker + _fallback_bytes(rank)


def _fallback_bytes(rank: RankSetup) -> int:
    """Room for a later backend's workspace or gathered keys, which no probe has measured."""
    if len(rank.backends) <= 1:
        return 0
    gathered = max(_gathered_bytes(rank, kind) for kind in rank.attention_kinds)
    return max(FLASHINFER_WORKSPACE_BYTES, gathered)


def _gathered_bytes(rank: RankSetup, kind: AttentionDescription) -> int:
    longest = min(rank.context, kind.window + rank.step_tokens) if kind.window else rank.context
    # K and V, or one latent. The torch backend copies them again to add a sink.
    copies = (1 if kind.latent else 2) * (2 if kind.sinks else 1)
    key_bytes = kind.kv_heads * kind.head_size * DTYPE_BYTES[rank.dtype]
    return copies * key_bytes * max(GATHERED_KEYS, longest)
