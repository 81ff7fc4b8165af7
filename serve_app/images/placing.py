"""Giving each picture its tokens in a prompt, and finding where they came to lie."""

from array import array
from collections.abc import Sequence
from dataclasses import replace

from contracts.errors import RequestError
from contracts.images import Image
from modeling.vision.tower import Processed


def expand_placeholders(rendered: str, placeholder: str, pictures: Sequence[Processed]) -> str:
    first, *rest = rendered.split(placeholder)
    if len(rest) != len(pictures):
        raise _mismatch(f"The prompt has {len(rest)} of {placeholder} for {len(pictures)} images.")
    return first + "".join(each.text + after for each, after in zip(pictures, rest, strict=True))


def place_images(prompt: array, image_token: int, pictures: Sequence[Processed]) -> list[Image]:
    """The pictures' images, each at the start of its run of `image_token`."""
    images = [image for picture in pictures for image in picture.images]
    if prompt.count(image_token) != sum(image.tokens for image in images):
        raise _mismatch("The prompt's image tokens are not those of its images.")
    placed: list[Image] = []
    for image in images:
        start = prompt.index(image_token, placed[-1].end if placed else 0)
        placed.append(replace(image, start=start))
    if placed[-1].end == len(prompt):
        raise RequestError("The prompt ends inside an image.", param="messages")
    return placed


def _mismatch(problem: str) -> RequestError:
    causes = (
        "Either a message's text has the model's own image tokens, or the chat template or "
        "truncate_prompt_tokens has cut an image out."
    )
    return RequestError(f"{problem} {causes}", param="messages")
