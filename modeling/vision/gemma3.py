"""Gemma 3's tower is SigLIP, on a square of one size, pooled to 256 tokens."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from modeling.vision.tower import AS_BYTES, Grid, Processed, Spell, Tower

if TYPE_CHECKING:
    from torch import Tensor


class Gemma3Tower(Tower):
    processor_class = "gemma3.image_processing_pil_gemma3:Gemma3ImageProcessorPil"

    @property
    def image_token(self) -> int:
        return self.config["image_token_index"]

    def attends_both_ways(self, window: int) -> bool:
        return True

    def placeholder(self, spell: Spell) -> str:
        return spell(self.config["boi_token_index"])

    def process(self, processor: Any, picture: Any, spell: Spell) -> Processed:
        [square] = processor(picture, do_pan_and_scan=False, **AS_BYTES)["pixel_values"]
        image = self.image(square[None], self._grid)
        run, closer = spell(self.image_token) * image.tokens, spell(self.config["eoi_token_index"])
        return Processed(f"\n\n{self.placeholder(spell)}{run}{closer}\n\n", [image])

    def largest_image(self, processor: Any) -> int:
        return math.prod(self._grid)

    def pixel_shape(self, tokens: int) -> tuple[Grid, tuple[int, ...]]:
        side = self.config["vision_config"]["image_size"]
        return self._grid, (1, 3, side, side)

    def modules(self, config: Any) -> dict[str, Any]:
        from transformers import AutoModel
        from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector

        return {
            "vision_tower": AutoModel.from_config(config.vision_config),
            "multi_modal_projector": Gemma3MultiModalProjector(config),
        }

    def embed(self, modules: Any, pixels: Tensor, grid: Grid) -> Tensor:
        return modules.multi_modal_projector(modules.vision_tower(pixels).last_hidden_state)[0]

    @property
    def _grid(self) -> Grid:
        side = math.isqrt(self.config["mm_tokens_per_image"])
        return side, side
