"""How much work snapshots of recurrent state save, and how little they add."""

import random

import pytest

from contracts.cache_kinds import FullCache, StateCache
from contracts.faults import FaultKind
from kv.layout import blocks_needed
from tests.scheduling.simulation import Simulation
from tests.scheduling.test_windows import run_until_answered, tokens_computed_for

STATE_BLOCKS = 5
HYBRID = (FullCache(), StateCache(STATE_BLOCKS))


def simulate(blocks=2000, **more):
    return Simulation(blocks, groups=HYBRID, **more)


def text(length, seed=0):
    return random.Random(seed).choices(range(1, 1000), k=length)


def plans_until_idle(simulation):
    plans = []
    while step := simulation.plan():
        plans.append(step.plan)
        simulation.commit()
    simulation.check_answers()
    return plans


@pytest.mark.parametrize("steps", [1, 7, 64])
def test_an_answer_gets_a_snapshot_every_64_positions(steps):
    simulation = simulate(num_scheduler_steps=steps)
    simulation.submit(text(10), 260, stops=())
    plans = plans_until_idle(simulation)
    positions = [plan.snapshots[0] for plan in plans if plan.snapshots]
    assert positions == [64, 128, 192, 256]
    assert max(plan.steps for plan in plans) == steps


@pytest.mark.parametrize(
    ("length", "chunks"),
    [(20, [20]), (128, [128]), (1024, [1008, 16]), (1030, [1008, 22]), (3000, [2480, 512, 8])],
)
def test_a_prompt_is_cut_only_near_its_end(length, chunks):
    simulation = simulate()
    simulation.submit(text(length), 1)
    assert [plan.counts[0] for plan in plans_until_idle(simulation)] == chunks


def test_prompts_that_end_at_snapshots_share_their_steps():
    simulation = simulate()
    for seed in range(8):
        simulation.submit(text(200, seed), 1)
    assert [len(plan.tokens) for plan in plans_until_idle(simulation)] == [8 * 192, 8 * 8]


@pytest.mark.parametrize("caching", [False, True])
@pytest.mark.parametrize("answered", [1, 30, 100, 119])
def test_a_fault_repeats_about_one_interval_at_most(caching, answered):
    simulation = simulate(enable_prefix_caching=caching)
    run_until_answered(simulation, simulation.submit(text(10), 130, stops=()), answered)
    before = simulation.computed_tokens
    simulation.fault(FaultKind.OUTSIDE)
    simulation.finish()
    simulation.check_answers()
    last_snapshot = (10 + answered - 1) // 64 * 64
    assert simulation.computed_tokens - before == 10 + 129 - last_snapshot


def test_a_fault_repeats_only_the_end_of_a_long_prompt():
    simulation = simulate(max_num_batched_tokens=1000, enable_prefix_caching=False)
    simulation.submit(text(7000), 1)
    for _ in range(6):
        simulation.plan()
        simulation.commit()
    simulation.fault(FaultKind.OUTSIDE)
    assert plans_until_idle(simulation)[0].starts[0] == 4992


def test_a_next_turn_resumes_from_the_answer_or_else_from_the_prompt():
    simulation, prompt = simulate(), text(210)
    tokens_computed_for(simulation, prompt, 100)
    assert tokens_computed_for(simulation, prompt + simulation.answers[0] + [5] * 10) == 320 - 256
    # A chat template leaves out the answer's reasoning, and the prompt's last tokens with it.
    assert tokens_computed_for(simulation, prompt[:-4] + [5] * 14) == 220 - 192


def test_a_state_that_ran_past_a_stop_is_not_cached():
    simulation, prompt = simulate(num_scheduler_steps=30), text(60)
    tokens_computed_for(simulation, prompt, 20)
    answer = simulation.answers[0]
    simulation.submit(prompt, 20, stops=(answer[2],), salt=b"stopped")
    assert any(plan.snapshots for plan in plans_until_idle(simulation))
    simulation.submit(prompt + answer, 1, salt=b"stopped")
    assert plans_until_idle(simulation)[0].starts[0] == 0


def test_the_third_prompt_resumes_where_the_first_two_forked():
    simulation, system = simulate(), text(330)
    computed = [tokens_computed_for(simulation, system + text(70, seed)) for seed in range(1, 5)]
    assert computed == [400, 400, 80, 80]


def test_a_second_question_resumes_near_the_end_of_a_long_document():
    simulation, document = simulate(), text(3000)
    computed = [tokens_computed_for(simulation, document + text(40, seed)) for seed in range(1, 4)]
    assert computed == [3040, 3040 - 2512, 3040 - 2992]


@pytest.mark.parametrize(
    ("chunk", "head_start", "times"), [(100, 0, 1), (8192, 0, 1), (8192, 1, 2)]
)
def test_prompts_that_arrive_together_wait_for_the_snapshot_at_their_fork(chunk, head_start, times):
    """The shared part is computed twice only if the first has passed it when the others come."""
    simulation, system = simulate(max_num_batched_tokens=chunk), text(320)
    simulation.submit(system + text(70, 1), 1)
    for _ in range(head_start):
        simulation.plan()
    for seed in range(2, 11):
        simulation.submit(system + text(70, seed), 1)
    simulation.finish()
    simulation.check_answers()
    assert simulation.computed_tokens == times * 320 + 10 * 70


def test_choices_share_their_prompt():
    simulation = simulate(enable_prefix_caching=False)
    for seed in range(4):
        simulation.submit(text(100), 1, seed, has_siblings=True)
    simulation.finish()
    simulation.check_answers()
    assert simulation.computed_tokens == 100 + 3 * (100 - 80)


@pytest.mark.parametrize(("host_blocks", "computed"), [(0, 200), (100, 8)])
def test_an_evicted_snapshot_comes_back_from_the_host(host_blocks, computed):
    simulation = simulate(blocks_needed(HYBRID, 400, 16, 8192), host_blocks=host_blocks)
    for prompt in text(200), text(390, seed=1), text(390, seed=2):
        tokens_computed_for(simulation, prompt)
    assert tokens_computed_for(simulation, text(200)) == computed


def test_admission_reserves_three_states_a_request():
    simulation = simulate(4 * (3 * STATE_BLOCKS + 2))
    for seed in range(9):
        simulation.submit(text(10, seed), 5, stops=())
    assert len(simulation.plan().requests) == 4


def test_snapshots_go_on_when_answers_fill_the_pool():
    simulation = simulate(4 * (3 * STATE_BLOCKS + 2))
    queues, admitted_with = simulation.planner.queues, {}
    for seed in range(4):
        simulation.submit(text(10, seed), 300, stops=())
    while simulation.plan():
        simulation.commit()
        for running in queues.running.values():
            known = admitted_with.setdefault(running, len(running.request.tokens))
            assert running.computed - max(known, running.tables.state.last_position) <= 2 * 64
    simulation.check_answers()
    assert queues.preemptions
