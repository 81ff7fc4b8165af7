"""Ending a process on this node for certain, and learning what state it was in."""

import asyncio
import contextlib
import signal
import time
from pathlib import Path

import psutil

from contracts.faults import ProcessState
from contracts.monitoring import Process

_EXIT_SECONDS = 30.0
_DUMP_SECONDS = 0.03


async def fence(target: Process, dump_stacks: bool = False) -> ProcessState:
    """Kill `target` and see it exit. Raises `TimeoutError` if it doesn't."""
    state: ProcessState = "dead"
    with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
        process = psutil.Process(target.pid)
        if start_ticks(target.pid) != target.started:  # Another process has taken its pid.
            return state
        if process.memory_info().vms:  # This is 0 once its memory is being torn down.
            state = "stopped" if process.status() == psutil.STATUS_STOPPED else "running"
        if dump_stacks and state == "running":
            process.send_signal(signal.SIGUSR1)
            await asyncio.sleep(_DUMP_SECONDS)
        process.kill()
        give_up = time.monotonic() + _EXIT_SECONDS
        # The last thread to go takes the GPU context with it, well after the first is a zombie.
        while _has_threads(process):
            if time.monotonic() > give_up:
                raise TimeoutError(f"process {target.pid} is still there after SIGKILL")
            await asyncio.sleep(0.002)
    return state


def is_stopped(target: Process) -> bool:
    """Whether a signal has stopped it, which tells a frozen process from a slow one."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(target.pid).status() == psutil.STATUS_STOPPED
    return False


def start_ticks(pid: int) -> int:
    """When it started, in ticks since boot. psutil's start time moves when the clock is set."""
    return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19])


def _has_threads(process: psutil.Process) -> bool:
    return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
