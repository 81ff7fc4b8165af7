"""Drafts with no weights: what followed the answer's last few tokens when they came before."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from attention.interface import AttentionBatch
from contracts.arithmetic import ceil_div
from contracts.speculation import SpeculativeConfig
from execution.speculation.drafter import Drafter, Drafting
from gpu_ops.transfer import upload

if TYPE_CHECKING:
    from execution.runner import Runner

_SEARCHED_AT_A_TIME = 2**22  # tokens, which bounds the temporaries


class NgramDrafter(Drafter):
    """Its cache is each position's token."""

    def __init__(self, runner: Runner, config: SpeculativeConfig) -> None:
        self._runner = runner
        self._lengths = range(config.prompt_lookup_min, config.prompt_lookup_max + 1)

    def follow(self, batch: AttentionBatch, next_tokens: Tensor) -> None:
        inputs, rows = self._runner.inputs, len(next_tokens)
        # A row that is not stored goes to the scratch block.
        slot_mapping = inputs.slot_mappings(rows)[0].clamp(min=0)
        self._runner.pool.draft_pages.view(-1)[slot_mapping] = inputs.tokens(rows)

    def propose(self, drafting: Drafting) -> tuple[Tensor, np.ndarray]:
        runner, longest = self._runner, int(drafting.positions.max()) + drafting.most_accepted + 1
        positions = drafting.moved_on(drafting.positions, runner.device)
        requests = torch.stack([upload(drafting.slots, runner.device).long(), positions], dim=1)
        parts = requests.split(max(1, _SEARCHED_AT_A_TIME // longest))
        drafts = torch.cat([self._search(part, longest, drafting.depth) for part in parts], 1)
        runner.collectives.broadcast(drafts)  # After a fault, the ranks' caches may differ.
        return drafts, (drafts[0] >= 0).cpu().numpy()

    def _search(self, requests: Tensor, longest: int, count: int) -> Tensor:
        inputs, cache = self._runner.inputs, self._runner.pool.draft_pages[0, :, :, 0]
        slots, positions = requests.unbind(1)
        blocks = inputs.tables[0][slots, : ceil_div(longest, cache.shape[1])]
        tokens = cache[blocks].flatten(1)
        tokens.scatter_(1, positions[:, None], inputs.last_sampled[slots, None])
        return continuations(tokens, positions[:, None], self._lengths, count).T


def continuations(tokens: Tensor, last: Tensor, lengths: range, count: int) -> Tensor:
    """What followed the longest earlier match of each row's ending, or the latest such match.

    `last` is [rows, 1], the index of each row's last token. A row with no match gets -1s.
    """
    width = tokens.shape[1]
    ends = torch.arange(width, device=tokens.device)
    matching = ends < last
    best_end = torch.full_like(last, -1)
    for back in range(min(lengths[-1], width)):
        wanted = tokens.gather(1, (last - back).clamp(min=0))
        matching[:, :back] = False
        matching[:, back:] &= tokens[:, : width - back] == wanted
        if back + 1 in lengths:
            latest = torch.where(matching, ends, -1).amax(1, keepdim=True)
            best_end = torch.where(latest >= 0, latest, best_end)
    # A match so near the end that its continuation runs out is taken to repeat.
    offsets = torch.arange(count, device=tokens.device) % (last - best_end)
    return torch.where(best_end >= 0, tokens.gather(1, best_end + 1 + offsets), -1)
