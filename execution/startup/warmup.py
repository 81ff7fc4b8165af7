"""Made-up steps that load kernels, measure cost and memory, and capture graphs.

They name no blocks, so they store no KV, and a standby can run them on the pool that the active
group is using. Ranks may differ in GPU and backend, but their collectives must pair up, so they
first agree on the steps.
"""

from array import array
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from attention.choice import GATHERED_KEYS
from contracts.arithmetic import ceil_div
from contracts.images import ImageChunk
from contracts.requests import Penalties, Sampling
from contracts.steps import LAST_SAMPLED, NewRequest, Scoring, StepCost, StepPlan
from execution.graphs import graph_sizes
from execution.runner import Runner
from execution.sampling.scores import SCORED_ROWS
from execution.startup.tower_cost import SMALL_IMAGE_TOKENS, made_up_image, measure_tower
from kv.blocks import SCRATCH_BLOCK

_SLOW_LINK = 4e9  # bytes a second to the host, as on a card with few PCIe lanes
_SLOW_GPU_COPY, _SLOW_CPU_COPY = 2e11, 5e8  # bytes a second within the pool, checksums included
_FILTERED = Sampling(temperature=1.0, top_p=0.9, top_k=20)
_LAVISH = replace(_FILTERED, penalties=Penalties(1, 1, 2), bias=((0, 1.0),), logprobs=20)


def made_up_plan(
    runner: Runner,
    chunks: Sequence[tuple[int, int]],
    sampling: Sampling = _FILTERED,
    prompt_length: int = 0,
) -> StepPlan:
    """A plan for (start, count) chunks, decodes first. Its tokens vary, to spread over experts."""
    starts, counts = zip(*chunks, strict=True)
    slots = array("i", range(len(chunks)))
    tokens = np.random.default_rng(0).integers(runner.setup.model.vocab_size, size=sum(counts))
    return StepPlan(
        epoch=0,
        sequence=0,
        slots=slots,
        starts=array("i", starts),
        counts=array("i", counts),
        decodes=int(np.cumprod(np.equal(counts, 1)).sum()),
        tokens=array("i", tokens),
        sampled=slots,
        new_requests=[NewRequest(slot, sampling, prompt_length) for slot in slots],
    )


def _run_image(runner: Runner, tokens: int, is_last: bool = False) -> None:
    """A step with an image of about so many tokens, at the context's start or its end."""
    setup = runner.setup
    if setup.model.tower and setup.device.is_gpu:
        image = made_up_image(setup.model.tower, min(tokens, setup.context))
        count = min(image.tokens, setup.step_tokens, setup.context)
        start = setup.context - count if is_last else 0
        images = [ImageChunk(0, replace(image, start=start), is_new=True)]
        runner.launch(replace(made_up_plan(runner, [(start, count)]), images=images)).wait()


def _with_and_without_adapters(runner: Runner, plan: StepPlan) -> list[StepPlan]:
    """They only read the first adapter slot, so it doesn't matter what is in it."""
    if not runner.setup.settings.enable_lora:
        return [plan]
    adapted = [new_request._replace(adapter_slot=0) for new_request in plan.new_requests]
    return [replace(plan, new_requests=adapted), plan]


def load_kernels(runner: Runner) -> None:
    """Use every kernel once, so that no real step waits for a compiler."""
    setup, groups = runner.setup, runner.groups.values()
    own_sizes = list(runner.decoder.warm_up_rows)
    if runner.speculator:
        own_sizes += runner.speculator.drafter.warm_up_rows
    own = own_sizes, setup.device.ampere_or_later
    answers = runner.collectives.exchange("warm-up", own, whole_group=True)
    sizes, have_triton = zip(*answers, strict=True)
    step_sizes, plans = sorted({1, 2, 40}.union(*sizes)), []
    for tokens in step_sizes:
        plan = made_up_plan(runner, _filling(runner, tokens, decodes=1))
        plans += _with_and_without_adapters(runner, plan)
    # A prompt's lone token is no decode, and a tensor of one row may have other strides.
    plans.append(replace(made_up_plan(runner, [(0, 1)], _LAVISH), decodes=0))
    if setup.shard.stages == 1 and setup.context > 1:
        plans.append(replace(made_up_plan(runner, [(0, 1)]), steps=2))
    if setup.shard.stages > 1:
        plans.append(replace(made_up_plan(runner, [(0, 1)]), tokens=array("i", [LAST_SAMPLED])))
    if any(have_triton):
        from execution.startup.precompiling import compiling_in_parallel

        with compiling_in_parallel(), runner.decoder.shortened():
            _use_kernels(runner, plans, step_sizes)
        plans += [
            made_up_plan(runner, [(chunk.start, chunk.count)], prompt_length=chunk.prompt_length)
            for group in groups
            for chunk in group.warm_up_chunks(setup.context, setup.step_tokens)
        ]
    _use_kernels(runner, plans, step_sizes)
    _run_image(runner, SMALL_IMAGE_TOKENS)


def _use_kernels(runner: Runner, plans: list[StepPlan], step_sizes: list[int]) -> None:
    for plan in plans:
        runner.launch(plan).wait()
    if runner.speculator and min(runner.setup.step_tokens, runner.setup.context) > 4:
        for requests in sorted({1, min(2, runner.setup.settings.max_num_seqs)}):
            plan = made_up_plan(runner, [(0, 1)] * requests)
            runner.launch(plan).wait()
            runner.speculator.warm_up(plan)
    logits = torch.zeros(1, runner.setup.model.vocab_size, device=runner.device)
    runner.ops.mask(logits, logits[0, :1].long(), logits[:, ::32].int())
    runner.pool.intact(np.array([SCRATCH_BLOCK]))
    if runner.setup.state_blocks:
        runner.pool.copy_and_seal(torch.full((1, 2), SCRATCH_BLOCK, device=runner.device))
    _use_head(runner, step_sizes)


def _use_head(runner: Runner, sizes: list[int]) -> None:
    """It may have another format than the layers, and gets only the rows that a step samples."""
    setup = runner.setup
    if setup.shard.last_stage:
        most = min(max(setup.settings.max_decodes, SCORED_ROWS), setup.step_tokens)
        for rows in sorted({min(size, most) for size in sizes}):
            runner.decoder.logits(runner.hidden[:rows])


def run_largest_step(runner: Runner) -> None:
    """The most tokens and the most logits, with a chunk at the end of the context."""
    setup = runner.setup
    _run_image(runner, setup.context, is_last=True)
    chunks = _filling(runner, setup.step_tokens, decodes=setup.settings.max_num_seqs)
    # Deep enough in all for backends that gather keys to gather their most.
    depth = ceil_div(GATHERED_KEYS, len(chunks))
    chunks = [(min(depth, setup.context - count), count) for _, count in chunks]
    chunks[0] = (setup.context - chunks[0][1], chunks[0][1])
    for plan in _with_and_without_adapters(runner, made_up_plan(runner, chunks, _LAVISH)):
        runner.launch(plan).wait()


def measure_cost(runner: Runner) -> StepCost:
    setup = runner.setup
    count, depth = (2048, 8192) if setup.device.is_gpu else (48, 1024)
    count = min(count, setup.step_tokens, max(1, setup.context // 2))
    depth = min(depth, setup.context - count)

    def seconds(start: int, count: int, scored: int = 0) -> float:
        plan = made_up_plan(runner, [(start, count)], Sampling())
        if scored:
            plan.scorings.append(Scoring(0, plan.tokens[:scored], 1))
        return min(runner.launch(plan).wait().seconds for _ in range(2))

    fixed, shallow, deep = seconds(0, 1), seconds(0, count), seconds(depth, count)
    pairs = StepCost.pairs(depth, count) - StepCost.pairs(0, count)
    # The floors keep noise from making work look free.
    per_token = max(shallow - fixed, shallow / 2) / count
    per_pair = max(deep - shallow, deep / 50) / max(pairs, 1)
    scored = min(count, SCORED_ROWS)
    per_scored = max(seconds(0, scored, scored) - seconds(0, scored), 0.0) / scored
    per_copy = setup.pool_layout.block_bytes / _SLOW_LINK
    state_bytes = setup.state_blocks * setup.pool_layout.block_bytes
    per_state_copy = state_bytes / (_SLOW_GPU_COPY if setup.device.is_gpu else _SLOW_CPU_COPY)
    image = measure_tower(runner)
    return StepCost(fixed, per_token, per_pair, per_copy, per_scored, per_state_copy, image)


def capture_graphs(runner: Runner) -> None:
    if not runner.setup.device.is_gpu or runner.setup.settings.enforce_eager:
        return
    shared = agree_on_graphs(runner)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for rows, start, count in sorted(shared, reverse=True):
            for plan in _with_and_without_adapters(runner, made_up_plan(runner, [(start, count)])):
                runner.prepare(plan, rows)
                runner.graphs.capture(runner.graph_kind, rows, runner.run_layers)
                if runner.speculator:
                    runner.speculator.capture_beside()
        if runner.speculator:
            runner.speculator.drafter.capture_proposing()
    torch.cuda.synchronize()


def agree_on_graphs(runner: Runner) -> set[tuple[int, int, int]]:
    """The graphs that all of the stage's ranks can have, and will all choose for the same steps.

    NCCL needs a collective to be eager on every rank, or replayed from one capture on every rank.
    A backend may choose a step's graph in a way of its own, which only its like would follow.
    """
    possible = _possible_graphs(runner)
    own = list(runner.backends.values())
    names = runner.collectives.exchange("backends", own, whole_group=False)
    ranks_differ = len(set(map(tuple, names))) > 1
    # A step runs with no graph if a rank's own kinds of layer choose differently, which is slow.
    if ranks_differ or len(own) > 1:
        groups = runner.attention_groups.values()
        answers = [group.backend.keep_to_batch_kinds() for group in groups]
        if ranks_differ and not all(answers):
            possible = []
    by_rank = runner.collectives.exchange("graphs", possible, whole_group=False)
    return set.intersection(*(set(map(tuple, graphs)) for graphs in by_rank))


def _possible_graphs(runner: Runner) -> list[tuple[int, int, int]]:
    """Each one's rows, then the start and count of a chunk that makes a step of its kind."""
    if not runner.decoder.fits_graphs:
        return []
    setup, groups = runner.setup, runner.groups.values()
    limits = {"decode": setup.settings.max_decodes, "mixed": setup.graph_tokens}
    graphs = [
        (rows, 0, 1 if kind == "decode" else 2)
        for kind in limits
        if all(kind in group.graphs for group in groups)
        for rows in graph_sizes(min(limits[kind], setup.graph_tokens))
        if kind == "decode" or rows > 1
    ]
    decode_sizes = [rows for rows, _, count in graphs if count == 1]
    for rows in decode_sizes:
        starts = {start for group in groups for start in group.graph_starts(setup.context, rows)}
        graphs += [(rows, start, 1) for start in starts]
    return graphs


def _filling(runner: Runner, tokens: int, decodes: int) -> list[tuple[int, int]]:
    """Up to `decodes` single tokens, then prompts, for `tokens` in all if the limits allow."""
    setup = runner.setup
    tokens, slots = min(tokens, setup.step_tokens), setup.settings.max_num_seqs
    chunks: list[tuple[int, int]] = []
    while tokens and len(chunks) < slots:
        later = slots - len(chunks) - 1
        single = len(chunks) < decodes and tokens - 1 <= later * setup.context
        chunks.append((0, 1 if single else min(tokens, setup.context)))
        tokens -= chunks[-1][1]
    return chunks
