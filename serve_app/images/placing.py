"""Giving each picture its tokens in a prompt, and finding where they came to lie."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from contracts.errors import RequestError
from contracts.images import Image
from modeling.vision.tower import Processed
from serve_app.images.marks import MARK, new_mark


def mark_placeholders(prompt: str, placeholder: str, count: int) -> tuple[str, list[str]]:
    """For a prompt that its author has rendered: the same with marks, and the marks in order."""
    first, *rest = prompt.split(placeholder)
    if len(rest) != count:
        message = f"The prompt needs a {placeholder} for each of its {count} images."
        raise RequestError(f"{message} It has {len(rest)}.", param="prompt")
    marks: list[str] = [new_mark() for _ in rest]
    return first + "".join(map(str.__add__, marks, rest)), marks


def expand_marks(
    rendered: str, placeholder: str, pictures: Mapping[str, Processed]
) -> tuple[str, list[Image]]:
    """The prompt with each picture's own text in place of its mark, and the images in order."""
    found: list[str] = []

    def expand(match: re.Match[str]) -> str:
        space, mark = match.groups("")
        if mark not in pictures:
            return match[0]
        found.append(mark)
        return pictures[mark].text + space

    expanded = re.sub(rf"(?:{re.escape(placeholder)}(\s*))?{MARK.pattern}", expand, rendered)
    if missing := pictures.keys() - found:
        message = f"The chat template leaves out {len(missing)} of the images in messages."
        raise RequestError(message, param="messages")
    return expanded, [image for mark in found for image in pictures[mark].images]


def place_images(
    prompt: Sequence[int], image_token: int, images: Sequence[Image]
) -> tuple[Image, ...]:
    """Each at its run of `image_token`. A run of another length is one that the text spelt out."""
    is_image = np.asarray(prompt) == image_token
    edges = np.flatnonzero(np.diff(is_image, prepend=False, append=False))
    starts, ends = edges[::2], edges[1::2]
    lengths = [image.tokens for image in images]
    fitting = np.isin(ends - starts, lengths)
    starts, ends = starts[fitting], ends[fitting]
    if len(starts) > len(images):
        raise RequestError(
            "The prompt's text spells out as many of the model's image tokens in a row as one of "
            "its images has, so the two can't be told apart. Remove them from the text."
        )
    if (ends - starts).tolist() != lengths or len(prompt) in ends:
        raise RequestError(
            "An image's tokens are not whole in the prompt. Either truncate_prompt_tokens has "
            "cut them, or the tokenizer lacks the model's image tokens."
        )
    return tuple(replace(image, start=int(at)) for image, at in zip(images, starts, strict=True))
