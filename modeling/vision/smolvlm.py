"""SmolVLM cuts a picture into square tiles, and adds a small copy of all of it.

The tower sees each square alone, so each is an image of its own to the scheduler.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from modeling.vision.tower import AS_BYTES, Grid, Processed, Spell, Tower

if TYPE_CHECKING:
    from torch import Tensor

_SEPARATOR = "<fake_token_around_image>"


class SmolVlmTower(Tower):
    processor_class = "idefics3.image_processing_pil_idefics3:Idefics3ImageProcessorPil"
    processor_options = ("do_image_splitting", "size")

    def placeholder(self, spell: Spell) -> str:
        return spell(self.image_token)

    def process(self, processor: Any, picture: Any, spell: Spell) -> Processed:
        output = processor(picture, do_pad=False, return_row_col_info=True, **AS_BYTES)
        images = [self.image(square[None], self._grid) for square in output["pixel_values"][0]]
        run, text = spell(self.image_token) * images[0].tokens, ""
        for row in range(1, output["rows"][0][0] + 1):
            for column in range(1, output["cols"][0][0] + 1):
                text += f"{_SEPARATOR}<row_{row}_col_{column}>{run}"
            text += "\n"
        whole = f"{_SEPARATOR}<global-img>{run}{_SEPARATOR}"
        return Processed(f"{text}\n{whole}" if text else whole, images)

    def largest_image(self, processor: Any) -> int:
        return math.prod(self._grid)

    def pixel_shape(self, tokens: int) -> tuple[Grid, tuple[int, ...]]:
        side = self.config["vision_config"]["image_size"]
        return self._grid, (1, 3, side, side)

    def modules(self, config: Any) -> dict[str, Any]:
        from transformers.models.idefics3 import modeling_idefics3 as idefics3

        return {
            "vision_model": idefics3.Idefics3VisionTransformer._from_config(config.vision_config),
            "connector": idefics3.Idefics3Connector(config),
        }

    def embed(self, modules: Any, pixels: Tensor, grid: Grid) -> Tensor:
        patches = modules.vision_model(pixels.to(modules.vision_model.dtype)).last_hidden_state
        return modules.connector(patches)[0]

    @property
    def _grid(self) -> Grid:
        vision = self.config["vision_config"]
        side = vision["image_size"] // vision["patch_size"] // self.config["scale_factor"]
        return side, side
