"""Made-up images, with which start-up loads the vision tower's kernels and measures it."""

import math
import time
import zlib

import torch

from contracts.images import Image, ImageCost, Pixels
from execution.runner import Runner
from modeling.vision.tower import Tower

SMALL_IMAGE_TOKENS = 16
_LARGE_ON_GPU, _LARGE_ON_CPU = 2048, 128


def made_up_image(tower: Tower, tokens: int) -> Image:
    """Of at most so many tokens, if the tower's images vary in size."""
    grid, shape = tower.pixel_shape(min(tokens, tower.most_tokens))
    return Image(0, grid, Pixels(shape, zlib.compress(bytes(math.prod(shape)), 1)), b"")


def measure_tower(runner: Runner) -> ImageCost:
    """It is nothing on the ranks that have no tower."""
    tower, embed = runner.setup.model.tower, runner.images and runner.images.tower
    if not (tower and embed):
        return ImageCost()
    is_gpu = runner.setup.device.is_gpu

    def seconds(image: Image) -> float:
        began = time.perf_counter()
        embed(image)
        if is_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - began

    if (equal := tower.tokens_of_equal_attention) is None:
        return ImageCost(seconds(made_up_image(tower, tower.most_tokens)))
    large = made_up_image(tower, _LARGE_ON_GPU if is_gpu else _LARGE_ON_CPU)
    per_token = seconds(large) / (large.tokens + large.tokens**2 / equal)
    return ImageCost(
        seconds(made_up_image(tower, SMALL_IMAGE_TOKENS)), per_token, per_token / equal
    )
