"""OpenAI's forms of an answer, whole and in chunks, as plain dictionaries."""

import asyncio
import time
import uuid
from abc import abstractmethod
from collections import defaultdict
from typing import Any

from contracts.errors import RequestError
from contracts.requests import Score
from serve_app.api.fields import Json
from serve_app.api.neutral.events import CallDelta, Delta, joined
from serve_app.api.neutral.service import Prepared
from serve_app.api.openai.bodies import ChatBody, CompletionBody, GenerationBody
from serve_app.api.openai.errors import error_object
from serve_app.api.openai.logprobs import (
    CompletionLogprobs,
    TokenNames,
    chat_logprobs,
    prompt_logprobs,
)
from serve_app.api.reply import Reply
from serve_app.api.sse import KEEP_ALIVE, data_events

_SLOW_SCORES = 500  # more take long enough to write out that other streams would notice
# Past this many ids and scores in all, only a prompt's first choice repeats those of the prompt.
_MOST_REPEATED = 2**20


class _ChoicesReply(Reply):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, prepared: Prepared, body: GenerationBody) -> None:
        identifier = f"{self.id_prefix}-{body.request_id or uuid.uuid4().hex}"
        super().__init__(prepared, identifier)
        self._body = body
        self._names = TokenNames(prepared.text.guide, body.return_tokens_as_token_ids)
        self._envelope = {"id": identifier, "created": int(time.time()), "model": prepared.model}
        self._envelope["object"] = self.chunk_object
        # Fields of the whole reply, or of a stream's first chunk.
        self._opening: Json = {"unenforced": self.unenforced} if self.unenforced else {}

    def encode(self, chunks: list[Json], last: bool) -> bytes:
        events = data_events(chunks)
        return events + b"data: [DONE]\n\n" if last else events

    def keep_alive(self) -> bytes:
        return KEEP_ALIVE

    def failure(self, error: RequestError) -> list[Json]:
        return [error_object(error)]

    @abstractmethod
    def _content(self, delta: Delta, streamed: bool) -> tuple[Json, bool]:
        """A choice's own fields, and whether they have any news."""

    async def _whole(self, deltas: list[Delta]) -> Json:
        choices = await self._choices(joined(deltas), streamed=False)
        fields = {"object": self.whole_object, "choices": choices, "usage": self._usage()}
        return self._envelope | fields | self._opening

    async def _chunks(self, deltas: list[Delta], last: bool) -> list[Json]:
        options = self._body.stream_options
        envelope = self._envelope
        if options.continuous_usage_stats:
            envelope = envelope | {"usage": self._usage()}
        choices = await self._choices(deltas, streamed=True)
        chunks = [envelope | {"choices": [choice]} for choice in choices]
        if chunks and self._opening:
            chunks[0] |= self._opening
            self._opening = {}
        if last and options.include_usage:
            chunks.append(envelope | {"choices": [], "usage": self._usage()})
        return chunks

    def _usage(self) -> Json:
        usage = self._generation.usage()
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.answer_tokens,
            "total_tokens": usage.prompt_tokens + usage.answer_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }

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
        choice: Json = {"index": delta.index, "logprobs": None}
        choice["finish_reason"] = delta.finish_reason
        if delta.finish_reason:
            choice["stop_reason"] = delta.stop_reason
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


class CompletionReply(_ChoicesReply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    _body: CompletionBody

    def __init__(self, prepared: Prepared, body: CompletionBody) -> None:
        super().__init__(prepared, body)
        names, self._echoes = self._names, prepared.prompt_texts
        self._logprobs: dict[int, CompletionLogprobs]
        self._logprobs = defaultdict(lambda: CompletionLogprobs(names, body.logprobs or 0))
        prompt_values = sum(map(len, self._generation.prompts)) * (1 + (body.prompt_logprobs or 0))
        self._repeats_prompt = body.n * prompt_values <= _MOST_REPEATED

    def _content(self, delta: Delta, streamed: bool) -> tuple[Json, bool]:
        number, sibling = divmod(delta.index, self._body.n)
        echo = delta.first and self._echoes
        content: Json = {"text": self._echoes[number] + delta.content if echo else delta.content}
        if self._body.logprobs is not None:
            tokens = [*self._generation.prompts[number]] if echo else []
            scores: list[Score | None]
            scores = [None, *self._generation.prompt_scores(delta.index)] if echo else []
            writer = self._logprobs[delta.index]
            content["logprobs"] = writer.render(tokens + delta.tokens, [*scores, *delta.scores])
        if delta.first and (self._repeats_prompt or not sibling):
            content |= self._prompt_fields(delta.index)
        return content, bool(delta.content)


class ChatReply(_ChoicesReply):
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"
    _body: ChatBody

    def __init__(self, prepared: Prepared, body: ChatBody) -> None:
        super().__init__(prepared, body)
        self._has_told_of_prompt = False
        if body.return_prompt_text:
            [self._opening["prompt_text"]] = prepared.prompt_texts

    def _content(self, delta: Delta, streamed: bool) -> tuple[Json, bool]:
        body = self._body
        if not self._has_told_of_prompt:
            self._opening |= self._prompt_fields(delta.index)
            self._has_told_of_prompt = True
        text, calls = delta.content, delta.calls
        thought = delta.reasoning if body.include_reasoning else ""
        if delta.first and body.echo and body.messages[-1].role == "assistant":
            text = body.messages[-1].content + text

        message: Json = {"role": "assistant"} if delta.first else {}
        message["content"] = text or (None if calls or thought else "")
        if thought:  # clients know it by either name
            message |= {"reasoning": thought, "reasoning_content": thought}
        if calls and body.functions:
            message["function_call"] = _tool_call(calls[0], streamed)["function"]
        elif calls:
            message["tool_calls"] = [_tool_call(call, streamed) for call in calls]
        content: Json = {"delta" if streamed else "message": message}
        if body.functions and delta.finish_reason == "tool_calls":
            content["finish_reason"] = "function_call"
        if body.logprobs:
            content["logprobs"] = chat_logprobs(self._names, delta.tokens, delta.scores)
        return content, bool(text or thought or calls)


def _tool_call(call: CallDelta, streamed: bool) -> Json:
    fields: Json = {"index": call.number} if streamed else {}
    if call.id is None:
        return fields | {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return fields | {"id": call.id, "type": "function", "function": function}
