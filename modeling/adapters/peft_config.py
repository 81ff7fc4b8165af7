"""What PEFT's `adapter_config.json` says, and whether it describes plain LoRA."""

import math
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from contracts.errors import AdapterError
from modeling.checkpoint.files import read_json

# These matter only in training, or are told by the tensors too. Any other key that `PeftConfig`
# lacks must be unset, as it is unless the feature is in use.
_WITHOUT_EFFECT = frozenset(
    """auto_mapping corda_config ensure_weight_tying eva_config
    fan_in_fan_out inference_mode layers_pattern loftq_config lora_dropout megatron_config
    megatron_core peft_version qalora_group_size revision runtime_config task_type""".split()  # noqa: SIM905
)
_FEATURE_NAMES = {
    "use_dora": "DoRA",
    "modules_to_save": "saved modules",
    "target_parameters": "adapters on experts",
    "trainable_token_indices": "trained token embeddings",
}
# The others, such as PiSSA and LoftQ, alter the base model's weights.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
MERGE_INSTEAD = "Merge the adapter into its model, and serve that."

Rank = Annotated[int, Field(gt=0, lt=2**31)]
# It matches the end of a module's name, from a dot or from its start.
ModulePattern = Annotated[re.Pattern[str], BeforeValidator(lambda text: rf"(.*\.)?({text})$")]


class PeftConfig(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    peft_type: str = "LORA"
    base_model_name_or_path: str | None = None
    r: Rank
    lora_alpha: float
    use_rslora: bool = False
    rank_pattern: dict[ModulePattern, Rank] | None = None
    alpha_pattern: dict[ModulePattern, float] | None = None
    bias: str = "none"
    init_lora_weights: bool | str = True
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None

    def rank(self, module: str) -> int:
        return _first_match(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        alpha, rank = _first_match(self.alpha_pattern, module, self.lora_alpha), self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def leaves_out(self, module: str) -> bool:
        """Whether its lists of modules and layers do. Regexes in their place are not read."""
        layers, layer = self.layers_to_transform, re.search(r"\.layers\.(\d+)\.", module)
        if isinstance(layers, int):
            layers = [layers]
        if layers and layer and int(layer[1]) not in layers:
            return True
        if isinstance(self.target_modules, list) and not _is_listed(module, self.target_modules):
            return True
        return isinstance(self.exclude_modules, list) and _is_listed(module, self.exclude_modules)

    @property
    def targets_in_every_layer(self) -> list[str]:
        """The ends of the names of modules that have tensors in whichever layers they occur."""
        is_selective = self.exclude_modules or self.layers_to_transform is not None
        if is_selective or not isinstance(self.target_modules, list):
            return []
        return [f".{target}" for target in self.target_modules]


def read_peft_config(path: Path) -> PeftConfig:
    content = read_json(path)
    if (kind := content.get("peft_type", "LORA")) != "LORA":
        raise AdapterError(f"Its peft_type is {kind}, but only LORA is supported. {MERGE_INSTEAD}")
    try:
        config = PeftConfig.model_validate(content)
    except ValidationError as error:
        problem = error.errors()[0]
        raise AdapterError(f"In {path}, {problem['loc'][0]}: {problem['msg']}.") from None
    extra = config.model_extra or {}
    used = [key for key, value in extra.items() if value and key not in _WITHOUT_EFFECT]
    features = [f"{_FEATURE_NAMES[key]} ({key})" if key in _FEATURE_NAMES else key for key in used]
    if config.bias != "none":
        features.append(f"trained biases (bias {config.bias})")
    if config.init_lora_weights not in _PLAIN_INITIALIZATIONS:
        features.append(f"init_lora_weights {config.init_lora_weights}")
    if features:
        listed = " and ".join(features)
        raise AdapterError(f"It uses {listed}, which Stillup doesn't support. {MERGE_INSTEAD}")
    return config


def _is_listed(module: str, ends: list[str]) -> bool:
    return f".{module}".endswith(tuple(f".{end}" for end in ends))


def _first_match(patterns: dict[re.Pattern[str], Any] | None, module: str, default: Any) -> Any:
    for pattern, value in (patterns or {}).items():
        if pattern.match(module):
            return value
    return default
