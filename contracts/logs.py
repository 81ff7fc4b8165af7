"""The one format that every process logs in."""

import logging
import re
import sys
from typing import TextIO

_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")


class LogFormatter(logging.Formatter):
    def __init__(self, role: str) -> None:
        line = f"%(asctime)s %(levelname)s [{role} %(process)d] %(message)s"
        super().__init__(line, "%m-%d %H:%M:%S")

    def format(self, record: logging.LogRecord) -> str:
        return without_colour(super().format(record))


def without_colour(text: str) -> str:
    """Ray colours the tracebacks in its errors, wherever they are going to be written."""
    return _COLOUR_CODE.sub("", text)


def configure_logging(role: str, stream: TextIO | None = None) -> None:
    """Log Stillup's and Python's own messages as those of `role`, by default to stderr."""
    handler = logging.StreamHandler(stream or sys.stderr)
    handler.setFormatter(LogFormatter(role))
    logging.captureWarnings(True)
    for name in ("stillup", "asyncio", "opentelemetry", "py.warnings"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
    logging.getLogger("stillup").setLevel(logging.INFO)
