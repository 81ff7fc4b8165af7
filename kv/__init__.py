"""The KV pool: block accounting, the prefix cache and the memory layout."""
