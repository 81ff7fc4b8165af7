"""One prompt of `stillup.LLM`'s, from its fields to its output."""

import asyncio
from collections.abc import Sequence

from contracts.errors import RequestError
from contracts.requests import Score
from serve_app.api.fields import Json, checked
from serve_app.api.neutral.dispatcher import Dispatcher
from serve_app.api.neutral.events import Delta, joined
from serve_app.api.neutral.requests import (
    ChatRequest,
    CompletionRequest,
    ImagesRequest,
)
from serve_app.api.openai.logprobs import TokenNames, ranked
from serve_app.api.python.outputs import CompletionOutput, Logprob, RequestOutput


async def generate(service: Dispatcher, fields: Json) -> RequestOutput:
    """`fields` are a completion's, or with `messages` a chat's. `logprobs` is a count in both."""
    request: ChatRequest | CompletionRequest
    if "messages" in fields:
        asked = fields.get("logprobs")
        request = checked(
            ChatRequest, fields | {"logprobs": asked is not None, "top_logprobs": asked}
        )
        top_count = request.top_logprobs if request.logprobs else None
        prepared = await service.chat(request)
        [given] = prepared.prompt_texts
    else:
        request = checked(ImagesRequest if fields.get("image_urls") else CompletionRequest, fields)
        top_count, [given] = request.logprobs, fields["prompt"]
        if isinstance(given, int):  # It would pass for a prompt of one token.
            raise RequestError("A prompt must be text or a list of token ids.", param="prompt")
        if "max_tokens" in fields and fields["max_tokens"] is None:
            request.max_tokens = None  # Over HTTP, a null means the default.
        prepared = await service.complete(request)
    generation, names = prepared.generation, TokenNames(prepared.text.guide, False)
    generation.leave_text_whole()
    answers = joined(await generation.read_all())

    def write() -> RequestOutput:
        prompt = generation.prompts[0].tolist()
        prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        if (count := request.prompt_logprobs) is not None:
            prompt_logprobs = [
                None,
                *_logprobs(prompt[1:], generation.prompt_scores(0), count, names),
            ]
        return RequestOutput(
            request_id=fields["request_id"],
            prompt=given if isinstance(given, str) else None,
            prompt_token_ids=prompt,
            prompt_logprobs=prompt_logprobs,
            outputs=[_output(answer, top_count, names) for answer in answers],
            num_cached_tokens=generation.usage().cached_tokens,
        )

    has_scores = top_count is not None or request.scores_prompts
    return await asyncio.to_thread(write) if has_scores else write()


def _output(answer: Delta, top_count: int | None, names: TokenNames) -> CompletionOutput:
    total, logprobs = None, None
    if top_count is not None:
        total = sum(score.logprob for score in answer.scores)
        logprobs = _logprobs(answer.tokens, answer.scores, top_count, names)
    return CompletionOutput(
        answer.index,
        answer.content,
        answer.tokens,
        total,
        logprobs,
        answer.finish_reason,
        answer.stop_reason,
    )


def _logprobs(
    tokens: Sequence[int], scores: list[Score], count: int, names: TokenNames
) -> list[dict[int, Logprob]]:
    return [
        {
            candidate: Logprob(logprob, rank, names.name(candidate))
            for candidate, (logprob, rank) in ranked(token, score, count).items()
        }
        for token, score in zip(tokens, scores, strict=True)
    ]
