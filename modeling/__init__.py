"""Architectures, sharding, checkpoint reading and the forward pass."""
