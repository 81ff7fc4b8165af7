"""The rules of each kind of cache: which blocks it needs, and where it can resume."""

from contracts.cache_kinds import FullCache, PagedKind, WindowCache
from kv.kinds.full import FullRules
from kv.kinds.interface import CacheRules
from kv.kinds.window import WindowRules


def rules_for(kind: PagedKind, block_size: int) -> CacheRules:
    match kind:
        case FullCache():
            return FullRules(block_size)
        case WindowCache(window):
            return WindowRules(window, block_size)
