"""The scheduler's calls that have the KV managers fill adapter slots, beside the steps."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from ray.exceptions import RayError, RayTaskError

from actors.base import log
from contracts.requests import Adapter
from scheduling.adapter_slots import AdapterSlots

_RETRY_SECONDS = 0.25


class AdapterLoader:
    def __init__(self, slots: AdapterSlots, on_end: Callable[[Adapter, bool], None]) -> None:
        """`on_end` is told of each adapter that has loaded, or that can't be."""
        self._slots, self._on_end = slots, on_end
        self.managers: Sequence[Any] = ()
        self._loading: asyncio.Task[None] | None = None

    def start_loads(self) -> None:
        """Call it after planning, which is what chooses them."""
        if self._loading and self._loading.done():
            self._loading.result()  # An error of its own gets the scheduler replaced.
            self._loading = None
        if self._loading is None and self._slots.next_load():
            self._loading = asyncio.create_task(self._load_in_turn())

    async def _load_in_turn(self) -> None:
        while (slot := self._slots.next_load()) and (adapter := slot.adapter):
            calls = [manager.load_adapter.remote(slot.number, adapter) for manager in self.managers]
            outcomes = await asyncio.gather(*calls, return_exceptions=True)
            errors = [outcome for outcome in outcomes if isinstance(outcome, RayError)]
            if not all(isinstance(error, RayTaskError) for error in errors):
                # A manager is gone or cut off. That is for the supervisor to deal with.
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            if errors:
                log.error(f"The adapter {adapter.name} failed to load.\n{errors[0]}")
            self._slots.end_load(slot, succeeded=not errors)
            self._on_end(adapter, not errors)
