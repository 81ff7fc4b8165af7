"""HTTPS, whether the ingresses listen themselves or Serve's proxy does."""

import ssl
from typing import Any, NoReturn

from contracts.errors import StartupError
from contracts.settings import Settings

SERVE_OPTIONS = ("ssl_keyfile", "ssl_certfile", "ssl_ca_certs")
_OTHER_OPTIONS = ("ssl_cert_reqs", "ssl_ciphers")
OPTIONS = (*SERVE_OPTIONS, *_OTHER_OPTIONS)


def uvicorn_options(settings: Settings) -> dict[str, Any]:
    """Those that are set. uvicorn and Serve have the same names for them as vLLM."""
    return {name: getattr(settings, name) for name in OPTIONS if getattr(settings, name)}


def serve_options(settings: Settings) -> dict[str, Any]:
    """For Serve's `http_options`."""
    options = uvicorn_options(settings)
    for name in _OTHER_OPTIONS:
        if name in options:
            raise StartupError(
                f"Ray Serve's proxy has no {name}. It works with `stillup serve` on a Ray of its "
                "own. On a cluster, put a reverse proxy in front."
            )
    if options and not (settings.ssl_keyfile and settings.ssl_certfile):
        raise StartupError("Ray Serve's proxy needs both ssl_keyfile and ssl_certfile.")
    return options


def check_files(settings: Settings) -> None:
    """Say now what is wrong with the options, rather than once the model has been downloaded."""
    options = uvicorn_options(settings)
    if not options:
        return
    if not settings.ssl_certfile:
        raise StartupError(f"{next(iter(options))} needs ssl_certfile.")
    if settings.ssl_cert_reqs and not settings.ssl_ca_certs:
        raise StartupError("ssl_cert_reqs needs ssl_ca_certs, to check clients' certificates by.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        doing = "ssl_certfile and ssl_keyfile must be a certificate and its key, in PEM"
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, _refuse_password)
        if settings.ssl_ca_certs:
            doing = "ssl_ca_certs must be certificates in PEM"
            context.load_verify_locations(settings.ssl_ca_certs)
        if settings.ssl_ciphers:
            doing = "ssl_ciphers must be in OpenSSL's format"
            context.set_ciphers(settings.ssl_ciphers)
    except OSError as error:
        raise StartupError(f"{doing}: {error}") from None


def _refuse_password() -> NoReturn:
    raise StartupError("ssl_keyfile has a password. Remove it with `openssl pkey`.")
