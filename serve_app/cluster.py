"""Joining a Ray cluster, or starting a private one that talks to nothing but this host."""

import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from contracts.errors import StartupError

_FORWARDED = ("NCCL_", "HF_", "HUGGING_FACE_", "HUGGINGFACE_")
_SERVE_ACTORS = 3  # the controller, the proxy and the replica
GC_THRESHOLD = 5000  # at Python's 700, collections take a twelfth of a busy event loop

# Events reach Serve's proxy over gRPC, for half the work of a Ray generator.
SERVE_OVER_GRPC = {
    "RAY_SERVE_PROXY_USE_GRPC": "1",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**31 - 1),
    "grpc_proxy": "",  # or they take the way through this host's http_proxy
}
# The rest of Serve's settings for throughput, but for those that move the port.
SERVE_TUNING = SERVE_OVER_GRPC | {
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_FREEZE_GC_ON_STARTUP": "1",
    "RAY_SERVE_PROXY_GC_THRESHOLD": str(GC_THRESHOLD),
}


def quiet_environment(home: Path) -> dict[str, str]:
    """Variables that keep a one-host Ray on loopback. Ray reads some when it is imported."""
    # Unless its home has this file, Ray asks cloud metadata services where it runs.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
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
    """Ray must not have been imported yet. `actors` is how many the engine starts."""
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")
    with tempfile.TemporaryDirectory(prefix="stillup-") as private_home:
        if address:
            _join(address)
        else:
            _start_private(Path(private_home), actors)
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


def _start_private(private_home: Path, actors: int) -> None:
    # Ray starts a process for each CPU at once, but none that an actor with a runtime_env can use.
    # So actors get the real home from a module that each of those processes imports.
    home = str(Path.home())
    (private_home / "real_home.py").write_text(f"import os\nos.environ['HOME'] = {home!a}\n")
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(private_home)]))
    os.environ.update(quiet_environment(private_home) | SERVE_TUNING, PYTHONPATH=paths)
    processes, modules = actors + _SERVE_ACTORS, ["real_home"]
    if len(os.sched_getaffinity(0)) >= processes:
        modules.append("ray.serve")  # side by side, where Serve's actors would do it in turn
    import ray

    ray.init(
        "local",
        num_cpus=processes,
        object_store_memory=512 * 2**20,
        include_dashboard=False,
        logging_level=logging.ERROR,
        _system_config={"preload_python_modules": modules},
    )
    os.environ["HOME"] = home
