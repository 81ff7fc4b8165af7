"""Starting the application from a process of Stillup's own: a server's, or an offline engine's.

Ray is imported late, because it has to be configured first.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from contracts.errors import StartupError
from contracts.logs import without_colour
from contracts.settings import Settings
from modeling.checkpoint.files import model_folder, read_quantization
from serve_app.embeddings.selection import check_encoder, is_encoder

_CORES_FOR_AN_INGRESS = 4


def check_and_download(models: list[Settings]) -> None:
    """For models that will run on this host."""
    for model in models:
        if is_encoder(model):
            check_encoder(model)
        else:
            read_quantization(model)  # refuses an unsupported architecture too
    for model in models:
        if not is_encoder(model):  # whose library knows which of its files to download
            _download(model)


def check_gpus_for_encoders(models: list[Settings]) -> None:
    """For a Ray that can't grow, where Serve would wait for an encoder's GPU for ever."""
    import ray

    on_gpus = [model for model in models if model.device == "cuda"]
    needed = sum(model.ranks * model.data_parallel_size for model in on_gpus)
    if any(map(is_encoder, on_gpus)) and needed > (gpus := ray.cluster_resources().get("GPU", 0)):
        raise StartupError(
            f"The models need {needed} GPUs, and this host has {gpus:g}. An embedding model or a "
            "reranker takes a whole one, unless its device is cpu."
        )


def with_ingresses_for_this_host(models: list[Settings]) -> list[Settings]:
    count = ingress_count(models, len(os.sched_getaffinity(0)))
    return [model.model_copy(update={"api_server_count": count}) for model in models]


def ingress_count(models: list[Settings], cores: int) -> int:
    """With a seed it is one, since which ingress takes a connection is left to chance."""
    if given := models[0].api_server_count:
        return given
    if any(model.seed is not None for model in models):
        return 1
    engines = sum(model.data_parallel_size for model in models)
    return max(1, min(cores // _CORES_FOR_AN_INGRESS, 2 + 2 * engines))


def actor_count(models: list[Settings]) -> int:
    # An engine has its replica, a supervisor and a scheduler too.
    engines = sum(m.data_parallel_size * (3 + m.ranks * (2 + m.standby)) for m in models)
    return engines + (models[0].api_server_count or 1)


def deploy(
    models: list[Settings],
    name: str,
    socket_source: str | None = None,
    route_prefix: str | None = "/",
) -> None:
    """Returns once every model has loaded."""
    from ray import serve

    from serve_app.application import application

    built = application(
        list(map(_with_absolute_paths, models)), len(models) > 1, socket_source, may_autoscale=False
    )
    try:
        serve.run(built, name=name, route_prefix=route_prefix)
    except Exception as error:
        failed = [entry for entry in deployments(name).values() if "Error" in entry.message]
        text = failed[0].message if failed else str(error)
        raise StartupError(without_colour(text).rpartition("StartupError: ")[2].strip()) from None


def deployments(application: str) -> dict[str, Any]:
    from ray import serve

    status = serve.status().applications.get(application)
    return status.deployments if status else {}


def _download(settings: Settings) -> None:
    """Here it has a progress bar. It can take hours, so the settings are checked first."""
    local = Path(settings.model).expanduser().is_dir() or settings.load_format == "dummy"
    if not (local or any(model_folder(settings).glob("*.safetensors"))):
        from serve_app.cli.plan_command import plan_for

        # In a process of its own, which takes its CUDA contexts with it.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as checker:
            checker.submit(plan_for, settings, None).result()
    model_folder(settings, weights=True)


def _with_absolute_paths(settings: Settings) -> Settings:
    """Actors on a cluster don't share this process's working folder."""
    values = settings.model_dump(
        include={"model", "tokenizer", "chat_template", "generation_config"}
    )
    if settings.generation_config in ("auto", "vllm"):
        del values["generation_config"]
    exists = os.path.exists  # Path.exists raises on a long template
    paths: dict[str, object] = {
        name: str(Path(v).absolute()) for name, v in values.items() if v and exists(v)
    }
    if (config := settings.speculative_config) and config.model and exists(config.model):
        drafter = str(Path(config.model).absolute())
        paths["speculative_config"] = config.model_copy(update={"model": drafter})
    if settings.download_dir:
        paths["download_dir"] = str(Path(settings.download_dir).expanduser().absolute())
    adapters = [
        module._replace(path=str(Path(module.path).absolute())) if exists(module.path) else module
        for module in settings.lora_modules
    ]
    others = {"served_model_name": settings.names, "lora_modules": adapters}
    return settings.model_copy(update=paths | others)
