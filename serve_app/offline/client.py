"""Running calls on an engine that a process of its own keeps up (host.py).

Starting Ray changes a process's environment and signal handlers, and works only before Ray has been
imported. A notebook or a user's script can't be asked for that. The host also sees this process
end, even by SIGKILL, and takes the engine down.
"""

import itertools
import os
import queue
import random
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
from serve_app.hidden_packages import refuse_hidden_packages
from serve_app.offline.messages import Call, Cancellation, Result

Key = TypeVar("Key")

HOST_MODULE = "serve_app.offline.host"
_GONE = "The engine has been shut down, or its process was killed."


class OfflineEngine:
    def __init__(self, models: list[Settings], ray_address: str | None) -> None:
        """Returns once the models have loaded."""
        refuse_hidden_packages([".", *sys.path[:1]])
        ours, theirs = socket.socketpair()
        with theirs:
            host = _start_host(theirs)
        self._connection = Connection(ours.dup().detach())
        # It also runs when this object is collected, and at the interpreter's exit.
        self.shutdown = weakref.finalize(self, _stop_host, ours, host, os.getpid())
        self._pid = os.getpid()
        self._window = sum(map(_calls_at_once, models))
        self._room = sum(map(_choices_at_once, models))
        self._seed = next((model.seed for model in models if model.seed is not None), None)
        self._numbers = itertools.count()
        self._sender = ThreadPoolExecutor(1)  # so that Ctrl-C can't leave half a message sent
        self._sending = threading.Lock()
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

    def seeded(self, body: dict[str, Any], name: str) -> dict[str, Any]:
        """With the setting `seed`, a body that has none gets one that its name decides.

        The ingress would deal seeds out in the order of arrival, which differs from run to run.
        """
        if self._seed is None or body.get("seed") not in (None, -1):
            return body
        return body | {"seed": random.Random(f"{self._seed} {name}").getrandbits(63)}

    def run(
        self, calls: Iterable[tuple[Key, str, dict[str, Any]]]
    ) -> Generator[tuple[Key, Any], None, None]:
        """Each call is a key, a method and a body. Yields keys and results as they come.

        A refusal is yielded as a `RequestError`. Closing the generator stops what is still running.
        """
        if os.getpid() != self._pid:  # The results would go to the parent.
            raise RequestError("A forked process can't use its parent's engine.", 503)
        results: queue.SimpleQueue[Result] = queue.SimpleQueue()
        keys: dict[int, Key] = {}
        choices: dict[int, int] = {}

        def next_result() -> tuple[Key, Any]:
            number, value = results.get()
            del choices[number]
            return keys.pop(number), value

        try:
            for key, method, body in calls:
                while keys and sum(choices.values()) + _choices_in(body) > self._room:
                    yield next_result()
                number = next(self._numbers)
                keys[number], choices[number] = key, _choices_in(body)
                self._waiting[number] = results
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
            if threading.current_thread() is threading.main_thread():
                self._sender.submit(self._send_whole, message).result()
            else:  # It gets no Ctrl-C, and may outlast the main thread, whose end stops executors.
                self._send_whole(message)
        except OSError:
            raise RequestError(_GONE, 503) from None

    def _send_whole(self, message: Call | Cancellation) -> None:
        with self._sending:
            self._connection.send(message)


def _calls_at_once(model: Settings) -> int:
    """Enough to refill every batch at once."""
    return 2 * model.data_parallel_size * model.max_num_seqs


def _choices_at_once(model: Settings) -> int:
    """More would be refused, and tokenized again at every retry."""
    return model.data_parallel_size * model.max_open_requests


def _choices_in(body: dict[str, Any]) -> int:
    n = body.get("n")
    return n if isinstance(n, int) and n > 1 else 1


def _start_host(end: socket.socket) -> subprocess.Popen[bytes]:
    """In a session of its own, so that Ctrl-C interrupts a call and leaves the engine up."""
    command = [sys.executable, "-m", HOST_MODULE, str(end.fileno())]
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
