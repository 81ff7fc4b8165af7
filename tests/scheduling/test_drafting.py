"""When the scheduler gives drafts, going by the times and the acceptance that it has seen."""

from dataclasses import replace

from tests.scheduling.simulation import Simulation

PLAIN, VERIFYING = 1e-3, 1.3e-3  # a step's seconds


class OneStream:
    """The first step with drafts after one without takes `cold_seconds`."""

    def __init__(self, acceptance, cold_seconds=VERIFYING):
        self.simulation = Simulation(100, speculative_config={"method": "ngram"})
        self.simulation.acceptance, self.cold_seconds = acceptance, cold_seconds
        self.stall, self._had_drafts = 0.0, False

    def speed_up(self, answers):
        """Over plain decoding, for so many answers of 100 tokens."""
        simulation, seconds = self.simulation, 0.0
        for _ in range(answers):
            simulation.submit([1, 2], 100, stops=())
            while step := simulation.plan():
                time = self._seconds(bool(step.plan.drafts))
                simulation.results[0] = replace(simulation.results[0], seconds=time)
                simulation.commit()
                seconds += time
        return answers * 100 * PLAIN / seconds

    def _seconds(self, has_drafts):
        is_warm, self._had_drafts = self._had_drafts, has_drafts
        if not has_drafts:
            return PLAIN
        stall, self.stall = self.stall, 0.0
        return stall + (VERIFYING if is_warm else self.cold_seconds)


def test_a_stall_in_the_first_step_with_drafts_does_not_put_an_end_to_them():
    stream = OneStream(acceptance=0.8)
    stream.stall = 0.3
    stream.speed_up(answers=1)
    assert stream.speed_up(answers=3) > 2


def test_a_drafter_that_is_always_wrong_costs_next_to_nothing():
    stream = OneStream(acceptance=0.0, cold_seconds=3e-3)
    assert stream.speed_up(answers=20) > 0.98


def test_drafts_come_back_when_they_are_right_again_however_dear_the_probes_were():
    stream = OneStream(acceptance=0.0, cold_seconds=3e-3)
    stream.speed_up(answers=40)
    stream.simulation.acceptance = 0.9
    stream.speed_up(answers=15)
    assert stream.speed_up(answers=3) > 2
