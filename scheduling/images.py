"""Where a chunk of a prompt with images may end, and what its plan must say about them."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace

from contracts.images import Image, ImageChunk, Pixels
from contracts.steps import StepPlan
from scheduling.request_state import RunningRequest
from scheduling.timing import StepClock

_LEFT_OUT = Pixels((), b"")


def fit_images(
    running: RunningRequest, count: int, seconds: float, least: int, clock: StepClock
) -> int:
    """How many tokens a chunk takes in place of `count`, if the tower too must fit in `seconds`.

    A step's first prompt has a `least`. It gets through an image that it starts at, however long
    that takes, and through all of one that attends both ways, even if that is more than `count`.
    """
    start, end = running.planned, running.planned + count
    for image in _images_in(running, count):
        if image.start >= end:
            break
        must_go = least > 0 and image.start <= start
        if image is not running.embedded:
            seconds -= clock.image_seconds(image.tokens)
            in_time = start + clock.tokens_within(seconds, start)
            end = min(end, max(in_time, start + least if must_go else image.start))
        if image.both_ways and must_go:
            end = max(end, image.end)
    return keep_images_whole(running, end - start)


def keep_images_whole(running: RunningRequest, count: int) -> int:
    """`count`, or less if that would end the chunk inside an image that attends both ways.

    A chunk may *start* inside one, after a prefix hit or a fault. The KV before it was computed
    with the whole image in sight, and is cached under the image's digest, so the rest is exact.
    """
    for image in _images_in(running, count):
        if image.both_ways and running.planned + count < image.end:
            return max(0, image.start - running.planned)
    return count


def add_images(plan: StepPlan, chunk: int, running: RunningRequest, count: int) -> None:
    """Add those in the request's next `count` tokens. Each one's pixels are sent once."""
    for image in _images_in(running, count):
        is_new = image is not running.embedded
        sent = image if is_new else replace(image, pixels=_LEFT_OUT)
        plan.images.append(ImageChunk(chunk, sent, is_new))
        running.embedded = image


def rope_shift(running: RunningRequest) -> int:
    """What the images that it has passed add to its RoPE positions."""
    images = running.request.submission.images
    return sum(image.rope_shift for image in images if image.end <= running.planned)


def tower_seconds(plan: StepPlan, clock: StepClock) -> float:
    return sum(clock.image_seconds(image.tokens) for _, image, is_new in plan.images if is_new)


def _images_in(running: RunningRequest, count: int) -> Iterator[Image]:
    """Those that have tokens among its next `count`."""
    images, start = running.request.submission.images, running.planned
    for image in images[bisect_right(images, start, key=lambda image: image.end) :]:
        if image.start >= start + count:
            return
        yield image
