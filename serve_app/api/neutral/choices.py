"""One request's choices, from its prompts' tokens to the deltas of its answers."""

import asyncio
import secrets
import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, Self

from contracts.errors import RequestError
from contracts.images import Image
from contracts.requests import Adapter, Sampling, Score, Submission
from contracts.settings import Settings
from serve_app.api.neutral.events import CallDelta, Delta, Usage
from serve_app.api.neutral.requests import MAX_CHOICES, GenerationRequest
from serve_app.fleet.pool import EnginePool
from serve_app.fleet.streams import Stream
from serve_app.metrics import ChoiceSeconds
from serve_app.telemetry.records import Caller, EndedRequest
from serve_app.telemetry.request_log import RequestLog
from serve_app.text.answers.reader import AnswerReader
from serve_app.text.detokenizer import Detokenizer


@dataclass(slots=True)
class _Choice:
    stream: Stream
    detokenizer: Detokenizer
    reader: AnswerReader | None  # a completion has none, and is all content
    read: int = 0  # tokens of the answer
    ending: Literal["stop", "length"] | None = None


class Generation:
    """A context manager: leaving it, for any reason, stops the work that is left."""

    def __init__(
        self,
        engine: EnginePool,
        request: GenerationRequest,
        prompts: list[array],
        images: tuple[Image, ...],  # If there are any, there is one prompt.
        sampling: Sampling,
        stop_tokens: frozenset[int],
        detokenizer: Callable[[array], Detokenizer],
        new_reader: Callable[[], AnswerReader] | None,
        caller: Caller,
        request_log: RequestLog | None,
        adapter: Adapter | None = None,
    ) -> None:
        if len(prompts) * request.n > MAX_CHOICES:
            raise RequestError(f"A request may ask for at most {MAX_CHOICES} choices.", param="n")
        self._engine, self._request, self.prompts = engine, request, prompts
        self.adapter, self.images = adapter, images
        self.caller, self._request_log = caller, request_log
        self.reply_id = ""  # by which the client knows it, once a dialect has chosen one
        self._scores_prompts = request.scores_prompts
        self._wake = asyncio.Event()
        self._choices: list[_Choice] = []
        salt = caller.salt(request.cache_salt)
        if not engine.settings.enable_prefix_caching:
            salt = secrets.token_bytes()  # for siblings and the host tier, which cache even so
        # With max_tokens 0 the prompt is computed, and the one token that follows is dropped.
        most = engine.context if request.max_tokens is None else max(1, request.max_tokens)
        most = min(most, engine.settings.max_new_tokens or most)
        for prompt in prompts:
            for number in range(request.n):
                seed = (
                    engine.seeds.getrandbits(64) if request.seed is None else request.seed + number
                )
                submission = Submission(
                    next(engine.request_ids),
                    prompt,
                    min(engine.context, len(prompt) + most),
                    replace(sampling, seed=seed),
                    stop_tokens,
                    salt + engine.model.cache_key(len(prompt)),
                    images=images,
                    scores_prompt=self._scores_prompts and not number,
                    has_siblings=request.n > 1,
                    sparse=engine.model.prefills_sparsely(len(prompt)),
                    adapter=adapter,
                    priority=request.priority,
                    tenant=caller.tenant,
                )
                stream = Stream(
                    submission, self._wake, incremental=request.stream or bool(request.stop)
                )
                reader = new_reader() if new_reader else None
                self._choices.append(_Choice(stream, detokenizer(prompt), reader))

    def replay(self, reads: list[list[int]]) -> list[Delta]:
        """Before it is entered: take up an answer that another ingress read in these parts.

        The detokenizer and the reader are then as they were there, so no text is lost or repeated.
        """
        [choice], deltas = self._choices, []
        for tokens in reads:
            choice.stream.answer.extend(tokens)
            deltas.append(self._advance(0, choice))
            choice.stream.first_at = choice.stream.last_at = time.monotonic()  # for the metrics
        return deltas

    def leave_text_whole(self) -> None:
        """Before it is entered: keep thoughts and calls in the text, as the model writes them."""
        for choice in self._choices:
            choice.reader = None

    def __enter__(self) -> Self:
        first_choices = self._choices[:: self._request.n]
        prompts = [_identity(choice.stream.submission) for choice in first_choices]
        self._engine.admit(prompts, len(self._choices), self.caller.tenant)
        for choice in self._choices:
            self._engine.open(choice.stream)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        unfinished = "error" if isinstance(error, RequestError) else "abort"
        for choice in self._choices:
            self._engine.close(stream := choice.stream)
            seconds = ChoiceSeconds(
                total=stream.last_at - stream.opened_at,
                queued=stream.prompt_report.queued_seconds,
                decoding=stream.last_at - stream.first_at,
            )
            max_tokens = stream.submission.max_length - len(stream.submission.prompt)
            if metrics := stream.metrics:
                metrics.choice_ended(choice.ending or unfinished, choice.read, max_tokens, seconds)
        if self.done and metrics:
            metrics.request_finished(self._request.n, max(choice.read for choice in self._choices))
        if metrics:
            metrics.tenant_used(self.caller.tenant, *self.usage())
        if self._request_log:
            self._request_log.add(self._as_ended(unfinished))

    @property
    def done(self) -> bool:
        return all(choice.ending for choice in self._choices)

    @property
    def ran_out_of_context(self) -> bool:
        """Whether the first choice has filled the context before it reached `max_tokens`."""
        answer_tokens = self._choices[0].read
        is_full = len(self.prompts[0]) + answer_tokens >= self._engine.context
        return is_full and answer_tokens != self._request.max_tokens

    @property
    def is_held_up(self) -> bool:
        return self._engine.state in ("recovering", "failed")

    async def read(self) -> list[Delta]:
        """Wait for new tokens, or a long silence. A failure is raised after its choice's tokens."""
        await self._wake.wait()
        self._wake.clear()
        deltas, failed = [], None
        for index, choice in enumerate(self._choices):
            stream = choice.stream
            if choice.ending:
                continue
            awaits_scores = self._scores_prompts and not self._first_choice(index).answer
            if choice.read < len(stream.answer) and not awaits_scores:
                deltas.append(self._advance(index, choice))
            if not choice.ending and (
                stream.error or stream.finish not in (None, "stop", "length")
            ):
                failed = stream
        if failed and not deltas:
            raise self._failure(failed)
        if failed:
            self._wake.set()
        return deltas

    async def read_all(self) -> list[Delta]:
        """Enter it, and read to the end."""
        deltas: list[Delta] = []
        with self:
            while not self.done:
                deltas += await self.read()
        return deltas

    @property
    def settings(self) -> Settings:
        """Those of the engine that it will run on."""
        return self._engine.settings

    def prompt_scores(self, index: int) -> list[Score]:
        return self._first_choice(index).prompt_report.scores

    def usage(self) -> Usage:
        first_choices = self._choices[:: self._request.n]
        return Usage(
            sum(map(len, self.prompts)),
            sum(choice.stream.prompt_report.cached_tokens for choice in first_choices),
            sum(choice.read for choice in self._choices),
        )

    def _as_ended(self, unfinished: str) -> EndedRequest:
        streams, usage = [choice.stream for choice in self._choices], self.usage()
        opened_at = streams[0].opened_at
        first = min((s for s in streams if s.answer), key=lambda s: s.first_at, default=None)
        return EndedRequest(
            id=self.reply_id,
            caller=self.caller,
            model=self._request.model or self._engine.names[0],
            priority=self._request.priority,
            engines=list(dict.fromkeys(name for stream in streams for name in stream.engines)),
            finish_reasons=[choice.ending or unfinished for choice in self._choices],
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=usage.cached_tokens,
            completion_tokens=usage.answer_tokens,
            queue_seconds=first.prompt_report.queued_seconds if first else None,
            first_token_seconds=max(0.0, first.first_at - opened_at) if first else None,
            total_seconds=max(0.0, time.monotonic() - opened_at),
        )

    def _first_choice(self, index: int) -> Stream:
        return self._choices[index - index % self._request.n].stream

    def _advance(self, index: int, choice: _Choice) -> Delta:
        stream, detokenizer, start = choice.stream, choice.detokenizer, choice.read
        if self._request.max_tokens == 0:
            choice.ending = "length"
            return Delta(index, True, [], [], "", choice.ending)
        silent_end = stream.finish == "stop" and not self._request.include_stop_str_in_output
        chunks = []
        while choice.read < len(stream.answer) and detokenizer.stopped_by is None:
            choice.read += 1
            detokenizer.may_stop = choice.read > self._request.min_tokens
            if choice.read < len(stream.answer) or not silent_end:
                chunks.append(detokenizer.feed(stream.answer[choice.read - 1]))
        if stream.finish in ("stop", "length") and detokenizer.stopped_by is None:
            choice.ending = "stop" if stream.finish == "stop" else "length"
            chunks.append(detokenizer.flush())
        if detokenizer.stopped_by is not None:
            choice.ending = "stop"
            self._engine.close(stream)
        new = slice(start, choice.read)
        tokens, scores = stream.answer[new].tolist(), stream.scores[new]
        delta = Delta(index, not start, tokens, scores, "".join(chunks), choice.ending)
        if detokenizer.stopped_by is not None:
            delta.stop_reason = detokenizer.stopped_by
        elif choice.ending == "stop" and stream.answer[-1] in self._request.stop_token_ids:
            delta.stop_reason = stream.answer[-1]
        if choice.reader:
            _split_content(delta, choice.reader)
        return delta

    def _failure(self, stream: Stream) -> RequestError:
        if stream.error:
            return stream.error
        forbidding = [
            name for name in ("allowed_token_ids", "bad_words") if getattr(self._request, name)
        ]
        if stream.finish == "stuck" and forbidding:
            message = f"No token that could come next is permitted by {' and '.join(forbidding)}."
            return RequestError(message, param=forbidding[0], code="no_token_allowed")
        if stream.finish == "stuck":
            message = "The schema or grammar grew too complex to follow. Simplify it."
            return RequestError(message, code="grammar_too_complex")
        if stream.finish == "adapter":
            message = "The engine failed to load the adapter. The server's log has the cause."
            return RequestError(message, 500, code="adapter_not_loaded")
        if stream.finish == "nan":
            message = (
                "The model's logits are NaN or infinite. Either its activations overflow float16, "
                "so serve it with dtype bfloat16 or float32, or its weights are damaged."
            )
            return RequestError(message, 500, code="logits_not_finite")
        self._engine.ban(_identity(stream.submission))
        message = "This request brought down the workers each time that it ran, alone too."
        return RequestError(message, 500, code="request_faulted")


def _identity(submission: Submission) -> array:
    """What a prompt that caused faults is known by. Images of one size have the same tokens."""
    digests = b"".join(image.digest for image in submission.images)
    return submission.prompt + array("i", digests) if digests else submission.prompt


def _split_content(delta: Delta, reader: AnswerReader) -> None:
    """Move the reasoning and the calls in a delta's text to their own fields."""
    ending = delta.finish_reason
    delta.reasoning, delta.content, calls = reader.feed(
        delta.content, ending is not None, ending == "length"
    )
    if calls:
        delta.calls = [
            CallDelta(
                c["index"], c.get("id"), c["function"].get("name"), c["function"]["arguments"]
            )
            for c in calls
        ]
    if ending == "stop" and reader.calls:
        delta.finish_reason = "tool_calls"
