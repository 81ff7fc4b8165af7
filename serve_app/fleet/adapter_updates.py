"""Loading and unloading adapters at run time, for the whole fleet."""

import asyncio
import contextlib

from actors.base import log
from contracts.errors import RequestError
from contracts.settings import Settings
from serve_app.fleet.fleet import Fleet
from serve_app.fleet.peers import Peer
from serve_app.fleet.reports import AdapterEntry

_ACKNOWLEDGEMENT_SECONDS = 60.0  # A replica that takes longer still gets the change.


class AdapterUpdates:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    async def load(self, name: str, path: str, base: str | None, may_replace: bool) -> None:
        """With no `base`, it is for the first model that takes adapters at run time."""
        fleet = self._fleet
        if base is None:
            models = (model.settings for model in fleet.models.values())
            base = next((own.names[0] for own in models if own.allow_runtime_lora_updating), None)
        _require_allowed(fleet.model(base).settings)
        self._require_unused(name, may_replace)
        pool = await fleet.pool(base)
        copy = await fleet.adapters.read(name, path, pool.settings, pool.model)
        self._require_unused(name, may_replace)  # Another request may have taken it meanwhile.
        await self._spread(fleet.adapters.add(copy, path, pool.names[0]))
        log.info(f"Loaded the adapter {name} from {path}.")

    async def unload(self, name: str) -> None:
        model = self._fleet.model(name)
        _require_allowed(model.settings)
        if name not in model.adapters:
            raise RequestError(f"{name} is a base model, not an adapter.", param="lora_name")
        await self._spread(self._fleet.adapters.remove(name))
        log.info(f"Unloaded the adapter {name}.")

    def _require_unused(self, name: str, may_replace: bool) -> None:
        for model in self._fleet.served:
            if name in model.names:
                raise RequestError(f"{name} is the name of a base model.", param="lora_name")
            if name in model.adapters and not may_replace:
                message = f"The adapter {name} is loaded already. Set load_inplace to replace it."
                raise RequestError(message, param="lora_name")
            if name in model.adapters:
                _require_allowed(model.settings)

    async def _spread(self, entry: AdapterEntry) -> None:
        """Returns once every ingress serves by it, and the engines keep it for later ones."""

        def is_behind(peer: Peer) -> bool:
            if peer.report is None or peer.is_silent or peer.report.is_leaving:
                return False
            if peer.deployment in self._fleet.encoders:
                return False
            theirs = peer.report.adapters.get(entry.name)
            return theirs is None or theirs < entry

        self._fleet.review()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_ACKNOWLEDGEMENT_SECONDS):
                while any(map(is_behind, self._fleet.peers.all.values())):
                    await asyncio.sleep(0.01)


def _require_allowed(settings: Settings) -> None:
    if not settings.allow_runtime_lora_updating:
        missing = "allow_runtime_lora_updating" if settings.enable_lora else "enable_lora"
        message = f"Adapters can't be loaded or unloaded: {settings.names[0]} lacks {missing}."
        raise RequestError(message, 404)
