"""Device kernels, each with a plain torch twin for CPUs, old GPUs and tests."""
