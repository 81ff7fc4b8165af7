"""Whatever is drafted, the tokens, their scores and the caches are those of plain decoding."""

import random
from array import array
from collections import deque

import numpy as np
import pytest
import torch

from contracts.faults import FaultKind
from contracts.requests import Grammar, Penalties, Sampling, ThoughtBudget, Vocabulary
from execution.runner import Runner
from execution.speculation.drafter import Drafter
from tests.support import drafters, dual_chunk, models
from tests.support.drafters import fixed
from tests.support.hardware import DEVICE
from tests.support.local_engine import LocalEngine

VOCABULARY = Vocabulary(models.byte_tokenizer().to_str(), models.VOCAB, [models.END], None)
SHARED = models.random_tokens(40, seed=99)
PLAIN = [
    Sampling(),
    Sampling(temperature=1, seed=1, logprobs=1),
    Sampling(temperature=0.8, top_p=0.9, top_k=9, seed=2, logprobs=2),
]
SHAPED = [
    Sampling(penalties=Penalties(0.5, 0.5, 1.5), bias=((5, 3.0),), logprobs=0),
    Sampling(allowed_tokens=(7, 8, 9), bad_words=((7, 7), (8, 8), (9, 9))),
    Sampling(temperature=1, seed=3, grammar=Grammar("start: /([a-f]{3}[0-9],){9}/")),
    Sampling(temperature=1, seed=4, min_tokens=13, bias=((models.END, 30.0),)),
    Sampling(thought_budget=ThoughtBudget(6, models.THINK, models.END_THINK, True)),
    Sampling(allowed_tokens=(7, 8), bad_words=((7, 7), (8, 7), (8, 8))),  # It gets stuck.
]


class Guesser(Drafter):
    """It knows the answers, and gets each draft wrong at random."""

    def __init__(self, engine, texts, rng):
        self.engine, self.texts, self.rng = engine, texts, rng

    def follow(self, batch, next_tokens):
        pass

    def propose(self, drafting):
        numbers = {r.slot: number for number, r in self.engine.planner.queues.running.items()}
        drafts, device = [], self.engine.runner.device
        positions = drafting.moved_on(drafting.positions, device).tolist()
        for slot, position in zip(drafting.slots, positions, strict=True):
            right = self.texts[numbers[slot]][position + 1 :] + [0] * drafting.depth
            wrong = [self.rng.randrange(models.VOCAB) for _ in range(drafting.depth)]
            drafts.append([w if self.rng.random() < 0.25 else r for r, w in zip(right, wrong)])  # noqa: B905
        found = np.array([self.rng.random() < 0.9 for _ in drafts])
        return torch.tensor(drafts, dtype=torch.int32, device=device).T, found


def engine_for(folder, **settings):
    settings = {"max_num_seqs": 8, "max_num_batched_tokens": 64, "dtype": "float32"} | settings
    engine = LocalEngine(folder, DEVICE.type, **settings)
    engine.runner.sampler.grammars.learn(VOCABULARY)
    return engine


def replace_worker(engine):
    """The new one has only the weights and the pool, in which unsealed blocks are spoiled."""
    old, weights = engine.runner, engine.store.weights.tensors
    new = engine.runner = Runner(
        old.setup, weights, old.setup.backends, old.collectives, old.device
    )
    new.pool, new.swapper = old.pool, old.swapper
    new.sampler.grammars.learn(VOCABULARY)
    if isinstance(old.speculator.drafter, Guesser):
        new.speculator.drafter = old.speculator.drafter
    sealed = set(engine.planner.queues.sealed_blocks())
    assert new.pool.intact(np.array(list(sealed), int))
    new.pool.pages[:, list(set(range(1, new.pool.pages.shape[1])) - sealed)] = torch.nan


def outputs(engine, requests, rng=None, faults=0.0):
    """With `rng`, requests arrive at random, and up to three plans are in flight."""
    waiting, launched, progress, epoch = deque(enumerate(requests)), deque(), [], 0
    planner = engine.planner
    while waiting or planner.queues.running or planner.queues.waiting or launched:
        while waiting and (rng is None or rng.random() < 0.3):
            number, (prompt, count, sampling) = waiting.popleft()
            engine.submit(number, prompt, count, sampling, stop_tokens=frozenset([models.END]))
        while len(launched) < (rng.randint(1, 3) if rng else 2) and (step := planner.plan(0)):
            launched.append(engine.runner.launch(step.plan))
        if launched and rng and rng.random() < faults:
            launched.clear()
            planner.judge(FaultKind.OUTSIDE, 0, "fixed")
            replace_worker(engine)
            planner.resume(epoch := epoch + 1, kv_intact=True)
        elif launched:
            progress += planner.commit(launched.popleft().wait())
    assert engine.runner.pool.intact(np.array(list(planner.queues.sealed_blocks()), int))
    answers = [[] for _ in requests]
    for entry in progress:
        score = entry.score and (
            entry.score.top_tokens,
            pytest.approx(entry.score.logprob, abs=1e-3),
        )
        answers[entry.id].append((entry.token, entry.finish, score))
    return answers


def cached_blocks(engine):
    pool = engine.planner.queues.pool
    return {key: engine.runner.pool.pages[:, block] for key, block in pool._block_of.items()}


def check_against_plain(folder, seed, samplings, config=None, **settings):
    """Without a `config`, the drafter is a guesser."""
    rng = random.Random(seed)
    requests = [
        (SHARED[: rng.choice([0, 40])] + models.random_tokens(rng.randint(1, 30), n), count, each)
        for n, (each, count) in enumerate((each, rng.randint(30, 70)) for each in samplings)
    ]
    plain = engine_for(folder, blocks=600, block_size=settings.get("block_size", 16))
    plain.runner.pool.pages[:, 1:] = torch.nan
    expected = outputs(plain, requests)
    texts = [
        prompt + [token or 0 for token, _, _ in answer]
        for (prompt, _, _), answer in zip(requests, expected, strict=True)
    ]
    speculation = fixed(rng.randint(2, 5), **config or {"method": "ngram"})
    engine = engine_for(folder, speculative_config=speculation, **settings)
    if config is None:
        engine.runner.speculator.drafter = Guesser(engine, texts, rng)
    assert outputs(engine, requests, rng, faults=0.04) == expected
    counts = engine.planner.drafting.counts
    assert 20 < sum(counts.accepted_by_position) < counts.drafted
    right, found = cached_blocks(plain), cached_blocks(engine)
    shared = right.keys() & found.keys()
    assert len(shared) > 5
    for key in shared:
        used = ~right[key].isnan()  # A snapshot doesn't fill its last block.
        assert used.all() or plain.runner.setup.state_blocks
        torch.testing.assert_close(found[key][used], right[key][used], atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("variant", ["llama", "gemma3", "qwen3.5"])
def test_a_drafter_that_guesses_changes_nothing(tmp_path, variant):
    check_against_plain(models.write_model(tmp_path, variant), 0, PLAIN + SHAPED)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ngram", "draft_model", "eagle3", "mtp"])
def test_nor_does_any_real_drafter_through_the_loss_of_workers(tmp_path, method):
    target, config = drafters.write_pair(tmp_path, method)
    hot = Sampling(temperature=30, seed=6)  # The noise decides, so any drafter is often right.
    check_against_plain(target, 1, [*PLAIN, *SHAPED, hot, hot], config, num_scheduler_steps=2)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 7))
def test_nor_in_runs_with_other_blocks_and_preemption(tmp_path, seed):
    folder = models.write_model(tmp_path, ["qwen3.5-moe", "mistral-window", "llama"][seed % 3])
    samplings = PLAIN * 2 + (SHAPED if seed > 3 else [])
    blocks = 160 if seed % 3 == 0 else 50
    settings = {"num_scheduler_steps": 1 + seed % 4, "block_size": 4, "host_blocks": 40}
    check_against_plain(folder, seed, samplings, blocks=blocks, **settings)


def test_drafts_cross_into_the_next_dual_chunk(tmp_path):
    folder = dual_chunk.write_model(tmp_path)
    prompt = models.random_tokens(dual_chunk.CONFIG["chunk_size"] // 2)
    [answer] = LocalEngine(folder).generate([prompt], 2 * len(prompt))
    engine = LocalEngine(folder, speculative_config=fixed(5, method="ngram"))
    engine.runner.speculator.drafter = Guesser(engine, [prompt + answer], random.Random(0))
    assert engine.generate([prompt], 2 * len(prompt)) == [answer]


def test_an_answer_may_end_with_the_context(tmp_path):
    folder, prompt = models.write_model(tmp_path, "llama"), array("i", SHARED)
    [answer] = LocalEngine(folder).generate([prompt], 24)
    config = fixed(5, model=str(folder))
    engine = LocalEngine(folder, max_model_len=64, num_scheduler_steps=3, speculative_config=config)
    assert engine.generate([prompt], 24) == [answer]
