import os

import torch.distributed

from attention.torch_backend import TorchAttention
from attention.triton_backend import TritonAttention


class FirstNodeOnly(TritonAttention):
    """As if its library were installed on one node of a test cluster and not on the others."""

    def __init__(self, setup):
        if not os.environ["TEST_NODE"].endswith("node-1"):
            raise ImportError("not on this node")
        super().__init__(setup)


class WarmsUpByRank(TorchAttention):
    @property
    def warm_up_rows(self):
        return (5 + torch.distributed.get_rank(),)
