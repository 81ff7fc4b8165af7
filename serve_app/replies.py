"""OpenAI's forms of an answer, whole and in chunks, as plain dictionaries."""

import asyncio
import time
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from typing import Any

from contracts.requests import Score
from serve_app.bodies import GenerationBody
from serve_app.generation import Delta, Generation
from serve_app.logprobs import CompletionLogprobs, chat_logprobs
from serve_app.reasoning import ThoughtReader
from serve_app.text import Text
from serve_app.tool_calls import CallReader

Json = dict[str, Any]

_SLOW_SCORES = 500  # more take long enough to write out that other streams would notice


class Reply(ABC):
    """Nothing runs until one of `whole` and `chunks` does, and cancelling that stops the work."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(
        self, generation: Generation, body: GenerationBody, model: str, text: Text, scored: bool
    ) -> None:
        self._generation, self._body, self._text, self._scored = generation, body, text, scored
        identifier = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._envelope = {"id": identifier, "created": int(time.time()), "model": model}

    @abstractmethod
    def _content(self, delta: Delta, streamed: bool) -> tuple[Json, bool]:
        """A choice's own fields, and whether they have any news."""

    async def whole(self) -> Json:
        totals: dict[int, Delta] = {}
        with self._generation as generation:
            while not generation.done:
                for delta in await generation.read():
                    if (total := totals.setdefault(delta.index, delta)) is not delta:
                        total.text += delta.text
                        total.tokens += delta.tokens
                        total.scores += delta.scores
                        total.finish_reason = delta.finish_reason
        choices = await self._choices([totals[index] for index in sorted(totals)], streamed=False)
        fields = {"object": self.whole_object, "choices": choices, "usage": generation.usage()}
        return self._envelope | fields

    async def chunks(self) -> AsyncGenerator[tuple[list[Json], bool], None]:
        """The chunks that are ready together, and whether they are the last.

        After a long silence there are none, which is the cue to keep a connection alive.
        """
        options, envelope = (
            self._body.stream_options,
            self._envelope | {"object": self.chunk_object},
        )
        begun = False  # until then, a recovery that takes too long can still be a plain 503
        with self._generation as generation:
            while not generation.done:
                deltas = await generation.read()
                choices = await self._choices(deltas, streamed=True)
                extra = {"usage": generation.usage()} if options.continuous_usage_stats else {}
                chunks = [envelope | {"choices": [choice]} | extra for choice in choices]
                if generation.done and options.include_usage:
                    chunks.append(envelope | {"choices": [], "usage": generation.usage()})
                if chunks or (not deltas and (begun or not generation.is_held_up)):
                    begun = True
                    yield chunks, generation.done

    async def _choices(self, deltas: list[Delta], streamed: bool) -> list[Json]:
        def write() -> list[Json]:
            return [choice for delta in deltas if (choice := self._choice(delta, streamed))]

        slow = (
            self._scored
            and sum(
                len(d.scores) + d.first * len(self._generation.prompt_scores(d.index))
                for d in deltas
            )
            > _SLOW_SCORES
        )
        return await asyncio.to_thread(write) if slow else write()

    def _choice(self, delta: Delta, streamed: bool) -> Json | None:
        content, news = self._content(delta, streamed)
        choice = {"index": delta.index, "logprobs": None, "finish_reason": delta.finish_reason}
        if self._body.return_token_ids:
            return choice | content | {"token_ids": delta.tokens}
        return (
            choice | content if news or delta.first or delta.finish_reason or self._scored else None
        )


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, *common: Any, echoes: list[str]) -> None:
        """`echoes` has each prompt's text, if the choices are to begin with it."""
        super().__init__(*common)
        self._echoes = echoes
        self._logprobs: dict[int, CompletionLogprobs]
        self._logprobs = defaultdict(lambda: CompletionLogprobs(self._text.guide))

    def _content(self, delta: Delta, streamed: bool) -> tuple[Json, bool]:
        number, echo = delta.index // self._body.n, delta.first and self._echoes
        content: Json = {"text": self._echoes[number] + delta.text if echo else delta.text}
        if self._scored:
            tokens = [*self._generation.prompts[number]] if echo else []
            scores: list[Score | None]
            scores = [None, *self._generation.prompt_scores(delta.index)] if echo else []
            writer = self._logprobs[delta.index]
            content["logprobs"] = writer.render(tokens + delta.tokens, [*scores, *delta.scores])
        return content, bool(delta.text)


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(
        self,
        *common: Any,
        thoughts: Callable[[], ThoughtReader | None],
        calls: Callable[[], CallReader | None],
    ) -> None:
        super().__init__(*common)
        self._readers: dict[int, tuple[ThoughtReader | None, CallReader | None]]
        self._readers = defaultdict(lambda: (thoughts(), calls()))

    def _content(self, delta: Delta, streamed: bool) -> tuple[Json, bool]:
        (thoughts, reader), final = self._readers[delta.index], delta.finish_reason is not None
        thought, text = thoughts.feed(delta.text, final) if thoughts else ("", delta.text)
        text, calls = reader.feed(text, final) if reader else (text, [])
        message: Json = {"role": "assistant"} if delta.first else {}
        message["content"] = text or (None if calls or thought else "")
        if thought:  # clients know it by either name
            message |= {"reasoning": thought, "reasoning_content": thought}
        if calls:
            whole = ({key: call[key] for key in ("id", "type", "function")} for call in calls)
            message["tool_calls"] = calls if streamed else list(whole)
        content: Json = {"delta" if streamed else "message": message}
        if reader and reader.calls and delta.finish_reason == "stop":
            content["finish_reason"] = "tool_calls"
        if self._scored:
            content["logprobs"] = chat_logprobs(self._text.guide, delta.tokens, delta.scores)
        return content, bool(text or thought or calls)
