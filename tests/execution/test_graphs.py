"""Ranks agree on their CUDA graphs. Choosing them needs no GPU."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from attention.cache_group import AttentionGroup, MixerGroup, attention_groups
from attention.interface import AttentionBatch, AttentionSetup
from attention.torch_backend import TorchAttention
from attention.triton_backend import TritonAttention
from contracts.shard import Shard
from execution.startup.warmup import agree_on_graphs
from modeling.parallel.collectives import Collectives
from tests.support.hardware import DEVICE
from tests.support.ranks import in_ranks


class GraphsDecodes(TorchAttention):
    graphs = ("decode",)


class ChoosesItsOwnGraphs(TritonAttention):
    @property
    def step_kind(self):
        return "mixed" if self.batch.lengths.max() > 100 else self.batch.kind


def decodes_that_share_a_prefix():
    tables = np.tile(np.arange(1, 257, dtype=np.int32), (8, 1))
    slots, starts, counts = np.arange(8), np.full(8, 4000), np.ones(8, np.int32)
    return AttentionBatch(slots, starts, counts, 8, 8, tables, torch.tensor(tables, device=DEVICE))


class Recurrence(MixerGroup):
    def prepare(self, batch, prompt_lengths):
        pass


def group_with(kind, window=0):
    limits = 8, 8, 256, frozenset([window])
    backend = kind(AttentionSetup(4, 1, 64, 16, torch.float16, torch.float16, DEVICE, *limits))
    return AttentionGroup(backend, window, np.ones(32), np.ones(32))


def agree_among(groups, collectives):
    """The graphs, and the kind that each backend then wants for decodes that share a prefix."""
    groups = dict(enumerate(groups))
    backends = [group.backend for group in attention_groups(groups).values()]
    runner = SimpleNamespace(
        setup=SimpleNamespace(graph_tokens=4, context=99, settings=SimpleNamespace(max_decodes=2)),
        collectives=collectives,
        backends={backend.setup: type(backend).__name__ for backend in backends},
        decoder=SimpleNamespace(fits_graphs=True),
        groups=groups,
        attention_groups=attention_groups(groups),
    )
    graphs = sorted((rows, count) for rows, _, count in agree_on_graphs(runner))
    for backend in backends:
        backend.prepare(decodes_that_share_a_prefix())
    return graphs, *(backend.step_kind for backend in backends)


def agree(shard, collectives, classes):
    return agree_among([group_with(classes[shard.rank])], collectives)


# Each graph's rows, and the tokens of a chunk that makes a step of its kind.
DECODE, MIXED = [(1, 1), (2, 1)], [(2, 2), (4, 2)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("classes", "graphs", "kinds"),
    [
        ([TritonAttention, TritonAttention], DECODE + MIXED, ["mixed", "mixed"]),
        ([TritonAttention, GraphsDecodes], DECODE, ["decode", "decode"]),
        ([TritonAttention, ChoosesItsOwnGraphs], [], ["decode", "mixed"]),
    ],
    ids=["alike", "unlike", "unpredictable"],
)
def test_a_stage_has_the_graphs_that_its_ranks_all_choose_alike(classes, graphs, kinds):
    with in_ranks(agree, 2, classes) as results:
        assert results == [(graphs, kind) for kind in kinds]


def test_a_rank_has_the_graphs_that_all_of_its_cache_groups_fit():
    def among(*groups):
        return agree_among(groups, Collectives(Shard(0, 1, 0, 1, range(1))))

    both = sorted(DECODE + MIXED)
    assert among(Recurrence()) == (both,)
    assert among(group_with(TritonAttention), Recurrence()) == (both, "mixed")
    full, window = group_with(TritonAttention), group_with(TritonAttention, 50)
    assert among(full, window) == (both, "decode", "decode")
    full, window = group_with(TritonAttention), group_with(GraphsDecodes, 50)
    assert among(full, window) == (DECODE, "decode", "decode")
    assert among(group_with(TritonAttention), group_with(TorchAttention, 50))[0] == []
