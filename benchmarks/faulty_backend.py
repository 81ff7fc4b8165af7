"""Attention backends that misbehave on request, for drills and tests. Never serve with them.

    STILLUP_FAULT_DIR=/tmp/faults stillup serve MODEL \
        --attention-backend benchmarks.faulty_backend:FaultyTriton

A file in that folder names an action. If the file is named after a worker's pid, that worker does
it once, in its next step. If it is named `at-N`, every worker does it whenever it computes position
N, which makes any request of that length poisonous. If it is named `always`, every plan does it
once, be that one step or a run of them.
"""

import ctypes
import os
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path

import torch

from attention.interface import AttentionBackend
from attention.torch_backend import TorchAttention
from attention.triton_backend import TritonAttention
from execution.runner import Runner

FOLDER = Path(os.environ.get("STILLUP_FAULT_DIR", "/tmp/stillup-faults"))


def backend_of(runner):
    return next(iter(runner.attention_groups.values())).backend


def hang(runner):
    if runner.device.type == "cuda":
        torch.cuda._sleep(10**15)  # a kernel that spins for days
    else:
        time.sleep(10**6)


def raise_error(runner):
    raise ValueError("the faulty backend was told to raise")


def access_illegally(runner):
    if runner.device.type != "cuda":
        ctypes.string_at(8)
    backend_of(runner).wild_write((1,), (1,), ())


def exhaust_memory(runner):
    torch.empty(2**50, dtype=torch.uint8, device=runner.device)


def exhaust_memory_if_large(runner):
    if backend_of(runner).batch.rows > 40:
        exhaust_memory(runner)


def scribble_on_kv(runner):
    runner.pool.pages[-1, :, 3] += 1
    hang(runner)


def scribble_on_weights(runner):
    next(reversed(runner.decoder.rank.tensors.values())).neg_()
    hang(runner)


ACTIONS = {
    "hang": hang,
    "raise": raise_error,
    "illegal": access_illegally,
    "exit": lambda runner: os._exit(1),
    "oom": exhaust_memory,
    "oom-if-large": exhaust_memory_if_large,
    "scribble-kv": scribble_on_kv,
    "scribble-weights": scribble_on_weights,
    "dawdle": lambda runner: time.sleep(0.5),
}


def read_orders():
    orders = {}
    for path in FOLDER.iterdir():
        with suppress(FileNotFoundError):  # It was withdrawn just now.
            orders[path.name] = path.read_text()
    return orders


class Faulty(AttentionBackend):
    obeys_always = True
    obeyed_in = None  # the last plan in which any kind of layer obeyed `always`

    def __init__(self, setup):
        if (FOLDER / "no-start").exists():
            raise RuntimeError("the faulty backend was told not to start")
        super().__init__(setup)
        if setup.device.type == "cuda":
            import cupy

            self.wild_write = cupy.RawKernel(
                'extern "C" __global__ void f() { *(int*)8 = 1; }', "f"
            )
            self.wild_write.compile()  # now, or the drill would time the compiler

    def prepare(self, batch):
        super().prepare(batch)
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        launch = next((frame for frame in frames if frame.f_code is Runner.launch.__code__), None)
        if launch is None or not batch.host_tables[batch.slots[0]].any():
            return  # the start-up check, or a warm-up step
        runner, plan = launch.f_locals["self"], launch.f_locals["plan"]
        for name, action in read_orders().items():
            if name == str(os.getpid()):
                (FOLDER / name).unlink()
                ACTIONS[action](runner)
            elif name == "always" and self.obeys_always and plan is not Faulty.obeyed_in:
                Faulty.obeyed_in = plan  # Pauses in each step of a run would add up to a hang.
                ACTIONS[action](runner)
            elif name.startswith("at-"):
                position = int(name[3:])
                if ((batch.starts <= position) & (position < batch.lengths)).any():
                    ACTIONS[action](runner)


class FaultyTorch(Faulty, TorchAttention):
    pass


class FaultyTorchSpare(FaultyTorch):
    """One to move to: only poisonous requests bring it down."""

    obeys_always = False


class FaultyTriton(Faulty, TritonAttention):
    pass
