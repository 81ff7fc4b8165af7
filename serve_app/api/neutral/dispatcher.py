"""Handing each request to the service of the model that it names."""

from contracts.errors import RequestError, StartupError
from serve_app.api.neutral.agent_requests import AgentRequest
from serve_app.api.neutral.requests import ChatRequest, CompletionRequest
from serve_app.api.neutral.service import Prepared, Service
from serve_app.fleet.fleet import Fleet
from serve_app.fleet.pool import EnginePool
from serve_app.telemetry.records import ANONYMOUS, Caller
from serve_app.telemetry.request_log import RequestLog


class Dispatcher:
    def __init__(self, fleet: Fleet, request_log: RequestLog | None = None) -> None:
        self.fleet, self._request_log = fleet, request_log
        self._services: dict[tuple[EnginePool, int], Service] = {}  # by pool and context

    async def for_model(self, name: str | None) -> Service:
        """That of a version with an engine. While the model has none, this waits."""
        pool = await self.fleet.pool(name)
        try:
            text = await pool.read_text()
        except StartupError as error:
            raise RequestError(f"The model's tokenizer can't be read: {error}", 503) from None
        key = pool, pool.context
        if key not in self._services:
            self._services = {k: kept for k, kept in self._services.items() if not k[0].refusal}
            self._services[key] = Service(pool, text, self._request_log)
        service = self._services[key]
        if name and pool.settings.enable_lora and name not in pool.names:
            adapter = await self.fleet.adapters.get(name, pool.settings, pool.model)
            return service.with_adapter(adapter)
        return service

    async def complete(self, request: CompletionRequest, caller: Caller = ANONYMOUS) -> Prepared:
        return await (await self.for_model(request.model)).complete(request, caller)

    async def chat(self, request: ChatRequest, caller: Caller = ANONYMOUS) -> Prepared:
        return await (await self.for_model(request.model)).chat(request, caller)

    async def count_tokens(self, request: AgentRequest, caller: Caller) -> int:
        return await (await self.for_model(request.model)).count_tokens(request, caller)
