"""One HTTP request's choices, from validated prompts to pieces of text."""

import asyncio
from array import array
from dataclasses import dataclass
from typing import Any, Self

from contracts.errors import RequestError
from contracts.requests import Sampling, Submission
from serve_app.bodies import MAX_CHOICES, GenerationBody
from serve_app.detokenizer import Detokenizer
from serve_app.engine import Engine
from serve_app.streams import Stream
from serve_app.text import Text

_GREEDY_BELOW = 1e-5


@dataclass(slots=True)
class Delta:
    """What one choice gained since it was last read."""

    index: int
    first: bool
    text: str
    tokens: list[int]
    finish_reason: str | None


@dataclass(slots=True)
class _Choice:
    stream: Stream
    detokenizer: Detokenizer
    read: int = 0  # tokens of the answer
    ended: bool = False


class Generation:
    """A context manager: leaving it, for any reason, stops the work that is left."""

    def __init__(
        self,
        engine: Engine,
        text: Text,
        body: GenerationBody,
        prompts: list[array],
        continues_prompt: bool,
    ) -> None:
        if len(prompts) * body.n > MAX_CHOICES:
            raise RequestError(f"A request may ask for at most {MAX_CHOICES} choices.", param="n")
        check_token_ids(body.stop_token_ids, engine, "stop_token_ids")
        self._engine, self._body, self._prompts = engine, body, prompts
        self._wake = asyncio.Event()
        self._choices: list[_Choice] = []
        stop_tokens = frozenset(body.stop_token_ids).union(
            () if body.ignore_eos else text.end_tokens
        )
        for prompt in prompts:
            limit = min(engine.context, len(prompt) + (body.max_tokens or engine.context))
            for number in range(body.n):
                seed = engine.seeds.getrandbits(64) if body.seed is None else body.seed + number
                sampling = _sampling(body, text.defaults, seed, engine.model.vocab)
                salt = body.cache_salt.encode()
                submission = Submission(
                    next(engine.request_ids), prompt, limit, sampling, stop_tokens, salt
                )
                detokenizer = Detokenizer(
                    text.codec,
                    prompt if continues_prompt else (),
                    body.stop,
                    body.include_stop_str_in_output,
                    body.skip_special_tokens,
                )
                stream = Stream(submission, self._wake, incremental=body.stream or bool(body.stop))
                self._choices.append(_Choice(stream, detokenizer))

    def __enter__(self) -> Self:
        self._engine.admit(self._prompts, len(self._choices))
        for choice in self._choices:
            self._engine.streams.open(choice.stream)
        return self

    def __exit__(self, *exception: object) -> None:
        for choice in self._choices:
            self._engine.streams.close(choice.stream)

    @property
    def done(self) -> bool:
        return all(choice.ended for choice in self._choices)

    async def read(self) -> list[Delta]:
        """Wait for new tokens. A choice's failure is raised once its tokens have been read."""
        await self._wake.wait()
        self._wake.clear()
        deltas = []
        for index, choice in enumerate(self._choices):
            stream = choice.stream
            failed = not choice.ended and (stream.error or stream.finish == "fault")
            if not choice.ended and choice.read < len(stream.answer):
                deltas.append(self._advance(index, choice))
                if failed:
                    self._wake.set()
            elif failed and not deltas:
                raise stream.error or self._faulted(stream)
            elif failed:
                self._wake.set()
        return deltas

    def usage(self) -> dict[str, Any]:
        prompt = sum(map(len, self._prompts))
        completion = sum(choice.read for choice in self._choices)
        cached = sum(choice.stream.cached_tokens for choice in self._choices[:: self._body.n])
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _advance(self, index: int, choice: _Choice) -> Delta:
        stream, detokenizer, start = choice.stream, choice.detokenizer, choice.read
        silent_end = stream.finish == "stop" and not self._body.include_stop_str_in_output
        pieces = []
        while choice.read < len(stream.answer) and detokenizer.stopped_by is None:
            choice.read += 1
            if choice.read < len(stream.answer) or not silent_end:
                pieces.append(detokenizer.feed(stream.answer[choice.read - 1]))
        finish = stream.finish if stream.finish != "fault" else None
        if finish and detokenizer.stopped_by is None:
            pieces.append(detokenizer.flush())
        if detokenizer.stopped_by is not None:
            finish = "stop"
            self._engine.streams.close(stream)
        choice.ended = finish is not None
        tokens = stream.answer[start : choice.read].tolist()
        return Delta(index, not start, "".join(pieces), tokens, finish)

    def _faulted(self, stream: Stream) -> RequestError:
        self._engine.ban(stream.submission.prompt)
        message = "This request brought down the workers each time that it ran, alone too."
        return RequestError(message, 500, code="request_faulted")


def checked_prompt(tokens: list[int], engine: Engine, param: str) -> array:
    if not tokens:
        raise RequestError(f"{param} is empty.", param=param)
    if len(tokens) >= engine.context:
        raise RequestError(
            f"This model's maximum context length is {engine.context} tokens. However, the "
            f"request's {param} has {len(tokens)} tokens, which leaves no room for an answer.",
            param=param,
            code="context_length_exceeded",
        )
    check_token_ids(tokens, engine, param)
    return array("i", tokens)


def check_token_ids(tokens: list[int], engine: Engine, param: str) -> None:
    if tokens and (largest := max(tokens)) >= engine.model.vocab:
        message = (
            f"{param} has the token id {largest}, outside a vocabulary of {engine.model.vocab}."
        )
        raise RequestError(message, param=param)


def _sampling(body: GenerationBody, defaults: dict[str, Any], seed: int, vocab: int) -> Sampling:
    def setting(name: str, neutral: float) -> Any:
        value = getattr(body, name)
        return defaults.get(name, neutral) if value is None else value

    temperature, top_p, top_k = (
        setting("temperature", 1.0),
        setting("top_p", 1.0),
        setting("top_k", 0),
    )
    if temperature < _GREEDY_BELOW or top_p < _GREEDY_BELOW or top_k == 1:
        return Sampling()
    return Sampling(
        temperature, top_p, top_k if 0 < top_k < vocab else 0, setting("min_p", 0.0), seed
    )
