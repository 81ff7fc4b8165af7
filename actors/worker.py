"""One rank of a group. It computes, and owns nothing that matters."""

import asyncio
import faulthandler
import gc
import os
import pickle
import signal
import sys
from array import array
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from actors.base import Actor, import_large, off_loop, this_process
from contracts.faults import Fault
from contracts.hardware import Pools, RegionHandle
from contracts.requests import Vocabulary
from contracts.steps import StepCost, StepResult
from execution.memory.footprint import Footprint
from execution.rank_setup import RankSetup

if TYPE_CHECKING:
    from execution.rank import Rank
    from execution.step_queue import StepQueue


class Worker(Actor):
    _rank: "Rank"
    _step_queue: "StepQueue"

    def __init__(self) -> None:
        super().__init__()
        # Its KV manager holds this file open, and so can read it after a crash.
        self._stack_dump = os.memfd_create("stillup-stacks")
        faulthandler.enable(self._stack_dump)
        faulthandler.register(signal.SIGUSR1, self._stack_dump)
        # Results and new plans shouldn't wait 5 ms for the launching thread to yield.
        sys.setswitchinterval(0.0005)
        self._launch_thread = ThreadPoolExecutor(1, "launch")
        self._grammar_thread = ThreadPoolExecutor(1, "grammars")
        self._launch_thread.submit(import_large, "execution.rank")

    async def stack_dump_path(self) -> str:
        return f"/proc/{os.getpid()}/fd/{self._stack_dump}"

    async def open_rendezvous(self) -> tuple[str, int]:
        def listen() -> tuple[str, int]:
            from modeling.parallel.collectives import open_rendezvous

            host = this_process().node
            self._rendezvous = open_rendezvous(host)
            return host, self._rendezvous.port

        return await off_loop(listen, self._launch_thread)

    async def attach(
        self,
        setup: RankSetup,
        weights: RegionHandle,
        backends: list[str],
        ranks_on_node: int,
        rendezvous: tuple[str, int] | None,
    ) -> list[str]:
        """Returns the backends in use. Each kind of layer has the first that works for it."""

        def attach() -> None:
            from execution.rank import Rank
            from execution.step_queue import StepQueue
            from modeling.parallel.collectives import Rendezvous

            peers = Rendezvous(*rendezvous, this_process().node) if rendezvous else None
            self._rank = Rank(setup, weights, backends, ranks_on_node, peers)
            self._step_queue = StepQueue(self._rank.runner, self._launch_thread)

        await off_loop(attach, self._launch_thread)
        return list(dict.fromkeys(self._rank.runner.backends.values()))

    async def all_reduce(self) -> str | None:
        return self._rank.all_reduce

    async def measure(self, free_before: int) -> tuple[Footprint, StepCost]:
        return await off_loop(lambda: self._rank.measure(free_before), self._launch_thread)

    async def warm_up(self, pools: Pools, vocabulary: Vocabulary) -> int:
        """Returns the number of CUDA graphs that it captured."""

        def learn() -> None:
            if sampler := self._rank.runner.sampler:
                sampler.grammars.learn(vocabulary)

        graphs, _ = await asyncio.gather(
            off_loop(lambda: self._rank.warm_up(pools), self._launch_thread),
            off_loop(learn, self._grammar_thread),
        )
        gc.freeze()  # A full collection of torch's objects would stall a step.
        return graphs

    async def verify(self, checksum: int, sealed_blocks: array) -> tuple[bool, bool]:
        return await off_loop(
            lambda: self._rank.verify(checksum, sealed_blocks), self._launch_thread
        )

    async def compile_grammars(self, texts: set[str]) -> None:
        if sampler := self._rank.runner.sampler:
            await off_loop(lambda: sampler.grammars.compile(texts), self._grammar_thread)

    async def step(self, pickled_plan: bytes) -> StepResult | Fault | None:
        """One rank answers for its stage. The others say None, which is cheaper to receive."""
        outcome = await asyncio.wrap_future(self._step_queue.submit(pickle.loads(pickled_plan)))
        if isinstance(outcome, Fault) or self._rank.runner.setup.shard.tp_rank == 0:
            return outcome
        return None
