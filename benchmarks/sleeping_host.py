"""The host of an offline engine whose worker only sleeps. `benchmarks.front_door` starts it."""

import runpy
from unittest import mock

from benchmarks.front_door import SleepingEngine
from serve_app import launch
from serve_app.offline.client import HOST_MODULE

real_deploy = launch.deploy


def deploy(*args, **options):
    """The application imports Ray, so it can be patched only once Ray has been configured."""
    with mock.patch("serve_app.application.Engine", SleepingEngine):
        real_deploy(*args, **options)


if __name__ == "__main__":
    launch.deploy = deploy
    runpy.run_module(HOST_MODULE, run_name="__main__")
