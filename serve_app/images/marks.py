"""Where an image stands in a message's text, until the prompt has been rendered.

A mark is random, so no text can pass for one. It goes with its image wherever the template, or the
fitting of the messages to it, moves the text.
"""

import re
import secrets
from typing import Any

MARK = re.compile("(\ufdd0[0-9a-f]{16}\ufdd1)")  # between two of Unicode's noncharacters


class Mark(str):
    """As a part of a message's content, beside its text parts."""


def new_mark() -> Mark:
    return Mark(f"\ufdd0{secrets.token_hex(8)}\ufdd1")


def as_parts(content: str) -> list[dict[str, Any]]:
    """For a template that writes its own placeholder for an image. Each mark follows that."""
    parts: list[dict[str, Any]] = []
    for text in filter(None, MARK.split(content)):
        if MARK.fullmatch(text):
            parts.append({"type": "image"})
        parts.append({"type": "text", "text": text})
    return parts
