import asyncio
import threading
from multiprocessing.connection import Connection
from types import SimpleNamespace

import pytest

from serve_app.api.neutral.dispatcher import Dispatcher
from serve_app.ingress import Ingress
from serve_app.offline import client
from serve_app.offline.bundles import Bundler
from serve_app.offline.relay import Relay
from tests.support.scripted import scripted_engine


class BareIngress(Ingress):
    """Only the methods for handles work."""

    def __init__(self, service):
        self._service = service

    def __del__(self):
        pass


@pytest.fixture
def engine(tiny, monkeypatch):
    """A scripted engine, whose host is a thread. So many `losses` find a dead ingress."""
    engine = scripted_engine(tiny)
    ingress = BareIngress(Dispatcher(engine))
    engine.losses = engine.starts = 0

    def send(bundle):
        if engine.losses:
            engine.losses -= 1
            raise ConnectionError
        return ingress.answer_offline(bundle)

    def host(connection):
        with connection:
            connection.recv()
            connection.send(None)
            asyncio.run(Relay(connection, Bundler(send).invoke).run())

    def start_host(end):
        engine.starts += 1
        thread = threading.Thread(target=host, args=[Connection(end.dup().detach())], daemon=True)
        thread.start()
        return SimpleNamespace(wait=thread.join)

    monkeypatch.setattr(client, "_start_host", start_host)
    return engine
