"""Kernels that need Hopper's copy engine and asynchronous tensor cores."""
