"""Random arrivals, cancellations, memory pressure and faults. Each seed is one schedule.

The models have full attention, windows or both, and some have recurrent state too. The simulation
checks every read and write.
"""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from contracts.cache_kinds import FullCache, StateCache, WindowCache
from contracts.faults import FaultKind
from kv.layout import blocks_needed
from tests.scheduling.simulation import Simulation

seeds = st.integers(0, 2**32)
thorough = settings(max_examples=500, deadline=None, derandomize=True)
POISON = 99
BACKENDS = ["fixed", "changeable", "changing"]


def random_groups(rng):
    full, window, other = FullCache(), *(WindowCache(rng.randint(2, 14)) for _ in range(2))
    state = StateCache(blocks=rng.randint(1, 4), snapshot_interval=rng.choice([1, 4, 7]))
    paged = [(full,), (full,), (window,), (full, window), (full, window, window), (window, other)]
    return rng.choice([*paged, (full, state), (full, state), (full, state), (full, window, state)])


def random_simulation(rng, **settings):
    groups, block_size = random_groups(rng), rng.choice([1, 2, 4])
    chunk = rng.choice([1, 5, 20, 200])
    # The longest request is 48 tokens, and the smallest pool that start-up accepts just holds it.
    fewest = blocks_needed(groups, 48, block_size, chunk)
    return Simulation(
        blocks=rng.choice([fewest, rng.randint(fewest, 5 * fewest // 2), 3 * fewest]),
        groups=groups,
        block_size=block_size,
        host_blocks=rng.choice([0, 3, 30, 300]),
        max_num_seqs=rng.choice([1, 3, 16]),
        max_num_batched_tokens=chunk,
        enable_prefix_caching=rng.random() < 0.8,
        enable_chunked_prefill=rng.random() < 0.8,
        pipeline_parallel_size=rng.choice([1, 1, 2, 3]),
        num_scheduler_steps=rng.choice([1, 1, 2, 7]),
        **settings,
    )


def arrive(simulation, rng, poisonous=False):
    prompt = [rng.randint(1, 2)] * rng.randint(0, 24) + rng.choices([1, 2], k=rng.randint(1, 6))
    if poisonous:
        prompt[rng.randrange(len(prompt))] = POISON
    return simulation.submit(prompt, rng.randint(1, 18), seed=rng.randint(0, 2))


def arrive_with_choices(simulation, rng):
    prompt, scores = rng.choices([1, 2], k=rng.randint(1, 30)), rng.random() < 0.3
    for seed in range(rng.randint(2, 4)):
        count = rng.randint(1, 18)
        simulation.submit(prompt, count, seed, has_siblings=True, scores_prompt=scores and not seed)


def churn(simulation, rng, faults=()):
    for _ in range(rng.randint(10, 150)):
        roll = rng.random()
        if roll < 0.02:
            arrive_with_choices(simulation, rng)
        elif roll < 0.18:
            arrive(simulation, rng)
        elif roll < 0.23 and simulation.submissions:
            simulation.cancel(rng.randrange(len(simulation.submissions)))
        elif roll < 0.28 and faults:
            simulation.now += rng.choice([0, 100])
            simulation.fault(rng.choice(faults), rng.random() < 0.7, rng.choice(BACKENDS))
        elif roll < 0.7 and len(simulation.results) < 4:
            simulation.plan()
        else:
            simulation.commit()
        simulation.audit()
    simulation.finish()
    simulation.check_answers()


@thorough
@given(seeds)
def test_nothing_leaks_starves_or_is_written_while_shared(seed):
    rng = random.Random(seed)
    churn(random_simulation(rng), rng)


@pytest.mark.slow
@thorough
@given(seeds)
def test_no_rejected_draft_reaches_an_answer_or_a_cache(seed):
    rng = random.Random(seed)
    fixed = [[1, rng.randint(1, 16), rng.randint(1, 6)]] if rng.random() < 0.7 else None
    config = {"method": "ngram", "num_speculative_tokens_per_batch_size": fixed}
    simulation = random_simulation(rng, speculative_config=config)
    simulation.acceptance = rng.choice([0, 0.5, 0.8, 1])
    churn(simulation, rng, list(FaultKind) if rng.random() < 0.5 else ())


@pytest.mark.slow
@thorough
@given(seeds)
def test_no_fault_changes_an_answer(seed):
    rng = random.Random(seed)
    churn(random_simulation(rng), rng, list(FaultKind))


@pytest.mark.slow
@thorough
@given(seeds)
def test_faults_from_outside_fail_nobody(seed):
    rng = random.Random(seed)
    simulation = random_simulation(rng)
    churn(simulation, rng, [FaultKind.OUTSIDE])
    assert "fault" not in simulation.endings.values()


@pytest.mark.slow
@thorough
@given(seeds, st.sampled_from([FaultKind.ERROR, FaultKind.DEATH, FaultKind.DEADLINE]))
def test_a_poisonous_request_fails_alone_within_three_swaps(seed, kind):
    rng = random.Random(seed)
    simulation = random_simulation(rng)
    count = rng.randint(1, 12)
    culprit = rng.randrange(count)
    for number in range(count):
        arrive(simulation, rng, poisonous=number == culprit)

    def trap():
        poisoned = POISON in simulation.planner.in_flight[0].plan.tokens
        if poisoned:
            simulation.fault(kind, rng.random() < 0.7, rng.choice(BACKENDS[:2]))
        return poisoned

    simulation.finish(trap)
    simulation.check_answers()
    assert [n for n, ending in simulation.endings.items() if ending == "fault"] == [culprit]
    assert simulation.epoch <= 3


@pytest.mark.slow
@thorough
@given(seeds)
def test_steps_that_are_too_large_fail_nobody(seed):
    rng = random.Random(seed)
    simulation = random_simulation(rng)
    for _ in range(rng.randint(1, 12)):
        arrive(simulation, rng)

    def trap():
        too_large = len(simulation.planner.in_flight[0].plan.tokens) > 16
        if too_large:
            simulation.fault(FaultKind.OUT_OF_MEMORY)
        return too_large

    simulation.finish(trap)
    simulation.check_answers()
    assert "fault" not in simulation.endings.values()


@thorough
@given(st.integers(2, 12))
def test_a_backend_that_always_faults_is_blamed_in_place_of_the_requests(count):
    simulation, verdicts = Simulation(100), []
    for number in range(count):
        simulation.submit([number] * 5, 8)

    def trap():
        broken = not any(verdict.blames_backend for verdict in verdicts)
        if broken:
            verdicts.append(simulation.fault(FaultKind.ERROR, backend="changeable"))
        return broken

    simulation.finish(trap)
    simulation.check_answers()
    assert len(verdicts) == 4 and "fault" not in simulation.endings.values()
