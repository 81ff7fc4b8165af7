"""Building transformers' modules of a tower, over tensors that the KV manager owns."""

import zlib
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor
from transformers import AutoConfig
from transformers.initialization import no_init_weights

from attention.both_ways import without_cudnn
from contracts.images import Image
from gpu_ops.transfer import upload
from modeling.checkpoint.wrappers import plain_name
from modeling.vision.tower import Tower


def tensor_shapes(tower: Tower) -> dict[str, tuple[int, ...]]:
    with torch.device("meta"):
        tensors = _empty_modules(tower).state_dict()
    return {_plain(key): tuple(tensor.shape) for key, tensor in tensors.items()}


def check_processor(tower: Tower) -> None:
    """Pixels of another shape than the tower takes would bring down the workers."""
    image = tower.process(tower.processor(), PIL.Image.new("RGB", (131, 29)), str).images[0]
    made, (_, wanted) = image.pixels.shape, tower.pixel_shape(image.tokens)
    if made != wanted:
        raise ValueError(f"the processor's pixels have shape {made}, but the tower takes {wanted}")
    try:
        scale, mean, spread = _normalization(tower.processor(), torch.device("cpu"))
        is_sound = ((torch.ones(3, 1) * scale - mean) / spread).isfinite().all().item()
    except (TypeError, ValueError, RuntimeError):
        is_sound = False
    if not is_sound:
        raise ValueError("rescale_factor, image_mean or image_std is no number that it can use")


class LoadedTower:
    def __init__(self, tower: Tower, tensors: dict[str, Tensor], device: torch.device) -> None:
        self._tower, self._device = tower, device
        modules = _empty_modules(tower)
        shared = {key: tensors[_plain(key)] for key in modules.state_dict()}
        modules.load_state_dict(shared, assign=True)
        # This moves only what a checkpoint doesn't hold, such as RoPE's frequencies.
        self._modules = modules.requires_grad_(False).to(device).eval()
        self._scale, self._mean, self._spread = _normalization(tower.processor(), device)

    @torch.no_grad()
    def __call__(self, image: Image) -> Tensor:
        """[the image's tokens, hidden size]"""
        shape, compressed = image.pixels
        data = np.frombuffer(bytearray(zlib.decompress(compressed)), np.uint8)
        colours = upload(data, self._device).view(shape[0], 3, -1)
        pixels = ((colours * self._scale - self._mean) / self._spread).view(shape)
        with without_cudnn():
            return self._tower.embed(self._modules, pixels, image.grid)


def _empty_modules(tower: Tower) -> torch.nn.ModuleDict:
    """Their parameters are never written, so they take no memory."""
    with no_init_weights():
        return torch.nn.ModuleDict(tower.modules(AutoConfig.for_model(**tower.config)))


def _plain(key: str) -> str:
    return plain_name(f"model.{key}")


def _normalization(processor: Any, device: torch.device) -> tuple[Tensor, ...]:
    """The processor's scale, mean and spread, each as a column with a row for every colour."""
    scale = processor.rescale_factor if processor.do_rescale else 1
    mean, spread = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    return tuple(
        torch.tensor(values, dtype=torch.float32, device=device).view(-1, 1)
        for values in (scale, mean, spread)
    )
