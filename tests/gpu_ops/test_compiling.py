import os
import subprocess
import sys

KERNELS = {
    "_tiles", "_spans", "_matvec", "_normalize", "_gate", "_rotate_and_store", "_floors", "_draw",
    "_pick", "_checksums", "_penalize", "_mask", "_multiply", "_sum", "_dual_chunk",
    "_merge_splits", "_score", "_sparse",
}  # fmt: skip


def test_kernels_compile_and_fit_shared_memory():
    """For the most limited GPU that takes them: no FP8, and the least shared memory."""
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = ["-m", "tests.gpu_ops.compile_kernels", "86", "101376"]
    done = subprocess.run(
        [sys.executable, *command], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert {line.split()[0] for line in done.stdout.splitlines()} == KERNELS
