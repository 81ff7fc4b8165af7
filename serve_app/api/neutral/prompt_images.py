"""A prompt's images: loaded, given their tokens in its text, and found again among its tokens."""

import asyncio
from array import array
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from contracts.errors import RequestError
from contracts.images import Image
from contracts.settings import Settings
from modeling.spec import ModelSpec
from serve_app.api.neutral.prompts import Prompts
from serve_app.api.neutral.requests import ImagesRequest
from serve_app.api.unsupported import unsupported
from serve_app.images.loader import ImageLoader
from serve_app.images.placing import expand_marks, mark_placeholders, place_images
from serve_app.text.conversation import Conversation
from serve_app.text.model_text import Text


class Rendered(NamedTuple):
    text: str
    images: list[Image]  # in order, but not yet at their positions


class PromptImages:
    def __init__(self, model: ModelSpec, text: Text, settings: Settings, prompts: Prompts) -> None:
        self._prompts, self._why_text_only = prompts, model.why_text_only
        self._loader: ImageLoader | None = None
        if tower := model.tower:

            def spell(token: int) -> str:
                return text.codec.id_to_token(token) or ""

            self._loader = ImageLoader(tower, spell, settings)
            self._placeholder, self._image_token = tower.placeholder(spell), tower.image_token

    @property
    def are_taken(self) -> bool:
        return self._loader is not None

    async def render(self, chat: Conversation, salt: bytes) -> Rendered:
        urls = {mark: url for message in chat.messages for mark, url in message.image_urls.items()}
        if not urls:
            return Rendered(await self._prompts.render(chat), [])
        if chat.mm_processor_kwargs:
            raise unsupported("mm_processor_kwargs", "Start the server with --mm-processor-kwargs")
        if chat.media_io_kwargs:
            raise unsupported("media_io_kwargs", "Convert the image before sending it")
        loader = self._loader_for("messages")
        return await self._expand(loader, await self._prompts.render(chat), urls, salt, "messages")

    async def fill_in(
        self, prompt: str | list[int], request: ImagesRequest, salt: bytes
    ) -> Rendered:
        if not isinstance(prompt, str):
            raise RequestError("A prompt with images must be text, not tokens.", param="prompt")
        loader, urls = self._loader_for("prompt"), request.image_urls
        marked, marks = mark_placeholders(prompt, self._placeholder, len(urls))
        by_mark = dict(zip(marks, urls, strict=True))
        return await self._expand(loader, marked, by_mark, salt, "prompt")

    async def place(self, prompt: array, images: list[Image]) -> tuple[Image, ...]:
        return await asyncio.to_thread(place_images, prompt, self._image_token, images)

    async def _expand(
        self, loader: ImageLoader, marked: str, urls: Mapping[str, str], salt: bytes, param: str
    ) -> Rendered:
        check_length = partial(self._prompts.require_room, param=param)
        pictures = await loader.load(urls, salt, check_length, param)
        return Rendered(*await asyncio.to_thread(expand_marks, marked, self._placeholder, pictures))

    def _loader_for(self, param: str) -> ImageLoader:
        if self._loader is None:
            reason = f", because {self._why_text_only}" if self._why_text_only else ""
            message = f"In {param}, this model takes only text, not image_url or image parts"
            raise RequestError(f"{message}{reason}.", param=param)
        return self._loader
