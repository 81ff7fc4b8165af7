"""The gated delta rule's kernels. `gpu_ops/recurrence/` has their twin and their work list."""
