"""The weights and KV pool of one rank, as their owner holds them."""

import logging

import torch
from psutil import virtual_memory

from contracts.cache_kinds import Capacity
from contracts.errors import StartupError
from contracts.hardware import GIB, Pools
from execution.memory.adapter_store import AdapterStore
from execution.memory.integrity import weights_checksum
from execution.memory.regions import Region
from execution.rank_setup import RankSetup
from gpu_ops.selection import ops_for
from modeling.adapters.slot_layout import SLOTS_TENSOR
from modeling.checkpoint.dummy import fill_randomly
from modeling.checkpoint.files import weights_folder
from modeling.checkpoint.fill_weights import checkpoint_warnings, load_kv_scales, load_weights
from modeling.checkpoint.reader import Checkpoint
from modeling.drafters.loading import load_drafter, open_drafter
from modeling.weight_table import weight_table

log = logging.getLogger("stillup")


class RankStore:
    def __init__(self, setup: RankSetup) -> None:
        self._setup = setup
        self._device = torch.device(setup.device.kind)
        self._table = weight_table(setup.model, setup.shard)
        self.weights = Region.allocate(setup.weight_shapes, self._device)
        slots = self.weights.tensors.get(SLOTS_TENSOR)
        self.adapters = None if slots is None else AdapterStore(setup, slots)

    def load_weights(self) -> int:
        """Fill the weights, or refill them in place. Returns their checksum."""
        setup, tensors = self._setup, self.weights.tensors
        # A drafter's files are checked first, since the target's can take minutes to load.
        drafter = setup.model.drafter if setup.drafter else None
        drafter_checkpoint = open_drafter(drafter) if drafter else None
        if setup.settings.load_format == "dummy":
            checkpoint = None
            fill_randomly(self._table, tensors)
        else:
            checkpoint = Checkpoint(weights_folder(setup.settings, setup.model.commit))
            self._load_from(checkpoint)
            if setup.shard.rank == 0:
                for warning in checkpoint_warnings(checkpoint, setup.model):
                    log.warning(warning)
        if setup.kv_dtype != setup.dtype:
            load_kv_scales(checkpoint, setup.model, setup.shard, tensors)
        if setup.drafter and drafter:
            fp8_kv = setup.kv_dtype != setup.dtype
            load_drafter(drafter_checkpoint, drafter, setup.drafter.shard, tensors, fp8_kv)
        checksum = weights_checksum(self.weights, ops_for(self._setup.device))
        torch.cuda.empty_cache()
        return checksum

    def _load_from(self, checkpoint: Checkpoint) -> None:
        model, tensors = self._setup.model, self.weights.tensors
        tower_names = model.tower.shapes if model.tower else ()
        tower = {name: weight for name, weight in self._table.items() if name in tower_names}
        try:
            load_weights(checkpoint, tower, tensors, tied_embeddings=False)
        except StartupError as error:
            raise StartupError(f"{error} To serve text only, add --language-model-only.") from None
        rest = {name: weight for name, weight in self._table.items() if name not in tower}
        load_weights(checkpoint, rest, tensors, model.head.tied)

    def allocate_pools(self, capacity: Capacity, ranks_on_node: int = 1) -> Pools:
        layout, host = self._setup.pool_layout, None
        if capacity.host_blocks:
            tier = layout.host_tensor(capacity.host_blocks)
            free = virtual_memory().available
            if self._setup.device.is_gpu and tier.nbytes * ranks_on_node > free:
                raise StartupError(
                    f"swap_space is {tier.nbytes / GIB:.1f} GiB for each of {ranks_on_node} GPUs, "
                    f"but their node has {free / GIB:.1f} GiB of memory free. Lower it."
                )
            host = Region.allocate({"blocks": tier}, torch.device("cpu")).handle
        return Pools(Region.allocate(layout.tensors(capacity.blocks), self._device).handle, host)

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info()[0] if self._setup.device.is_gpu else 0
