"""`stillup serve`: check what is quick to check, deploy, and drain on a signal."""

import asyncio
import json
import logging
import os
import signal
import socket
import threading
from pathlib import Path
from typing import Any

from contracts.errors import StartupError
from contracts.settings import Settings
from modeling.files import model_folder, read_quantization
from serve_app.cluster import connected

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def serve_until_stopped(settings: Settings, host: str, port: int, ray_address: str | None) -> None:
    name = settings.served_model_name[0] if settings.served_model_name else settings.model
    if not ray_address:
        _require_free_port(host, port)
        read_quantization(settings)  # refuses an unsupported architecture too
        model_folder(settings, weights=True)  # here, its download has a progress bar
    _say(f"Starting {name}.")
    _on_stop_signals(signal.default_int_handler)
    with connected(ray_address, settings.ranks):
        from ray import serve

        _on_stop_signals(signal.default_int_handler)  # Ray has put in its own
        application = f"stillup-{port}"
        try:
            ingress = _deploy(_with_absolute_paths(settings), application, host, port, ray_address)
            stop = threading.Event()
            _on_stop_signals(lambda *_: stop.set())
            _say(_greeting(name, host, port))
            stop.wait()
            _say("Stopping once the open requests finish. Signal again to stop now.")
            _on_stop_signals(signal.default_int_handler)
            asyncio.run(_drain(ingress))
            serve.delete(application)
        except BaseException:
            if ray_address:
                serve.delete(application, _blocking=False)
            raise


def _deploy(settings: Settings, application: str, host: str, port: int, shared: str | None) -> Any:
    from ray import serve

    from serve_app.ingress import deployment

    # A failed start is reported below, in one line. The replica's own errors still show.
    logging.getLogger("ray.serve").disabled = True
    silent = None if shared else {"log_level": "CRITICAL"}
    started = False
    try:
        serve.start("HeadOnly", {"host": host, "port": port}, logging_config=silent)
        started = True
        return serve.run(deployment(settings), name=application)
    except Exception as error:
        status = serve.status().applications.get(application) if started else None
        messages = [entry.message for entry in status.deployments.values()] if status else []
        text = "\n".join(messages) or str(error)
        raise StartupError(text.rpartition("StartupError: ")[2].strip()) from None


async def _drain(ingress: Any) -> None:
    await ingress.drain.remote()  # in a private Ray, a handle's router runs in the caller's loop


def _require_free_port(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.getaddrinfo(host, port)[0][0]).close()
    except (OSError, OverflowError) as error:
        raise StartupError(
            f"Can't listen on {host}:{port} ({error}). Free it, or change --host or --port."
        ) from None


def _with_absolute_paths(settings: Settings) -> Settings:
    """Actors on a cluster don't share this process's working folder."""
    values = settings.model_dump(
        include={"model", "tokenizer", "chat_template", "generation_config"}
    )
    exists = os.path.exists  # Path.exists raises on a long template
    paths = {name: str(Path(v).absolute()) for name, v in values.items() if v and exists(v)}
    names = settings.served_model_name or [settings.model]
    return settings.model_copy(update=paths | {"served_model_name": names})


def _greeting(name: str, host: str, port: int) -> str:
    shown = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
    body = {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 100}
    return (
        f"Serving {name} at http://{shown}:{port}. Open that in a browser, or try:\n\n"
        f"curl http://{shown}:{port}/v1/chat/completions -H 'Content-Type: application/json' "
        f"-d '{json.dumps(body)}'\n"
    )


def _on_stop_signals(handler: Any) -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, handler)


def _say(message: str) -> None:
    print(message, flush=True)
