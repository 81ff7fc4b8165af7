"""Several ranks as plain processes over Gloo, driven by the planner, with no Ray."""

import multiprocessing
from array import array
from contextlib import contextmanager

from contracts.cache_kinds import Capacity
from contracts.requests import Submission
from contracts.settings import parse_settings
from contracts.steps import StepCost
from execution.memory.store import RankStore
from execution.rank import Rank
from execution.startup.assignment import plan_ranks
from execution.startup.devices import describe_device
from kv.blocks import BlockPool
from modeling.checkpoint.files import read_model_spec
from modeling.parallel.collectives import Rendezvous, open_rendezvous
from scheduling.adapter_slots import AdapterSlot
from scheduling.lookahead import has_room
from scheduling.planner import Planner
from scheduling.timing import StepClock
from tests.support.local_engine import fill_slot

BLOCKS = 64
LOOPBACK = "127.0.0.1"


def run_rank(setup, port, pipe):
    store = RankStore(setup)
    store.load_weights()
    meeting = Rendezvous(LOOPBACK, port, LOOPBACK)
    rank = Rank(setup, store.weights.handle, setup.backends, setup.settings.ranks, meeting)
    rank.warm_up(store.allocate_pools(Capacity(BLOCKS, 0)))
    while True:
        work = pipe.recv()
        if isinstance(work, AdapterSlot):
            fill_slot(store, work)
        else:
            pipe.send(rank.runner.launch(work).wait())


class LocalGroup:
    def __init__(self, settings, planner, pipes):
        self.settings, self.planner, self._pipes = settings, planner, pipes
        self.plans = []  # all that were sent

    def progress(self):
        """Plan as far ahead as the scheduler does, until there is nothing to do."""
        planner, stages = self.planner, self.settings.pipeline_parallel_size
        while True:
            while has_room(planner.in_flight, stages) and (step := planner.plan(0)):
                self.plans.append(step.plan)
                for pipe in self._pipes:
                    pipe.send(step.plan)
            if slot := planner.queues.adapters.next_load():
                for pipe in self._pipes:
                    pipe.send(slot)
                planner.queues.adapters.end_load(slot, succeeded=True)
                continue
            if not planner.in_flight:
                return
            yield from planner.commit(self.next_result())

    def next_result(self):
        assert all(pipe.poll(400) for pipe in self._pipes), "a rank hangs"
        return [pipe.recv() for pipe in self._pipes][-self.settings.tensor_parallel_size]


@contextmanager
def local_group(model, tp_size, stages, blocks=BLOCKS, **more):
    sizes = {"tensor_parallel_size": tp_size, "pipeline_parallel_size": stages}
    settings = parse_settings({"model": str(model), "max_num_batched_tokens": 32} | sizes | more)
    devices = [describe_device("cpu")] * settings.ranks
    spec, clock = read_model_spec(settings), StepClock(StepCost(1e-3, 1e-6, 1e-12), 1.0)
    ranks = plan_ranks(settings, spec, devices)
    planner = Planner(settings, BlockPool(blocks), clock, ranks[0].cache_groups)

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    rendezvous, pipes, processes = open_rendezvous(LOOPBACK), [], []
    for setup in ranks:
        ours, theirs = context.Pipe()
        pipes.append(ours)
        processes.append(context.Process(target=run_rank, args=(setup, rendezvous.port, theirs)))
        processes[-1].start()
        theirs.close()
    try:
        yield LocalGroup(settings, planner, pipes)
    finally:
        for process in processes:
            process.kill()


def generate_in_group(model, tp_size, stages, prompts, count, samplings, scores=False, **more):
    answers, logprobs = [[] for _ in prompts], [[] for _ in prompts]
    with local_group(model, tp_size, stages, **more) as group:
        for number, (prompt, sampling) in enumerate(zip(prompts, samplings, strict=True)):
            submission = Submission(number, array("i", prompt), len(prompt) + count, sampling)
            group.planner.queues.add(submission)
        for progress in group.progress():
            answers[progress.id].append(progress.token)
            logprobs[progress.id].append(progress.score and progress.score.logprob)
    return list(zip(answers, logprobs, strict=True)) if scores else answers
