"""The bodies of OpenAI's routes and vLLM's: a neutral request, and how to write its reply."""

# Pydantic copies mutable defaults, and ruff can't see that `Fields` is one of its models.
# ruff: noqa: RUF012

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from serve_app.api.fields import Body, Fields, at_most, checked
from serve_app.api.neutral.requests import (
    ChatRequest,
    CompletionRequest,
    GenerationRequest,
    TokenIds,
)
from serve_app.api.unsupported import refuse_unsupported, unsupported
from serve_app.text.conversation import Conversation


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(GenerationRequest):
    request_id: Annotated[str, Field(max_length=256)] = ""
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    best_of: int = 1
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="after")
    def _reconcile(self) -> Self:
        if self.best_of > self.n:
            raise unsupported("best_of", "Ask for n choices with logprobs, and pick among them")
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self


class CompletionBody(CompletionRequest, GenerationBody):
    pass


class ChatBody(ChatRequest, GenerationBody):
    echo: bool = False
    include_reasoning: bool = True
    return_prompt_text: bool = False
    modalities: Annotated[list[Literal["text"]], at_most(8)] = []


class TokenizeText(Fields):
    model: str | None = None
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChat(Conversation):
    model: str | None = None
    return_token_strs: bool = False


class DetokenizeBody(Fields):
    model: str | None = None
    tokens: TokenIds


def validated(form: type[Body], fields: Any) -> Body:
    if isinstance(fields, dict):
        refuse_unsupported(fields)
    return checked(form, fields)


def validated_for_tokenizing(fields: Any) -> TokenizeText | TokenizeChat:
    if isinstance(fields, dict) and fields.get("messages") is not None:
        return validated(TokenizeChat, fields)
    return validated(TokenizeText, fields)
