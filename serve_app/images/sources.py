"""An image's file, from a data: URL or from a host that the operator has listed."""

import asyncio
import base64
import string
from collections.abc import Collection
from urllib.parse import quote, urljoin, urlsplit

import aiohttp
from yarl import URL

from contracts.errors import RequestError

MAX_BYTES = 32 * 2**20
FETCH_SECONDS = 10.0  # for a whole file, with its redirects
_MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_TOO_LARGE = f"its file is larger than {MAX_BYTES // 2**20} MiB"


def is_inline(url: str) -> bool:
    return url[:5].lower() == "data:"


def inline_file(url: str) -> bytes:
    """The media type is ignored, since clients often name the wrong one. Call it from a thread."""
    header, _, data = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise RequestError("its URL must start like data:image/png;base64,")
    try:
        # Line breaks are skipped, either alphabet will do, and the padding may be missing.
        file = base64.b64decode(data + "==", altchars="-_")
    except ValueError:
        raise RequestError("its data is not valid base64") from None
    if len(file) > MAX_BYTES:
        raise RequestError(_TOO_LARGE)
    return file


async def fetch(url: str, hosts: Collection[str]) -> bytes:
    try:
        async with asyncio.timeout(FETCH_SECONDS), aiohttp.ClientSession() as session:
            for _ in range(1 + _MAX_REDIRECTS):
                target = _as_written(url)
                _require_listed(target, hosts)
                async with session.get(target, allow_redirects=False) as response:
                    if response.status not in _REDIRECTS:
                        return await _body(response)
                    url = urljoin(url, response.headers.get("location", ""))
    except TimeoutError:
        raise RequestError(f"it did not arrive within {FETCH_SECONDS:g} s") from None
    except (aiohttp.ClientError, ValueError) as error:
        raise RequestError(f"it can't be fetched ({type(error).__name__})") from None
    raise RequestError(f"it was redirected more than {_MAX_REDIRECTS} times")


def _as_written(url: str) -> URL:
    """yarl would undo escapes such as %2F, which a signed URL's signature may cover."""
    parsed, parts = URL(url), urlsplit(url)
    return URL.build(
        scheme=parsed.scheme,
        authority=parsed.raw_authority,
        path=quote(parts.path, safe=string.punctuation),
        query_string=quote(parts.query, safe=string.punctuation),
        encoded=True,
    )


def _require_listed(target: URL, hosts: Collection[str]) -> None:
    """The URL that is checked is the very object that is fetched, so no two parsers can differ."""
    if target.scheme not in ("http", "https"):
        raise RequestError("its URL must start with data:, https: or http:")
    if target.host not in hosts and target.raw_host not in hosts:
        raise RequestError(
            f"the host {target.host!s:.100} is not in this server's --allowed-media-domains. "
            "Send the file in a data: URL"
        )


async def _body(response: aiohttp.ClientResponse) -> bytes:
    if response.status != 200:
        raise RequestError(f"its host answered with status {response.status}")
    file = bytearray()
    async for chunk in response.content.iter_any():
        file += chunk
        if max(len(file), response.content_length or 0) > MAX_BYTES:
            raise RequestError(_TOO_LARGE)
    return bytes(file)
