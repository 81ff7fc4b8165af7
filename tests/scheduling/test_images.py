"""Images that attend both ways, through random crowds, small pools, cache hits and faults."""

import random

from hypothesis import given, settings
from hypothesis import strategies as st

from contracts.cache_kinds import FullCache, WindowCache
from contracts.faults import FaultKind
from contracts.images import Image, ImageCost, Pixels
from contracts.steps import StepCost
from kv.layout import blocks_needed
from tests.scheduling.simulation import Simulation

GROUPS = FullCache(), WindowCache(6)
BLOCK_SIZE, BUDGET, LONGEST = 4, 12, 70
PIXELS = Pixels((1,), b"pixels")


class ImageSimulation(Simulation):
    def _new_group(self):
        super()._new_group()
        self.embedded = {}  # by slot

    def _execute(self, step):
        plan = step.plan
        for new_request in plan.new_requests:
            self.embedded.pop(new_request.slot, None)
        expected = []
        for chunk, running in enumerate(step.requests):
            start, end = plan.starts[chunk], plan.starts[chunk] + plan.counts[chunk]
            for image in running.request.submission.images:
                if image.start < end and start < image.end:
                    assert image.end <= end or not image.both_ways
                    expected.append((chunk, image.start))
        assert [(chunk, image.start) for chunk, image, _ in plan.images] == expected
        for chunk, image, is_new in plan.images:
            if is_new:
                assert image.pixels == PIXELS
                self.embedded[plan.slots[chunk]] = image.start
            assert self.embedded[plan.slots[chunk]] == image.start
        assert len(plan.tokens) <= BUDGET or plan.images
        return super()._execute(step)


def prompt_with_images(rng, both_ways):
    prompt, images = [1] * rng.randrange(3), []
    for _ in range(rng.randrange(5)):
        tokens = rng.choice([1, 5, BUDGET])
        images.append(Image(len(prompt), (1, tokens), PIXELS, rng.choice([b"a", b"b"]), both_ways))
        prompt += [2] * tokens + [3] * rng.randrange(1, 4)
    return [*prompt, 4], tuple(images)


@settings(max_examples=40, deadline=None)
@given(st.integers(), st.booleans(), st.integers(0, 30), st.sampled_from([0.0, 0.2, 2.0]))
def test_every_image_is_embedded_and_none_is_cut_short(seed, both_ways, spare, tower_seconds):
    rng, blocks = random.Random(seed), blocks_needed(GROUPS, LONGEST, BLOCK_SIZE, BUDGET) + spare
    cost = StepCost(1e-3, 1e-6, 1e-12, image=ImageCost(tower_seconds))
    sizes = {"block_size": BLOCK_SIZE, "max_num_batched_tokens": BUDGET, "max_num_seqs": 4}
    simulation = ImageSimulation(blocks, cost, groups=GROUPS, **sizes)
    # An image joins a step whole, however many decodes it has.
    larger = {"max_num_batched_tokens": 2 * BUDGET}
    simulation.settings = simulation.settings.model_copy(update=larger)
    for number in range(8):
        prompt, images = prompt_with_images(rng, both_ways)
        simulation.submit(prompt, 6, seed=number, images=images)

    def sometimes_fault():
        return rng.random() < 0.05 and simulation.fault(FaultKind.OUTSIDE, rng.random() < 0.8)

    simulation.finish(sometimes_fault)
    simulation.check_answers()
