"""What both kinds of replica do as they start."""

import logging
import os
import sys
from concurrent.futures import ThreadPoolExecutor

from actors.base import import_large
from contracts.logs import LogFormatter, configure_logging


def configure_replica_logging(role: str) -> None:
    """Serve's lines from this process, such as the access log, take Stillup's format too."""
    configure_logging(role)
    for handler in logging.getLogger("ray.serve").handlers:
        if isinstance(handler, logging.StreamHandler):  # Serve's own log file has another kind
            handler.setFormatter(LogFormatter(role))


def model_file_reader(trusts_remote_code: bool) -> ThreadPoolExecutor:
    """A thread for reading configs and tokenizers. Importing transformers takes it seconds."""
    reader = ThreadPoolExecutor(1, "model-files")
    if not trusts_remote_code:  # such code may need torch
        reader.submit(_import_transformers_without_torch)
    return reader


def _import_transformers_without_torch() -> None:
    """Configs and tokenizers need none, but transformers takes seconds to load it if it can."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    if sys.modules.setdefault("torch", None) is None:  # type: ignore[arg-type]
        try:
            import_large("transformers")
        finally:
            del sys.modules["torch"]
