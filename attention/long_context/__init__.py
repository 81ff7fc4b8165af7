"""Dual Chunk Attention and sparse prefill, as a layer over any backend."""
