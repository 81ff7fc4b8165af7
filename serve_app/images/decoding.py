"""From an image file, as people save them, to upright RGB pixels. Call it from a thread."""

import io
import struct

import numpy as np
from PIL import ExifTags, Image

from contracts.errors import RequestError

MAX_PIXELS = 2**26  # A phone's 50 megapixels fit.
MAX_SIDE = 2**16  # Resizing takes time and memory for a side's length, however thin the picture is.
# Not all of Pillow's: some of its other readers start programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_TOO_LARGE = f"it has more than {MAX_PIXELS} pixels"
_TO_UPRIGHT = {  # by EXIF's orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode(file: bytes) -> Image.Image:
    """An animation gives its first frame, and what is transparent becomes white."""
    try:
        picture: Image.Image = Image.open(io.BytesIO(file), formats=_FORMATS)
        _check_header(picture)
        picture.load()  # This turns a TIFF, and takes away its orientation.
        picture = _upright(picture)
        if picture.mode.startswith("I;16"):  # Pillow would clip it to 8 bits, and not scale it.
            picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        if picture.has_transparency_data:
            white = Image.new("RGBA", picture.size, "white")
            picture = Image.alpha_composite(white, picture.convert("RGBA"))
        return picture.convert("RGB")
    except RequestError:
        raise
    except Image.DecompressionBombError:
        raise RequestError(_TOO_LARGE) from None
    except Image.UnidentifiedImageError:
        raise RequestError(f"it is not a file in any of {', '.join(_FORMATS)}") from None
    except Exception as error:  # Pillow's readers share no base class
        raise RequestError(f"its file is damaged ({error})") from None


def _check_header(picture: Image.Image) -> None:
    if picture.width * picture.height > MAX_PIXELS:
        raise RequestError(_TOO_LARGE)
    if max(picture.size) > MAX_SIDE:
        raise RequestError(f"it has a side of more than {MAX_SIDE} pixels")
    if picture.mode in ("I", "F"):  # Nothing says which of such values is white.
        raise RequestError("its samples must be unsigned integers of 8 or 16 bits")


def _upright(picture: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` writes all the tags anew, and fails on a flaw in any of them."""
    try:
        turn = _TO_UPRIGHT.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, struct.error):  # Viewers too show it as it is stored.
        return picture
    return picture if turn is None else picture.transpose(turn)
