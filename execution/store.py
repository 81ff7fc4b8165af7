"""The weights and KV pool of one rank, as their owner holds them."""

import torch

from contracts.engine import RankSetup
from contracts.hardware import RegionHandle
from execution.budget import pool_layout
from execution.integrity import weights_checksum
from execution.regions import Region
from gpu_ops.selection import ops_for
from modeling.checkpoint import fill_randomly, load_checkpoint, load_kv_scales
from modeling.files import model_folder
from modeling.weights import weight_shapes, weight_table


class RankStore:
    def __init__(self, setup: RankSetup) -> None:
        self._setup = setup
        self._device = torch.device(setup.device.kind)
        self._table = weight_table(setup.model, setup.shard)
        self.weights = Region.allocate(weight_shapes(setup), self._device)

    def load_weights(self) -> int:
        """Fill the weights, or refill them in place. Returns their checksum."""
        setup, tensors = self._setup, self.weights.tensors
        dummy = setup.settings.load_format == "dummy"
        folder = None if dummy else model_folder(setup.settings, weights=True)
        if folder:
            load_checkpoint(folder, self._table, tensors)
        else:
            fill_randomly(self._table, tensors)
        if setup.kv_dtype != setup.dtype:
            load_kv_scales(folder, setup.shard, tensors)
        checksum = weights_checksum(self.weights, ops_for(self._setup.device))
        torch.cuda.empty_cache()
        return checksum

    def allocate_pool(self, blocks: int) -> RegionHandle:
        return Region.allocate(pool_layout(self._setup).tensors(blocks), self._device).handle

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info()[0] if self._setup.device.is_gpu else 0
