"""The process that keeps up an offline engine. Its argument is its socket to the client."""

import asyncio
import logging
import select
import signal
import sys
import threading
import uuid
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from contracts.errors import StartupError
from contracts.logs import configure_logging
from contracts.settings import Settings
from serve_app.launch import (
    actor_count,
    check_and_download,
    check_gpus_for_encoders,
    deploy,
    with_ingresses_for_this_host,
)
from serve_app.offline.bundles import Bundle, Bundler, Results
from serve_app.offline.relay import Relay
from serve_app.ray_cluster import connected


def main(client: Connection) -> None:
    configure_logging("Offline")
    models, ray_address = client.recv()
    has_started = threading.Event()
    threading.Thread(target=_interrupt_if_left, args=(client, has_started), daemon=True).start()
    try:
        with _deployed(models, ray_address) as ingress:
            has_started.set()
            client.send(None)
            asyncio.run(Relay(client, Bundler(partial(_send, ingress)).invoke).run())
    except StartupError as error:
        client.send(error)


@contextmanager
def _deployed(models: list[Settings], ray_address: str | None) -> Iterator[Any]:
    _interrupt_on_signals()
    if not ray_address:
        check_and_download(models)
        models = with_ingresses_for_this_host(models)
    with connected(ray_address, actor_count(models)):
        from ray import serve

        _interrupt_on_signals()  # Ray has put in its own handlers.
        logging.getLogger("ray.serve").disabled = True  # A failed start is reported in one line.
        if not ray_address:
            check_gpus_for_encoders(models)
        had_serve = bool(ray_address) and serve.status().proxies
        application = f"stillup-offline-{uuid.uuid4().hex[:8]}"
        if not had_serve:
            serve.start(
                "Disabled", logging_config=None if ray_address else {"log_level": "CRITICAL"}
            )
        try:
            deploy(models, application, route_prefix=None)
            yield serve.get_app_handle(application).options(stream=True)
        finally:
            # A private Ray goes as a whole. Another is left as it was found: a Serve without a
            # proxy would keep later applications from getting one.
            if ray_address:
                serve.delete(application)
                if not (had_serve or serve.status().applications):
                    serve.shutdown()


async def _send(ingress: Any, bundle: Bundle) -> AsyncGenerator[Results, None]:
    from ray.exceptions import RayActorError

    response = ingress.answer_offline.remote(bundle)
    try:
        async for results in response:
            yield results
    except RayActorError:
        raise ConnectionError from None
    except asyncio.CancelledError:
        response.cancel()
        raise


def _interrupt_if_left(client: Connection, has_started: threading.Event) -> None:
    """Loading can take hours, during which nothing reads the connection."""
    hang_up = select.poll()
    hang_up.register(client, select.POLLRDHUP)
    hang_up.poll()
    if not has_started.is_set():
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


def _interrupt_on_signals() -> None:
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.default_int_handler)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt, EOFError, BrokenPipeError):
        main(Connection(int(sys.argv[1])))
