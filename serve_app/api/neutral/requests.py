"""The neutral request: all that shapes an answer, and nothing of how it is written out.

Its fields have the names that OpenAI and vLLM use, so those routes' bodies only add to it, and are
checked once. The other dialects translate their bodies into it.
"""

# Pydantic copies mutable defaults, and ruff can't see that `Fields` is one of its models.
# ruff: noqa: RUF012

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    BeforeValidator,
    Field,
    StrictInt,
    field_validator,
    model_validator,
)

from serve_app.api.fields import Fields, at_most
from serve_app.api.unsupported import unsupported
from serve_app.text.conversation import Conversation

MAX_CHOICES = 1024

TokenId = Annotated[StrictInt, Field(ge=0, lt=2**31)]
TokenIds = Annotated[list[TokenId], Field(fail_fast=True)]
Choices = Annotated[list[str], Field(min_length=1, fail_fast=True), at_most(2**16)]
Count = Annotated[int, Field(ge=0)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Bias = Annotated[float, AfterValidator(lambda value: min(max(value, -100.0), 100.0))]
Seed = Annotated[int, AfterValidator(lambda seed: None if seed == -1 else seed)]  # as in vLLM


def _stop_list(value: Any) -> Any:
    stops = [value] if isinstance(value, str) else value
    return [stop for stop in stops if stop != ""] if isinstance(stops, list) else stops


Stops = Annotated[
    list[Annotated[str, Field(max_length=1024)]], BeforeValidator(_stop_list), at_most(256)
]


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = None  # OpenAI's wrapper, or by mistake the schema itself
    # Other servers take these two here, outside the wrapper.
    bare_schema: dict[str, Any] | str | None = Field(default=None, alias="schema")
    strict: bool = False


_CONSTRAINT_KINDS = ("json", "json_schema", "schema", "json_object", "regex", "choice", "grammar")
_IDLE_OPTIONS = ("disable_any_whitespace", "disable_fallback", "_backend", "_backend_was_auto")


class StructuredOutputs(Fields):
    json_schema: dict[str, Any] | str | None = Field(
        default=None, validation_alias=AliasChoices("json", "json_schema", "schema")
    )
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    whitespace_pattern: str | None = None
    structural_tag: Any = None
    disable_additional_properties: bool = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_misspelling(cls, given: Any) -> Any:
        """Unknown fields are ignored, but if they are all it has, a constraint was meant."""
        if isinstance(given, dict) and not any(given.get(kind) for kind in _CONSTRAINT_KINDS):
            for name, value in given.items():
                if value and name not in cls.model_fields and name not in _IDLE_OPTIONS:
                    kinds = "json, json_object, regex, choice or grammar"
                    raise ValueError(f"it takes {kinds}, and not {name!s:.50}")
        return given

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        if self.structural_tag:
            raise unsupported("structured_outputs.structural_tag", "Use tools with strict: true")
        if self.disable_additional_properties:
            way_out = "Put additionalProperties: false in the schema"
            raise unsupported("structured_outputs.disable_additional_properties", way_out)
        return self


class GenerationRequest(Fields):
    """Sampling fields that are None take the model's default."""

    model: str | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    n: Annotated[int, Field(ge=1, le=128)] = 1
    temperature: Annotated[float, Field(ge=0, le=1e4)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Field(ge=1e-3, le=1e3)] | None = None
    logit_bias: Annotated[dict[Count, Bias], at_most(4096)] = {}
    allowed_token_ids: Annotated[TokenIds, Field(min_length=1), at_most(2**18)] | None = None
    bad_words: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=128)]], at_most(1024)
    ] = []
    thinking_token_budget: Annotated[int, Field(ge=-1)] = -1  # -1 is no limit
    min_tokens: Count = 0
    seed: Seed | None = None
    stop: Stops = []
    stop_token_ids: Annotated[TokenIds, at_most(1024)] = []
    ignore_eos: bool = False
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None  # -1 is what fits
    truncation_side: Literal["left", "right"] = "left"
    prompt_logprobs: Count | None = None
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    cache_salt: Annotated[str, Field(max_length=2**16)] = ""
    priority: Annotated[int, Field(ge=-(2**63), lt=2**63)] = 0
    stream: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None

    @property
    def scores_prompts(self) -> bool:
        return self.prompt_logprobs is not None


class CompletionRequest(GenerationRequest):
    prompt: Annotated[list[str | TokenIds], Field(fail_fast=True), at_most(MAX_CHOICES)]
    max_tokens: Count | None = 16
    add_special_tokens: bool = True
    logprobs: Count | None = None
    echo: bool = False

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_list_of_prompts(cls, prompt: Any) -> Any:
        several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        return prompt if several else [prompt]

    @property
    def scores_prompts(self) -> bool:
        return self.prompt_logprobs is not None or (self.echo and self.logprobs is not None)


class ImagesRequest(CompletionRequest):
    """From Python alone: one text, with the model's own placeholder for each image."""

    image_urls: list[str]


class ChatRequest(GenerationRequest, Conversation):
    logprobs: bool = False
    top_logprobs: Count = 0
    parallel_tool_calls: bool = True

    @property
    def allows_several_calls(self) -> bool:
        """The older `functions` have room for only one in their reply."""
        return self.parallel_tool_calls and not self.functions
