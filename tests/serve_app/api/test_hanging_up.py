import asyncio
from unittest.mock import MagicMock

from contracts.settings import parse_settings
from serve_app.api.routes import build_routes


def test_a_client_that_hangs_up_before_its_body_is_read_raises_nothing():
    service, sent = MagicMock(), []
    service.engine.settings = parse_settings({"model": "any"})
    scope = {"type": "http", "method": "POST", "path": "/v1/completions"}
    scope |= {"headers": [], "query_string": b""}

    async def receive():
        return {"type": "http.disconnect"}

    async def send(message):
        sent.append(message)

    asyncio.run(build_routes(service, scrape=None, store=None)(scope, receive, send))
    assert sent[0]["status"] == 499
