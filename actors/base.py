"""What every actor does for its parent: say which process it is, and show that it is alive."""

import asyncio
import gc
import importlib
import logging
import os
import traceback
from collections.abc import Callable
from concurrent.futures import Executor
from typing import TypeVar

import ray

from actors.supervision.fencing import start_ticks
from contracts.errors import StartupError
from contracts.logs import configure_logging
from contracts.monitoring import Process

# Each call takes both processes some milliseconds, which adds up when idle.
HEARTBEAT_SECONDS = 1.0

T = TypeVar("T")

log = logging.getLogger("stillup")


class Actor:
    def __init__(self) -> None:
        configure_logging(type(self).__name__)

    async def identify(self) -> Process:
        return this_process()

    async def heartbeat(self) -> None:
        """Slow on purpose: with a call always open, the parent hears of a death at once."""
        await asyncio.sleep(HEARTBEAT_SECONDS)

    async def gpu(self) -> str | None:
        """The one that Ray gave it, as its node numbers it. This needs no working CUDA."""
        return next((f"cuda:{number}" for number in ray.get_gpu_ids()), None)


def this_process() -> Process:
    pid, node_id = os.getpid(), ray.get_runtime_context().get_node_id()
    return Process(node_id, ray.util.get_node_ip_address(), pid, start_ticks(pid))


def import_large(*modules: str) -> None:
    """A quarter of the time to import torch goes on collections that find nothing."""
    gc.disable()
    try:
        for module in modules:
            importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()


async def off_loop(work: Callable[[], T], thread: Executor | None = None) -> T:
    """Run slow work while heartbeats go on. Its errors travel as text, so need no torch to read."""
    try:
        return await asyncio.get_running_loop().run_in_executor(thread, work)
    except StartupError:
        raise
    except Exception as error:
        text = "".join(traceback.format_exception(error))
        summary = traceback.format_exception_only(error)[0].strip().partition("\n")[0]
    raise RuntimeError(f"{summary}\n{text}")
