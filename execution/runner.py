"""Launching planned steps on one rank, without waiting for the device."""

import numpy as np
import torch
from torch import Tensor

from attention.cache_group import AttentionGroup, attention_groups
from attention.interface import AttentionBatch, StepKind
from contracts.steps import StepPlan
from execution.adapters import RankAdapters
from execution.graphs import Graphs, graph_sizes
from execution.images import StepImages
from execution.inputs import StepInputs
from execution.memory.integrity import SealedPool
from execution.memory.state_copies import StateCopier
from execution.memory.swapping import Swapper
from execution.pending_step import PendingStep
from execution.rank_setup import RankSetup
from execution.sampling.sampler import Sampler
from execution.sampling.scores import SCORED_ROWS, PendingScores
from execution.speculation.speculator import Speculator
from execution.startup.backends import load_groups
from execution.token_feed import TokenFeed
from gpu_ops.selection import ops_for
from gpu_ops.transfer import upload
from modeling.adapters.slot_layout import SLOTS_TENSOR
from modeling.decoder import Decoder
from modeling.layers.rank_weights import RankWeights
from modeling.parallel.collectives import Collectives
from modeling.weight_table import weight_table


class Runner:
    def __init__(
        self,
        setup: RankSetup,
        weights: dict[str, Tensor],
        backends: list[str],
        collectives: Collectives,
        device: torch.device,
    ) -> None:
        model, shard, settings = setup.model, setup.shard, setup.settings
        self.setup, self.device, self.collectives = setup, device, collectives
        self.ops = ops_for(setup.device)
        self.sampler: Sampler | None = None  # one rank samples, and tells the others of its stage
        if shard.last_stage and shard.tp_rank == 0:
            self.sampler = Sampler(
                settings.max_num_seqs, model.vocab_size, self.ops, device, settings.max_decodes
            )
        self.graphs = Graphs()
        max_rows = max(setup.step_tokens, graph_sizes(setup.step_tokens)[-1])
        if model.tower and model.tower.has_both_ways:
            max_rows += model.tower.most_tokens  # Such an image joins a step however full it is.
        self.inputs = StepInputs(setup, max_rows, device)
        self.state_copier = StateCopier(self.inputs.live_states, device)
        self._token_feed: TokenFeed | None = None
        if shard.first_stage and not shard.last_stage:
            self._token_feed = TokenFeed(collectives, self.inputs.last_sampled, shard.stages)
        dtype = getattr(torch, setup.dtype)
        self.hidden = torch.zeros(max_rows, model.hidden_size, dtype=dtype, device=device)
        self.backends, self.groups = load_groups(
            setup, backends, device, max_rows, self.inputs.table_width
        )
        self.attention_groups = attention_groups(self.groups)
        # Other kinds of group work out more on the host than a backend's `skip_ahead` can mend.
        self.can_skip_ahead = all(type(group) is AttentionGroup for group in self.groups.values())
        self._adapters: RankAdapters | None = None
        if settings.enable_lora:
            self._adapters = RankAdapters(setup, weights[SLOTS_TENSOR], max_rows)
        loras = self._adapters.loras if self._adapters else {}
        rank = RankWeights(shard, weight_table(model, shard), weights, self.ops, collectives, loras)
        self.decoder = Decoder(model, rank, setup.layer_places, self.groups)
        self.images: StepImages | None = None
        if model.tower:
            groups, shifts = self.attention_groups, self.inputs.rope_shifts
            self.images = StepImages(setup, weights, groups, shifts, collectives, device)
        # Until the real pool exists, steps run on a pool of the scratch block alone.
        scratch = {
            name: torch.zeros(form.shape, dtype=getattr(torch, form.dtype), device=device)
            for name, form in setup.pool_layout.tensors(0).items()
        }
        self.pool = SealedPool(scratch, self.ops)
        self.swapper: Swapper | None = None
        self.speculator: Speculator | None = None
        if settings.speculation:
            self.speculator = Speculator(self, settings.speculation, backends)

    def launch(self, plan: StepPlan) -> PendingStep:
        if self._token_feed:
            self._token_feed.take_for(plan)  # This wait is no part of the step's measured time.
        pending = PendingStep(plan, self.device)
        if self.swapper and plan.copies:
            self.swapper.to_host(plan.to_host)
            self.swapper.from_host(plan.from_host)
        if not self.speculator:
            self._run(plan, pending)
        elif plan.drafts:
            self.speculator.run(plan, pending)
        else:
            self._run(self.speculator.settle(plan), pending)
        pending.close()
        return pending

    def _run(self, plan: StepPlan, pending: PendingStep) -> None:
        logits = self.forward(plan)
        if self._token_feed:
            self._token_feed.expect(plan)
        if self.sampler:
            for new_request in plan.new_requests:
                self.sampler.add_request(new_request)
        if logits is not None:
            self._sample_steps(plan, logits, pending)
        elif self.speculator:
            self.speculator.follow(plan, None)
        if plan.scorings and self.setup.shard.last_stage:
            self._score_prompts(plan, pending)
        if len(self.inputs.filled_blocks):
            self.pool.seal(self.inputs.filled_blocks)

    def forward(self, plan: StepPlan) -> Tensor | None:
        """The logits of the plan's sampled chunks, if it has any and this is the last stage."""
        shard, tokens = self.setup.shard, len(plan.tokens)
        kind: StepKind = "decode" if plan.decodes == len(plan.slots) else "mixed"
        batch = self.prepare(plan, None if plan.images else self.graphs.rows_for(kind, tokens))
        self.state_copier.start(plan, self.pool)
        if not shard.first_stage:
            self.collectives.receive(self.hidden[:tokens])
        kept_rows = None
        if shard.last_stage and len(plan.sampled) < tokens:
            kept_rows = upload((np.cumsum(batch.counts) - 1)[plan.sampled], self.device)
        if kept_rows is not None and not (batch.graphed or plan.scorings or self._has_adapters):
            hidden = self.run_layers(tokens, kept_rows)
        else:
            self.graphs.run(self.graph_kind, batch.rows, self.run_layers)
            hidden = self.hidden[:tokens] if kept_rows is None else self.hidden[kept_rows]
        if not shard.last_stage:
            self.collectives.send_onward(hidden)
        self.state_copier.take_snapshots(batch.slots, batch.lengths, self.pool)
        return self.decoder.logits(hidden) if shard.last_stage and plan.sampled else None

    def prepare(self, plan: StepPlan, graph_rows: int | None) -> AttentionBatch:
        """Put the plan's inputs on the device, where `run_layers` and its graphs read them."""
        self.batches = self.inputs.load(plan, graph_rows)
        for number, group in self.groups.items():
            group.prepare(self.batches[number], self.inputs.prompt_lengths)
        if self.images:
            self.images.prepare(plan, self.batches)
        self._batch = self.batches[0]  # They differ only in their block tables.
        if self._adapters:
            self._adapters.prepare(plan.new_requests, self._batch)
        return self._batch

    def skip_ahead(self, counts: Tensor) -> None:
        """Move each row of the prepared run on by its count, which is known only on the device."""
        self.inputs.skip_ahead(counts, steps=1)
        for number, group in self.attention_groups.items():
            group.backend.skip_ahead(self.batches[number], counts)

    @property
    def _has_adapters(self) -> bool:
        """Whether the prepared step does. It then drops no rows, which its work list names."""
        return self._adapters is not None and self._adapters.batch.is_active

    @property
    def graph_kind(self) -> str:
        """Which graph can replay the prepared step. A recurrence fits any."""
        if self.images and self.images.are_present:
            return "images"  # No graph is captured for these.
        kinds = [group.graph_kind for group in self.attention_groups.values()] or [self._batch.kind]
        kind = kinds[0] if len(set(kinds)) == 1 else ", ".join(kinds)
        return f"{kind} with adapters" if self._has_adapters else kind

    def run_layers(self, rows: int, kept_rows: Tensor | None = None) -> Tensor:
        """The part of a step that a graph holds."""
        inputs, hidden = self.inputs, self.hidden[:rows]
        if self.setup.shard.first_stage:
            hidden.copy_(self.decoder.embed(inputs.tokens(rows)))
        positions, slot_mappings = inputs.positions(rows), inputs.slot_mappings(rows)
        if self.images and self.images.are_present:
            if self.setup.shard.first_stage:
                self.images.embed_into(hidden)
            if self.images.positions is not None:
                positions = self.images.positions
        return self.decoder.forward(hidden, positions, slot_mappings, self.pool.pages, kept_rows)

    def _sample_steps(self, plan: StepPlan, logits: Tensor, pending: PendingStep) -> None:
        """Sample from the first step's logits, then queue each further step of a run."""
        batch, sampler = self._batch, self.sampler
        slots = batch.slots[plan.sampled]
        slots_on_device = upload(slots.astype(np.int64), self.device)
        rows = sampler.prepare(slots, batch.lengths[plan.sampled], plan.steps) if sampler else None
        sampled = []
        for step in range(plan.steps):
            if step > 0:
                logits = self._forward_again(step)
            if sampler and rows:
                tokens, first_index = sampler.sample(logits, rows, step), step * len(slots)
                sampler.score(logits, tokens, rows, pending.scores)
                pending.scored += (first_index + rows.scored).tolist()
                pending.stuck += [first_index + row for row in sampler.stuck(rows)]
                sampled.append(tokens)
            else:
                tokens = logits.new_empty(len(slots), dtype=torch.int32)
            self.collectives.broadcast(tokens)
            if not self.setup.shard.first_stage:
                self.collectives.send_tokens(tokens)
            if self.speculator:
                self.speculator.follow(plan, tokens)
            self.inputs.last_sampled.index_copy_(0, slots_on_device, tokens)
        if sampled:
            tokens = sampled[0] if plan.steps == 1 else torch.cat(sampled)
            pending.tokens = tokens.to("cpu", non_blocking=True)

    def _forward_again(self, step: int) -> Tensor:
        """The logits of a later step of a run, whose inputs are all on the device already."""
        self.inputs.advance(step)
        for number, group in self.groups.items():
            self.batches[number] = self.batches[number].advanced()
            group.advance(self.batches[number], self.inputs.prompt_lengths)
        self.graphs.run(self.graph_kind, self._batch.rows, self.run_layers)
        self.state_copier.take_snapshots(self._batch.slots, self._batch.lengths + step, self.pool)
        return self.decoder.logits(self.hidden[: self._batch.decodes])

    def _score_prompts(self, plan: StepPlan, pending: PendingStep) -> None:
        first_rows = self._batch.first_rows
        for chunk, following, top_logprobs in plan.scorings:
            hidden = self.hidden[first_rows[chunk] :][: len(following)]
            tokens, scores = upload(np.array(following), self.device), PendingScores()
            for rows, some in zip(
                hidden.split(SCORED_ROWS), tokens.split(SCORED_ROWS), strict=True
            ):
                logits = self.decoder.logits(rows)  # every rank of the stage has a part in this
                if self.sampler:
                    scores.add(logits, some, [top_logprobs] * len(rows))
            pending.prompt_scores.append(scores)
