"""The planner and one runner in this process: the whole engine but for Ray."""

from array import array
from collections import deque

import torch

from contracts.requests import Sampling, Submission
from contracts.settings import parse_settings
from contracts.steps import StepCost
from execution.memory.integrity import SealedPool
from execution.memory.regions import Region
from execution.memory.store import RankStore
from execution.memory.swapping import Swapper
from execution.runner import Runner
from execution.startup import warmup
from execution.startup.assignment import plan_ranks
from execution.startup.devices import describe_device
from kv.blocks import BlockPool
from modeling.checkpoint.files import read_model_spec
from modeling.parallel.collectives import Collectives
from scheduling.planner import Planner
from scheduling.timing import StepClock

# Nothing unpins memory, so if it were freed, the next region at its address couldn't be pinned.
PINNED = []


def fill_slot(store, slot):
    store.adapters.add_image(slot.digest, slot.adapter.weights)
    store.adapters.fill(slot.number, slot.digest)


class LocalEngine:
    def __init__(self, model, device="cpu", blocks=256, host_blocks=0, **settings):
        self.settings = settings = parse_settings(
            {"model": str(model), "device": device} | settings
        )
        described = describe_device(device)
        [setup] = plan_ranks(settings, read_model_spec(settings), [described])
        self.store = RankStore(setup)
        self.store.load_weights()
        backends = setup.backends
        weights, group = self.store.weights.tensors, Collectives(setup.shard)
        self.runner = runner = Runner(setup, weights, backends, group, torch.device(device))
        pool = Region.allocate(setup.pool_layout.tensors(blocks), runner.device)
        runner.pool = SealedPool(pool.tensors, runner.ops)
        if host_blocks:
            tier = setup.pool_layout.host_tensor(host_blocks)
            host = Region.allocate({"blocks": tier}, torch.device("cpu"))
            if device == "cuda":
                host.pin()
                PINNED.append(host)
            runner.swapper = Swapper(runner.pool, host.tensors["blocks"])
        warmup.capture_graphs(runner)
        clock = StepClock(StepCost(1e-3, 1e-6, 1e-12), 1.0)
        self.planner = Planner(settings, BlockPool(blocks, host_blocks), clock, setup.cache_groups)

    def submit(self, number, prompt, count, sampling=None, **more):
        prompt = array("i", prompt)
        self.planner.queues.add(
            Submission(number, prompt, len(prompt) + count, sampling or Sampling(), **more)
        )

    def load_next_adapter(self):
        """Returns whether the planner was waiting for one."""
        if slot := self.planner.queues.adapters.next_load():
            fill_slot(self.store, slot)
            self.planner.queues.adapters.end_load(slot, succeeded=True)
        return slot is not None

    def progress(self):
        """Run until idle, with two steps in flight."""
        launches = deque()
        while True:
            while len(launches) < 2 and (step := self.planner.plan(0)):
                launches.append(self.runner.launch(step.plan))
            if self.load_next_adapter():
                continue
            if not launches:
                return
            yield from self.planner.commit(launches.popleft().wait())

    def generate(self, prompts, count, samplings=None, adapters=None):
        for number, prompt in enumerate(prompts):
            adapter = adapters and adapters[number]
            self.submit(number, prompt, count, samplings and samplings[number], adapter=adapter)
        answers = [[] for _ in prompts]
        for progress in self.progress():
            answers[progress.id].append(progress.token)
        return answers

    def logits(self, prompts, count, adapters=None):
        """Greedy answers, and for each the logits that its tokens were drawn from."""
        seen, sample = {}, self.runner.sampler.sample

        def record(logits, rows, step):
            numbers = {r.slot: n for n, r in self.planner.queues.running.items()}
            for row, slot in zip(logits.float().cpu(), rows.slots, strict=True):
                seen.setdefault(numbers[slot], []).append(row)
            return sample(logits, rows, step)

        self.runner.sampler.sample = record
        answers = self.generate(prompts, count, adapters=adapters)
        self.runner.sampler.sample = sample
        return answers, [torch.stack(seen[number]) for number in range(len(prompts))]
