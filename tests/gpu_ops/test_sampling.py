"""The torch twin's sampling against transformers' filters and plain probability."""

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from gpu_ops.noise import noise_keys
from gpu_ops.torch_ops import TorchOps

DRAWS = 40_000


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [(1.0, 0, 1.0, 0.0), (0.6, 0, 0.9, 0.0), (1.4, 8, 0.7, 0.0), (1.0, 0, 1.0, 0.2)],
)
@pytest.mark.parametrize("varying", ["seed", "position"])
def test_draws_follow_the_filtered_distribution(temperature, top_k, top_p, min_p, varying):
    logits = torch.randn(1, 30, generator=torch.Generator().manual_seed(1)) * 1.5
    scores = logits / temperature
    for warper in (TopKLogitsWarper(top_k or 30), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)):
        scores = warper(None, scores)
    expected = scores.softmax(1)[0]

    counting, fixed = np.arange(DRAWS, dtype=np.uint64), np.full(DRAWS, 5, np.uint64)
    keys = noise_keys(counting, fixed) if varying == "seed" else noise_keys(fixed, counting)
    ops = TorchOps()
    floors = ops.logit_floors(logits, torch.tensor([[temperature, top_k, top_p, min_p]]))
    temperatures = torch.full((DRAWS,), temperature)
    tokens = ops.sample(logits.repeat(DRAWS, 1), temperatures, floors, torch.from_numpy(keys))
    shares = tokens.bincount(minlength=30) / DRAWS
    assert shares[expected == 0].sum() == 0
    assert ((shares - expected).abs() <= 4.5 * (expected / DRAWS).sqrt()).all()
