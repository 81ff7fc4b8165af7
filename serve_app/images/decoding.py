"""From an image file, as people save them, to upright RGB pixels. Call it from a thread."""

import io

import numpy as np
from PIL import Image, ImageOps

from contracts.errors import RequestError

MAX_PIXELS = 2**26  # A phone's 50 megapixels fit.
# Not all of Pillow's: some of its other readers start programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_TOO_LARGE = f"it has more than {MAX_PIXELS} pixels"


def decode(file: bytes) -> Image.Image:
    """An animation gives its first frame, and what is transparent becomes white."""
    try:
        picture: Image.Image = Image.open(io.BytesIO(file), formats=_FORMATS)
        if picture.width * picture.height > MAX_PIXELS:  # So far only its header has been read.
            raise Image.DecompressionBombError
        ImageOps.exif_transpose(picture, in_place=True)
        if picture.mode.startswith("I;16"):  # Pillow would clip it to 8 bits, and not scale it.
            picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        if picture.has_transparency_data:
            white = Image.new("RGBA", picture.size, "white")
            picture = Image.alpha_composite(white, picture.convert("RGBA"))
        return picture.convert("RGB")
    except Image.DecompressionBombError:
        raise RequestError(_TOO_LARGE) from None
    except Image.UnidentifiedImageError:
        raise RequestError(f"it is not a file in any of {', '.join(_FORMATS)}") from None
    except Exception as error:  # Pillow's readers share no base class
        raise RequestError(f"its file is damaged ({error})") from None
