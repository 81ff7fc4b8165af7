"""Turning a plan into tensors on the device, with what earlier plans said about each slot."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from attention.interface import AttentionBatch
from contracts.arithmetic import ceil_div
from contracts.steps import LAST_SAMPLED, StepPlan
from execution.rank_setup import RankSetup
from gpu_ops.transfer import upload, upload_into
from kv.blocks import SCRATCH_BLOCK
from kv.layout import paged_kinds

# A step's tokens are one table, with a row for each and these columns. A run has one a step.
_TOKEN = 0  # its index in the token table
_POSITION = 1
_SLOT_MAPPINGS = 2  # This column and the later ones say where each cache group stores its KV.

# The slot mapping of a padding row, or of a made-up one. Their KV may be NaN, and is not stored:
# a freed window page reads as the scratch block, and attention must find numbers there.
NOT_STORED = -1


def skip_steps(by_step: Sequence[Tensor], counts: Tensor, steps: int) -> tuple[Tensor, ...]:
    """Of tensors with a row for each request, `steps` from each request's own count on."""
    rows = torch.arange(len(counts), device=counts.device)
    later = counts + torch.arange(steps, device=counts.device)[:, None]
    return torch.stack(tuple(by_step))[later, rows].unbind()


class StepInputs:
    """Buffers at fixed addresses, so that CUDA graphs can read them."""

    def __init__(self, setup: RankSetup, max_rows: int, device: torch.device) -> None:
        self._block_size, self._vocab = setup.settings.block_size, setup.model.vocab_size
        slots = setup.settings.max_num_seqs
        groups, self._state_blocks = len(setup.cache_groups), setup.state_blocks
        # The group of a recurrent state comes after these. It stores no KV, and seals no blocks.
        self._paged_groups = len(paged_kinds(setup.cache_groups))
        self.table_width = max(ceil_div(setup.context, self._block_size), self._state_blocks)
        self._host_tables = np.full((groups, slots, self.table_width), SCRATCH_BLOCK, np.int32)
        self._all_tables = torch.tensor(self._host_tables, device=device)
        self.tables = self._all_tables.unbind()
        # Every token id, then each slot's last sampled token, then each slot's first draft, and so
        # on. One lookup serves all kinds of row.
        speculation, self.max_rows = setup.settings.speculation, max_rows
        entries = self._vocab + slots * (1 + (speculation.most_drafts if speculation else 0))
        self._token_table = torch.arange(entries, dtype=torch.int32, device=device)
        by_depth = self._token_table[self._vocab :].zero_().view(-1, slots)
        self.last_sampled, self.drafts = by_depth[0], by_depth[1:]
        columns = _SLOT_MAPPINGS + self._paged_groups
        self._rows = torch.zeros(max_rows, columns, dtype=torch.int32, device=device)
        self.prompt_lengths = np.zeros(slots, np.int32)
        self.rope_shifts = np.zeros(slots, np.int32)  # by the images that each slot has passed
        self._shifts_rope = bool(setup.model.tower and setup.model.tower.rope_axes is not None)
        self._sealed_ends = np.zeros(slots, np.int32)
        self.filled_blocks = np.empty(0, np.int32)  # by the plan that was loaded last

    def load(self, plan: StepPlan, graph_rows: int | None) -> list[AttentionBatch]:
        """Returns each cache group's batch. Rows past the plan's tokens are padding for a graph."""
        rows, graphed = graph_rows or len(plan.tokens), graph_rows is not None
        self.update_tables(plan)
        for new_request in plan.new_requests:
            self.prompt_lengths[new_request.slot] = new_request.prompt_length
            self._sealed_ends[new_request.slot] = new_request.sealed_end
            self.rope_shifts[new_request.slot] = new_request.rope_shift
        slots, starts, counts = map(np.asarray, (plan.slots, plan.starts, plan.counts))
        batches = [
            AttentionBatch(slots, starts, counts, plan.decodes, rows, host_tables, tables, graphed)
            for host_tables, tables in zip(self._host_tables, self.tables, strict=True)
        ]
        tokens, token_slots = np.asarray(plan.tokens), np.repeat(slots, counts)
        positions = batches[0].positions + np.arange(plan.steps)[:, None]  # [steps, tokens]
        indexes, offsets = np.divmod(positions, self._block_size)
        paged_tables = self._host_tables[: self._paged_groups]
        blocks = paged_tables[:, token_slots, indexes]  # [cache groups, steps, tokens]
        stored = (blocks != SCRATCH_BLOCK) & (positions >= self._sealed_ends[token_slots])
        self.filled_blocks = blocks[stored & (offsets == self._block_size - 1)]

        tables = np.zeros((plan.steps, rows, self._rows.shape[1]), np.int32)
        real, padding = tables[:, : len(tokens)], tables[:, len(tokens) :]
        real[:, :, _TOKEN] = self._vocab + token_slots
        np.copyto(real[0, :, _TOKEN], tokens, where=tokens != LAST_SAMPLED)
        real[:, :, _POSITION] = positions
        if self._shifts_rope:
            real[:, :, _POSITION] += self.rope_shifts[token_slots]
        slot_mappings = np.where(stored, blocks * self._block_size + offsets, NOT_STORED)
        real[:, :, _SLOT_MAPPINGS:] = slot_mappings.transpose(1, 2, 0)
        padding[:, :, _SLOT_MAPPINGS:] = NOT_STORED
        if plan.steps == 1:
            upload_into(self._rows, tables[0])
        else:
            self._run = self._rows[:rows], upload(tables, self._rows.device).unbind()
            self.advance(0)
        return batches

    def advance(self, step: int) -> None:
        """Move on to this step of the run that was loaded, with a copy within the device."""
        rows, tables = self._run
        rows.copy_(tables[step])

    def skip_ahead(self, counts: Tensor, steps: int) -> None:
        """Leave `steps` of the loaded run: for each row, those after its first `counts`.

        The first of them takes the plan's tokens.
        """
        rows, tables = self._run
        later = skip_steps(tables, counts, steps)
        later[0][:, _TOKEN] = tables[0][: len(counts), _TOKEN]
        self._run = rows[: len(counts)], later
        self.advance(0)

    @property
    def live_states(self) -> np.ndarray:
        """[slots, blocks of a state]: the blocks of each slot's recurrent state."""
        return self._host_tables[-1, :, : self._state_blocks]

    def tokens(self, rows: int) -> Tensor:
        # A request that sampled `NO_TOKEN` is ended, but may have a further step in flight.
        return self._token_table.index_select(0, self._rows[:rows, _TOKEN]).clamp_(min=0)

    def token_indexes(self, slots: np.ndarray, depths: np.ndarray) -> np.ndarray:
        """What stands for these slots' last sampled tokens, or their drafts from depth 1 on."""
        return self._vocab + depths * len(self.last_sampled) + slots

    def positions(self, rows: int) -> Tensor:
        return self._rows[:rows, _POSITION]

    def slot_mappings(self, rows: int) -> dict[int, Tensor]:
        return dict(enumerate(self._rows[:rows, _SLOT_MAPPINGS:].unbind(1)))

    def blocks_filled_by(self, slots: np.ndarray, positions: np.ndarray) -> np.ndarray:
        filling = positions % self._block_size == self._block_size - 1
        indexes = positions[filling] // self._block_size
        blocks = self._host_tables[: self._paged_groups, slots[filling], indexes]
        return blocks[blocks != SCRATCH_BLOCK]

    def stop_storing(self, slots: np.ndarray) -> None:
        """The rows that these slots have from now on leave no KV."""
        self._sealed_ends[slots] = self.table_width * self._block_size

    def update_tables(self, plan: StepPlan) -> None:
        if not plan.new_blocks:
            return
        groups, slots, indexes, blocks = np.asarray(plan.new_blocks).reshape(-1, 4).T
        entries = np.ravel_multi_index((groups, slots, indexes), self._host_tables.shape)
        self._host_tables.flat[entries] = blocks
        on_device = upload(np.stack([entries, blocks]), self._all_tables.device)
        self._all_tables.view(-1)[on_device[0]] = on_device[1].int()
