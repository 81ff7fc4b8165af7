"""Finding the text model in a checkpoint that wraps it together with a vision tower."""

# How wrappers spell the starts of the text model's tensor names, and how a plain model does.
_SPELLINGS = {
    "language_model.model.": "model.",
    "model.language_model.": "model.",
    "model.text_model.": "model.",
    "language_model.lm_head": "lm_head",
}
# The same for vision towers, which are known by the names that they have inside `model`.
_TOWER_SPELLINGS = {
    "vision_tower.vision_model.": "model.vision_tower.",
    "model.vision_tower.vision_model.": "model.vision_tower.",
    "vision_tower.": "model.vision_tower.",
    "multi_modal_projector.": "model.multi_modal_projector.",
    "visual.": "model.visual.",
    "model.vision_embedder.": "model.embed_vision.",
    "model.embed_vision.multimodal_embedder.": "model.embed_vision.",
}
_PLAIN = _SPELLINGS | _TOWER_SPELLINGS
# The towers for images and sound, and what joins them to the text model.
_TOWERS = (
    "vision_tower",
    "vision_embedder",
    "vision_model",
    "connector",
    "audio_tower",
    "embed_vision",
    "embed_audio",
    "multi_modal_projector",
    "mm_projector",
)
VISION_TENSORS = tuple(f"{parent}{module}." for parent in ("", "model.") for module in _TOWERS)


def plain_name(stored: str) -> str:
    """The name that a tensor would have in a checkpoint of the text model alone."""
    for wrapped, plain in _PLAIN.items():
        if stored.startswith(wrapped):
            return plain + stored.removeprefix(wrapped)
    return stored


def spellings(name: str) -> list[str]:
    """All the names that a checkpoint, or its quantization config, may have for a module."""
    return [name] + [
        wrapped + name.removeprefix(plain)
        for wrapped, plain in _PLAIN.items()
        if name.startswith(plain)
    ]
