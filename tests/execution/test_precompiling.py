import pytest

from execution.integrity import weights_checksum
from execution.precompiling import first_uses
from tests.support.hardware import DEVICE
from tests.support.local_engine import LocalEngine
from tests.support.models import write_model


@pytest.mark.parametrize(("variant", "kv"), [("llama-biased", "auto"), ("qwen3", "fp8")])
def test_every_job_runs_and_leaves_the_weights_alone(tmp_path, variant, kv):
    """A worker ignores their errors, so a broken one would only show as a slower start."""
    model = write_model(tmp_path, variant)
    engine = LocalEngine(model, DEVICE.type, kv_cache_dtype=kv, enforce_eager=True)
    runner, weights = engine.runner, engine.store.weights
    before = weights_checksum(weights, runner.ops)
    for job in first_uses(runner.setup, weights.tensors):
        job()
    assert weights_checksum(weights, runner.ops) == before
