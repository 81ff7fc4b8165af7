"""The shape of one rank's KV pool. Every attention backend reads this one layout."""

from dataclasses import dataclass

from contracts.hardware import TensorShape


@dataclass(frozen=True, slots=True)
class PoolLayout:
    layers: int
    block_size: int
    kv_heads: int
    head_size: int
    dtype: str

    def tensors(self, blocks: int) -> dict[str, TensorShape]:
        """For `blocks` blocks and the scratch block. A *page* is a block's K or V in one layer."""
        page = (self.block_size, self.kv_heads, self.head_size)
        return {
            "pages": TensorShape((self.layers, 2, blocks + 1, *page), self.dtype),
            "checksums": TensorShape((blocks + 1, self.layers * 2), "int64"),
        }

    def host_tensor(self, blocks: int) -> TensorShape:
        """The host tier keeps each block's pages together, as words."""
        page = TensorShape((self.block_size, self.kv_heads, self.head_size), self.dtype)
        return TensorShape((blocks, self.layers * 2, page.nbytes // 4), "int32")

    @property
    def block_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors(0).values())
