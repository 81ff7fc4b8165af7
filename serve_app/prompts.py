"""From text and conversations to tokens that fit the model, off the event loop."""

import asyncio
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from contracts.errors import RequestError
from serve_app.bodies import Conversation
from serve_app.sampling import check_token_ids
from serve_app.text import Text

_LARGE = 2**17  # characters or tokens

T = TypeVar("T")


class Prompts:
    def __init__(self, text: Text, context: int, vocab: int) -> None:
        self._text, self._context, self._vocab = text, context, vocab
        # Large texts queue behind each other, and never before small ones.
        self._large = ThreadPoolExecutor(1, "large-prompts")

    async def render(self, chat: Conversation) -> str:
        def render() -> str:
            options: dict[str, Any] = chat.chat_template_kwargs | {
                "add_generation_prompt": chat.add_generation_prompt and not continues,
                "continue_final_message": continues,
                "tools": [tool.model_dump(exclude_none=True) for tool in chat.tools] or None,
            }
            return self._text.render_chat([m.for_template() for m in chat.messages], options)

        continues = chat.continue_final_message
        return await self._off_loop(render, sum(len(m.content) + 64 for m in chat.messages))

    async def encode(self, text: str, add_special_tokens: bool, param: str) -> list[int]:
        """The tokens need not fit the context, unless they would by far not."""
        if (fewest := self._text.fewest_tokens(text)) > max(self._context, _LARGE // 8):
            raise self._too_long(f"at least {fewest}", param)
        return await self._off_loop(lambda: self._text.encode(text, add_special_tokens), len(text))

    async def decode(self, tokens: list[int], param: str) -> str:
        check_token_ids(tokens, self._vocab, param)
        return await self._off_loop(lambda: self._text.decode(tokens), len(tokens))

    def checked(self, tokens: list[int], param: str) -> array:
        if not tokens:
            raise RequestError(f"{param} is empty.", param=param)
        if len(tokens) >= self._context:
            raise self._too_long(str(len(tokens)), param)
        check_token_ids(tokens, self._vocab, param)
        return array("i", tokens)

    def _too_long(self, count: str, param: str) -> RequestError:
        return RequestError(
            f"This model's maximum context length is {self._context} tokens. However, the "
            f"request's {param} has {count} tokens, which leaves no room for an answer.",
            param=param,
            code="context_length_exceeded",
        )

    async def _off_loop(self, work: Callable[[], T], size: int) -> T:
        threads = self._large if size > _LARGE else None
        return await asyncio.get_running_loop().run_in_executor(threads, work)
