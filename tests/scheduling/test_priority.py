"""Priorities, and tenants' turns."""

import random

import pytest
from hypothesis import given, settings

from contracts.faults import FaultKind
from tests.scheduling.simulation import Simulation
from tests.scheduling.test_properties import churn, random_simulation, seeds


def run_steps(simulation, count):
    for _ in range(count):
        simulation.plan()
        simulation.commit()


def order_of_endings(simulation):
    simulation.finish()
    simulation.check_answers()
    return list(simulation.endings)


def test_the_lowest_value_goes_first_and_equals_go_by_arrival():
    simulation = Simulation(100, max_num_seqs=1)
    for number, priority in enumerate([5, 0, -2, 5, 0]):
        simulation.submit([number + 1], 3, priority=priority)
    assert order_of_endings(simulation) == [2, 1, 4, 0, 3]


def test_tenants_take_turns_within_a_priority():
    simulation = Simulation(100, max_num_seqs=1)
    for tenant in "aaaabbc":
        simulation.submit([1], 3, tenant=tenant)
    simulation.submit([1], 3, tenant="d", priority=1)
    assert order_of_endings(simulation) == [0, 4, 6, 1, 5, 2, 3, 7]


@pytest.mark.parametrize(("blocks", "slots"), [(1000, 4), (44, 256)], ids=["slots", "blocks"])
def test_an_urgent_request_preempts_no_more_than_it_needs_to_start(blocks, slots):
    simulation = Simulation(blocks, max_num_seqs=slots)
    for number in range(200):
        simulation.submit([number + 1] * 129, 15, stops=(), priority=2 if number == 1 else 1)
        run_steps(simulation, number < 4)
    queues = simulation.planner.queues
    assert set(queues.running) == {0, 1, 2, 3}
    urgent = simulation.submit([250] * 129, 15, stops=())
    run_steps(simulation, 2)
    assert simulation.answers[urgent]
    assert set(queues.running) == {urgent, 0, 2, 3} and queues.preemptions == 1


def test_a_full_pool_preempts_the_least_urgent_even_if_it_is_the_oldest():
    simulation = Simulation(8, block_size=4)
    bulk = simulation.submit([1] * 4, 24, stops=(), priority=1)
    run_steps(simulation, 2)
    urgent = simulation.submit([2] * 4, 24, stops=())
    assert order_of_endings(simulation) == [urgent, bulk]
    assert simulation.planner.queues.preemptions


def test_a_request_that_cannot_start_yet_preempts_nobody():
    simulation = Simulation(100, max_num_seqs=1)
    simulation.submit([1], 9, stops=(), priority=1)
    run_steps(simulation, 1)
    simulation.planner.queues.blocked.add(simulation.submit([2], 9))
    run_steps(simulation, 3)
    assert simulation.planner.queues.preemptions == 0


def test_a_less_urgent_prompt_does_not_overtake_one_that_waits_for_blocks():
    simulation = Simulation(40, max_num_batched_tokens=32)
    simulation.submit([1] * 400, 1)
    run_steps(simulation, 1)
    simulation.submit([2] * 400, 1)
    equal, bulk = simulation.submit([3], 1), simulation.submit([4], 1, priority=1)
    run_steps(simulation, 6)
    assert equal in simulation.endings and bulk not in simulation.endings


@pytest.mark.slow
@settings(max_examples=150, deadline=None, derandomize=True)
@given(seeds)
def test_no_mix_of_priorities_tenants_and_faults_changes_an_answer(seed):
    rng = random.Random(seed)
    simulation = random_simulation(rng)
    submit = simulation.submit
    simulation.submit = lambda *given, **more: submit(
        *given, priority=rng.randint(-1, 1), tenant=rng.choice("ab"), **more
    )
    churn(simulation, rng, list(FaultKind))
