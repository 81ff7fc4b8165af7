"""Moving a step's small inputs to the device, and its outputs back, without waiting for it."""

import numpy as np
import torch
from torch import Tensor


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    return _staged(values, device).to(device, non_blocking=True)


def upload_into(buffer: Tensor, values: np.ndarray) -> None:
    """Fill the start of a buffer whose address a CUDA graph knows."""
    buffer[: len(values)].copy_(_staged(values, buffer.device), non_blocking=True)


def _staged(values: np.ndarray, device: torch.device) -> Tensor:
    # torch keeps pinned memory from reuse until the copies that read it are done.
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    return tensor.pin_memory() if device.type == "cuda" else tensor


class Download:
    """A tensor on its way to the host. Work that is queued later doesn't hold it up."""

    def __init__(self, tensor: Tensor) -> None:
        self._on_host = tensor.to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream().record_event() if tensor.is_cuda else None

    def wait(self) -> np.ndarray:
        if self._copied:
            self._copied.synchronize()
        return self._on_host.numpy()
