"""Whether a checkpoint whose config ties the head to the embedding has a head of its own.

The answer changes the memory plan, so it is needed before any process has imported torch.
"""

from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from modeling.checkpoint.headers import read_header

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_PACKED_HEADS = ("lm_head.qweight", "lm_head.weight_packed")
_CHUNK_BYTES = 2**22


class _Extent(NamedTuple):
    path: Path
    start: int
    stop: int


def has_own_head(files: list[Path]) -> bool:
    """Many tied checkpoints store the embedding twice, and such a copy doesn't count."""
    extents = {name: extent for path in files for name, extent in _extents(path).items()}
    if any(name in extents for name in _PACKED_HEADS):
        return True
    if HEAD not in extents or EMBEDDING not in extents:
        return False
    chunks = zip_longest(_chunks(extents[HEAD]), _chunks(extents[EMBEDDING]))
    return any(head != embedding for head, embedding in chunks)


def _extents(path: Path) -> dict[str, _Extent]:
    header, start = read_header(path)
    return {
        name: _Extent(path, *(start + offset for offset in header[name]["data_offsets"]))
        for name in (EMBEDDING, HEAD, *_PACKED_HEADS)
        if name in header
    }


def _chunks(extent: _Extent) -> Iterator[bytes]:
    with extent.path.open("rb") as file:
        file.seek(extent.start)
        for start in range(extent.start, extent.stop, _CHUNK_BYTES):
            yield file.read(min(_CHUNK_BYTES, extent.stop - start))
