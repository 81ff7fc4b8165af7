"""Triton kernels. Imported only on GPUs that Triton supports, and by tests."""
