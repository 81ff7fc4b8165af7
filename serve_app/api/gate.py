"""What every HTTP request passes before its route: the proxy's prefix, and the key."""

import hashlib
import hmac

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from contracts.errors import RequestError
from contracts.requests import DEFAULT_TENANT
from contracts.settings import Settings
from serve_app.api.http_output import error_response
from serve_app.telemetry.records import Caller

_OPEN_PATHS = ("", "/", "/health", "/ping", "/load", "/metrics")
_TRACE_HEADERS = ("traceparent", "tracestate")
_LONGEST_REQUEST_ID = 256
_KEY_DIGEST, _TENANT = "stillup.key_digest", "stillup.tenant"


class Gate:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._prefix = app, settings.root_path.rstrip("/")
        # By digests, so that the time of a comparison doesn't tell a key's length.
        self._tenants = {
            _digest(key.get_secret_value().encode()): tenant
            for tenant, keys in [(DEFAULT_TENANT, settings.api_key), *settings.tenant_keys.items()]
            for key in keys
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            if self._prefix and f"{_route_path(scope)}/".startswith(f"{self._prefix}/"):
                scope["root_path"] = scope.get("root_path", "") + self._prefix
            if self._tenants and _route_path(scope) not in _OPEN_PATHS and not self._admits(scope):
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
            if any(hmac.compare_digest(key, known) for known in self._tenants):
                scope[_KEY_DIGEST], scope[_TENANT] = key, self._tenants[key]
                return True
        return False


def tenant_of(scope: Scope) -> str:
    return scope.get(_TENANT, DEFAULT_TENANT)


def caller_of(request: Request) -> Caller:
    headers = request.headers
    return Caller(
        tenant_of(request.scope),
        headers.get("x-request-id", "")[:_LONGEST_REQUEST_ID],
        {name: headers[name] for name in _TRACE_HEADERS if name in headers},
    )


def owner_of(request: Request) -> bytes:
    """Whose stored responses it may see: its tenant's, or those of its key if that has no name."""
    tenant = tenant_of(request.scope)
    return request.scope.get(_KEY_DIGEST, b"") if tenant == DEFAULT_TENANT else tenant.encode()


def _route_path(scope: Scope) -> str:
    return scope["path"].removeprefix(scope.get("root_path", ""))


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
