"""How long a run of decodes is. The property tests check that runs change no answer."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from contracts.faults import FaultKind
from contracts.steps import StepCost
from scheduling.lookahead import has_room
from scheduling.runs import CallCost
from tests.scheduling.simulation import Simulation


def decoding(counts, blocks=100, **settings):
    """A simulation whose steps take 1 ms, in which these answers have had two tokens each."""
    simulation = Simulation(blocks, **settings)
    simulation.run_seconds = 0.0105
    for number, count in enumerate(counts):
        simulation.submit([1, 2, number], count, stops=())
    for _ in range(2):
        assert simulation.plan().plan.steps == 1, "no decode has been timed yet"
        simulation.commit()
    return simulation


def test_a_run_fills_its_time_and_ends_with_the_shortest_answer():
    simulation = decoding([100, 16])
    assert [simulation.plan().plan.steps for _ in range(3)] == [10, 4, 10]
    simulation.finish()
    simulation.check_answers()


def test_a_prompt_under_way_allows_no_run():
    simulation = decoding([100], max_num_batched_tokens=8)
    simulation.submit([3] * 60, 20, stops=())
    [_, prompt] = simulation.submissions
    while not simulation.answers[prompt]:
        assert simulation.plan().plan.steps == 1
        simulation.commit()
    assert simulation.plan().plan.steps > 1


def test_a_run_shrinks_rather_than_preempt():
    simulation = decoding([12, 12], blocks=4, block_size=4)
    assert simulation.plan().plan.steps == 2
    assert simulation.planner.queues.preemptions == 0


@pytest.mark.parametrize(
    ("workers", "call", "run"),
    [(8, 0.0003, 0.010), (8, 0.003, 0.030), (8, 0.02, 0.050), (1, 0.003, 0.010)],
)
def test_a_groups_runs_lengthen_with_the_cost_of_a_call(workers, call, run):
    cost = CallCost(workers)
    for _ in range(300):
        cost.observe(call)
    assert cost.run_seconds == pytest.approx(run, rel=0.01)


def test_a_fault_inside_a_run_holds_up_the_innocent_for_a_few_steps_only():
    simulation = decoding([200] * 8, blocks=200)
    simulation.run_seconds, in_flight, steps_alone = 0.05, simulation.planner.in_flight, []

    def trap():
        plan = in_flight[0].plan
        steps_alone.append(simulation.planner.isolating)
        for running, start, count in zip(
            in_flight[0].requests, plan.starts, plan.counts, strict=True
        ):
            if running.request.submission.id == 3 and start <= 20 < start + count + plan.steps - 1:
                simulation.fault(FaultKind.ERROR)
                return True
        return False

    simulation.finish(trap)
    simulation.check_answers()
    assert [n for n, ending in simulation.endings.items() if ending != "length"] == [3]
    assert simulation.epoch == 3 and sum(steps_alone) <= 8 * 4


@pytest.mark.parametrize(
    ("decode_seconds", "token_seconds", "step_tokens"),
    [(9e-3, 2e-5, 512), (9e-3, 8e-6, 1024), (25e-3, 8e-6, 2048), (2e-3, 4e-6, 1024)],
    ids=["dense", "slow decodes", "experts", "quicker than a launch"],
)
def test_the_chunk_beside_decodes_takes_about_as_long_as_they_do(
    decode_seconds, token_seconds, step_tokens
):
    simulation = decoding([100], blocks=900, cost=StepCost(1e-3, token_seconds, 1e-12))
    simulation.planner.clock.observe_decodes_share(decode_seconds, 0, 0)
    simulation.submit([3] * 3000, 20, stops=())
    assert len(simulation.plan().plan.tokens) == step_tokens


def test_a_burst_gets_larger_chunks_once_its_decodes_turn_slow():
    """A few decodes read few experts, so their time says nothing of a crowd's."""
    simulation = decoding([100], blocks=900, cost=StepCost(1e-3, 1e-5, 1e-12))
    simulation.submit([3] * 6000, 20, stops=())
    sizes = []
    for decodes_seconds in 0.003, 0.025, 0.003, 0.003:
        sizes.append(len(simulation.plan().plan.tokens))
        seconds = decodes_seconds + 1e-5 * sizes[-1]
        simulation.results[0] = replace(simulation.results[0], seconds=seconds)
        simulation.commit()
    assert sizes == [512, 512, 2048, 512]


@pytest.mark.parametrize(("run_seconds", "calls"), [(0.010, 3), (0.030, 6)])
def test_dearer_calls_are_sent_further_ahead(run_seconds, calls):
    in_flight = []
    while has_room(in_flight, 1, run_seconds):
        in_flight.append(SimpleNamespace(seconds=0.005))
    assert len(in_flight) == calls
