"""Recurrent states while drafts are verified: they advance only by the tokens that are kept.

A state can't be taken back. So in a verify step a recurrent layer computes its outputs and leaves
the state as it was, and its inputs are saved. Once it is known which rows count, the recurrence
alone is run again for those.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from attention.cache_group import RecurrentGroup
from attention.interface import AttentionBatch
from gpu_ops.recurrence.delta_rule import DeltaRule
from gpu_ops.transfer import upload_into

if TYPE_CHECKING:
    from execution.runner import Runner

_ADVANCING = "advancing states"


class HeldStates:
    def __init__(self, runner: Runner, group: RecurrentGroup, max_rows: int) -> None:
        self._runner, self._group = runner, group
        self._kept_rows = torch.zeros(max_rows, dtype=torch.int64, device=runner.device)
        self._saved: dict[int, tuple[DeltaRule, Tensor]] = {}  # by each layer's first word

    @property
    def fit_graphs(self) -> bool:
        return "mixed" in self._group.graphs

    def hold(self, batch: AttentionBatch, first_rows: np.ndarray, counts: np.ndarray) -> None:
        """For the prepared step, in which each request has `counts` rows from `first_rows` on."""
        slots, starts = batch.slots[first_rows], batch.starts[first_rows]
        self._chunks = replace(batch, slots=slots, starts=starts, counts=counts, decodes=0)
        self._group.prepare(self._chunks, self._runner.inputs.prompt_lengths)
        self._group.step = self._group.step._replace(save_inputs=self._save)

    def advance(self, kept_rows: np.ndarray, counts: np.ndarray) -> None:
        """Take each request through the first `counts` of its rows."""
        self._prepare_advance(kept_rows, counts)
        self._runner.graphs.run(_ADVANCING, self._chunks.rows, self._advance)

    def capture_advance(self) -> None:
        graphs, rows = self._runner.graphs, self._chunks.rows
        if graphs.rows_for(_ADVANCING, rows) is None:
            self._prepare_advance(np.zeros(1, np.int64), np.ones(1, np.int64))
            graphs.capture(_ADVANCING, rows, self._advance)

    def _prepare_advance(self, kept_rows: np.ndarray, counts: np.ndarray) -> None:
        upload_into(self._kept_rows, kept_rows)
        chunks = replace(self._chunks, counts=counts)
        self._group.prepare(chunks, self._runner.inputs.prompt_lengths)

    def _save(self, layer: DeltaRule, qkvz: Tensor, ba: Tensor) -> None:
        if layer.first_word not in self._saved:  # This is in the warm-up, before any graph.
            width = qkvz.shape[1] + ba.shape[1]
            self._saved[layer.first_word] = layer, qkvz.new_zeros(len(self._kept_rows), width)
        torch.cat([qkvz, ba], dim=1, out=self._saved[layer.first_word][1][: len(qkvz)])

    def _advance(self, rows: int) -> None:
        ops, pages = self._runner.ops, self._runner.pool.pages
        for layer, inputs in self._saved.values():
            kept = inputs.index_select(0, self._kept_rows[:rows])
            qkvz, ba = kept.tensor_split([-2 * layer.heads], dim=1)
            ops.delta_rule(qkvz, ba, layer, self._group.step, pages)
