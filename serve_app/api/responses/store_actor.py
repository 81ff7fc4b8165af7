"""The actor that holds the store of responses, and the ingresses' way to it.

It has to outlive any ingress, so it is detached, and ends itself when its application is gone. It
starts with the first request that needs it, so that a server which gets none doesn't pay for it.
"""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, cast

import ray
from ray import serve
from ray.exceptions import RayActorError, RayError, RayTaskError

from contracts.errors import RequestError
from contracts.logs import configure_logging
from serve_app.api.responses.store import Job, ResponseStore, Step

_CHECK_SECONDS = 2.0
_CALL_SECONDS = 120.0  # The first call waits for the actor to start, perhaps on a busy host.
_OPTIONS: dict[str, Any] = {
    "lifetime": "detached",
    "get_if_exists": True,
    "num_cpus": 0,
    "resources": {"node:__internal_head__": 0.001},
    "max_concurrency": 100_000,  # Each client that follows a response has a call open.
}


class ResponseStoreActor(ResponseStore):
    def __init__(self, application: str, ingress: str) -> None:
        configure_logging("ResponseStore")
        logging.getLogger("ray.serve").setLevel(logging.ERROR)  # It warns of every busy ingress.
        super().__init__(self._generate_on_an_ingress)
        self._application, self._ingress = application, ingress
        self._watching = asyncio.create_task(self._end_with_the_application())

    async def _generate_on_an_ingress(self, job: Job) -> AsyncGenerator[Step, None]:
        ingresses: Any = serve.get_deployment_handle(self._ingress, self._application)
        steps = ingresses.options(stream=True).generate_in_background.remote(job)
        try:
            async for step in steps:
                yield step
        except RayTaskError as error:
            raise error.cause from None
        except RayError:
            raise RequestError("The ingress that computed this response was lost.", 503) from None
        finally:
            steps.cancel()

    async def _end_with_the_application(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            self.evict()
            with suppress(RayError):  # Serve's controller is restarting.
                if self._application not in (await asyncio.to_thread(serve.status)).applications:
                    ray.kill(ray.get_runtime_context().current_actor)


class _StoreClient:
    """Has the methods of a `ResponseStore`. If the actor has died, an empty one takes the call."""

    def __init__(self, application: str, ingress: str) -> None:
        named = ray.remote(ResponseStoreActor).options(
            name=f"{application}/{ingress}/responses", **_OPTIONS
        )
        self._find_or_start = partial(named.remote, application, ingress)
        self._actor: Any = None

    def __getattr__(self, method: str) -> Callable[..., Awaitable[Any]]:
        return partial(self._call, method)

    async def _call(self, method: str, *arguments: Any) -> Any:
        for _ in range(2):
            actor = self._actor = self._actor or await asyncio.to_thread(self._find_or_start)
            try:
                async with asyncio.timeout(_CALL_SECONDS):
                    return await getattr(actor, method).remote(*arguments)
            except RayTaskError as error:
                raise error.cause from None
            except RayActorError:
                self._actor = None
            except TimeoutError:
                ray.kill(actor)  # A frozen store would hold up every response that is stored.
                self._actor = None
        raise RequestError("The store of responses doesn't answer.", 503)


def shared_store() -> ResponseStore:
    """The one store of all the replicas of the deployment that calls this."""
    replica = serve.get_replica_context()
    return cast(ResponseStore, _StoreClient(replica.app_name, replica.deployment))
