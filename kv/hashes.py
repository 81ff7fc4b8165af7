"""The names under which the prefix cache knows blocks."""

import hashlib
from array import array
from collections.abc import Sequence

from contracts.images import Image


class BlockHashes:
    """Names each full block of a growing token list by everything up to the block's end."""

    def __init__(
        self, tokens: array, block_size: int, salt: bytes, images: Sequence[Image] = ()
    ) -> None:
        self._tokens = tokens
        self._block_size = block_size
        self._salt = salt
        # All images have the same tokens, so the block that one starts in is named by it too.
        self._images: dict[int, bytes] = {}
        for image in images:
            start = image.start - image.start % block_size
            mark = image.start.to_bytes(4) + image.digest
            self._images[start] = self._images.get(start, b"") + mark
        self._digests: list[bytes] = []
        self._prefix: BlockHashes | None = None

    def continued_by(self, tokens: array) -> "BlockHashes":
        """The hashes of `tokens`, which start with these. What they share is hashed only once."""
        longer = BlockHashes(tokens, self._block_size, self._salt)
        longer._prefix, longer._images = self, self._images
        return longer

    def __getitem__(self, index: int) -> bytes:
        if index >= len(self._digests):
            self._hash_until(index + 1)
        return self._digests[index]

    def between(self, first: int, end: int) -> list[bytes]:
        if end > len(self._digests):
            self._hash_until(end)
        return self._digests[first:end]

    def _hash_until(self, end: int) -> None:
        digests, size = self._digests, self._block_size
        if self._prefix:
            shared = len(self._prefix._tokens) // size
            digests += self._prefix.between(len(digests), min(end, shared))
        previous = digests[-1] if digests else hashlib.sha256(self._salt).digest()
        for start in range(len(digests) * size, end * size, size):
            content = self._tokens[start : start + size].tobytes()
            if start in self._images:
                content += self._images[start]
            previous = hashlib.sha256(previous + content).digest()
            digests.append(previous)


def cache_keys(digests: list[bytes], group: int) -> list[bytes]:
    """Each cache group has a block of its own for the same tokens, under a key of its own."""
    if group == 0:
        return digests
    suffix = bytes([group])
    return [digest + suffix for digest in digests]
