"""How long-context attention is cut up, and the memory that it then needs. Free of torch."""

DENSE_ROWS, SPARSE_ROWS = 4096, 32768  # the most in a segment
TILE = 128  # queries that share the keys of their diagonals
GRAPH_ROWS = 64  # the largest CUDA graph with far rows
_PARTIALS_BYTES = 512 * 2**20


def workspace_bytes(heads: int, head_size: int, rows: int, context: int, sparse: bool) -> int:
    turned_queries = 3 * min(rows, SPARSE_ROWS if sparse else DENSE_ROWS) * heads * head_size * 4
    # For each key: two scores, the masks and the lists of each head, or the twin's probe matrix.
    selection = context * max(28 * heads, 1536) if sparse else 0
    return _PARTIALS_BYTES + turned_queries + selection
