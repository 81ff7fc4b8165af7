"""`speculative_config`, with vLLM's keys, and the counts of what was drafted."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

_METHODS = ("ngram", "draft_model", "eagle3", "mtp")
_LOOKUP_TOKENS = 5
# They choose among vLLM's ways to a speed-up. Here the text is plain decoding's whatever they say.
_WITHOUT_EFFECT = ("draft_sample_method", "enable_adaptive_verification")

Drafts = Annotated[int, Field(ge=0, le=15)]
LookupLength = Annotated[int, Field(ge=1, le=32)]


class SpeculativeConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    method: Literal["ngram", "draft_model", "eagle3", "mtp"] | None = None  # None: as `model` is
    model: Annotated[str, Field(min_length=1)] | None = None
    revision: str | None = None
    quantization: Literal["fp8"] | None = None
    draft_tensor_parallel_size: int | None = None
    num_speculative_tokens: Annotated[Drafts, Field(ge=1)] = 4
    num_speculative_tokens_per_batch_size: list[tuple[int, int, Drafts]] | None = None
    prompt_lookup_min: LookupLength = _LOOKUP_TOKENS
    prompt_lookup_max: LookupLength = _LOOKUP_TOKENS

    @model_validator(mode="before")
    @classmethod
    def _read_as_vllm_does(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("it must be a JSON object")
        values = {k: v for k, v in given.items() if v is not None and k not in _WITHOUT_EFFECT}
        if values.pop("rejection_sample_method", "standard") != "standard":
            raise ValueError(
                "rejection_sample_method is not supported: a draft is kept only if plain decoding "
                "would have sampled it"
            )
        if unknown := sorted(values.keys() - cls.model_fields.keys()):
            raise ValueError(f"{unknown[0]} is not one of {', '.join(cls.model_fields)}")
        if values.get("model") in ("ngram", "[ngram]"):
            values = {"method": "ngram"} | values | {"model": None}
        if "method" in values:
            values["method"] = _method(str(values["method"]).lower())
        for name, other in (("min", "max"), ("max", "min")):
            if f"prompt_lookup_{other}" in values:
                values.setdefault(f"prompt_lookup_{name}", values[f"prompt_lookup_{other}"])
        return values

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.method in ("ngram", "mtp"):
            if self.model or self.revision or self.quantization:
                raise ValueError(f"{self.method} takes no model, revision or quantization")
        elif self.model is None:
            raise ValueError("give the drafter's model, or the method ngram or mtp")
        if self.prompt_lookup_min > self.prompt_lookup_max:
            raise ValueError("prompt_lookup_min is more than prompt_lookup_max")
        ranges = sorted(self.num_speculative_tokens_per_batch_size or ())
        overlaps = any(later[0] <= earlier[1] for earlier, later in pairwise(ranges))
        if overlaps or any(first > last for first, last, _ in ranges):
            raise ValueError(
                "num_speculative_tokens_per_batch_size must be [from, to, drafts] for ranges of "
                "batch sizes that don't overlap"
            )
        return self

    @property
    def most_drafts(self) -> int:
        fixed = [drafts for _, _, drafts in self.num_speculative_tokens_per_batch_size or ()]
        return max([self.num_speculative_tokens, *fixed])

    def fixed_drafts(self, batch_size: int) -> int | None:
        """None if the user has left the number for this batch size to the scheduler."""
        for first, last, drafts in self.num_speculative_tokens_per_batch_size or ():
            if first <= batch_size <= last:
                return drafts
        return None


def _method(name: str) -> str:
    if name.endswith("_mtp"):  # vLLM has a name for each family's.
        return "mtp"
    if name == "ngram_gpu":
        return "ngram"
    if name not in _METHODS:
        raise ValueError(f"the method {name} is not supported, only {', '.join(_METHODS)}")
    return name


@dataclass(slots=True)
class DraftCounts:
    """A *round* is one step of one request in which it had drafts."""

    rounds: int = 0
    drafted: int = 0
    accepted_by_position: list[int] = field(default_factory=list)

    def add_round(self, drafted: int, accepted: int) -> None:
        self.rounds += 1
        self.drafted += drafted
        self.accepted_by_position += [0] * (drafted - len(self.accepted_by_position))
        for position in range(accepted):
            self.accepted_by_position[position] += 1
