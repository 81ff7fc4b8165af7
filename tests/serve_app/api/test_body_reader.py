"""Bodies share a fixed room, and one that doesn't fit is refused before it is read."""

import asyncio
from contextlib import AsyncExitStack

import pytest
from starlette.requests import Request

from contracts.errors import RequestError
from serve_app.api import body_reader
from serve_app.api.body_reader import BodyReader

MIB = 2**20


class Upload:
    """A body that may declare more than it sends, so that the test needs little memory."""

    def __init__(self, declared, chunks=(b"[1]",), stalls=False, **headers):
        self.unread, self._stalls = list(chunks), stalls
        if declared is not None:
            headers["content-length"] = str(declared)
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        self.request = Request({"type": "http", "headers": raw}, self._receive)

    async def _receive(self):
        if self._stalls:
            await asyncio.Event().wait()
        return {"type": "http.request", "body": self.unread.pop(0), "more_body": bool(self.unread)}


async def status_of(reader, upload):
    try:
        async with reader.read(upload.request, len):
            return 200
    except RequestError as error:
        return error.status


def test_large_bodies_wait_their_turn_and_shut_out_no_small_one():
    async def run():
        reader = BodyReader(64 * MIB)
        async with AsyncExitStack() as held:
            for _ in range(2):
                await held.enter_async_context(reader.read(Upload(64 * MIB).request, len))
            third = Upload(57 * MIB)
            assert await status_of(reader, third) == 429 and third.unread
            assert await status_of(reader, Upload(None, [b" " * MIB] * 3 + [b"[]"])) == 429
            assert await status_of(reader, Upload(3)) == 200
        assert await status_of(reader, Upload(57 * MIB)) == 200

    asyncio.run(run())


def test_a_refused_body_gives_its_room_back(monkeypatch):
    monkeypatch.setattr(body_reader, "_GRACE_SECONDS", 0)
    monkeypatch.setattr(body_reader, "_SLOWEST_BYTES_A_SECOND", 2**40)

    async def run():
        reader = BodyReader(64 * MIB)
        for _ in range(3):
            assert await status_of(reader, Upload(60 * MIB, [b"{"])) == 400
            assert await status_of(reader, Upload(60 * MIB, stalls=True)) == 408

    asyncio.run(run())


@pytest.mark.parametrize(("connection", "drained"), [("keep-alive", False), ("close", True)])
def test_a_body_that_is_too_large_is_read_only_to_let_its_client_finish(connection, drained):
    upload = Upload(101, [b"[", b"]"], connection=connection)
    assert asyncio.run(status_of(BodyReader(100), upload)) == 413
    assert (not upload.unread) == drained


@pytest.mark.parametrize(("depth", "status"), [(200, 200), (1000, 400), (2000, 400)])
def test_a_body_too_deep_for_python_to_print_is_refused(depth, status):
    upload = Upload(None, [b"[" * depth + b"%d" % 10**30 + b"]" * depth])
    assert asyncio.run(status_of(BodyReader(MIB), upload)) == status
