"""Running calls on an engine that a process of its own keeps up (host.py).

Starting Ray changes a process's environment and signal handlers, and works only before Ray has been
imported. A notebook or a user's script can't be asked for that. The host also sees this process
end, even by SIGKILL, and takes the engine down.
"""

import itertools
import os
import queue
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from contracts.errors import RequestError, StartupError
from contracts.settings import Settings
from serve_app.offline.messages import Call, Cancellation, Result

Key = TypeVar("Key")

_GONE = "The engine has been shut down, or its process was killed."


class OfflineEngine:
    def __init__(self, models: list[Settings], ray_address: str | None) -> None:
        """Returns once the models have loaded."""
        ours, theirs = socket.socketpair()
        with theirs:
            host = _start_host(theirs)
        self._connection = Connection(ours.dup().detach())
        # It also runs when this object is collected, and at the interpreter's exit.
        self.shutdown = weakref.finalize(self, _stop_host, ours, host, os.getpid())
        self._window = sum(map(_calls_at_once, models))
        self._numbers = itertools.count()
        self._sender = ThreadPoolExecutor(1)  # so that Ctrl-C can't leave half a message sent
        self._waiting: dict[int, queue.SimpleQueue[Result]] = {}  # by the number of a call
        try:
            self._connection.send((models, ray_address))
            if failure := self._connection.recv():
                raise failure
        except (EOFError, OSError):
            self.shutdown()
            raise StartupError("The engine's process ended. Its output is above.") from None
        except BaseException:
            self.shutdown()
            raise
        arguments = self._connection, self._waiting
        threading.Thread(target=_receive, args=arguments, daemon=True).start()

    def run(
        self, calls: Iterable[tuple[Key, str, dict[str, Any]]]
    ) -> Generator[tuple[Key, Any], None, None]:
        """Each call is a key, a method and a body. Yields keys and results as they come.

        A refusal is yielded as a `RequestError`. Closing the generator stops what is still running.
        """
        results: queue.SimpleQueue[Result] = queue.SimpleQueue()
        keys: dict[int, Key] = {}

        def next_result() -> tuple[Key, Any]:
            number, value = results.get()
            return keys.pop(number), value

        try:
            for key, method, body in calls:
                number = next(self._numbers)
                keys[number], self._waiting[number] = key, results
                self._send(Call(number, method, body))
                while len(keys) >= self._window or not results.empty():
                    yield next_result()
            while keys:
                yield next_result()
        finally:
            for number in keys:
                self._waiting.pop(number, None)
            if keys:
                with suppress(RequestError):
                    self._send(Cancellation(list(keys)))

    def _send(self, message: Call | Cancellation) -> None:
        try:
            self._sender.submit(self._connection.send, message).result()
        except OSError:
            raise RequestError(_GONE, 503) from None


def _calls_at_once(model: Settings) -> int:
    """Enough to refill every batch at once, and no more than the engines would queue."""
    waiting = min(model.max_num_seqs, model.max_queued_requests)
    return model.data_parallel_size * (model.max_num_seqs + waiting)


def _start_host(end: socket.socket) -> subprocess.Popen[bytes]:
    """In a session of its own, so that Ctrl-C interrupts a call and leaves the engine up."""
    command = [sys.executable, "-m", "serve_app.offline.host", str(end.fileno())]
    # It must find Stillup, and any plug-in, wherever this process has.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    return subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=2,  # Logs stay out of the caller's own output.
        pass_fds=[end.fileno()],
        env=environment,
        start_new_session=True,
    )


def _stop_host(end: socket.socket, host: subprocess.Popen[bytes], owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # A forked child's exit mustn't take its parent's engine down.
        with end:
            end.shutdown(socket.SHUT_RDWR)
        host.wait()


def _receive(connection: Connection, waiting: dict[int, queue.SimpleQueue[Result]]) -> None:
    """In a thread, so that a KeyboardInterrupt can't leave half a message unread."""
    with suppress(EOFError, OSError):
        while True:
            result = connection.recv()
            if results := waiting.pop(result.number, None):
                results.put(result)
    for number, results in list(waiting.items()):
        results.put(Result(number, RequestError(_GONE, 503)))
