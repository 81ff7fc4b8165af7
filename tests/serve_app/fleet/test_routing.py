"""Routing, in front of real planners and prefix caches."""

import random
from array import array
from collections import Counter

import pytest

from serve_app.fleet.routing import Candidate, PrefixIndex, choose, routing_keys
from tests.scheduling.simulation import Simulation

BLOCKS, BLOCK_SIZE = 400, 16
CONVERSATIONS, TURNS, ANSWER = 48, 4, 8


class Engines:
    def __init__(self, count, route):
        self.simulations = [Simulation(BLOCKS, block_size=BLOCK_SIZE) for _ in range(count)]
        self.indexes = [PrefixIndex(BLOCKS * BLOCK_SIZE) for _ in range(count)]
        self.route, self.taken = route, Counter()

    def loads(self):
        return [len(each.submissions) - len(each.endings) for each in self.simulations]

    def submit(self, prompt):
        """Returns the engine's simulation, and the request there."""
        keys = routing_keys(array("i", prompt), b"")
        engine = self.route(list(map(Candidate, self.loads(), self.indexes)), keys)
        self.indexes[engine].add(keys)
        self.taken[engine] += 1
        simulation = self.simulations[engine]
        number = simulation.submit(prompt, ANSWER, stops=())
        return simulation, simulation.planner.queues.waiting[number]

    def step(self):
        for simulation in self.simulations:
            simulation.plan()
            simulation.commit()


def share_of_later_turns_that_hit(engines, at_once, system_tokens):
    """A hit has the whole of the conversation's last prompt, but for a partial block."""
    rng = random.Random(0)

    def words(count):
        return rng.choices(range(1, 1000), k=count)

    system = words(system_tokens)
    idle = [(system, 0, 0) for _ in range(CONVERSATIONS)]  # tokens, last prompt's length, turn
    busy, hits = [], []
    while idle or busy:
        while idle and len(busy) < at_once:
            tokens, earlier, turn = idle.pop(rng.randrange(len(idle)))
            prompt = tokens + words(rng.randint(20, 120))
            busy.append((*engines.submit(prompt), prompt, earlier, turn))
        engines.step()
        for entry in [entry for entry in busy if entry[1].submission.id in entry[0].endings]:
            busy.remove(entry)
            simulation, request, prompt, earlier, turn = entry
            if turn:
                hits.append(request.prompt_report.cached_tokens > earlier - BLOCK_SIZE)
            if turn + 1 < TURNS:
                answer = simulation.answers[request.submission.id]
                idle.append((prompt + answer, len(prompt), turn + 1))
    return sum(hits) / len(hits)


def least_loaded(candidates, keys):
    least = min(candidate.load for candidate in candidates)
    return random.Random(keys[-1]).choice([n for n, c in enumerate(candidates) if c.load == least])


@pytest.mark.parametrize(("at_once", "system_tokens"), [(1, 100), (8, 0), (24, 100)])
def test_later_turns_hit_when_conversations_overflow_any_one_cache(at_once, system_tokens):
    engines = Engines(4, choose)
    assert share_of_later_turns_that_hit(engines, at_once, system_tokens) >= 0.9
    assert max(engines.taken.values()) < 0.4 * CONVERSATIONS * TURNS


@pytest.mark.parametrize(("count", "route"), [(1, choose), (4, least_loaded)])
def test_they_miss_on_one_engine_or_when_routed_by_load_alone(count, route):
    assert share_of_later_turns_that_hit(Engines(count, route), 8, 0) < 0.8


@pytest.mark.parametrize("own_tokens", [0, 40])
def test_one_hot_prefix_is_spread_over_the_engines(own_tokens):
    engines, rng = Engines(4, choose), random.Random(0)
    hot = rng.choices(range(1, 1000), k=1000)
    for _ in range(64):
        engines.submit(hot + rng.choices(range(1, 1000), k=own_tokens))
    assert max(engines.loads()) <= 24


def test_a_long_conversation_of_short_turns_stays_on_its_engine():
    indexes, prompt, homes = [PrefixIndex(10**6) for _ in range(2)], list(range(50_000)), set()
    for turn in range(100):
        prompt += [turn] * 100
        keys = routing_keys(array("i", prompt), b"")
        home = choose([Candidate(0, index) for index in indexes], keys)
        indexes[home].add(keys)
        homes.add(home)
    assert len(homes) == 1 and len(keys) < 300


def test_another_salt_matches_nothing_and_the_oldest_prompt_is_forgotten_from_its_end():
    index, prompts = PrefixIndex(100), [array("i", [token] * 64) for token in range(2)]
    for prompt in prompts:
        index.add(routing_keys(prompt, b""))
    assert [index.match(routing_keys(prompt, b"")).tokens for prompt in prompts] == [32, 64]
    assert index.match(routing_keys(prompts[1], b"tenant")).tokens == 0
