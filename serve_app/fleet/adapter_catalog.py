"""The adapters that an ingress serves, each read once and then kept in Ray's object store.

A request carries a reference to its adapter's contents, from which whichever engine gets it loads
them. So engines needn't be told of adapters, and a request keeps the version that it started with.
"""

import asyncio
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import ray

from actors.base import log
from contracts.errors import AdapterError, RequestError
from contracts.requests import Adapter
from contracts.settings import Settings
from modeling.adapters.peft_folder import AdapterSummary, read_adapter
from modeling.spec import ModelSpec
from serve_app.fleet.reports import AdapterEntry, AdapterList, latest_entries


@dataclass
class AdapterCopy:
    adapter: Adapter
    summary: AdapterSummary
    fits: ModelSpec | None = None  # of the version that it was last checked against


class AdapterCatalog:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._changes: AdapterList = {}  # made at run time, through any ingress
        self._copies: dict[AdapterEntry, asyncio.Future[AdapterCopy]] = {}
        self._reader = ThreadPoolExecutor(1, "adapters")

    def listed(self, settings: Settings) -> AdapterList:
        """Those of one version of one model."""
        if not settings.enable_lora:
            return {}
        base = settings.names[0]
        entries = {name: AdapterEntry(0, name, path, base) for name, path in settings.lora_modules}
        entries |= self._changes
        return {name: e for name, e in entries.items() if e.path and e.base in settings.names}

    async def get(self, name: str, settings: Settings, model: ModelSpec) -> Adapter:
        if (entry := self.listed(settings).get(name)) is None:
            raise RequestError(f"The adapter {name} was unloaded.", 404, "model", "model_not_found")
        copy = self._copies.get(entry)
        if copy is None or (copy.done() and copy.exception()):  # Its files may be back.
            copy = self._start_reading(entry, settings)
        try:
            return await self._checked(await asyncio.shield(copy), settings, model)
        except AdapterError as error:
            raise RequestError(f"The adapter {name} can't be served. {error}", 503) from None

    # Changes at run time.

    async def read(self, name: str, path: str, settings: Settings, model: ModelSpec) -> AdapterCopy:
        entry = AdapterEntry(0, name, path, settings.names[0])
        try:
            copy = await asyncio.wrap_future(self._reader.submit(_read, entry, settings))
            await self._checked(copy, settings, model)
        except AdapterError as error:
            raise RequestError(f"{name} can't be loaded. {error}", param="lora_path") from None
        copy.summary.warn_of_mismatches(name, settings)
        return copy

    def add(self, copy: AdapterCopy, path: str, base: str) -> AdapterEntry:
        entry = self._change(copy.adapter.name, path, base, copy.adapter.digest)
        self._copies[entry] = asyncio.Future()
        self._copies[entry].set_result(copy)
        return entry

    def remove(self, name: str) -> AdapterEntry:
        return self._change(name, path="", base="", digest=b"")

    # For the fleet.

    def hear(self, changes: AdapterList) -> None:
        self._changes = latest_entries(self._changes, changes)

    @property
    def settled_changes(self) -> AdapterList:
        """Those whose files this ingress is done with."""
        reading = {entry for entry, copy in self._copies.items() if not copy.done()}
        return {name: entry for name, entry in self._changes.items() if entry not in reading}

    def review(self, versions: Iterable[Settings]) -> None:
        """Read what these list while the files are as they were, and let go of the rest."""
        wanted = {entry: own for own in versions for entry in self.listed(own).values()}
        self._copies = {entry: copy for entry, copy in self._copies.items() if entry in wanted}
        for entry, settings in wanted.items():
            if entry not in self._copies:
                self._start_reading(entry, settings)

    async def until_read(self) -> None:
        await asyncio.gather(*self._copies.values(), return_exceptions=True)

    def _change(self, name: str, path: str, base: str, digest: bytes) -> AdapterEntry:
        earlier = self._changes[name].changed_at if name in self._changes else 0
        entry = AdapterEntry(max(time.time_ns(), earlier + 1), name, path, base, digest)
        self.hear({name: entry})
        return entry

    def _start_reading(
        self, entry: AdapterEntry, settings: Settings
    ) -> asyncio.Future[AdapterCopy]:
        def on_read(copy: asyncio.Future[AdapterCopy]) -> None:
            if not copy.cancelled() and (error := copy.exception()):
                log.error(f"The adapter {entry.name} can't be served. {error}")
            self._on_change()

        self._copies[entry] = copy = asyncio.wrap_future(
            self._reader.submit(_read, entry, settings)
        )
        copy.add_done_callback(on_read)
        return copy

    async def _checked(self, copy: AdapterCopy, settings: Settings, model: ModelSpec) -> Adapter:
        if copy.fits is not model:
            await asyncio.to_thread(copy.summary.check_fits, model, settings.max_lora_rank)
            copy.fits = model
        return copy.adapter


def _read(entry: AdapterEntry, settings: Settings) -> AdapterCopy:
    summary, weights = read_adapter(entry.path, settings)
    if entry.digest and summary.digest != entry.digest:
        raise AdapterError(f"The files in {entry.path} have changed since. Load it again.")
    return AdapterCopy(Adapter(entry.name, summary.digest, ray.put(weights)), summary)
