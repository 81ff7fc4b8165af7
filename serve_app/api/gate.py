"""What every HTTP request passes before its route: the proxy's prefix, and the key."""

import hashlib
import hmac

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from contracts.errors import RequestError
from contracts.settings import Settings
from serve_app.api.http_output import error_response

_OPEN_PATHS = ("", "/", "/health", "/metrics")
_KEY_DIGEST = "stillup.key_digest"


class Gate:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._prefix = app, settings.root_path.rstrip("/")
        # Digests, so that the time of a comparison doesn't tell a key's length.
        self._keys = [_digest(key.get_secret_value().encode()) for key in settings.api_key]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            if self._prefix and f"{_route_path(scope)}/".startswith(f"{self._prefix}/"):
                scope = {**scope, "root_path": scope.get("root_path", "") + self._prefix}
            if self._keys and _route_path(scope) not in _OPEN_PATHS and not self._admits(scope):
                message = "The API key is missing or wrong. Send `Authorization: Bearer KEY`."
                error = RequestError(message, 401, code="invalid_api_key")
                app = error_response(error, scope["path"])
        await app(scope, receive, send)

    def _admits(self, scope: Scope) -> bool:
        headers = Headers(scope=scope)
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        # Anthropic's clients send the second header, and some of them both.
        keys = [bearer] if scheme.lower() == "bearer" else []
        keys += headers.getlist("x-api-key")[:1]
        # Latin-1 gives back the header's bytes. As text, the last byte of "à" would be a space.
        given = [_digest(key.encode("latin-1").strip()) for key in keys]
        for key in given:
            if any(hmac.compare_digest(key, known) for known in self._keys):
                scope[_KEY_DIGEST] = key
                return True
        return False


def key_digest(request: Request) -> bytes:
    """It stands for the request's API key, and is empty on a server that needs none."""
    return request.scope.get(_KEY_DIGEST, b"")


def _route_path(scope: Scope) -> str:
    return scope["path"].removeprefix(scope.get("root_path", ""))


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
