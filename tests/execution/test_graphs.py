"""Ranks agree on their CUDA graphs. Choosing them needs no GPU."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from attention.cache_group import AttentionGroup
from attention.interface import AttentionBatch, AttentionSetup
from attention.torch_backend import TorchAttention
from attention.triton_backend import TritonAttention
from execution.startup.warmup import agree_on_graphs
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


def agree(shard, collectives, classes):
    kind, dtype = classes[shard.rank], torch.float16
    backend = kind(AttentionSetup(4, 1, 64, 16, dtype, dtype, DEVICE, 8, 8, 256, frozenset([0])))
    group = AttentionGroup(backend, 0, np.ones(32), np.ones(32))
    runner = SimpleNamespace(
        setup=SimpleNamespace(step_tokens=4, context=99, settings=SimpleNamespace(max_num_seqs=2)),
        collectives=collectives,
        backends={"every layer": kind.__name__},
        decoder=SimpleNamespace(fits_graphs=True),
        groups={0: group},
        attention_groups={0: group},
    )
    graphs = sorted((rows, count) for rows, _, count in agree_on_graphs(runner))
    backend.prepare(decodes_that_share_a_prefix())
    return graphs, backend.step_kind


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
