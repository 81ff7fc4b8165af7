"""Server-sent events, as bytes."""

import orjson

from serve_app.api.fields import Json

KEEP_ALIVE = b": keep-alive\n\n"


def data_events(chunks: list[Json]) -> bytes:
    return b"".join([b"data: %b\n\n" % orjson.dumps(chunk) for chunk in chunks])


def named_events(events: list[Json]) -> bytes:
    """Each is named for its type, since clients of the agents' dialects go by either."""
    form = b"event: %b\ndata: %b\n\n"
    return b"".join([form % (event["type"].encode(), orjson.dumps(event)) for event in events])
