"""Which adapter each of the GPUs' adapter slots holds, and which one is loaded next.

Waiting requests claim slots in the order of the queue. If a request's adapter is in none, it claims
the one with the fewest running requests. Later requests can't start on the adapter that is there,
so the slot falls idle and is loaded anew, and nobody starves. The base model needs no slot.
"""

import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from contracts.requests import Adapter
from scheduling.request_state import RunningRequest


@dataclass(eq=False)
class AdapterSlot:
    number: int
    adapter: Adapter | None = None  # while it is being loaded
    digest: bytes | None = None  # of the adapter that it holds, or is being loaded with
    last_used: int = 0


class AdapterSlots:
    def __init__(self, count: int, running: Iterable[RunningRequest]) -> None:
        """`running` is a live view."""
        self._slots = [AdapterSlot(number) for number in range(count)]
        self._running = running
        self._claims: dict[bytes, AdapterSlot] = {}  # by digest, in this pass over the queue
        self._uses = itertools.count(1)

    def begin_pass(self) -> None:
        self._claims.clear()

    def claim(self, adapter: Adapter) -> bool:
        """Whether a waiting request with this adapter may start now."""
        if adapter.digest not in self._claims:
            if (slot := self._choose(adapter)) is None:
                return False
            self._claims[adapter.digest] = slot
        slot = self._claims[adapter.digest]
        return slot.digest == adapter.digest and slot.adapter is None

    def in_the_way_of(self, adapter: Adapter) -> list[RunningRequest]:
        """The requests that run on the slot which this adapter has claimed, and waits for."""
        slot = self._claims.get(adapter.digest)
        return [each for each in self._running if slot and each.adapter_slot == slot.number]

    def use(self, adapter: Adapter) -> int:
        """The slot of a request that starts, after `claim` has allowed it."""
        slot = self._claims[adapter.digest]
        slot.last_used = next(self._uses)
        return slot.number

    def next_load(self) -> AdapterSlot | None:
        return next((slot for slot in self._slots if slot.adapter), None)

    def end_load(self, slot: AdapterSlot, succeeded: bool) -> None:
        slot.adapter = None
        if succeeded:
            slot.last_used = next(self._uses)
        else:
            slot.digest = None

    def forget(self) -> None:
        """The memory may be new. A load that is under way then ends in a slot that isn't ours."""
        self._slots = [AdapterSlot(slot.number) for slot in self._slots]

    def _choose(self, adapter: Adapter) -> AdapterSlot | None:
        unclaimed = [slot for slot in self._slots if slot not in self._claims.values()]
        for slot in self._slots:
            if slot.digest == adapter.digest:
                return slot if slot in unclaimed else None
        candidates = [slot for slot in unclaimed if slot.adapter is None]
        if not candidates:
            return None
        users = Counter(running.adapter_slot for running in self._running)
        slot = min(candidates, key=lambda slot: (users[slot.number], slot.last_used))
        if not users[slot.number]:
            # A step in flight may still read it, but only for requests whose results are dropped.
            slot.adapter, slot.digest = adapter, adapter.digest
        return slot
