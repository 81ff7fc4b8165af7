"""Families and config keys that are known, but that need something which isn't built."""

from typing import Any

from contracts.errors import StartupError

SPARSE_INDEXER = (
    "its attention reads only the keys that a learned indexer picks, and Stillup has no such "
    "indexer. Reading all keys would give other answers"
)
_MAMBA_2 = "most of its layers are Mamba-2, which Stillup doesn't have"
# By the part of an architecture's name before "For".
_FAMILIES = {
    "DeepseekV32": ("DeepSeek V3.2", SPARSE_INDEXER),
    "DeepseekV4": ("DeepSeek V4", SPARSE_INDEXER),
    "GlmMoeDsa": ("GLM-5", SPARSE_INDEXER),
    "Glm5Next": ("GLM-5.3-Flash", SPARSE_INDEXER),
    "Qwen4Exp": ("Qwen3.8-Flash-Next", SPARSE_INDEXER),
    "NemotronH": ("Nemotron-H and Nemotron 3", _MAMBA_2),
}


def refuse_family(architecture: str) -> None:
    if known := _FAMILIES.get(architecture.partition("For")[0]):
        models, reason = known
        raise StartupError(f"{architecture} ({models}) is not supported: {reason}.")


def require_values(config: Any, values: dict[str, Any]) -> None:
    """Each of these keys must be absent from transformers' `config`, null, or have this value."""
    for key, value in values.items():
        if (found := getattr(config, key, None)) not in (None, value):
            raise StartupError(
                f"{key} is {found}, but {config.architectures[0]} is supported only with {value}."
            )
