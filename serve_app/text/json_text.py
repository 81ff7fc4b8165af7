"""Parsing JSON as real clients write it."""

import re
from typing import Any

import orjson

_BOM = b"\xef\xbb\xbf"
_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_HIGH = re.compile(rb"%b(?!%b)" % (_HIGH, _LOW))
_LONE_LOW = re.compile(rb"%b(?<!%b%b)" % (_LOW, _HIGH, _LOW))
_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"?')  # perhaps unfinished


def parse_json(data: bytes | bytearray) -> Any:
    """Half an emoji, which JavaScript leaves when it cuts a string, becomes U+FFFD.

    Raises `ValueError` if the rest is not JSON.
    """
    if data.startswith(_BOM):
        data = data[len(_BOM) :]
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError as error:
        if "surrogate" not in error.msg or b"\0" in data:
            raise
    # An escaped backslash begins no escape, so a byte that JSON forbids stands in for it meanwhile.
    mended = bytes(data).replace(b"\\\\", b"\0")
    for lone_half in (_LONE_HIGH, _LONE_LOW):
        mended = lone_half.sub("\N{REPLACEMENT CHARACTER}".encode(), mended)
    return orjson.loads(mended.replace(b"\0", b"\\\\"))


def without_lone_surrogates(text: str) -> str:
    """The same repair, for text that came through a Serve handle and so was never JSON."""
    if text.isascii():
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def leaves_json_open(text: str) -> bool:
    """Whether it ends within an object or a list. Prose may come before that."""
    bare = _STRING.sub("", text)
    return bare.count("{") > bare.count("}") or bare.count("[") > bare.count("]")
