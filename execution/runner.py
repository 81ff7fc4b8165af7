"""Launching planned steps on one rank, without waiting for the device."""

import numpy as np
import torch
from torch import Tensor

from attention.interface import AttentionBatch, AttentionSetup, StepKind
from attention.loading import first_working
from attention.long_context.layer import LongContext
from attention.long_context.torch_parts import TorchParts
from contracts.engine import RankSetup
from contracts.hardware import Device
from contracts.steps import StepPlan
from execution.budget import pool_layout
from execution.graphs import Graphs, graph_sizes
from execution.inputs import StepInputs
from execution.integrity import SealedPool
from execution.launch import Launch
from execution.sampler import Sampler
from execution.scores import SCORED_ROWS, PendingScores
from execution.swapping import Swapper
from gpu_ops.selection import ops_for
from gpu_ops.transfer import upload
from modeling.collectives import Collectives
from modeling.decoder import Decoder


class Runner:
    def __init__(
        self,
        setup: RankSetup,
        weights: dict[str, Tensor],
        backends: list[str],
        group: Collectives,
        device: torch.device,
    ) -> None:
        model, shard, settings = setup.model, setup.shard, setup.settings
        self.setup, self.device, self.group = setup, device, group
        self.ops = ops_for(setup.device)
        self._decoder = Decoder(model, shard, weights, self.ops, group)
        self.sampler: Sampler | None = None  # one rank samples, and tells the others of its stage
        if shard.last_stage and shard.lane == 0:
            self.sampler = Sampler(settings.max_num_seqs, model.vocab, self.ops, device)
        self.graphs = Graphs()
        max_rows = max(setup.step_tokens, graph_sizes(setup.step_tokens)[-1])
        self._inputs = StepInputs(setup, max_rows, device)
        dtype = getattr(torch, setup.dtype)
        self._hidden = torch.zeros(max_rows, model.hidden, dtype=dtype, device=device)
        attention = AttentionSetup(
            heads=len(shard.heads),
            kv_heads=len(shard.kv_heads),
            head_size=model.head_size,
            block_size=settings.block_size,
            dtype=dtype,
            kv_dtype=getattr(torch, setup.kv_dtype),
            device=device,
            max_pieces=max(settings.max_num_seqs, graph_sizes(settings.max_num_seqs)[-1]),
            max_tokens=max_rows,
            table_width=self._inputs.table_width,
            windows=frozenset(model.windows[layer] for layer in shard.layers),
        )
        self.backend, self.attention = first_working(backends, attention)
        self.long_context: LongContext | None = None
        if dual := model.dual_chunk:
            parts = _parts_for(setup.device)(attention, dual.chunk)
            frequencies = self._decoder.frequencies
            self.long_context = LongContext(dual, attention, parts, frequencies, shard.heads)
        # Until the real pool exists, steps run on a pool of the scratch block alone.
        scratch = {
            name: torch.zeros(form.shape, dtype=getattr(torch, form.dtype), device=device)
            for name, form in pool_layout(setup).tensors(0).items()
        }
        self.pool = SealedPool(scratch, self.ops)
        self.swapper: Swapper | None = None

    def launch(self, plan: StepPlan) -> Launch:
        launch = Launch(plan, self.device)
        if self.swapper and plan.copies:
            self.swapper.to_host(plan.to_host)
            self.swapper.from_host(plan.from_host)
        logits = self.forward(plan)
        if self.sampler:
            for arrival in plan.arrivals:
                self.sampler.seat(arrival)
        if logits is not None:
            self._sample(plan, logits, launch)
        if plan.scorings and self.setup.shard.last_stage:
            self._score_prompts(plan, launch)
        if len(self._inputs.filled_blocks):
            self.pool.seal(self._inputs.filled_blocks)
        launch.close()
        return launch

    def forward(self, plan: StepPlan) -> Tensor | None:
        """The logits of the plan's sampled pieces, if it has any and this is the last stage."""
        shard, tokens = self.setup.shard, len(plan.tokens)
        kind: StepKind = "decode" if plan.decodes == len(plan.slots) else "mixed"
        batch = self.stage(plan, self.graphs.rows_for(kind, tokens))
        if not shard.first_stage:
            self.group.receive(self._hidden[:tokens])
        wanted = None
        if shard.last_stage and len(plan.sampled) < tokens:
            wanted = upload((np.cumsum(batch.counts) - 1)[plan.sampled], self.device)
        if wanted is not None and not (batch.graphed or plan.scorings):
            hidden = self.run_layers(tokens, wanted)
        else:
            self.graphs.run(self.graph_kind, batch.rows, self.run_layers)
            hidden = self._hidden[:tokens] if wanted is None else self._hidden[wanted]
        if not shard.last_stage:
            self.group.send_onward(hidden)
            return None
        return self._decoder.logits(hidden) if plan.sampled else None

    def stage(self, plan: StepPlan, graph_rows: int | None) -> AttentionBatch:
        self._batch = batch = self._inputs.load(plan, graph_rows)
        if self.long_context:
            batch = self.long_context.prepare(batch, self._inputs.prompt_lengths[batch.slots])
        self.attention.prepare(batch)
        return self._batch

    @property
    def graph_kind(self) -> str:
        """Which graph can replay the staged step."""
        if self.long_context and self.long_context.has_far_rows:
            return f"far {self._batch.kind} beside {self.attention.step_kind}"
        return self.attention.step_kind

    def run_layers(self, rows: int, wanted: Tensor | None = None) -> Tensor:
        """The part of a step that a graph holds."""
        inputs, hidden = self._inputs, self._hidden[:rows]
        if self.setup.shard.first_stage:
            hidden.copy_(self._decoder.embed(inputs.tokens(rows)))
        by_row = inputs.positions(rows), inputs.magnitudes(rows), inputs.places(rows)
        return self._decoder.forward(hidden, *by_row, self.pool.pages, self._attend, wanted)

    def _attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        long, window = self.long_context, self.setup.model.windows[layer]
        if not (long and long.has_far_rows):
            return self.attention.attend(queries, keys, values, window)
        if long.has_near_rows:
            out = self.attention.attend(queries, keys, values, window).contiguous()
        else:
            out = queries.new_empty(queries.shape)
        long.attend(layer, queries, keys, values, out)
        return out

    def _sample(self, plan: StepPlan, logits: Tensor, launch: Launch) -> None:
        batch, sampler = self._batch, self.sampler
        slots = batch.slots[plan.sampled]
        if sampler:
            tokens = sampler.sample(logits, slots, batch.lengths[plan.sampled])
            launch.tokens = tokens.to("cpu", non_blocking=True)
            launch.scores = sampler.score(logits, tokens, slots)
            launch.stuck = sampler.grammars.stuck(slots)
        else:
            tokens = logits.new_empty(len(slots), dtype=torch.int32)
        self.group.broadcast(tokens)
        self._inputs.last_sampled[upload(slots.astype(np.int64), self.device)] = tokens

    def _score_prompts(self, plan: StepPlan, launch: Launch) -> None:
        first_rows = self._batch.first_rows
        for piece, following, rivals in plan.scorings:
            hidden = self._hidden[first_rows[piece] :][: len(following)]
            tokens, scores = upload(np.array(following), self.device), PendingScores()
            for rows, some in zip(
                hidden.split(SCORED_ROWS), tokens.split(SCORED_ROWS), strict=True
            ):
                logits = self._decoder.logits(rows)  # every lane has a part in this
                if self.sampler:
                    scores.add(logits, some, [rivals] * len(rows))
            launch.prompt_scores.append(scores)


def _parts_for(device: Device) -> type[TorchParts]:
    if not device.ampere_or_later:
        return TorchParts
    from attention.long_context.triton_parts import TritonParts

    return TritonParts
