"""Which evicted blocks wait in host memory, and the copies that the next step must make."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable
from itertools import chain, takewhile


class HostTier:
    """A step makes its copies before it computes: first those to the host, then those back."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.forget()

    def forget(self) -> None:
        """Copies that a fault interrupted can't be trusted, so nothing here outlives one."""
        self._empty = list(reversed(range(self.size)))
        self._place_of: OrderedDict[bytes, int] = OrderedDict()  # least recently used first
        self._outgoing: dict[int, int] = {}  # by place
        self._incoming: dict[int, int] = {}  # by block
        self._held: set[int] = set()  # places that may not be written yet

    def match(self, hashes: Iterable[bytes]) -> list[bytes]:
        """The longest leading run of `hashes` that is here."""
        return list(takewhile(self._place_of.__contains__, hashes))

    def hold(self, digests: list[bytes]) -> list[int]:
        """Their places, which the evictions that make room for them will leave alone."""
        for digest in reversed(digests):
            self._place_of.move_to_end(digest)
        places = [self._place_of[digest] for digest in digests]
        self._held.update(places)
        return places

    def restore(self, places: list[int], blocks: list[int]) -> None:
        self._incoming.update(zip(blocks, places, strict=False))

    def keep(self, block: int, digest: bytes) -> None:
        """Take a block that is being evicted."""
        if digest in self._place_of:
            self._place_of.move_to_end(digest)
            return
        if not self._empty:
            oldest = next(iter(self._place_of), None)
            if oldest is None or self._place_of[oldest] in self._held:
                return
            self._empty.append(self._place_of.pop(oldest))
        self._place_of[digest] = place = self._empty.pop()
        self._outgoing[place] = block

    def take_copies(self) -> tuple[array, array]:
        """Pairs of (place, block): to the host, and back. They are sorted, to make long runs."""
        outgoing = sorted(self._outgoing.items())
        incoming = sorted((place, block) for block, place in self._incoming.items())
        self._outgoing, self._incoming, self._held = {}, {}, set()
        return array("i", chain(*outgoing)), array("i", chain(*incoming))
