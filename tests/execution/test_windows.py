"""Models whose window layers free their old pages give transformers' tokens."""

from collections import deque

import numpy as np
import pytest

from contracts.requests import Sampling
from kv.blocks import SCRATCH_BLOCK
from kv.layout import blocks_needed, cache_groups
from tests.support import models
from tests.support.hardware import GPU
from tests.support.local_engine import LocalEngine

ON_DEVICE = {"device": "cuda", "dtype": "float32", "enforce_eager": True} if GPU else {}
BLOCK_SIZE, CHUNK, COUNT = 16, 24, 50
PROMPT = models.random_tokens(150)  # The models' window is 20 tokens.


class WindowModel:
    def __init__(self, folder):
        self.folder = folder
        self.answer = models.reference_answer(folder, PROMPT, COUNT)
        self.groups = cache_groups(LocalEngine(folder).runner.setup.model.cache_kinds)
        self.fewest_blocks = blocks_needed(self.groups, len(PROMPT) + COUNT, BLOCK_SIZE, CHUNK)

    def engine(self, blocks, **more):
        """Its pool starts out as NaN, and it counts the tokens that it computes."""
        engine = LocalEngine(
            self.folder, blocks=blocks, max_num_batched_tokens=CHUNK, **ON_DEVICE, **more
        )
        spoil(engine, range(SCRATCH_BLOCK + 1, blocks + 1))
        engine.computed, launch = [], engine.runner.launch
        engine.runner.launch = lambda plan: engine.computed.append(len(plan.tokens)) or launch(plan)
        return engine


def spoil(engine, blocks):
    engine.runner.pool.pages[:, list(blocks)] = float("nan")


@pytest.fixture(scope="module", params=["mistral-window", "qwen2-window"])
def model(request, tmp_path_factory):
    return WindowModel(models.write_model(tmp_path_factory.mktemp("window"), request.param))


def test_a_pool_too_small_for_the_whole_sequence_serves_it(model):
    assert model.fewest_blocks * BLOCK_SIZE < (len(PROMPT) + COUNT) * len(model.groups)
    engine = model.engine(model.fewest_blocks)
    assert engine.generate([PROMPT], COUNT) == [model.answer]
    assert sum(engine.computed) == len(PROMPT) + COUNT - 1


def test_requests_that_compete_for_a_small_pool_reuse_slots_and_blocks(model):
    others = [models.random_tokens(length, seed=length) for length in (5, 90, 40)]
    expected = [models.reference_answer(model.folder, prompt, COUNT) for prompt in others]
    engine = model.engine(model.fewest_blocks * 3 // 2, max_num_seqs=2)
    assert engine.generate([PROMPT, *others], COUNT) == [model.answer, *expected]


@pytest.mark.parametrize("from_host", [False, True], ids=["device", "host"])
def test_a_prompt_resumes_from_the_prefix_cache(model, from_host):
    engine = model.engine(model.fewest_blocks, host_blocks=99) if from_host else model.engine(99)
    engine.generate([PROMPT], 1)
    engine.generate([models.random_tokens(190, seed=1)], 1)
    engine.computed.clear()
    fork = [*PROMPT[:100], 5, 6]
    assert engine.generate([fork], 10) == [models.reference_answer(model.folder, fork, 10)]
    assert sum(engine.computed) == 102 % BLOCK_SIZE + 9


def test_choices_share_their_prompt(model):
    engine = model.engine(99, enable_prefix_caching=False)
    answers = [[], [], []]
    for number in range(3):
        engine.submit(number, PROMPT, 20, Sampling(), has_siblings=True)
    for progress in engine.progress():
        answers[progress.id].append(progress.token)
    assert answers == [model.answer[:20]] * 3
    assert sum(engine.computed) == len(PROMPT) + 2 * (len(PROMPT) % BLOCK_SIZE) + 3 * 19


@pytest.mark.parametrize("caching", [False, True])
def test_a_rewind_needs_only_the_sealed_blocks(model, caching):
    engine = model.engine(model.fewest_blocks, enable_prefix_caching=caching)
    planner, launches, answer, faults = engine.planner, deque(), [], [4, 20, 45]
    engine.submit(0, PROMPT, COUNT)
    for turn in range(200):
        while len(launches) < 2 and (step := planner.plan(0)):
            launches.append(engine.runner.launch(step.plan))
        if turn in faults:
            launches.clear()
            sealed = set(planner.queues.sealed_blocks())
            spoil(engine, set(range(SCRATCH_BLOCK + 1, model.fewest_blocks + 1)) - sealed)
            assert sealed and engine.runner.pool.intact(np.array([*sealed]))
            planner.resume(epoch=turn, kv_intact=True)
        elif launches:
            answer += [progress.token for progress in planner.commit(launches.popleft().wait())]
    assert answer == model.answer
    repeated = sum(engine.computed) - (len(PROMPT) + COUNT - 1)
    assert 0 < repeated <= 2 * CHUNK + len(faults) * (BLOCK_SIZE + 2)
