"""A request's sampling settings: its own fields, over the model's defaults."""

from typing import Any

from contracts.errors import RequestError
from contracts.requests import Penalties, Sampling
from serve_app.api.neutral.requests import ChatRequest, CompletionRequest

_GREEDY_BELOW = 1e-5


def sampling_for(
    request: ChatRequest | CompletionRequest,
    defaults: dict[str, Any],
    vocab: int,
    max_logprobs: int,
) -> Sampling:
    """All but the seed, which each choice has for itself, and what needs the tokenizer."""

    def setting(name: str, neutral: float) -> Any:
        value = getattr(request, name)
        return defaults.get(name, neutral) if value is None else value

    check_token_ids(request.stop_token_ids, vocab, "stop_token_ids")
    check_token_ids(list(request.logit_bias), vocab, "logit_bias")
    check_token_ids(request.allowed_token_ids or [], vocab, "allowed_token_ids")
    if request.max_tokens is not None and request.min_tokens > request.max_tokens:
        raise RequestError("min_tokens is more than max_tokens.", param="min_tokens")
    temperature, top_p = setting("temperature", 1.0), setting("top_p", 1.0)
    top_k = setting("top_k", 0)
    greedy = temperature < _GREEDY_BELOW or top_p < _GREEDY_BELOW or top_k == 1
    repetition = setting("repetition_penalty", 1.0)
    penalties = Penalties(request.presence_penalty, request.frequency_penalty, repetition)
    return Sampling(
        0.0 if greedy else temperature,
        top_p,
        top_k if 0 < top_k < vocab else 0,
        setting("min_p", 0.0),
        penalties=None if penalties == Penalties() else penalties,
        bias=tuple(request.logit_bias.items()),
        min_tokens=min(request.min_tokens, 2**31),
        logprobs=_top_logprobs(request, max_logprobs),
        prompt_logprobs=_within(max_logprobs, request.prompt_logprobs, "prompt_logprobs") or 0,
        allowed_tokens=tuple(request.allowed_token_ids or ()),
    )


def check_token_ids(tokens: list[int], vocab: int, param: str) -> None:
    if tokens and (largest := max(tokens)) >= vocab:
        message = f"{param} has the token id {largest}, outside a vocabulary of {vocab}."
        raise RequestError(message, param=param)


def _top_logprobs(request: ChatRequest | CompletionRequest, limit: int) -> int | None:
    if isinstance(request, CompletionRequest):
        param, count = "logprobs", request.logprobs
    elif request.top_logprobs and not request.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
    else:
        param, count = "top_logprobs", request.top_logprobs if request.logprobs else None
    return _within(limit, count, param)


def _within(limit: int, count: int | None, param: str) -> int | None:
    if count and count > limit:
        raise RequestError(f"{param} is {count}, but this server's limit is {limit}.", param=param)
    return count
