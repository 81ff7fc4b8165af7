"""Pillow's images, in the places where vLLM's `LLM` takes them, as data: URLs."""

import base64
import io
from typing import Any

from contracts.errors import RequestError

_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")
_WIDE_MODES = ("I", "F", "I;16B", "I;16L")  # Converting these would clip their values to 8 bits.


def image_urls(multi_modal_data: dict[str, Any]) -> list[str]:
    if other := next((kind for kind in multi_modal_data if kind != "image"), None):
        raise RequestError(
            f"multi_modal_data's {other} is not supported.", param="multi_modal_data"
        )
    images = multi_modal_data.get("image", [])
    return [_url(image) for image in (images if isinstance(images, list | tuple) else [images])]


def with_image_urls(message: Any) -> Any:
    """Its parts of the types `image_pil` and, as transformers has it, `image`, as `image_url`."""
    if not (isinstance(message, dict) and isinstance(message.get("content"), list)):
        return message
    return message | {"content": [_url_part(part) for part in message["content"]]}


def _url_part(part: Any) -> Any:
    if isinstance(part, dict) and (kind := part.get("type")) in ("image_pil", "image"):
        return {"type": "image_url", "image_url": _url(part.get(kind, part.get("url")))}
    return part


def _url(image: Any) -> str:
    if isinstance(image, str):
        return image
    if not hasattr(image, "getexif"):
        raise RequestError(f"An image must be Pillow's or a URL, not {type(image).__name__}.")
    try:
        image.load()
    except OSError as error:
        raise RequestError(f"An image's file is damaged ({error}).") from None
    # EXIF says how a photograph is turned. It goes unparsed, since Pillow fails on a flaw in it.
    file, exif = io.BytesIO(), image.info.get("exif")
    if image.mode in _WIDE_MODES:
        image.save(file, "TIFF")
    else:
        savable = image if image.mode in _PNG_MODES else image.convert("RGBA")
        savable.save(file, "PNG", compress_level=1, exif=exif)
    return f"data:;base64,{base64.b64encode(file.getvalue()).decode()}"
