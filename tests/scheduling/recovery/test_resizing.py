"""Which topology an engine takes on the GPUs that are left, and when it moves."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from contracts.errors import StartupError
from contracts.settings import parse_settings
from contracts.shard import Topology
from scheduling.recovery.resizing import PROBATION_SECONDS, SPARE_SECONDS, Move, Resizer, Situation
from scheduling.recovery.topologies import best_topology, place_ranks

TP2, TP3 = Topology(2), Topology(3)
DELAY = 30


def anything(topology):
    return True


@pytest.mark.parametrize(
    ("full", "min_gpus", "nodes", "best"),
    [
        ((8, 1), 4, [7], (7, 1)),
        ((8, 1), 4, [3], None),
        ((8, 1), 4, [7, 1], (8, 1)),
        ((8, 2), 4, [8], (8, 1)),
        ((8, 2), 4, [8, 7], (7, 2)),
        ((8, 2), 4, [8, 6], (6, 2)),
        ((4, 4), 4, [4, 4, 4, 3], (4, 3)),
        ((4, 4), 4, [4, 4, 3, 3], (3, 4)),
        ((1, 4), 2, [3], (1, 3)),
        ((2, 2), 2, [2, 1], (2, 1)),
        ((2, 2), 3, [2, 1], (1, 3)),
    ],
)
def test_the_best_topology(full, min_gpus, nodes, best):
    found = best_topology(Topology(*full), min_gpus, dict(enumerate(nodes)), anything)
    assert found == (best and Topology(*best))


def test_a_topology_that_the_model_refuses_is_passed_over():
    found = best_topology(Topology(8), 2, {"a": 7}, lambda topology: 8 % topology.tp_size == 0)
    assert found == Topology(4)


@given(
    st.builds(Topology, st.integers(1, 8), st.integers(1, 4)),
    st.integers(1, 32),
    st.dictionaries(st.sampled_from("abcde"), st.integers(0, 8)),
    st.booleans(),
)
def test_a_choice_keeps_its_bounds_and_can_be_placed(full, min_gpus, gpus, whole_stages):
    min_gpus = min(min_gpus, full.gpus)
    best = best_topology(full, min_gpus, gpus, anything, whole_stages)
    assert (best is None) == (sum(gpus.values()) < min_gpus)
    if best:
        assert best == full or min_gpus <= best.gpus < full.gpus
        nodes = place_ranks(gpus, best)
        assert len(nodes) == best.gpus and Counter(nodes) <= Counter(gpus)


class Engine:
    """TP 3 on three nodes, which looks at its GPUs every second. Each letter is a node's GPU."""

    def __init__(self, fits=anything, **settings):
        settings = {"model": "any", "tensor_parallel_size": 3, "min_gpus": 2} | settings
        self.resizer = Resizer(parse_settings(settings), fits, has_whole_stages=False)
        self.topology, self.now = TP3, 0

    def watch(self, reserved, free="", phase="serving", seconds=3000, **signs):
        """Its first move, and how long that took. None if it stays."""
        situation = Situation(self.topology, phase, Counter(reserved), Counter(free), **signs)
        for waited in range(seconds):
            self.now += 1
            if phase == "serving":
                self.resizer.note_serving()
            if move := self.resizer.review(situation, self.now):
                self.topology = move.topology
                return move, waited
        return None

    def lose_node(self, reserved="ab", free="", **options):
        return self.watch(reserved, free, "rebuilding", has_lost_node=True, **options)


def test_it_shrinks_within_its_reservation_and_grows_back():
    engine = Engine()
    assert engine.lose_node() == (Move(TP2, keeps_reservation=True), SPARE_SECONDS)
    assert engine.watch("ab") is None
    assert engine.watch("abd") == (Move(TP3, keeps_reservation=True), DELAY)
    assert engine.watch("abd", free="ef") is None


def test_it_stays_if_ray_finds_a_spare_in_time():
    engine = Engine()
    assert engine.lose_node(seconds=2) is None
    assert engine.watch("abd", phase="rebuilding") is None


@pytest.mark.parametrize("min_gpus", [None, 2])
def test_free_gpus_of_any_shape_come_before_shrinking(min_gpus):
    move, _ = Engine(min_gpus=min_gpus).lose_node("", free="dde")
    assert move == Move(TP3, keeps_reservation=False)


def test_a_node_that_returns_with_a_gpu_missing_is_used():
    move, _ = Engine().lose_node("", free="aa")
    assert move == Move(TP2, keeps_reservation=False)


def test_it_waits_without_leave_to_shrink_or_enough_gpus_or_memory():
    assert Engine(min_gpus=None).lose_node() is None
    assert Engine().lose_node("a") is None
    assert Engine(fits=lambda topology: False).lose_node() is None


@pytest.mark.parametrize(
    ("min_gpus", "free", "topology"), [(2, "", TP2), (2, "d", TP3), (None, "d", TP3)]
)
def test_a_failing_gpu_is_left_at_once(min_gpus, free, topology):
    outcome = Engine(min_gpus=min_gpus).watch("aaa", free, "failed", failing_node="a")
    assert outcome == (Move(topology, keeps_reservation=False), 0)


def test_a_failing_gpu_is_kept_if_there_is_no_other_way():
    assert Engine(min_gpus=None).watch("aaa", phase="failed", failing_node="a") is None


def test_gpus_that_are_free_for_a_moment_are_not_grown_onto():
    engine = Engine()
    engine.lose_node()
    for _ in range(5):
        assert engine.watch("ab", free="d", seconds=DELAY) is None
        assert engine.watch("ab", seconds=1) is None


def test_a_node_that_comes_and_goes_must_stay_ever_longer():
    engine, waits = Engine(), []
    for _ in range(6):
        engine.lose_node()
        waits.append(engine.watch("abc")[1])
    assert waits == [DELAY * factor for factor in (1, 2, 4, 8, 16, 16)]
    engine.now += PROBATION_SECONDS
    engine.lose_node()
    assert engine.watch("abc")[1] == DELAY


def test_a_growth_that_fails_to_start_is_undone_and_tried_much_later():
    engine = Engine()
    engine.lose_node()
    engine.watch("abc")
    assert engine.watch("abc", phase="failed") == (Move(TP2, keeps_reservation=True), 0)
    move, waited = engine.watch("abc")
    assert move.topology == TP3 and waited > PROBATION_SECONDS


def test_a_smaller_topology_that_fails_to_start_gives_way_to_the_next():
    engine = Engine()
    engine.lose_node()
    move, _ = engine.watch("ab", phase="failed")
    assert move.topology == Topology(1, 2)


def test_a_failure_that_other_gpus_would_not_mend_moves_nothing():
    engine = Engine()
    assert engine.watch("abc", phase="failed") is None
    engine.lose_node()
    assert engine.watch("ab", phase="failed", needs_operator=True) is None


def test_a_minimum_above_the_engines_size_is_refused():
    with pytest.raises(StartupError, match=r"min_gpus can't be 4: .* only 3"):
        Engine(min_gpus=4)
