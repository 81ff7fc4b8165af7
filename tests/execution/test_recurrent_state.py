"""A model with recurrent layers gives transformers' tokens, whatever it resumes from."""

from array import array
from collections import defaultdict, deque
from itertools import count

import numpy as np
import pytest
import torch

from contracts.errors import StartupError
from contracts.requests import Sampling, Submission
from kv.blocks import SCRATCH_BLOCK
from kv.layout import blocks_needed
from tests.support import models
from tests.support.hardware import GPU
from tests.support.local_engine import LocalEngine
from tests.support.local_group import local_group

ON_DEVICE = {"device": "cuda", "dtype": "float32"} if GPU else {}
PROMPT, SHORT_PROMPT = models.random_tokens(150), models.random_tokens(55, seed=1)
SCORED = Sampling(logprobs=0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return models.write_model(tmp_path_factory.mktemp("hybrid"), "qwen3.5")


def check_answer(folder, prompt, progress):
    """Log-probabilities show a slightly wrong state, which might change no token."""
    tokens = [entry.token for entry in progress]
    logits = models.reference_logits(folder, prompt + tokens[:-1])[len(prompt) - 1 :]
    expected, greedy = logits.log_softmax(1).max(1)
    assert tokens == greedy.tolist()
    assert [entry.score.logprob for entry in progress] == pytest.approx(expected.tolist(), abs=1e-3)


class Engine(LocalEngine):
    """Its pool starts out as NaN, and it checks every answer."""

    def __init__(self, folder, **settings):
        super().__init__(folder, **{"max_num_seqs": 4} | ON_DEVICE | settings)
        self.folder, self.queues, self.epochs = folder, self.planner.queues, count(1)
        self.computed, self.verified = 0, []
        self.spoil(keeping=set())

    def spoil(self, keeping):
        blocks = set(range(SCRATCH_BLOCK + 1, self.queues.pool.size + 1)) - keeping
        self.runner.pool.words[:, list(blocks)] = -1  # NaN in every type

    def serve(self, prompts, length, fault_at=(), damage=lambda: None, **more):
        """Faults come before the commits of these numbers. It notes what was computed."""
        for number, prompt in enumerate(prompts):
            self.submit(number, prompt, length, SCORED, **more)
        progress, launches = defaultdict(list), deque()
        self.computed, self.verified = 0, []
        for turn in count():
            while len(launches) < 2 and (step := self.planner.plan(0)):
                self.computed += len(step.plan.tokens) * step.plan.steps
                launches.append(self.runner.launch(step.plan))
            if not launches:
                break
            if turn in fault_at:
                launches.clear()
                damage()
                self.recover()
            else:
                for entry in self.planner.commit(launches.popleft().wait()):
                    progress[entry.id].append(entry)
        for number, prompt in enumerate(prompts):
            assert len(progress[number]) == length
            check_answer(self.folder, prompt, progress[number])
        assert self.queues.pool.used == 0
        assert self.runner.pool.intact(np.array([*self.queues.sealed_blocks()]))
        return [entry.token for entry in progress[0]]

    def recover(self):
        """Only sealed blocks outlive the fault, so every live state is damaged."""
        sealed = set(self.queues.sealed_blocks())
        self.spoil(keeping=sealed)
        self.verified.append(self.runner.pool.intact(np.array([*sealed])))
        self.planner.resume(next(self.epochs), kv_intact=self.verified[-1])


def smallest_pool(folder, tokens):
    return blocks_needed(LocalEngine(folder).runner.setup.cache_groups, tokens, 16, 8192)


def test_a_next_turn_resumes_from_a_snapshot_that_was_taken_inside_a_run(folder):
    engine = Engine(folder, num_scheduler_steps=7)
    answer = engine.serve([SHORT_PROMPT, SHORT_PROMPT[:52]], 80)
    engine.serve([[*SHORT_PROMPT, *answer, 5, 6]], 3)
    assert engine.computed == 55 + 80 + 2 - 128 + 2


@pytest.mark.parametrize("chunk", [11, 8192])
def test_prompts_resume_after_their_shared_system_prompt(folder, chunk):
    engine, computed = Engine(folder, max_num_batched_tokens=chunk), []
    for question in range(3):
        engine.serve([PROMPT[:70] + models.random_tokens(20, seed=2 + question)], 2)
        computed.append(engine.computed - 1)
    assert computed == [90, 90, 90 - 64]


def test_choices_share_their_prompt(folder):
    engine = Engine(folder, enable_prefix_caching=False)
    engine.serve([PROMPT] * 3, 3, has_siblings=True)
    assert engine.computed == 150 + 2 * (150 - 128) + 3 * 2


def test_a_snapshot_comes_back_from_the_host(folder):
    engine = Engine(folder, blocks=smallest_pool(folder, 160), host_blocks=99)
    for prompt in PROMPT, PROMPT[::-1], PROMPT[1:], PROMPT:
        engine.serve([prompt], 2)
    assert engine.computed == 150 - 128 + 1


def test_a_prompt_is_scored_once_through_a_fault(folder):
    engine = Engine(folder, max_num_batched_tokens=50)
    engine.submit(0, PROMPT, 1, Sampling(prompt_logprobs=0), scores_prompt=True)
    for _ in range(3):
        engine.planner.commit(engine.runner.launch(engine.planner.plan(0).plan).wait())
    engine.recover()
    [progress] = engine.progress()
    logprobs = models.reference_logits(folder, PROMPT).log_softmax(1)
    expected = logprobs[torch.arange(149), PROMPT[1:]].tolist()
    found = [score.logprob for score in progress.prompt_report.scores]
    assert found == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("host_blocks", [0, 99])
def test_a_preempted_request_goes_on(folder, host_blocks):
    # Both are admitted, and then their KV grows into what was reserved for their snapshots.
    blocks = 2 * smallest_pool(folder, 8) + 1
    engine = Engine(folder, blocks=blocks, host_blocks=host_blocks)
    engine.serve([PROMPT[:10], SHORT_PROMPT[:10]], 150)
    assert engine.queues.preemptions


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "caching"), [(1, False), (5, True)])
def test_faults_all_along_an_answer_change_no_token(folder, steps, caching):
    """A fault follows every second commit, so it finds snapshots pending and just committed."""
    engine = Engine(folder, num_scheduler_steps=steps, enable_prefix_caching=caching)
    engine.serve([PROMPT, SHORT_PROMPT], 50 if steps == 1 else 90, fault_at=range(0, 999, 3))
    assert len(engine.verified) > 10 and all(engine.verified)


def test_a_replay_leaves_sealed_pages_alone(folder):
    engine = Engine(folder, max_num_batched_tokens=40, enable_prefix_caching=False)
    runner, planner = engine.runner, engine.planner
    engine.submit(0, SHORT_PROMPT, 2)
    planner.commit(runner.launch(planner.plan(0).plan).wait())
    sealed = [*engine.queues.sealed_blocks()]
    runner.pool.words[:, sealed] = 0  # A replay would store the same KV again, which wouldn't show.
    planner.resume(1, kv_intact=True)
    plan = planner.plan(0).plan
    runner.launch(plan).wait()
    assert plan.starts[0] == 0 and len(sealed) == 2 and not runner.pool.words[:, sealed].any()


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_damaged_snapshot_is_found_and_not_used(folder, is_damaged):
    engine = Engine(folder, enable_prefix_caching=False)

    def damage():
        [snapshot] = engine.queues.running[0].tables.state.snapshots
        engine.runner.pool.words[0, snapshot.blocks[0], 5] ^= is_damaged << 30

    engine.serve([SHORT_PROMPT], 16, fault_at=[12], damage=damage)
    assert engine.verified == [not is_damaged]
    # Twelve steps had committed and two were in flight.
    assert engine.computed == (55 + 13) + (55 + 15) - (0 if is_damaged else 64)


def test_a_pool_without_room_for_one_state_is_refused(folder):
    with pytest.raises(StartupError, match=r"recurrent state.*num_gpu_blocks_override"):
        LocalEngine(folder, num_gpu_blocks_override=3)


@pytest.mark.slow
def test_stages_with_and_without_recurrent_layers_resume_from_snapshots(folder):
    """Each of the three stages has one layer."""
    with local_group(folder, 1, 3) as group:
        prompt = SHORT_PROMPT
        for turn in range(2):
            submission = Submission(turn, array("i", prompt), len(prompt) + 15, SCORED)
            group.planner.queues.add(submission)
            progress = list(group.progress())
            check_answer(folder, prompt, progress)
            prompt = prompt + [entry.token for entry in progress]
    assert progress[0].prompt_report.cached_tokens == 64
