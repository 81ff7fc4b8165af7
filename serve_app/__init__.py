"""The command line, the Serve application and the HTTP interface."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray.serve import Application


def build_app(args: Mapping[str, Any]) -> "Application":
    """The Serve application for some settings: `import_path: serve_app:build_app`."""
    # Late, because the command line has to configure Ray before anything imports it.
    from contracts.settings import parse_settings
    from serve_app.ingress import deployment

    return deployment(parse_settings(args))
