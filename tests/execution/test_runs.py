"""A run of decode steps gives what the same steps give one by one."""

import pytest

from contracts.requests import Penalties, Sampling
from tests.support import dual_chunk, models
from tests.support.hardware import DEVICE, needs_gpu
from tests.support.local_engine import LocalEngine

PROMPTS = [models.random_tokens(length, seed=length) for length in (3, 30, 14, 9, 21)]
SAMPLINGS = [
    Sampling(),
    Sampling(temperature=1, seed=1),
    Sampling(temperature=0.8, top_p=0.9, top_k=9, seed=2, logprobs=2),
    Sampling(penalties=Penalties(0.5, 0.5, 1.5), bias=((5, 3.0),), logprobs=0),
    Sampling(allowed_tokens=(7, 8, 9), bad_words=((7, 7), (8, 8), (9, 9))),
]


def outputs(folder, prompts, samplings, count, steps, **settings):
    """In float32, since a run cuts the attention otherwise, and 16 bits would round that apart."""
    settings |= {"dtype": "float32", "num_scheduler_steps": steps, "max_num_seqs": 8}
    engine = LocalEngine(folder, DEVICE.type, **settings)
    launch, runs = engine.runner.launch, []
    engine.runner.launch = lambda plan: runs.append(plan.steps) or launch(plan)
    for number, (prompt, sampling) in enumerate(zip(prompts, samplings, strict=True)):
        engine.submit(number, prompt, count, sampling)
    progress = sorted(engine.progress(), key=lambda entry: (entry.id, entry.position))
    assert max(runs) == steps
    return [(entry.token, entry.score and entry.score.top_tokens) for entry in progress]


@pytest.mark.parametrize("variant", ["llama", "qwen2-window", "qwen3-moe"])
def test_every_sampling_option_holds_in_a_run(tmp_path, variant):
    case = models.write_model(tmp_path, variant), PROMPTS, SAMPLINGS, 30
    assert outputs(*case, steps=7) == outputs(*case, steps=1)


def test_a_run_crosses_into_the_next_dual_chunk(tmp_path):
    folder = dual_chunk.write_model(tmp_path)
    prompt = models.random_tokens(dual_chunk.CONFIG["chunk_size"] // 2)
    [answer] = LocalEngine(folder, num_scheduler_steps=16).generate([prompt], 2 * len(prompt))
    dual_chunk.check_greedy(folder, prompt, answer)


@needs_gpu
def test_a_run_through_graphs_with_long_contexts_and_a_shared_prefix(tmp_path):
    shared = models.random_tokens(3500)
    prompts = [shared + models.random_tokens(100 + n, seed=n + 1) for n in range(7)]
    case = models.write_model(tmp_path, "llama"), prompts, [Sampling()] * 7, 40
    assert outputs(*case, steps=16, blocks=2000) == outputs(*case, steps=1, blocks=2000)
