"""The ingresses' own HTTP servers on one shared socket, without Ray."""

import asyncio
import socket
from types import SimpleNamespace

import httpx
import pytest
import uvicorn
from starlette.requests import Request
from starlette.responses import PlainTextResponse

from contracts.settings import Settings
from serve_app.front_door import listener as listener_module
from serve_app.front_door.listener import Listener
from serve_app.front_door.shared_socket import share
from serve_app.launch import ingress_count
from tests.support.local_handle import until


class Door:
    def __init__(self):
        listening = socket.create_server(("127.0.0.1", 0))
        self.address, self.source = listening.getsockname(), share(listening)
        url = f"http://127.0.0.1:{self.address[1]}"
        self.client = httpx.AsyncClient(base_url=url, timeout=60, trust_env=False)
        self.fleet = SimpleNamespace(has_served=True, on_crash=pytest.fail)
        self.fleet.until_fit_to_listen = lambda: asyncio.sleep(0)
        self.events = []

    def listen(self, **settings):
        return Listener(self.app, self.fleet, self.source, Settings(model="any", **settings))

    async def app(self, scope, receive, send):
        try:
            body = await Request(scope, receive).body()
            if body == b"wait":
                self.events.append("waiting")
                await asyncio.Future()
            await PlainTextResponse(body)(scope, receive, send)
            await asyncio.sleep(0.01)
        except asyncio.CancelledError:
            self.events.append("cancelled")
            raise
        self.events.append("done")


def test_requests_get_a_503_until_an_engine_serves_and_wait_while_no_ingress_listens():
    async def scenario():
        door = Door()
        door.fleet.has_served = False
        listener = door.listen()
        assert (await door.client.get("/")).json()["error"]["code"] == "model_loading"
        await listener.stop()
        door.fleet.has_served = True
        waiting = asyncio.create_task(door.client.post("/", content="echo"))
        await asyncio.sleep(0.05)
        listener = door.listen()
        assert (await waiting).text == "echo"
        await listener.stop()
        assert door.events == ["done"], "the end of a response was taken for a hang-up"

    asyncio.run(scenario())


def test_the_access_log_outlasts_serves_own_use_of_uvicorn(monkeypatch):
    lines = []
    monkeypatch.setattr(listener_module.log, "info", lines.append)

    async def scenario():
        door = Door()
        listener = door.listen(uvicorn_log_level="info")
        uvicorn.Config(door.app, log_config=None, access_log=False)  # as in every replica
        await door.client.post("/a%0Ab", content="secret")
        await listener.stop()

    asyncio.run(scenario())
    assert lines == ["127.0.0.1 POST /a%0Ab 200"]


def test_a_client_that_hangs_up_cancels_its_request():
    async def scenario():
        door = Door()
        listener = door.listen()
        with socket.create_connection(door.address) as connection:
            connection.sendall(b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 4\r\n\r\nwait")
            await until(lambda: door.events)
        await until(lambda: door.events == ["waiting", "cancelled"])
        await listener.stop()

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("cores", "settings", "count"),
    [
        (2, {}, 1),
        (16, {}, 4),
        (128, {}, 4),
        (128, {"data_parallel_size": 8}, 18),
        (16, {"seed": 0}, 1),
        (2, {"seed": 0, "api_server_count": 3}, 3),
    ],
)
def test_ingresses_grow_with_cores_and_engines(cores, settings, count):
    assert ingress_count([Settings(model="any", **settings)], cores) == count
