"""Joining a Ray cluster, or starting a private one that talks to nothing but this host."""

import logging
import os
import secrets
import site
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from contracts.errors import StartupError

_FORWARDED = ("NCCL_", "HF_", "HUGGING_FACE_", "HUGGINGFACE_")
_RAY_HOME = Path(__file__).absolute().with_name("ray_home")
_SERVE_ACTORS = 1  # the controller
# A private Ray has no dashboard to show these, and every process would keep sending them.
_WITHOUT_TELEMETRY = {"task_events_report_interval_ms": 0, "enable_metrics_collection": False}
# With Ray's defaults, these loops take a few percent of a core from an idle server.
_LESS_POLLING = {
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",  # It then looks for new logs twice a second.
    # The rest serve only a dashboard or an autoscaler, and a private Ray has neither.
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "60000",
    "RAY_event_stats": "0",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "60000",
    "RAY_report_worker_backlog_interval_ms": "60000",
    "AUTOSCALER_UPDATE_INTERVAL_S": "60",
    "EVENT_AGENT_REPORT_INTERVAL_SECONDS": "60",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
}
GC_THRESHOLD = 5000  # at Python's 700, collections take a twelfth of a busy event loop

# Events reach Serve's proxy over gRPC, for half the work of a Ray generator.
SERVE_OVER_GRPC = {
    "RAY_SERVE_PROXY_USE_GRPC": "1",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**31 - 1),
    "grpc_proxy": "",  # or they take the way through this host's http_proxy
}
# What `stillup serve` sets when it starts Serve on a cluster, which other applications may share.
SERVE_ON_SHARED_CLUSTER = SERVE_OVER_GRPC | {
    "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "serve_app.proxy.middleware",
}
# The rest of Serve's settings for throughput, but for those that move the port.
SERVE_TUNING = SERVE_ON_SHARED_CLUSTER | {
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_FREEZE_GC_ON_STARTUP": "1",
    "RAY_SERVE_PROXY_GC_THRESHOLD": str(GC_THRESHOLD),
}


def quiet_environment(home: Path) -> dict[str, str]:
    """Variables that keep a one-host Ray on loopback. Ray reads some when it is imported."""
    # Unless its home has this file, Ray asks cloud metadata services where it runs.
    bootstrap_config = home / "ray_bootstrap_config.yaml"
    if not bootstrap_config.exists():
        bootstrap_config.write_text("{}")
    return {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_AUTH_MODE": "token",  # or other users of this host could run code in it
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled://",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # the node's address is 127.0.0.1
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_worker_niceness": "0",
        "PYTHONWARNINGS": os.environ.get("PYTHONWARNINGS", "ignore:This API is deprecated"),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }


@contextmanager
def connected(address: str | None, actors: int) -> Iterator[None]:
    """Ray must not have been imported yet. `actors` is how many the application has."""
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")
    # Each line of Stillup's names its process, so Ray's coloured prefix would only repeat that.
    os.environ.setdefault("RAY_DISABLE_WORKER_LOG_PREFIX", "1")
    os.environ.setdefault("RAY_COLOR_PREFIX", "0")
    if address:
        _join(address)
    else:
        _start_private(actors)
    # It is for the actors. This process has no event loop for its own router to share.
    os.environ.pop("RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP", None)
    import ray

    try:
        yield
    finally:
        ray.shutdown(wait_for_processes=True)


def _join(address: str) -> None:
    import ray

    forwarded = {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED)}
    try:
        ray.init(address, runtime_env={"env_vars": forwarded}, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise StartupError(f"Can't join the Ray cluster at {address}: {error}") from None


def _start_private(actors: int) -> None:
    home = str(Path.home())
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(_RAY_HOME)]))
    os.environ.update(quiet_environment(_RAY_HOME) | SERVE_TUNING)
    for name, value in _LESS_POLLING.items():
        os.environ.setdefault(name, value)
    os.environ.update(PYTHONPATH=paths, STILLUP_REAL_HOME=home)
    processes, modules = actors + _SERVE_ACTORS, ["restore_real_home"]
    if len(os.sched_getaffinity(0)) >= processes:
        modules.append("ray.serve")  # side by side, where Serve's actors would do it in turn
    import ray
    from ray._private import services

    # A SIGTERM to this process's group, as `timeout` sends, would end Ray before the open streams.
    services.ConsolePopen = partial(services.ConsolePopen, process_group=0)  # type: ignore
    ray.init(
        "local",
        num_cpus=processes,
        object_store_memory=512 * 2**20,
        include_dashboard=False,
        logging_level=logging.ERROR,
        _system_config={"preload_python_modules": modules} | _WITHOUT_TELEMETRY,
    )
    os.environ["HOME"] = home
