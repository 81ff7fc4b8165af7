"""Which engine gets a prompt: the one that probably holds its prefix, unless it is overloaded."""

import bisect
import itertools
import zlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

_SHORTEST_CHUNK = 16
# An engine is overloaded beyond this share of the mean load, and a few requests more.
_LOAD_FACTOR = 1.25
_LOAD_SLACK = 3
_TOKENS_WORTH_A_REQUEST = 2048  # Each further request of overload is borne for a hit of this many.
# A prefix is common once this many prompts have forked from it, and more for a long one, since
# its copies crowd out other prefixes. One as long as the whole cache needs the second number more.
_COMMON_FORKS = 2
_COMMON_FORKS_FOR_A_CACHE = 32


def _chunk_bounds() -> list[int]:
    """Chunks grow with their position, so a million tokens have under 300, and match to 3%."""
    bounds = [0]
    while bounds[-1] < 2**31:
        bounds.append(bounds[-1] + _SHORTEST_CHUNK * max(1, bounds[-1] // (32 * _SHORTEST_CHUNK)))
    return bounds


_BOUNDS = _chunk_bounds()
_turns = itertools.count(1)


def routing_keys(prompt: array, salt: bytes) -> array:
    """A checksum of the prompt up to the end of each chunk. A collision only costs a miss."""
    keys, key = array("I"), zlib.crc32(salt)
    for index in range(bisect.bisect_right(_BOUNDS, len(prompt)) - 1):
        key = zlib.crc32(prompt[_BOUNDS[index] : _BOUNDS[index + 1]], key)
        keys.append(key)
    return keys


class Match(NamedTuple):
    tokens: int
    common: int  # how many of them are a prefix that many prompts share, such as a system prompt


@dataclass(slots=True)
class _Chunk:
    tokens: int
    forks: int = 0  # prompts that went on from its end with something new


class PrefixIndex:
    """A guess at one engine's prefix cache: the prompts sent to it, as far as they would fit."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity  # in tokens
        self._chunks: OrderedDict[int, _Chunk] = OrderedDict()  # least recently used first
        self._tokens = 0
        self.last_start = 0  # when it last took a prompt of which it held no more than is common

    def clear(self) -> None:
        self._chunks.clear()
        self._tokens = 0

    def match(self, keys: array) -> Match:
        end = common = 0
        for index, key in enumerate(keys):
            chunk = self._chunks.get(key)
            if chunk is None:
                break
            end = _BOUNDS[index + 1]
            if chunk.forks >= _COMMON_FORKS + _COMMON_FORKS_FOR_A_CACHE * end // self._capacity:
                common = end
        return Match(end, common)

    def add(self, keys: array) -> None:
        chunks, match = self._chunks, self.match(keys)
        if match.tokens == match.common:
            self.last_start = next(_turns)
        known = bisect.bisect_left(_BOUNDS, match.tokens)
        if 0 < known < len(keys):
            chunks[keys[known - 1]].forks += 1
        # From the end, so that a prompt's tail is evicted before its head, as in the engine.
        for index in reversed(range(len(keys))):
            if keys[index] in chunks:
                chunks.move_to_end(keys[index])
            else:
                chunks[keys[index]] = chunk = _Chunk(_BOUNDS[index + 1] - _BOUNDS[index])
                self._tokens += chunk.tokens
        while self._tokens > self._capacity:
            self._tokens -= chunks.popitem(last=False)[1].tokens


class Candidate(NamedTuple):
    load: int  # its open requests
    prefixes: PrefixIndex


def choose(candidates: Sequence[Candidate], keys: array) -> int:
    """The index of the engine for a prompt with these keys.

    A common prefix draws nothing to its engine. If it did, every conversation would start there,
    and overflow one cache while the others stood empty. Engines of equal load take turns at new
    conversations.
    """
    if len(candidates) == 1:
        return 0
    matches = [candidate.prefixes.match(keys) for candidate in candidates]
    common = max(match.common for match in matches)
    mean_load = sum(candidate.load for candidate in candidates) / len(candidates)

    def cost(index: int) -> tuple[bool, int, int, int]:
        load, prefixes = candidates[index]
        saved = max(0, matches[index].tokens - common)
        limit = _LOAD_FACTOR * mean_load + _LOAD_SLACK + saved / _TOKENS_WORTH_A_REQUEST
        return load >= limit, -saved, load, prefixes.last_start

    return min(range(len(candidates)), key=cost)
