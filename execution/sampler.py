"""Drawing each request's next token on the device."""

import numpy as np
import torch
from torch import Tensor

from contracts.requests import Sampling
from gpu_ops.noise import noise_keys
from gpu_ops.torch_ops import TorchOps
from gpu_ops.transfer import upload


class Sampler:
    def __init__(self, slots: int, ops: TorchOps) -> None:
        self._ops = ops
        self._seeds = np.zeros(slots, np.uint64)
        self._filters = np.zeros((slots, 4), np.float32)
        self._filtered = np.zeros(slots, bool)

    def seat(self, slot: int, sampling: Sampling) -> None:
        self._seeds[slot] = sampling.seed % 2**64
        self._filters[slot] = sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p
        limited = sampling.top_k > 0 or sampling.top_p < 1 or sampling.min_p > 0
        self._filtered[slot] = limited and sampling.temperature > 0

    def sample(self, logits: Tensor, slots: np.ndarray, positions: np.ndarray) -> Tensor:
        device, filters = logits.device, self._filters[slots]
        if not logits.is_cuda and not filters[:, 0].any():
            return logits.argmax(dim=1).int()  # noise is slow to make on a CPU
        if self._filtered[slots].any():
            floors = self._ops.logit_floors(logits, upload(filters, device))
        else:
            floors = torch.full((len(slots),), -torch.inf, device=device)
        keys = upload(noise_keys(self._seeds[slots], positions), device)
        return self._ops.sample(logits, upload(filters[:, 0], device), floors, keys)
