"""Which family a checkpoint's vision tower is of, and whether it is to be loaded."""

import importlib.util
import json
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from contracts.errors import StartupError
from contracts.settings import Settings
from modeling.checkpoint.wrappers import plain_name
from modeling.vision.gemma3 import Gemma3Tower
from modeling.vision.gemma4 import Gemma4Tower, Gemma4UnifiedTower
from modeling.vision.qwen3_5 import Qwen35Tower
from modeling.vision.smolvlm import SmolVlmTower
from modeling.vision.tower import Tower

TOWERS: dict[str, type[Tower]] = {
    "Gemma3ForConditionalGeneration": Gemma3Tower,
    "Gemma4ForConditionalGeneration": Gemma4Tower,
    "Gemma4UnifiedForConditionalGeneration": Gemma4UnifiedTower,
    "Idefics3ForConditionalGeneration": SmolVlmTower,
    "Qwen3_5ForConditionalGeneration": Qwen35Tower,
    "Qwen3_5MoeForConditionalGeneration": Qwen35Tower,
}


def describe_tower(
    config: Any,
    processor_config: dict[str, Any] | None,
    stored: Collection[str],
    settings: Settings,
) -> Tower | str:
    """The tower, or why there is none. `stored` has the names in the checkpoint's index."""
    family = TOWERS.get(config.architectures[0])
    if not getattr(config, "vision_config", None):
        return ""
    if family is None:
        return "Stillup doesn't have this family's vision tower"
    if not settings.max_images:
        return "language_model_only or limit_mm_per_prompt has turned them off"
    if processor_config is None:
        return "it has no preprocessor_config.json or processor_config.json"
    if importlib.util.find_spec("PIL") is None:
        return "Stillup was installed without its `vision` extra"

    from modeling.vision.loading import check_processor, tensor_shapes

    if unknown := settings.mm_processor_kwargs.keys() - set(family.processor_options):
        raise StartupError(
            f"mm_processor_kwargs can't have {', '.join(sorted(unknown))} for this model. Its "
            f"options are: {', '.join(family.processor_options) or 'none'}."
        )
    for name, value in settings.mm_processor_kwargs.items():
        if name.startswith("do_") and not isinstance(value, bool):  # Any text would count as true.
            raise StartupError(f"mm_processor_kwargs' {name} must be true or false, unquoted.")
    figures = json.loads(config.to_json_string(use_diff=False))
    tower = family(figures, _with_options(processor_config, settings.mm_processor_kwargs))
    try:
        shapes, most_tokens = tensor_shapes(tower), tower.largest_image(tower.processor())
        check_processor(tower)
    except Exception as error:  # transformers' validators share no base class
        raise StartupError(
            f"Can't make the vision tower or the image processor of {settings.model}: {error}. "
            "Mend its files or mm_processor_kwargs, or add --language-model-only."
        ) from None
    if stored and shapes.keys().isdisjoint(map(plain_name, stored)):
        return "its vision tower's tensors are missing"
    if not all(shapes.values()):
        return "its vision tower has use_clipped_linears, which is not supported"
    if tower.has_both_ways and most_tokens > settings.max_num_batched_tokens:
        raise StartupError(
            f"This model computes an image's {most_tokens} tokens in one step, but "
            f"max_num_batched_tokens is {settings.max_num_batched_tokens}. Raise it, or add "
            "--language-model-only."
        )
    return replace(tower, shapes=shapes, most_tokens=most_tokens)


def _with_options(stored: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """Qwen's processor has two spellings of its size, of which the older would win."""
    outdated = ("min_pixels", "max_pixels") if "size" in options else ()
    return {key: value for key, value in stored.items() if key not in outdated} | options
