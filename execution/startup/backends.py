"""Making a rank's cache groups, each with an attention backend that works, if it needs one."""

import logging

import torch

from attention.cache_group import GroupSetup, MixerGroup
from attention.choice import backends_for_layer
from attention.description import AttentionDescription
from attention.interface import AttentionSetup
from attention.loading import first_working, layer_refusal, load_backend
from execution.graphs import graph_sizes
from execution.rank_setup import RankSetup


def load_groups(
    rank: RankSetup, allowed: list[str], device: torch.device, max_rows: int, table_width: int
) -> tuple[dict[AttentionDescription, str], dict[int, MixerGroup]]:
    """The backend that each kind of layer gets, and the cache groups by their numbers."""
    shard, settings, descriptions = rank.shard, rank.settings, rank.group_attention
    common = GroupSetup(
        block_size=settings.block_size,
        dtype=getattr(torch, rank.dtype),
        device=device,
        max_pieces=max(settings.max_decodes, graph_sizes(settings.max_decodes)[-1]),
        max_tokens=max_rows,
        table_width=table_width,
    )
    names: dict[AttentionDescription, str] = {}
    groups: dict[int, MixerGroup] = {}
    for layer, place in zip(rank.model.layers_of(shard), rank.layer_places, strict=True):
        if place.group in groups:
            continue
        if (description := descriptions.get(place.group)) is None:
            groups[place.group] = layer.mixer.recurrent_group(common, shard, rank.device)
            continue
        setup = _attention_setup(description, common, getattr(torch, rank.kv_dtype))
        if description in names:
            backend = load_backend(names[description], setup)
        else:
            able = backends_for_layer(rank.device, rank.dtype, description, allowed, layer_refusal)
            names[description], backend = first_working(able, setup)
            if reason := layer_refusal(allowed[0], description):
                logging.getLogger("stillup").warning(
                    f"The attention backend {allowed[0]} {reason}, so the layers with "
                    f"{description} use {names[description]}."
                )
        groups[place.group] = layer.mixer.attention_group(backend, shard, rank.device)
    return names, groups


def _attention_setup(
    layer: AttentionDescription, common: GroupSetup, kv_dtype: torch.dtype
) -> AttentionSetup:
    return AttentionSetup(
        heads=layer.heads,
        kv_heads=layer.kv_heads,
        head_size=layer.head_size,
        kv_dtype=kv_dtype,
        windows=frozenset([layer.window]),
        latent_values=layer.value_size if layer.latent else 0,
        sinks=layer.sinks,
        strided=layer.strided,
        **vars(common),
    )
