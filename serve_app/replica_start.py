"""What every kind of replica does as it starts."""

import logging
import os
import sys
from concurrent.futures import ThreadPoolExecutor

from actors.base import import_large, log
from contracts.logs import LogFormatter, configure_logging
from contracts.settings import Settings
from modeling.checkpoint.files import read_config


class Replica:
    async def reconfigure(self, user_config: object) -> None:
        """If this were missing or raised, Serve would stop a replica that is serving well."""
        log.warning("user_config has no effect in Stillup. Put its settings under `args`.")


def configure_replica_logging(role: str) -> None:
    """Serve's lines from this process, such as the access log, take Stillup's format too."""
    configure_logging(role)
    for handler in logging.getLogger("ray.serve").handlers:
        if isinstance(handler, logging.StreamHandler):  # Serve's own log file has another kind
            handler.setFormatter(LogFormatter(role))


def model_file_reader(models: list[Settings]) -> ThreadPoolExecutor:
    """A thread for reading configs and tokenizers. Importing transformers takes it seconds."""
    reader = ThreadPoolExecutor(1, "model-files")
    reader.submit(_import_transformers, models)
    return reader


def _import_transformers(models: list[Settings]) -> None:
    """Configs and tokenizers need no torch, but transformers takes seconds to load it if it can."""
    if any(map(_needs_torch, models)):
        return
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    if sys.modules.setdefault("torch", None) is None:  # type: ignore[arg-type]
        try:
            import_large("transformers")
        finally:
            del sys.modules["torch"]


def _needs_torch(model: Settings) -> bool:
    """A model's own code may, and so do the classes of a vision tower."""
    if model.trust_remote_code:
        return True
    if model.runner == "pooling" or not model.max_images:
        return False
    return "vision_config" in read_config(model)
