"""Qwen3.5's tower takes a picture whole, near its own size, and makes a token of four patches."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from modeling.vision.tower import AS_BYTES, Grid, Processed, Spell, Tower

if TYPE_CHECKING:
    from torch import Tensor


class Qwen35Tower(Tower):
    processor_class = "qwen2_vl.image_processing_pil_qwen2_vl:Qwen2VLImageProcessorPil"
    processor_options = ("min_pixels", "max_pixels", "size")

    @property
    def rope_axes(self) -> np.ndarray:
        text = self.config["text_config"]
        _, rows, columns = text["rope_parameters"].get("mrope_section", (11, 11, 10))
        axes = np.zeros(text["head_dim"] // 2, np.int64)
        axes[1 : 3 * rows : 3], axes[2 : 3 * columns : 3] = 1, 2
        return axes

    @property
    def tokens_of_equal_attention(self) -> int:
        # For each patch, a layer's matrices take 24 * width**2 operations, and its attention takes
        # 4 * width * patches, at about half the speed.
        return 3 * self.config["vision_config"]["hidden_size"] // self._merge**2

    @property
    def _merge(self) -> int:
        return self.config["vision_config"]["spatial_merge_size"]

    def placeholder(self, spell: Spell) -> str:
        return self._text(1, spell)

    def process(self, processor: Any, picture: Any, spell: Spell) -> Processed:
        # The tower takes video, so the processor would repeat the picture as a second frame.
        output = processor(picture, temporal_patch_size=1, **AS_BYTES)
        patches, (_, rows, columns) = output["pixel_values"], output["image_grid_thw"][0].tolist()
        grid = rows // self._merge, columns // self._merge
        image = self.image(patches.reshape(len(patches), 3, -1), grid)
        return Processed(self._text(image.tokens, spell), [image])

    def largest_image(self, processor: Any) -> int:
        # Despite their names these are areas. A small picture is enlarged whatever the other is.
        pixels = max(processor.size["longest_edge"], processor.size["shortest_edge"])
        return int(pixels // (processor.patch_size * self._merge) ** 2)

    def pixel_shape(self, tokens: int) -> tuple[Grid, tuple[int, ...]]:
        patch_size = self.config["vision_config"]["patch_size"]
        return (1, tokens), (tokens * self._merge**2, 3, patch_size**2)

    def modules(self, config: Any) -> dict[str, Any]:
        from torch.nn.functional import linear
        from transformers import AutoModel

        visual = AutoModel.from_config(config.vision_config)
        # Each patch is one whole stride of this convolution, which makes it a matrix product.
        # cuDNN would choose a kernel anew for each size of picture.
        conv = visual.patch_embed.proj
        visual.patch_embed.forward = lambda x: linear(x, conv.weight.flatten(1), conv.bias)
        return {"visual": visual}

    def embed(self, modules: Any, pixels: Tensor, grid: Grid) -> Tensor:
        import torch

        visual, frames = modules.visual, self.config["vision_config"]["temporal_patch_size"]
        patches = pixels.to(visual.dtype).repeat(1, 1, frames).flatten(1)
        sizes = [[1, grid[0] * self._merge, grid[1] * self._merge]]
        return visual(patches, grid_thw=torch.tensor(sizes, device=pixels.device)).pooler_output

    def _text(self, tokens: int, spell: Spell) -> str:
        opener, closer = (spell(self.config[f"vision_{end}_token_id"]) for end in ("start", "end"))
        return opener + spell(self.image_token) * tokens + closer
