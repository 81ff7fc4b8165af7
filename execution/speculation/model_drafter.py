"""Drafts from a small model: a draft model, EAGLE-3, or the target's own multi-token prediction.

`modeling/drafters/` says how each differs. Those that read the target's hidden states join the
*feature* of position i to the token at i + 1, so their passes run one position behind the tokens.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from attention.cache_group import attention_groups
from attention.interface import AttentionBatch
from contracts.steps import decode_plan
from execution.graphs import graph_sizes
from execution.inputs import skip_steps
from execution.rank_setup import RankSetup
from execution.sampling.sampler import Draws
from execution.speculation.drafter import Drafter, Drafting
from execution.startup.backends import load_groups
from modeling.decoder import Decoder
from modeling.drafters.spec import DrafterSpec, own_tensors
from modeling.layers.rank_weights import RankWeights

if TYPE_CHECKING:
    from execution.runner import Runner

_FOLLOWING, _PROPOSING = "drafter following", "drafter proposing"


class ModelDrafter(Drafter):
    def __init__(self, runner: Runner, setup: RankSetup, backends: list[str]) -> None:
        model, target, device = setup.model, runner.decoder, runner.device
        assert isinstance(model, DrafterSpec)
        self._runner, self._inputs = runner, runner.inputs
        max_rows, dtype = runner.inputs.max_rows, getattr(torch, setup.dtype)
        names, groups = load_groups(setup, backends, device, max_rows, runner.inputs.table_width)
        self._groups = attention_groups(groups)
        table = model.rank_table(setup.shard, target.rank.table)
        tensors = own_tensors(target.rank.tensors)
        if model.shares_vocabulary:  # Otherwise its layers have the same names as the target's.
            tensors = target.rank.tensors | tensors
        rank = RankWeights(setup.shard, table, tensors, runner.ops, runner.collectives)
        self._decoder = Decoder(model, rank, setup.draft_places, groups)
        self.warm_up_rows = tuple(self._decoder.warm_up_rows)
        self._joint = model.joint.load(rank, target) if model.joint else None
        # A last layer stores its KV before it attends, so one layer can follow with no attention.
        self._attends_to_follow = len(model.layers) > 1
        self._has_graphs = self._agree_on_graphs(list(names.values()))

        self._tokens = torch.zeros(max_rows, dtype=torch.int32, device=device)
        self._no_rows = torch.zeros(0, dtype=torch.int64, device=device)
        most = min(setup.settings.max_num_seqs, setup.step_tokens)
        self._sizes = graph_sizes(most)
        vocab, width = runner.setup.model.vocab_size, runner.setup.model.hidden_size
        self._logits = torch.zeros(max(most, self._sizes[-1]), vocab, dtype=dtype, device=device)
        if model.joint:
            layers = model.joint.target_layers
            self._states = self._logits.new_zeros(max_rows, len(layers) * width)
            self._features = self._logits.new_zeros(max_rows, model.hidden_size)
            target.taps = dict(zip(layers, self._states.split(width, dim=1), strict=True))

    def follow(self, batch: AttentionBatch, next_tokens: Tensor) -> None:
        if self._joint:  # Logits that aren't numbers yield the token -1.
            torch.clamp(next_tokens, min=0, out=self._tokens[: len(next_tokens)])
        self._runner.graphs.run(self._prepare_following(batch), batch.rows, self._follow)

    def propose(self, drafting: Drafting) -> tuple[Tensor, np.ndarray]:
        runner, requests = self._runner, len(drafting.slots)
        batch = self._prepare_proposing(drafting)
        tokens = self._tokens[:requests].copy_(self._inputs.tokens(requests))
        if self._joint:
            last_rows = drafting.moved_on(drafting.last_rows, runner.device)
            self._features[:requests] = self._features[last_rows]
        runner.graphs.run(_PROPOSING, batch.rows, self._propose)
        draws, drafts = self._draws(drafting), tokens.new_empty(drafting.depth, requests)
        for step in range(drafting.depth):
            if step > 0:
                batch = self._advance(batch, step)
                runner.graphs.run(_PROPOSING, batch.rows, self._propose)
            if runner.sampler:
                drawn = runner.sampler.draw(self._logits[:requests], draws, step)
                torch.clamp(drawn, min=0, out=tokens)
            runner.collectives.broadcast(tokens)
            drafts[step] = tokens
        return drafts, np.ones(requests, bool)

    def capture_following(self, batch: AttentionBatch) -> None:
        if self._attends_to_follow and not self._can_capture(batch.kind):
            return
        graphs, kind = self._runner.graphs, self._prepare_following(batch)
        if graphs.rows_for(kind, batch.rows) is None:
            graphs.capture(kind, batch.rows, self._follow)

    def capture_proposing(self) -> None:
        if not self._can_capture("decode"):
            return
        plan = decode_plan(np.zeros(1, int), np.zeros(1, int))
        for rows in reversed(self._sizes):
            self._prepare(self._inputs.load(plan, rows)[0])
            self._runner.graphs.capture(_PROPOSING, rows, self._propose)

    def _agree_on_graphs(self, backends: list[str]) -> bool:
        """A collective must be replayed from a graph on all of a stage's ranks, or on none."""
        predictable = [group.backend.keep_to_batch_kinds() for group in self._groups.values()]
        own = [backends, all(predictable) and self._decoder.fits_graphs]
        by_rank = self._runner.collectives.exchange("drafter", own, whole_group=False)
        return all(answer == [backends, True] for answer in by_rank)

    def _can_capture(self, kind: str) -> bool:
        return self._has_graphs and all(kind in group.graphs for group in self._groups.values())

    def _prepare_following(self, batch: AttentionBatch) -> str:
        """Returns the kind of graph that can replay it."""
        if not self._attends_to_follow:
            return _FOLLOWING
        self._prepare(batch)
        return f"{_FOLLOWING} {batch.kind}"

    def _prepare_proposing(self, drafting: Drafting) -> AttentionBatch:
        """The passes are a run of decodes, which is planned for any count of accepted drafts."""
        starts = drafting.positions - 1 if self._joint else drafting.positions
        plan = decode_plan(drafting.slots, starts, steps=drafting.most_accepted + drafting.depth)
        batch = self._inputs.load(plan, self._runner.graphs.rows_for(_PROPOSING, len(starts)))[0]
        self._prepare(batch)
        if drafting.accepted is None:
            return batch
        self._inputs.skip_ahead(drafting.accepted, drafting.depth)
        moved = [g.backend.skip_ahead(batch, drafting.accepted) for g in self._groups.values()]
        # A backend that advances on the host knows the true starts, which are the greatest.
        return max(moved, key=lambda each: each.starts.sum())

    def _draws(self, drafting: Drafting) -> Draws | None:
        """With the target's own noise, a draft is kept whenever the two models nearly agree."""
        sampler, steps = self._runner.sampler, drafting.most_accepted + drafting.depth
        if sampler is None:
            return None
        draws = sampler.prepare(drafting.slots, drafting.positions + 1, steps).draws
        if draws is None or drafting.accepted is None:
            return draws
        return draws._replace(keys=skip_steps(draws.keys, drafting.accepted, drafting.depth))

    def _prepare(self, batch: AttentionBatch) -> None:
        for group in self._groups.values():
            group.prepare(batch, self._inputs.prompt_lengths)

    def _advance(self, batch: AttentionBatch, step: int) -> AttentionBatch:
        batch = batch.advanced()
        self._inputs.advance(step)
        for group in self._groups.values():
            group.advance(batch, self._inputs.prompt_lengths)
        return batch

    # These are the parts that graphs hold.

    def _follow(self, rows: int) -> None:
        tokens = self._tokens[:rows] if self._joint else self._inputs.tokens(rows)
        if self._joint:
            self._features[:rows] = self._joint.features(self._states[:rows])
        self._run_layers(tokens, kept_rows=self._no_rows)

    def _propose(self, rows: int) -> None:
        hidden = self._run_layers(self._tokens[:rows])
        logits = self._decoder.logits(hidden)
        if self._joint:
            self._features[:rows] = self._joint.next_features(hidden)
            self._joint.write_logits(logits, self._logits[:rows])
        else:
            self._logits[:rows] = logits

    def _run_layers(self, tokens: Tensor, kept_rows: Tensor | None = None) -> Tensor:
        rows, hidden = len(tokens), self._decoder.embed(tokens)
        if self._joint:
            hidden = self._joint.join(hidden, self._features[:rows])
        slot_mappings = dict.fromkeys(self._groups, self._inputs.slot_mappings(rows)[0])
        positions, pages = self._inputs.positions(rows), self._runner.pool.draft_pages
        return self._decoder.forward(hidden, positions, slot_mappings, pages, kept_rows)
