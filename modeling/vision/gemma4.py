"""Gemma 4 scales a picture to a budget of tokens, each of which is 3 by 3 patches.

The 26B and 31B models have a tower. The 12B one projects a token's pixels straight into the text.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from modeling.vision.tower import AS_BYTES, Grid, Processed, Spell, Tower

if TYPE_CHECKING:
    from torch import Tensor


class Gemma4Tower(Tower):
    processor_class = "gemma4.image_processing_pil_gemma4:Gemma4ImageProcessorPil"
    processor_options = ("max_soft_tokens",)

    def attends_both_ways(self, window: int) -> bool:
        return window > 0 and self.config["text_config"]["use_bidirectional_attention"] == "vision"

    def placeholder(self, spell: Spell) -> str:
        return spell(self.image_token)

    def process(self, processor: Any, picture: Any, spell: Spell) -> Processed:
        output = processor(picture, **AS_BYTES)
        columns, rows = (output["image_position_ids"][0].max(axis=0) + 1).tolist()
        patches = output["pixel_values"][0, : rows * columns]  # The rest is padding.
        grid = rows // self._pooling, columns // self._pooling
        image = self.image(patches.reshape(len(patches), -1, 3).swapaxes(1, 2), grid)
        opener, closer = spell(self.config["boi_token_id"]), spell(self.config["eoi_token_id"])
        return Processed(opener + spell(self.image_token) * image.tokens + closer, [image])

    def largest_image(self, processor: Any) -> int:
        return processor.max_soft_tokens

    def pixel_shape(self, tokens: int) -> tuple[Grid, tuple[int, ...]]:
        patch_size = self.config["vision_config"]["patch_size"]
        return (1, tokens), (tokens * self._pooling**2, 3, patch_size**2)

    def modules(self, config: Any) -> dict[str, Any]:
        from transformers import AutoModel
        from transformers.models.gemma4.modeling_gemma4 import Gemma4MultimodalEmbedder

        return {
            "vision_tower": AutoModel.from_config(config.vision_config),
            "embed_vision": Gemma4MultimodalEmbedder(config.vision_config, config.text_config),
        }

    def embed(self, modules: Any, pixels: Tensor, grid: Grid) -> Tensor:
        positions = _positions(grid[0] * self._pooling, grid[1] * self._pooling, pixels)
        pooled = modules.vision_tower(pixels.mT.flatten(1)[None], positions).last_hidden_state
        return modules.embed_vision(pooled)

    @property
    def _pooling(self) -> int:
        return self.config["vision_config"]["pooling_kernel_size"]


class Gemma4UnifiedTower(Gemma4Tower):
    """Its own processor needs torchvision, and differs only in joining each token's patches."""

    def modules(self, config: Any) -> dict[str, Any]:
        from transformers.models.gemma4_unified.modeling_gemma4_unified import (
            Gemma4UnifiedVisionEmbedder,
        )

        embedder = Gemma4UnifiedVisionEmbedder(config.vision_config, config.text_config)
        return {"embed_vision": embedder}

    def embed(self, modules: Any, pixels: Tensor, grid: Grid) -> Tensor:
        (rows, columns), side = grid, self.config["vision_config"]["patch_size"]
        patches = pixels.view(rows, self._pooling, columns, self._pooling, 3, side, side)
        # [row, column, patch's row, pixel's row, patch's column, pixel's column, colour]
        squares = patches.permute(0, 2, 1, 5, 3, 6, 4).reshape(1, rows * columns, -1)
        positions = _positions(rows, columns, pixels)
        return modules.embed_vision(squares, positions, return_dict=True).pooler_output[0]


def _positions(rows: int, columns: int, like: Tensor) -> Tensor:
    """[1, rows * columns, (column, row)]"""
    import torch

    index = torch.arange(rows * columns, device=like.device)
    return torch.stack([index % columns, index // columns], dim=1)[None]
