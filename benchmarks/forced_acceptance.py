"""Attention backends that fix how many drafts are accepted. Their answers are WRONG.

A drafter with random weights takes as long as a trained one, but is seldom right. With these, the
drafter and the verify step run as always, and then $STILLUP_ACCEPTED_DRAFTS of each request's
drafts are kept, whatever they are. With 2 a step yields 3 tokens, and with 0 the drafter is always
wrong. Any figure that comes of this is synthetic.

    python -m benchmarks.shapes llama-8b /tmp/m && python -m benchmarks.shapes eagle3-8b /tmp/e
    STILLUP_ACCEPTED_DRAFTS=2 stillup serve /tmp/m --load-format dummy -sc '{"model": "/tmp/e"}' \\
        --attention-backend benchmarks.forced_acceptance:ForcedTriton
"""

import os

import numpy as np

from attention.torch_backend import TorchAttention
from attention.triton_backend import TritonAttention
from execution.speculation import acceptance
from gpu_ops.transfer import upload

count_accepted = acceptance.count_accepted


def forced(rows, given, sampled):
    count_accepted(rows, given, sampled)  # for the time that it takes
    accepted = np.minimum(rows.drafts, int(os.environ["STILLUP_ACCEPTED_DRAFTS"]))
    return upload(accepted.astype(np.int32), sampled.device)


acceptance.count_accepted = forced


class ForcedTriton(TritonAttention):
    pass


class ForcedTorch(TorchAttention):
    pass
