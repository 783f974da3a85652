"""A picture's file to upright RGB, as a viewer would show it on a white page."""

import contextlib
import io
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from paddock.errors import RequestError, one_line

MAX_PIXELS = 64_000_000
MAX_SIDE = 32_768
# Pillow reads many more, but each decoder is more code that strangers can reach.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
# A progressive JPEG has about ten scans. Each is a pass over all its pixels, however few its bytes.
_MOST_SCANS, _SCAN_MARKER = 256, b"\xff\xda"
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)


def measure(file: bytes) -> tuple[int, int]:
    """The width and height that `decode` would give. It reads all the data, to find it sound."""
    with _opened(file) as image:
        width, height = image.size
        image.draft(None, (1, 1))  # a JPEG is read at an eighth of its size
        image.load()
        return (height, width) if _orientation(image) in _SIDEWAYS else (width, height)


def decode(file: bytes) -> Image.Image:
    """Of an animation, the first frame."""
    with _opened(file) as image:
        image.load()
        turn, flat = _UPRIGHT.get(_orientation(image)), _flatten(image)
        return flat if turn is None else flat.transpose(turn)


@contextlib.contextmanager
def _opened(file: bytes) -> Iterator[Image.Image]:
    too_large = f"the limit is {MAX_PIXELS // 10**6} megapixels, and {MAX_SIDE} pixels a side"
    try:
        image = Image.open(io.BytesIO(file), formats=_FORMATS)
        width, height = image.size
        if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
            raise RequestError(f"the picture is {width} by {height} pixels; {too_large}")
        if image.info.get("progressive") and file.count(_SCAN_MARKER) > _MOST_SCANS:
            raise RequestError(f"the picture is a JPEG of more than {_MOST_SCANS} scans")
        yield image
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise RequestError(f"the picture is too large; {too_large}") from None
    except UnidentifiedImageError:
        raise RequestError("the picture is not a sound PNG, JPEG, WebP, GIF or BMP file") from None
    except RequestError:
        raise
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise RequestError(f"the picture is corrupt or cut short: {one_line(error)}") from None


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers show a picture whose metadata is broken, and so do we
        return 1


def _flatten(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's own conversion would clip
        levels = np.asarray(image)
        grey = (levels >> 8).astype(np.uint8)
        if "transparency" in image.info:
            grey[levels == image.info["transparency"]] = 255
        image = Image.fromarray(grey)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    page = Image.new("RGBA", image.size, "white")
    page.alpha_composite(image.convert("RGBA"))
    return page.convert("RGB")
