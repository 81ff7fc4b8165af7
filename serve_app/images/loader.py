"""From a request's image URLs to what the model's processor makes of them, off the event loop."""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

from contracts.errors import RequestError
from contracts.settings import Settings
from modeling.vision.tower import Processed, Spell, Tower
from serve_app.images import sources

# Each may hold a decoded picture of some hundred megabytes. A request hands them one image at a
# time, so one with many doesn't hold up the others.
_THREADS = ThreadPoolExecutor(4, "images")
_CACHE_BYTES = 256 * 2**20
MOST_FETCHED = 32  # files in memory at once. Unlike data: URLs, no limit on bodies covers them.


class ImageLoader:
    def __init__(self, tower: Tower, spell: Spell, settings: Settings) -> None:
        self._tower, self._spell, self._settings = tower, spell, settings
        self._processor = _THREADS.submit(tower.processor)  # Its imports are slow.
        # An agent sends all of its screenshots again on every turn.
        self._recent: OrderedDict[bytes, Processed] = OrderedDict()
        self._recent_bytes = 0
        self._fetching = asyncio.Semaphore(MOST_FETCHED)

    async def load(
        self, urls: Mapping[str, str], salt: bytes, check_length: Callable[[int], None], param: str
    ) -> dict[str, Processed]:
        """By their marks. `check_length` is given the tokens so far, and may raise."""
        if len(urls) > self._settings.max_images:
            raise RequestError(
                f"There are {len(urls)} images in {param}, and this server's "
                f"--limit-mm-per-prompt allows {self._settings.max_images}.",
                param=param,
            )
        pictures, tokens = {}, 0
        for number, (mark, url) in enumerate(urls.items(), 1):
            try:
                pictures[mark] = await self._load(url, salt)
            except RequestError as error:
                message = f"Image {number} in {param} can't be used: {error.message}."
                raise RequestError(message, param=param, code="invalid_image") from None
            tokens += sum(image.tokens for image in pictures[mark].images)
            check_length(tokens)
        return pictures

    async def _load(self, url: str, salt: bytes) -> Processed:
        if sources.is_inline(url):
            return await self._from_file(await asyncio.to_thread(sources.inline_file, url), salt)
        async with self._fetching:
            file = await sources.fetch(url, self._settings.allowed_media_domains)
            return await self._from_file(file, salt)

    async def _from_file(self, file: bytes, salt: bytes) -> Processed:
        key = await asyncio.to_thread(lambda: hashlib.sha256(file).digest() + salt)
        if key in self._recent:
            self._recent.move_to_end(key)
            return self._recent[key]
        picture = await asyncio.get_running_loop().run_in_executor(_THREADS, self._process, file)
        self._remember(key, picture)
        return picture

    def _process(self, file: bytes) -> Processed:
        from serve_app.images.decoding import decode  # Pillow comes with the `vision` extra.

        try:
            return self._tower.process(self._processor.result(), decode(file), self._spell)
        except ValueError as error:  # such as for a picture that is far too narrow
            raise RequestError(f"the model's image processor refuses it ({error})") from None

    def _remember(self, key: bytes, picture: Processed) -> None:
        if key not in self._recent:
            self._recent[key] = picture
            self._recent_bytes += _size(key, picture)
        while self._recent_bytes > _CACHE_BYTES:
            self._recent_bytes -= _size(*self._recent.popitem(last=False))


def _size(key: bytes, picture: Processed) -> int:
    pixels = sum(len(image.pixels.compressed) for image in picture.images)
    return len(key) + len(picture.text) + pixels
