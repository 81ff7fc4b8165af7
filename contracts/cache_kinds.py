"""The kinds of cache that a layer can ask for, and the size of the pool that holds them."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class FullCache:
    """The layer reads every earlier token, so all of its pages are kept."""


@dataclass(frozen=True, slots=True)
class WindowCache:
    """The layer reads only the latest tokens, so its older pages are freed."""

    window: int  # how many tokens a query attends to, its own included


@dataclass(frozen=True, slots=True)
class StateCache:
    """The layer keeps one recurrent state, which each step overwrites."""

    # A layer leaves this at 0. For the cache group, it is how many blocks hold all the layers'
    # states on the rank that needs most.
    blocks: int = 0
    snapshot_interval: int = 64  # about how many positions lie between a decode's snapshots


PagedKind = FullCache | WindowCache  # These keep pages of tokens.
CacheKind = PagedKind | StateCache


@dataclass(frozen=True, slots=True)
class Capacity:
    """The KV pool's size. It is fixed by a topology's first start, and reused by every rebuild."""

    blocks: int
    context: int
    host_blocks: int = 0
    groups: tuple[CacheKind, ...] = (FullCache(),)  # the kind of each cache group
