"""No kernel is left to be compiled under a step's deadline."""

import json
import os
import subprocess
import sys

import pytest

from tests.execution.dry_run import CASES

# Capturing graphs meets many kernels too, so these cases ask the most of the warm-up steps.
WITHOUT_GRAPHS = [case for case, (_, settings) in CASES.items() if settings.get("enforce_eager")]


@pytest.mark.slow
@pytest.mark.parametrize(("chip", "cases"), [("H100", list(CASES)), ("L4", WITHOUT_GRAPHS)])
def test_serving_meets_no_new_kernel(chip, cases):
    command = [sys.executable, "-m", "tests.execution.dry_run", "--chips", chip, "--cases", *cases]
    env = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    runs = [json.loads(line) for line in done.stdout.splitlines()]
    assert {run["case"]: run["late"] for run in runs} == {case: [] for case in cases}
    assert all(run["warm"] > 10 and run["steps"] > 100 for run in runs)
