"""The records that `stillup.LLM` returns. They have the names and fields of vLLM's."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None  # for each token: it and the likeliest, by their ids
    finish_reason: str | None
    stop_reason: str | int | None  # the stop string, or the one of `stop_token_ids`, that ended it


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # The first token has none.
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool = True
