import pytest

from contracts.faults import Fault, FaultKind, FenceReport
from scheduling.recovery.diagnosis import diagnose

NAMES = ["worker 0", "worker 1"]
HANG = Fault(FaultKind.DEADLINE, "worker 0 missed its deadline", unnoticed=1.0)
WAITING = FenceReport("running", "in all_reduce")


@pytest.mark.parametrize(
    ("state", "stacks", "kind", "cause"),
    [
        ("dead", "Fatal Python error: Bus error\n\nin f", FaultKind.DEATH, "died of SIGBUS"),
        ("dead", "", FaultKind.DEATH, "died"),
        ("stopped", "", FaultKind.OUTSIDE, "was stopped by a signal"),
    ],
)
def test_a_hang_is_traced_to_the_peer_that_caused_it(state, stacks, kind, cause):
    fault = diagnose(HANG, NAMES, [WAITING, FenceReport(state, stacks)])
    assert (fault.kind, fault.cause, fault.rank) == (kind, f"worker 1 {cause}", 1)
    assert fault.device_error == bool(stacks) and fault.unnoticed == 1.0


def test_a_true_hang_keeps_its_cause_and_gains_every_workers_stacks():
    fault = diagnose(HANG, NAMES, [WAITING, FenceReport("running", "in attend")])
    assert (fault.kind, fault.cause) == (HANG.kind, HANG.cause)
    assert fault.detail == "worker 0:\nin all_reduce\nworker 1:\nin attend"


def test_a_dump_that_crashes_on_a_moving_thread_is_not_shown_as_the_workers_crash():
    stacks = "in attend\n  File Fatal Python error: Segmentation fault\n\nExtension modules: torch"
    fault = diagnose(HANG, NAMES, [WAITING, FenceReport("running", stacks)])
    assert (fault.kind, fault.cause) == (HANG.kind, HANG.cause)
    assert "in attend" in fault.detail and "still running" in fault.detail
    assert "Segmentation" not in fault.detail
