"""The Serve application: one ingress deployment in front of an engine deployment for each model."""

import re
from typing import Any

import ray
from ray import serve

from contracts.errors import StartupError
from contracts.settings import Settings
from modeling.adapters.peft_folder import check_listed_adapters
from serve_app.deployment_names import ENGINE, INGRESS
from serve_app.embeddings.deployment import Encoder
from serve_app.embeddings.selection import with_encoders_settled
from serve_app.engine import Engine
from serve_app.ingress import Ingress

# Serve holds back every request past this, /health too. Stillup sets its own limit instead.
_UNLIMITED = 1_000_000


def application(
    models: list[Settings],
    is_list: bool = False,
    socket_source: str | None = None,
    may_autoscale: bool = True,
) -> serve.Application:
    """With `socket_source`, the ingresses listen themselves, and Serve's proxy has no part."""
    gpus = ray.cluster_resources().get("GPU", 0) if ray.is_initialized() else 0
    models, engines = with_encoders_settled(models, int(gpus)), []
    check_listed_adapters(models)
    for settings, name in zip(models, _engine_names(models, is_list), strict=True):
        options = _options(settings.drain_timeout, settings.data_parallel_size)
        options["logging_config"] = {"enable_access_log": False}
        replica: type = Engine
        if settings.runner == "pooling":  # It holds its device itself, on any node.
            replica = Encoder
            options["ray_actor_options"] = {
                "num_cpus": 0,
                "num_gpus": int(settings.device == "cuda"),
            }
        engines.append((settings, serve.deployment(replica, name=name, **options).bind(settings)))
    first = models[0]
    drain_timeout = max(settings.drain_timeout for settings in models)
    return serve.deployment(
        serve.ingress()(Ingress),
        name=INGRESS,
        max_surge_percent=100,  # In an update, the old ones serve until the new ones do.
        logging_config={"enable_access_log": first.logs_each_request},
        **_options(drain_timeout, first.api_server_count or 1),
    ).bind(engines, socket_source, may_autoscale)


def _engine_names(models: list[Settings], is_list: bool) -> list[str]:
    if not is_list:
        return [ENGINE]
    names = [f"{ENGINE}-" + re.sub(r"[^\w.]+", "-", model.names[0]).strip("-") for model in models]
    if len(set(names)) < len(names):
        raise StartupError("Two models' names differ only in punctuation. Change one of them.")
    return names


def _options(drain_timeout: float, replicas: int) -> dict[str, Any]:
    on_head = {"node:__internal_head__": 0.001}  # so that streams outlive any other node
    options = {
        "ray_actor_options": {"num_cpus": 0, "resources": on_head},
        "max_ongoing_requests": _UNLIMITED,
        "graceful_shutdown_timeout_s": drain_timeout,
        "graceful_shutdown_wait_loop_s": 0.5,
        "health_check_period_s": 2,  # Serve starts a dead replica's successor only after a check.
        "max_constructor_retry_count": 1,
    }
    return options | {"num_replicas": replicas} if replicas > 1 else options
