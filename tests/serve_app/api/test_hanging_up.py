import asyncio
from unittest.mock import MagicMock

from contracts.settings import parse_settings
from serve_app.api.routes import build_routes


def test_a_client_that_hangs_up_before_its_body_is_read_raises_nothing():
    settings, sent = parse_settings({"model": "any"}), []
    routes = build_routes(settings, MagicMock(), monitor=None, store=None, encodings=None)
    scope = {"type": "http", "method": "POST", "path": "/v1/completions"}
    scope |= {"headers": [], "query_string": b""}

    async def receive():
        return {"type": "http.disconnect"}

    async def send(message):
        sent.append(message)

    asyncio.run(routes(scope, receive, send))
    assert sent[0]["status"] == 499
