"""From text and conversations to tokens that fit the model, off the event loop."""

import asyncio
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from contracts.errors import PromptTooLongError, RequestError
from serve_app.api.neutral.agent_requests import AgentRequest
from serve_app.api.neutral.request_params import check_token_ids
from serve_app.api.neutral.requests import ChatRequest, CompletionRequest
from serve_app.api.neutral.system_messages import SystemMessages
from serve_app.text.chat_template import ChatTemplate
from serve_app.text.conversation import Conversation
from serve_app.text.json_text import without_lone_surrogates
from serve_app.text.model_text import Text

_LARGE = 2**17  # characters or tokens
_MESSAGE_SIZE = 64  # rendering a message, tool or call takes as long as this many characters

T = TypeVar("T")


class Prompts:
    def __init__(self, text: Text, template: ChatTemplate, context: int, vocab: int) -> None:
        self._text, self._context, self._vocab = text, context, vocab
        self._template, self._system_messages = template, SystemMessages(template.render)
        # Large texts queue behind each other, and never before small ones.
        self._large = ThreadPoolExecutor(1, "large-prompts")

    async def render(self, chat: Conversation) -> str:
        items = len(chat.messages) + len(chat.tools) + len(chat.documents)
        items += sum(len(message.tool_calls) for message in chat.messages)
        size = items * _MESSAGE_SIZE + sum(len(message.content) for message in chat.messages)

        def render() -> str:
            if isinstance(chat, AgentRequest):
                return self._template.render(self._system_messages.in_place(chat))
            return self._template.render(chat)

        return await self._off_loop(render, size)

    async def tokens_for(
        self, prompt: str | list[int], request: ChatRequest | CompletionRequest, param: str
    ) -> array:
        """A prompt's tokens, truncated if the request asks for that, and known to fit."""
        limit, from_left = self._truncation_limit(request), request.truncation_side == "left"
        special = isinstance(prompt, str) and prompt != "" and request.add_special_tokens
        if isinstance(prompt, str):
            # Most of a text that is far too long need not be tokenized.
            while limit and self._text.fewest_tokens(prompt) > 4 * limit:
                half = len(prompt) // 2
                prompt = prompt[half:] if from_left else prompt[:half]
            tokens = await self.encode(prompt, special, param, may_overflow=bool(limit))
        else:
            tokens = prompt
        if limit and len(tokens) > limit and from_left:
            # A model needs the token that the tokenizer puts before every text.
            bos = self._text.encode("", True)[:1] if special else []
            bos = bos if tokens[:1] == bos else []
            tokens = bos + tokens[len(tokens) - limit + len(bos) :]
        return self._checked(tokens[:limit], param)

    async def encode(
        self, text: str, add_special_tokens: bool, param: str, may_overflow: bool = False
    ) -> list[int]:
        """The tokens need not fit the context, unless they would by far not."""
        fewest = self._text.fewest_tokens(text)
        if fewest > max(self._context, _LARGE // 8) and not may_overflow:
            raise self._too_long(fewest, param, is_exact=False)
        return await self._off_loop(
            lambda: self._text.encode(without_lone_surrogates(text), add_special_tokens), len(text)
        )

    async def decode(self, tokens: list[int], param: str) -> str:
        check_token_ids(tokens, self._vocab, param)
        return await self._off_loop(lambda: self._text.decode(tokens), len(tokens))

    async def encode_bad_words(self, words: list[str]) -> tuple[tuple[int, ...], ...]:
        """A word has other tokens after a space than at the start of a line."""

        def encode() -> tuple[tuple[int, ...], ...]:
            stripped = [without_lone_surrogates(word.lstrip() or word) for word in words]
            spellings = (space + word for word in stripped for space in ("", " "))
            runs = {tuple(self._text.encode(spelling, False)) for spelling in spellings}
            return tuple(run for run in runs if run and max(run) < self._vocab)

        return await self._off_loop(encode, sum(map(len, words))) if words else ()

    def require_room(self, tokens: int, param: str) -> None:
        """For a prompt that will have at least so many tokens, which can't be truncated."""
        if tokens >= self._context:
            raise self._too_long(tokens, param, is_exact=False)

    def _truncation_limit(self, request: ChatRequest | CompletionRequest) -> int | None:
        limit = request.truncate_prompt_tokens
        if limit == -1:
            limit = self._context - (request.max_tokens or 1)
        if limit is not None and limit < 1:
            message = "truncate_prompt_tokens would leave no token of the prompt."
            raise RequestError(message, param="truncate_prompt_tokens")
        return limit and min(limit, self._context)

    def _checked(self, tokens: list[int], param: str) -> array:
        if not tokens:
            raise RequestError(f"{param} is empty.", param=param)
        if len(tokens) >= self._context:
            raise self._too_long(len(tokens), param, is_exact=True)
        check_token_ids(tokens, self._vocab, param)
        return array("i", tokens)

    def _too_long(self, tokens: int, param: str, is_exact: bool) -> RequestError:
        count = tokens if is_exact else f"at least {tokens}"
        error = PromptTooLongError(
            f"This model's maximum context length is {self._context} tokens. However, the "
            f"request's {param} has {count} tokens, which leaves no room for an answer.",
            param=param,
            code="context_length_exceeded",
        )
        error.tokens, error.most_tokens = tokens, self._context - 1
        return error

    async def _off_loop(self, work: Callable[[], T], size: int) -> T:
        threads = self._large if size > _LARGE else None
        return await asyncio.get_running_loop().run_in_executor(threads, work)
