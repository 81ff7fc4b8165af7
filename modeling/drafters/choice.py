"""The drafter that `speculative_config` asks for. One that doesn't suit the target is refused."""

import logging
from dataclasses import replace

from contracts.errors import StartupError
from contracts.settings import Settings
from modeling.checkpoint.files import model_folder, read_json
from modeling.drafters import draft_model, eagle3, mtp
from modeling.drafters.spec import DrafterSpec
from modeling.parallel.sharding import whole_model
from modeling.spec import ModelSpec

_DESCRIBE = {"draft_model": draft_model.describe, "eagle3": eagle3.describe, "mtp": mtp.describe}


def with_drafter(target: ModelSpec, settings: Settings) -> ModelSpec:
    config, tp_size = settings.speculative_config, settings.tensor_parallel_size
    if config is None:
        return target
    if settings.speculation is None:
        logging.getLogger("stillup").warning(
            "With pipeline stages Stillup drafts nothing, so speculative_config has no effect."
        )
    if config.method == "ngram":
        return target
    if config.draft_tensor_parallel_size not in (None, tp_size):
        raise StartupError(
            f"draft_tensor_parallel_size is {config.draft_tensor_parallel_size}, but Stillup "
            f"splits a drafter over the target's {tp_size} GPUs. Leave it out."
        )
    own = config.model_dump(include={"model", "revision", "quantization"})
    own |= {"hf_overrides": {}, "speculative_config": None, "language_model_only": True}
    source = settings.model_copy(update=own)
    method = config.method or _method_of(source)
    drafter = _DESCRIBE[method](source, target, settings)
    # An mtp layer has the target's heads, so the target's own refusal is the right one.
    if settings.speculation and method != "mtp":
        _check_heads(drafter, tp_size)
    return replace(target, drafter=drafter)


def _check_heads(drafter: DrafterSpec, tp_size: int) -> None:
    heads = min(len(layer.mixer.heads(whole_model(drafter))) for layer in drafter.layers)
    if tp_size > heads:
        raise StartupError(
            f"tensor_parallel_size is {tp_size}, but the drafter {drafter.source.model} has only "
            f"{heads} attention heads to share out. Lower it, or use another drafter or ngram."
        )


def _method_of(source: Settings) -> str:
    config = read_json(model_folder(source) / "config.json")
    is_speculator = eagle3.recognizes(config) or "speculators_model_type" in config
    return "eagle3" if is_speculator else "draft_model"
