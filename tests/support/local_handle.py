"""An actor handle for an object in this process, so that an actor can be tested without Ray."""

import asyncio
from types import SimpleNamespace


class LocalHandle:
    """`around(name, call)` may stand between each caller and the method, as a network does."""

    def __init__(self, actor, around=None):
        self.actor = actor
        self._around = around or (lambda name, call: call())

    def __getattr__(self, name):
        method = getattr(self.actor, name)

        def remote(*args, **keywords):
            return _Reference(self._around(name, lambda: method(*args, **keywords)))

        return SimpleNamespace(remote=remote)


class _Reference:
    def __init__(self, call):
        self._task = asyncio.ensure_future(call)

    def __await__(self):
        return self._task.__await__()

    def cancel(self):
        self._task.cancel()

    def future(self):
        return self._task


async def until(condition, seconds=20):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.001)
