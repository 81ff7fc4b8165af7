"""The command line, the Serve application and the HTTP interface."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from contracts.errors import StartupError

if TYPE_CHECKING:
    from ray.serve import Application


def build_app(args: Mapping[str, Any]) -> "Application":
    """The Serve application for some settings: `import_path: serve_app:build_app`."""
    # Late, because the command line has to configure Ray before anything imports it.
    from contracts.model_list import has_model_list, parse_models
    from serve_app.application import application
    from serve_app.front_door import tls

    models = parse_models(args)
    if misplaced := tls.serve_options(models[0]):
        raise StartupError(f"In a Serve config, {' and '.join(misplaced)} go under http_options.")
    return application(models, has_model_list(args))
