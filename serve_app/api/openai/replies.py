"""OpenAI's forms of an answer, whole and in chunks, as plain dictionaries."""

import asyncio
import time
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from typing import Any

from contracts.requests import Score
from serve_app.api.choices import Delta, Generation
from serve_app.api.openai.bodies import ChatBody, CompletionBody, GenerationBody
from serve_app.api.openai.logprobs import (
    CompletionLogprobs,
    TokenNames,
    chat_logprobs,
    prompt_logprobs,
)
from serve_app.text.answers.reader import AnswerReader
from serve_app.text.model_text import Text

Json = dict[str, Any]

_SLOW_SCORES = 500  # more take long enough to write out that other streams would notice
# Past this many ids and scores in all, only a prompt's first choice repeats those of the prompt.
_MOST_REPEATED = 2**20


class Reply(ABC):
    """Nothing runs until one of `whole` and `chunks` does, and cancelling that stops the work."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(
        self,
        generation: Generation,
        body: GenerationBody,
        model: str,
        text: Text,
        unenforced: list[str],
    ) -> None:
        self._generation, self._body = generation, body
        self._names = TokenNames(text.guide, body.return_tokens_as_token_ids)
        self.unenforced = unenforced
        identifier = f"{self.id_prefix}-{body.request_id or uuid.uuid4().hex}"
        self._envelope = {"id": identifier, "created": int(time.time()), "model": model}
        # Fields of the whole reply, or of a stream's first chunk.
        self._opening: Json = {"unenforced": unenforced} if unenforced else {}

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
        return self._envelope | fields | self._opening

    async def chunks(self) -> AsyncGenerator[tuple[list[Json], bool], None]:
        """The chunks that are ready together, and whether they are the last.

        After a long silence there are none, which is the cue to keep a connection alive.
        """
        options = self._body.stream_options
        envelope = self._envelope | {"object": self.chunk_object}
        begun = False  # until then, a recovery that takes too long can still be a plain 503
        with self._generation as generation:
            while not generation.done:
                deltas = await generation.read()
                choices = await self._choices(deltas, streamed=True)
                extra = {"usage": generation.usage()} if options.continuous_usage_stats else {}
                chunks = [envelope | {"choices": [choice]} | extra for choice in choices]
                if chunks and self._opening:
                    chunks[0] |= self._opening
                    self._opening = {}
                if generation.done and options.include_usage:
                    chunks.append(envelope | {"choices": [], "usage": generation.usage()})
                if chunks or (not deltas and (begun or not generation.is_held_up)):
                    begun = True
                    yield chunks, generation.done

    async def _choices(self, deltas: list[Delta], streamed: bool) -> list[Json]:
        def write() -> list[Json]:
            return [choice for delta in deltas if (choice := self._choice(delta, streamed))]

        scores = 0
        for delta in deltas:
            scores += len(delta.scores)
            if delta.first:
                scores += len(self._generation.prompt_scores(delta.index))
        return await asyncio.to_thread(write) if scores > _SLOW_SCORES else write()

    def _choice(self, delta: Delta, streamed: bool) -> Json | None:
        content, news = self._content(delta, streamed)
        choice = {"index": delta.index, "logprobs": None, "finish_reason": delta.finish_reason}
        if self._body.return_token_ids:
            return choice | content | {"token_ids": delta.tokens}
        if news or delta.first or delta.finish_reason or delta.scores:
            return choice | content
        return None

    def _prompt_fields(self, index: int) -> Json:
        """What the request asked to be told of this choice's prompt."""
        body, fields = self._body, dict[str, Any]()
        prompt = self._generation.prompts[index // body.n]
        if body.return_token_ids:
            fields["prompt_token_ids"] = prompt.tolist()
        if body.prompt_logprobs is not None:
            scores, count = self._generation.prompt_scores(index), body.prompt_logprobs
            fields["prompt_logprobs"] = prompt_logprobs(self._names, prompt, scores, count)
        return fields


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    _body: CompletionBody

    def __init__(self, *common: Any, echoes: list[str]) -> None:
        """`echoes` has each prompt's text, if the choices are to begin with it."""
        super().__init__(*common)
        body, names, self._echoes = self._body, self._names, echoes
        self._logprobs: dict[int, CompletionLogprobs]
        self._logprobs = defaultdict(lambda: CompletionLogprobs(names, body.logprobs or 0))
        prompt_values = sum(map(len, self._generation.prompts)) * (1 + (body.prompt_logprobs or 0))
        self._repeats_prompt = body.n * prompt_values <= _MOST_REPEATED

    def _content(self, delta: Delta, streamed: bool) -> tuple[Json, bool]:
        number, sibling = divmod(delta.index, self._body.n)
        echo = delta.first and self._echoes
        content: Json = {"text": self._echoes[number] + delta.text if echo else delta.text}
        if self._body.logprobs is not None:
            tokens = [*self._generation.prompts[number]] if echo else []
            scores: list[Score | None]
            scores = [None, *self._generation.prompt_scores(delta.index)] if echo else []
            writer = self._logprobs[delta.index]
            content["logprobs"] = writer.render(tokens + delta.tokens, [*scores, *delta.scores])
        if delta.first and (self._repeats_prompt or not sibling):
            content |= self._prompt_fields(delta.index)
        return content, bool(delta.text)


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"
    _body: ChatBody

    def __init__(
        self,
        *common: Any,
        prompt_text: str,
        new_reader: Callable[[], AnswerReader],
    ) -> None:
        super().__init__(*common)
        self._readers: dict[int, AnswerReader] = defaultdict(new_reader)
        self._has_told_of_prompt = False
        if self._body.return_prompt_text:
            self._opening["prompt_text"] = prompt_text

    def _content(self, delta: Delta, streamed: bool) -> tuple[Json, bool]:
        body, final = self._body, delta.finish_reason is not None
        if not self._has_told_of_prompt:
            self._opening |= self._prompt_fields(delta.index)
            self._has_told_of_prompt = True
        reader = self._readers[delta.index]
        thought, text, calls = reader.feed(delta.text, final, cut=delta.finish_reason == "length")
        if not body.include_reasoning:
            thought = ""
        if delta.first and body.echo and body.messages[-1].role == "assistant":
            text = body.messages[-1].content + text

        message: Json = {"role": "assistant"} if delta.first else {}
        message["content"] = text or (None if calls or thought else "")
        if thought:  # clients know it by either name
            message |= {"reasoning": thought, "reasoning_content": thought}
        if calls and body.functions:
            message["function_call"] = calls[0]["function"]
        elif calls:
            whole = ({key: call[key] for key in ("id", "type", "function")} for call in calls)
            message["tool_calls"] = calls if streamed else list(whole)
        content: Json = {"delta" if streamed else "message": message}
        if reader.calls and delta.finish_reason == "stop":
            content["finish_reason"] = "function_call" if body.functions else "tool_calls"
        if body.logprobs:
            content["logprobs"] = chat_logprobs(self._names, delta.tokens, delta.scores)
        return content, bool(text or thought or calls)
