"""Which models are encoders, and which device each gets."""

from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from contracts.errors import StartupError
from contracts.settings import Settings
from modeling.checkpoint.files import model_folder, read_json

# These would change an encoder's answers, or its hardware. Other settings that it has no use for
# steer only how text is generated.
_REFUSED = (
    "chat_template",
    "load_format",
    "lora_modules",
    "pipeline_parallel_size",
    "quantization",
    "tensor_parallel_size",
    "tokenizer",
)


def library_class(folder: Path) -> str | None:
    """The class of sentence-transformers that the model's files call for, if they call for one."""

    def entry(file: str, key: str) -> object:
        return read_json(folder / file).get(key) if (folder / file).exists() else None

    if (folder / "modules.json").exists():
        return str(
            entry("config_sentence_transformers.json", "model_type") or "SentenceTransformer"
        )
    is_classifier = "ForSequenceClassification" in str(entry("config.json", "architectures"))
    return "CrossEncoder" if is_classifier else None


def is_encoder(settings: Settings) -> bool:
    """With `runner: auto`, this reads the model's files."""
    if settings.runner == "auto":
        return library_class(model_folder(settings)) is not None
    return settings.runner == "pooling"


def check_encoder(settings: Settings) -> None:
    for name in _REFUSED:
        value = getattr(settings, name)
        if value not in (Settings.model_fields[name].default, "safetensors"):
            raise StartupError(
                f"{name} can't be set for {settings.model}, which is an embedding model or a "
                "reranker. In a list of models, put it in the entries that need it."
            )
    if not find_spec("sentence_transformers"):
        raise StartupError(
            f"{settings.model} is an embedding model or a reranker, and needs "
            "sentence-transformers. Install Stillup's extra `embeddings`."
        )


def with_encoders_settled(models: list[Settings], gpus: int) -> list[Settings]:
    """Each encoder gets `runner: pooling` and a device. With `auto`, it is a GPU if one is left."""
    are_encoders = list(map(is_known_encoder, models))
    for model, encodes in zip(models, are_encoders, strict=True):
        if model.device == "cuda" or (model.device == "auto" and not encodes):
            gpus -= model.ranks * model.data_parallel_size
    settled = []
    for model, encodes in zip(models, are_encoders, strict=True):
        if encodes:
            check_encoder(model)
            device: Literal["auto", "cuda", "cpu"] = model.device
            if device == "auto" and gpus >= model.data_parallel_size:
                device, gpus = "cuda", gpus - model.data_parallel_size
            elif device == "auto":
                device = "cpu"
            model = model.model_copy(update={"runner": "pooling", "device": device})
        settled.append(model)
    return settled


def is_known_encoder(settings: Settings) -> bool:
    """False if it can't be read here. A cluster's nodes may still have its folder or its token."""
    try:
        return is_encoder(settings)
    except StartupError:
        return False
