"""The real cause of a group's fault, from the state in which its workers were found."""

import signal
from dataclasses import replace

from contracts.faults import Fault, FaultKind, FenceReport

# How faulthandler's dump begins after each fatal signal.
_CRASH_PREFIX = "Fatal Python error"
_CRASH_SIGNALS = {
    "Segmentation fault": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Illegal instruction": signal.SIGILL,
    "Floating": signal.SIGFPE,
}


def diagnose(fault: Fault, names: list[str], reports: list[FenceReport]) -> Fault:
    """One rank's death or stop shows in its peers as an error or a hang, often sooner.

    `fault` is what was noticed first. `names` and `reports` have an entry for each rank.
    """
    for rank, (name, (state, stacks)) in enumerate(zip(names, reports, strict=True)):
        if stacks.startswith(_CRASH_PREFIX):
            cause = f"{name} died of {_signal_name(stacks)}"
            return Fault(FaultKind.DEATH, cause, stacks, fault.unnoticed, rank, device_error=True)
        if state == "stopped":
            cause = f"{name} was stopped by a signal"
            return Fault(FaultKind.OUTSIDE, cause, "", fault.unnoticed, rank)
        if state == "dead":
            detail = "It left no traceback: it exited, or SIGKILL ended it (see the OOM killer)."
            return Fault(FaultKind.DEATH, f"{name} died", detail, fault.unnoticed, rank)
    details = [fault.detail] if fault.detail else []
    for name, report in zip(names, reports, strict=True):
        if report.stacks:
            details.append(f"{name}:\n{_without_own_crash(report.stacks)}")
    return replace(fault, detail="\n".join(details))


def _without_own_crash(stacks: str) -> str:
    """faulthandler takes no lock, so it can crash on a thread that moves while it is dumped."""
    dumped, crash, _ = stacks.partition(_CRASH_PREFIX)
    if not crash:
        return stacks
    return f"{dumped}\nThe dump broke off here: this thread was still running."


def _signal_name(stacks: str) -> str:
    first_line = stacks.partition("\n")[0]
    for text, number in _CRASH_SIGNALS.items():
        if text in first_line:
            return number.name
    return "a signal"
