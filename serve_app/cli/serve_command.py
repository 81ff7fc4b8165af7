"""`stillup serve`: check what is quick to check, deploy, and drain on a signal."""

import json
import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from contracts.errors import StartupError
from contracts.settings import Settings
from serve_app.deployment_names import INGRESS
from serve_app.embeddings.selection import is_known_encoder
from serve_app.front_door import tls
from serve_app.front_door.shared_socket import BACKLOG, share
from serve_app.hidden_packages import refuse_hidden_packages
from serve_app.launch import (
    actor_count,
    check_and_download,
    check_gpus_for_encoders,
    deploy,
    deployments,
    with_ingresses_for_this_host,
)
from serve_app.ray_cluster import SERVE_ON_SHARED_CLUSTER, connected

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_FIRST_CHAT = (
    "/v1/chat/completions",
    {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 100},
)
_FIRST_RERANK = "/v1/rerank", {"query": "bees", "documents": ["cars", "honey"]}  # for any encoder

log = logging.getLogger("stillup")


def serve_until_stopped(
    models: list[Settings], host: str, port: int, ray_address: str | None
) -> None:
    socket_source, http_options = None, {"host": host, "port": port}
    if ray_address:
        http_options |= tls.serve_options(models[0])
    else:
        refuse_hidden_packages(["."])
        tls.check_files(models[0])
        _listen(host, port).close()
        check_and_download(models)
        socket_source = share(_listen(host, port))
        models = with_ingresses_for_this_host(models)
    first, name = models[0], ", ".join(model.names[0] for model in models)
    log.info(f"Starting {name}.")
    _on_stop_signals(signal.default_int_handler)
    with connected(ray_address, actor_count(models)):
        from ray import serve

        _on_stop_signals(signal.default_int_handler)  # Ray has put in its own
        if not ray_address:
            check_gpus_for_encoders(models)
        application = f"stillup-{port}"
        _start_serve(application, http_options, shared=bool(ray_address))
        try:
            with _until_signalled(application):
                deploy(models, application, socket_source)
                key_variable = _key_variable(first, application, shared=bool(ray_address))
                uses_tls = bool(first.ssl_certfile)
                can_chat = not all(map(is_known_encoder, models))
                log.info(greeting(name, host, port, key_variable, uses_tls, can_chat))
                threading.Event().wait()
            log.info("Stopping once the open requests finish. Signal again to stop now.")
            serve.get_app_handle(application).broadcast("drain").results(return_exceptions=True)
            serve.delete(application)
        except BaseException:
            if ray_address:
                serve.delete(application, _blocking=False)
            raise


def _start_serve(application: str, http_options: dict[str, Any], shared: bool) -> None:
    from ray import serve
    from ray.serve.context import _get_global_client

    # A failed start is reported in one line. The replica's own errors still show.
    logging.getLogger("ray.serve").disabled = True
    silent = None if shared else {"log_level": "CRITICAL"}
    options = {"runtime_env": {"env_vars": SERVE_ON_SHARED_CLUSTER}} if shared else None
    try:
        proxy = "HeadOnly" if shared else "Disabled"
        serve.start(proxy, http_options, logging_config=silent, controller_options=options)
    except Exception as error:
        raise StartupError(f"Ray Serve didn't start: {error}") from None
    client: Any = _get_global_client()
    http = client.http_config
    if (http.host, http.port) != (http_options["host"], http_options["port"]):
        raise StartupError(
            f"Ray Serve already listens on {http.host}:{http.port} in this cluster. "
            "Give that --host and --port, or run `serve shutdown` first."
        )
    for name in tls.SERVE_OPTIONS:
        # Serve keeps the options that it started with, and would go on in plain HTTP.
        if getattr(http, name) != http_options.get(name):
            raise StartupError(
                f"Ray Serve already runs in this cluster with {name} {getattr(http, name)}. "
                "Give the same, or run `serve shutdown` first."
            )
    if application in serve.status().applications:
        raise StartupError(
            f"This cluster already serves {application}. Stop that, or run `serve shutdown`."
        )


@contextmanager
def _until_signalled(application: str) -> Iterator[None]:
    """A signal ends the block. It raises `KeyboardInterrupt` if no engine has served yet."""
    try:
        yield
    except KeyboardInterrupt:
        from ray import serve

        # Ask, because requests arrive before `serve.run` returns.
        ingress = deployments(application).get(INGRESS)
        if not ingress or "RUNNING" not in ingress.replica_states:
            raise
        if not serve.get_app_handle(application).has_served.remote().result():
            raise


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.getaddrinfo(host, port)[0][0]
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, OverflowError) as error:
        raise StartupError(
            f"Can't listen on {host}:{port} ({error}). Free it, or change --host or --port."
        ) from None


def greeting(
    name: str,
    host: str,
    port: int,
    key_variable: str | None,
    uses_tls: bool = False,
    can_chat: bool = True,
) -> str:
    """What to try first. The shell fills in the key, so that no log holds it."""
    shown = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
    url = f"{'https' if uses_tls else 'http'}://{shown}:{port}"
    route, body = _FIRST_CHAT if can_chat else _FIRST_RERANK
    headers, advice = "-H 'Content-Type: application/json'", "try"
    if key_variable:
        headers += f' -H "Authorization: Bearer ${key_variable}"'
        advice = f"with the key in {key_variable}, try"
    return (
        f"Serving {name} at {url}. Open that in a browser, or {advice}:\n\n"
        f"curl {url}{route} {headers} -d '{json.dumps(body)}'\n"
    )


def _key_variable(settings: Settings, application: str, shared: bool) -> str | None:
    """The environment variable that holds a key, or that should. None if requests need no key."""
    from ray import serve

    keys = [key.get_secret_value() for key in settings.api_key]
    if os.environ.get("VLLM_API_KEY") in keys:
        return "VLLM_API_KEY"
    # On a cluster, the key may be in the head node's environment alone.
    if settings.needs_key or (
        shared and serve.get_app_handle(application).needs_key.remote().result()
    ):
        return "STILLUP_API_KEY"
    return None


def _on_stop_signals(handler: Any) -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, handler)
