"""Quantized checkpoints: their configs, their tensors, and repacking those for the kernels."""
