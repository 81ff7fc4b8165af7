"""A rank's part in speculation: draft, verify, accept, and know where each request stands.

The scheduler plans ahead as if no draft will be accepted, and reserves blocks as if all will. So a
decode's start in a plan is only a lower bound, and the true one is kept here.
"""

from __future__ import annotations

from array import array
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from attention.cache_group import RecurrentGroup
from contracts.speculation import SpeculativeConfig
from contracts.steps import LAST_SAMPLED, StepPlan, decode_plan
from execution.graphs import graph_sizes
from execution.pending_step import PendingStep
from execution.speculation import acceptance
from execution.speculation.acceptance import VerifiedRows
from execution.speculation.drafter import Drafter, Drafting
from execution.speculation.held_states import HeldStates
from execution.speculation.model_drafter import ModelDrafter
from execution.speculation.ngram import NgramDrafter
from gpu_ops.transfer import Download, upload

if TYPE_CHECKING:
    from execution.runner import Runner

_NO_ROW = -1


class Speculator:
    def __init__(self, runner: Runner, config: SpeculativeConfig, backends: list[str]) -> None:
        setup, decodes = runner.setup, runner.setup.settings.max_decodes
        self._runner, self._inputs = runner, runner.inputs
        self.drafter: Drafter = (
            ModelDrafter(runner, setup.drafter, backends)
            if setup.drafter
            else NgramDrafter(runner, config)
        )
        self._max_rows = max(decodes, graph_sizes(decodes)[-1])
        self._states: HeldStates | None = None
        for group in runner.groups.values():
            if isinstance(group, RecurrentGroup):
                self._states = HeldStates(runner, group, self._max_rows)
        # For each slot: the next position to compute, the last that its answer may need, and its
        # last row that counted in the latest step.
        self._positions, self._last_positions, self._last_rows = np.zeros(
            (3, setup.settings.max_num_seqs), np.int64
        )
        self._proposed: np.ndarray | None = None  # each slot's drafts, if any have been made since
        self._prepared: VerifiedRows | None = None  # the step whose inputs are in place already

    # Plans without drafts.

    def settle(self, plan: StepPlan) -> StepPlan:
        """The plan with its true starts. Each of its steps must then be followed."""
        self._proposed = self._prepared = None
        for new_request in plan.new_requests:
            self._last_positions[new_request.slot] = new_request.max_length - 2
        slots, counts = np.asarray(plan.slots), np.asarray(plan.counts)
        starts = self._true_starts(plan)
        # Accepted drafts may have brought an answer to its greatest length since this was planned.
        has_ended = (starts > plan.starts) & (starts > self._last_positions[slots])
        if has_ended.any():
            self._inputs.stop_storing(slots[has_ended])
            starts[has_ended] = self._last_positions[slots[has_ended]]
        self._note_step(slots, starts + counts + plan.steps - 1, np.cumsum(counts) - 1)
        return replace(plan, starts=array("i", starts.tolist()))

    def follow(self, plan: StepPlan, sampled: Tensor | None) -> None:
        """Call it with a step's samples, before they replace the tokens that the step took."""
        if sampled is not None and len(sampled) == len(plan.tokens):
            next_tokens = sampled
        else:
            last_rows, known = np.cumsum(plan.counts) - 1, np.roll(plan.tokens, -1)
            known[last_rows[plan.next_tokens[::2].tolist()]] = plan.next_tokens[1::2]
            next_tokens = upload(known, self._runner.device)
            if sampled is not None:
                next_tokens[upload(last_rows[plan.sampled], sampled.device)] = sampled
        self.drafter.follow(self._runner.batches[0], next_tokens)

    # Plans with drafts.

    def run(self, plan: StepPlan, pending: PendingStep) -> None:
        """Each step waits for the one before, since its positions depend on what that accepted."""
        runner, slots, wanted = self._runner, np.asarray(plan.slots), np.asarray(plan.drafts)
        self._inputs.update_tables(plan)
        runner.state_copier.start(plan, runner.pool)
        self._positions[slots] = self._true_starts(plan)
        if plan.tokens.count(LAST_SAMPLED) < len(slots):
            known = np.stack([slots, plan.tokens])[:, np.not_equal(plan.tokens, LAST_SAMPLED)]
            known_slots, known_tokens = upload(known, runner.device)
            self._inputs.last_sampled[known_slots] = known_tokens
        tokens: list[int] = []
        for _ in range(plan.steps):
            drafted, kept = np.zeros((2, len(slots)), np.int64)
            going = np.flatnonzero(self._room(slots) >= 0)
            if len(going):
                drafted[going] = self._take_drafts(slots[going], wanted[going])
                rows = VerifiedRows(slots[going], self._positions[slots[going]], drafted[going])
                kept[going] = self._verify(rows, wanted[going], tokens, pending)
            pending.drafted += drafted.tolist()
            pending.kept += kept.tolist()
        if runner.sampler:
            pending.tokens = torch.tensor(tokens)

    def _room(self, slots: np.ndarray) -> np.ndarray:
        """How many drafts fit before each answer's greatest length. Negative once it is there."""
        return self._last_positions[slots] - self._positions[slots]

    def _take_drafts(self, slots: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        """How many each request will verify. They are made now, unless the last step made them."""
        positions, room = self._positions[slots], self._room(slots)
        if self._proposed is None:
            depth = int(np.minimum(wanted, room).max())
            chosen = slots[(room >= depth) & (self._last_rows[slots] != _NO_ROW)]
            drafting = Drafting(chosen, self._positions[chosen], self._last_rows[chosen], depth)
            self._proposed = self._propose(drafting)
        drafts = np.minimum(wanted, self._proposed[slots])
        if self._states:  # A step must end where a snapshot is due, and not go past it.
            due = self._runner.state_copier.next_snapshots(slots)
            drafts = np.minimum(drafts, due - positions - 1)
        return drafts

    def _propose(self, drafting: Drafting) -> np.ndarray:
        """Leave the drafts in `StepInputs.drafts`, and return how many each slot has."""
        counts = np.zeros_like(self._positions)
        if drafting.depth and len(drafting.slots):
            self._prepared = None  # A drafter's passes overwrite the inputs.
            tokens, found = self.drafter.propose(drafting)
            self._inputs.drafts[: drafting.depth, upload(drafting.slots, tokens.device)] = tokens
            counts[drafting.slots[found]] = drafting.depth
        return counts

    def _propose_early(self, rows: VerifiedRows, accepted: Tensor, depth: int) -> np.ndarray | None:
        """Queue the next step's drafting, so that the device has work while the host catches up."""
        slots, most = rows.slots[rows.first], int(rows.drafts.max())
        if self._room(slots).min() < 1 + most + depth:
            return None  # Near an answer's end, the true positions decide how many drafts fit.
        drafting = Drafting(slots, self._positions[slots] + 1, rows.first, depth)
        return self._propose(
            drafting._replace(accepted=accepted, most_accepted=most) if most else drafting
        )

    def _prepare_early(
        self, rows: VerifiedRows, accepted: Tensor, wanted: np.ndarray
    ) -> np.ndarray | None:
        """Put the next step's inputs in place too, and return the drafts that they are for.

        They are planned for any count of accepted drafts, and the device picks the true ones. If
        the scheduler then asks for another step, only the host's idle time has been lost.
        """
        runner, slots, most = self._runner, rows.slots[rows.first], int(rows.drafts.max())
        if self._proposed is None or most == 0 or not runner.can_skip_ahead:
            return None
        drafts = np.minimum(wanted, self._proposed[slots])
        next_rows = VerifiedRows(slots, self._positions[slots] + 1, drafts)
        self._prepare(next_rows, steps=1 + most)
        runner.skip_ahead(accepted[upload(next_rows.requests, runner.device)])
        return drafts

    def _verify(
        self, rows: VerifiedRows, next_wanted: np.ndarray, tokens: list[int], pending: PendingStep
    ) -> np.ndarray:
        """Add the step's tokens to `tokens`, and return how many each request has got."""
        runner, sampler, slots = self._runner, self._runner.sampler, rows.slots[rows.first]
        logits, given = self._forward(rows), self._inputs.tokens(len(rows))
        if sampler:
            sampled, stuck = acceptance.sample_rows(sampler, logits, rows, given)
        else:
            sampled, stuck = torch.empty_like(given), []
        runner.collectives.broadcast(sampled)
        accepted_on_device = acceptance.count_accepted(rows, given, sampled)
        outcome = Download(torch.cat([accepted_on_device, sampled]))
        self.drafter.follow(runner.batches[0], sampled)
        own_slots, first_rows = upload(np.stack([slots, rows.first]), runner.device)
        self._inputs.last_sampled[own_slots] = sampled[first_rows + accepted_on_device]
        self._proposed = self._propose_early(rows, accepted_on_device, int(next_wanted.max()))
        next_drafts = self._prepare_early(rows, accepted_on_device, next_wanted)

        accepted, samples = np.split(outcome.wait(), [len(slots)])
        kept = rows.kept(accepted)
        self._note_step(slots, self._positions[slots] + accepted + 1, rows.first + accepted)
        if next_drafts is not None:
            self._prepared = VerifiedRows(slots, self._positions[slots], next_drafts)
        self._commit_caches(rows, kept, accepted + 1)
        if sampler:
            scored = sampler.scored_rows(rows.slots[kept])
            sampler.score_rows(logits, sampled, kept[scored], rows.slots, pending.scores)
            pending.scored += (len(tokens) + scored).tolist()
            pending.stuck += (len(tokens) + np.searchsorted(kept, stuck)).tolist()
        tokens += samples[kept].tolist()
        return accepted + 1

    def _forward(self, rows: VerifiedRows) -> Tensor:
        """To attention, each row is a decode of its own, which finds the rows before it stored."""
        runner = self._runner
        if rows == self._prepared:
            runner.batches = [replace(batch, starts=rows.positions) for batch in runner.batches]
        else:
            self._prepare(rows)
        self._prepared = None
        kind = self._hold_states(rows) if self._holds_states(rows) else runner.graph_kind
        runner.graphs.run(kind, runner.batches[0].rows, runner.run_layers)
        return runner.decoder.logits(runner.hidden[: len(rows)])

    def _prepare(self, rows: VerifiedRows, steps: int = 1) -> None:
        indexes = self._inputs.token_indexes(rows.slots, rows.depths)
        plan = decode_plan(rows.slots, rows.positions, indexes, steps)
        self._runner.prepare(plan, self._runner.graphs.rows_for("decode", len(rows)))

    def _holds_states(self, rows: VerifiedRows) -> bool:
        return self._states is not None and bool(rows.drafts.any())

    def _hold_states(self, rows: VerifiedRows) -> str:
        """Returns the kind of graph that can replay the step."""
        assert self._states
        self._states.hold(self._runner.batches[-1], rows.first, rows.drafts + 1)
        return f"{self._runner.graph_kind} holding states"

    def _commit_caches(self, rows: VerifiedRows, kept: np.ndarray, counts: np.ndarray) -> None:
        """A rejected row's KV lies past the request's position, and the next step overwrites it."""
        runner, slots = self._runner, rows.slots[rows.first]
        if self._states and self._holds_states(rows):
            self._states.advance(kept, counts)
        runner.state_copier.take_snapshots(slots, self._positions[slots], runner.pool)
        if len(filled := self._inputs.blocks_filled_by(rows.slots[kept], rows.positions[kept])):
            runner.pool.seal(filled)

    def _true_starts(self, plan: StepPlan) -> np.ndarray:
        """A token that the scheduler knows has no step in flight before it."""
        starts, slots = np.array(plan.starts), np.asarray(plan.slots)
        in_flight = np.flatnonzero(np.equal(plan.tokens[: plan.decodes], LAST_SAMPLED))
        starts[in_flight] = self._positions[slots[in_flight]]
        return starts

    def _note_step(self, slots: np.ndarray, ends: np.ndarray, last_rows: np.ndarray) -> None:
        self._positions[slots] = ends
        self._last_rows[:] = _NO_ROW
        self._last_rows[slots] = last_rows

    # Start-up.

    def warm_up(self, plan: StepPlan) -> None:
        """Use every kernel, for the requests of a made-up plan that has just been launched."""
        slots = np.asarray(plan.slots)
        rows = VerifiedRows(slots, self._positions[slots], np.ones_like(slots))
        self._verify(rows, rows.drafts, [], PendingStep(plan, self._runner.device))

    def capture_beside(self) -> None:
        """Capture the graphs that go with the target's for the step that is prepared."""
        runner, batch = self._runner, self._runner.batches[0]
        self.drafter.capture_following(batch)
        if self._states and self._states.fit_graphs and 1 < batch.rows <= self._max_rows:
            rows = VerifiedRows(batch.slots, batch.starts, batch.counts - 1)
            runner.graphs.capture(self._hold_states(rows), batch.rows, runner.run_layers)
            self._states.capture_advance()
