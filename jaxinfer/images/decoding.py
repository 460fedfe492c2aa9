"""Turns what a client sent as an image into upright RGB pixels. Its size is checked before any is decoded."""

import base64
import io
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple
from urllib.parse import urlsplit

import numpy as np
from PIL import ExifTags, Image

from jaxinfer.errors import RequestError
from jaxinfer.images.limits import MAX_IMAGE_BYTES, MAX_PIXELS, MAX_SIDE, too_many_bytes
from jaxinfer.images.tiles import Size

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_DATA_URL = re.compile(r"DATA:(?:IMAGE/([^;,]*))?")
_WHITE = (255, 255, 255)
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class SentImage(NamedTuple):
    source: "str | bytes | Image.Image"
    """A URL, a file's bytes, or from Python an image."""
    where: str
    """Its place in the request."""

    @property
    def web_address(self) -> str | None:
        is_web = isinstance(self.source, str) and self.source[:8].lower().startswith(("http://", "https://"))
        return str(self.source) if is_web else None

    def may_be_read(self, domains: Collection[str]) -> bool:
        """By what it says of itself: it is data of a type that is read, or it is on one of these hosts."""
        if not isinstance(self.source, str):
            return isinstance(self.source, bytes | Image.Image)
        if address := self.web_address:
            with suppress(ValueError):
                return urlsplit(address).hostname in domains
        match = _DATA_URL.match(self.source[:200].upper())
        return bool(match) and match[1] in (None, "JPG", *_FORMATS)  # type: ignore[index]


def measure(sent: SentImage) -> Size:
    """From the header alone, so before any rotation."""
    return Size(*_opened(sent).size)


def decode(sent: SentImage) -> Image.Image:
    """Of an animation, the first frame. What is transparent becomes white, as in transformers."""
    image = _opened(sent)
    with _refusing_damage(sent):
        image.load()
        image = _upright(image)
        if image.mode.startswith("I;16"):  # Pillow's own conversion would clip these to 255.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if not image.has_transparency_data:
            return image if image.mode == "RGB" else image.convert("RGB")
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        canvas = Image.new("RGB", image.size, _WHITE)
        canvas.paste(image, mask=image)
        return canvas


def _upright(image: Image.Image) -> Image.Image:
    """`ImageOps.exif_transpose` also writes the tags anew, which fails on the odd ones that cameras leave."""
    turn = None
    with suppress(Exception):
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(turn)


def _opened(sent: SentImage) -> Image.Image:
    if isinstance(sent.source, Image.Image):
        image = sent.source
    else:
        data = io.BytesIO(_bytes_of(sent.source, sent.where))
        with _refusing_damage(sent):
            image = Image.open(data, formats=_FORMATS)
    width, height = image.size
    if not 0 < width * height <= MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise _too_many_pixels(f"{sent.where} is an image of {width} x {height} pixels")
    return image


def _bytes_of(source: str | bytes, where: str) -> bytes:
    if isinstance(source, str):
        header, _, _ = source[:200].partition(",")
        if not (header.lower().startswith("data:") and header.lower().endswith(";base64")):
            raise RequestError(
                f"{where} must hold its image as data, in a URL such as data:image/png;base64,... No file is ever read."
            )
        try:
            source = base64.b64decode(source[len(header) + 1 :])
        except ValueError:
            raise RequestError(f"{where} has an image whose base64 is damaged or cut short.") from None
    if len(source) > MAX_IMAGE_BYTES:
        raise too_many_bytes(where)
    return source


def _too_many_pixels(subject: str) -> RequestError:
    return RequestError(f"{subject}; the limit is {MAX_PIXELS:,}, and {MAX_SIDE} on a side. Shrink it.")


@contextmanager
def _refusing_damage(sent: SentImage) -> Iterator[None]:
    try:
        yield
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _too_many_pixels(f"{sent.where} is an image of too many pixels") from None
    except Image.UnidentifiedImageError:
        raise RequestError(f"{sent.where} is damaged, or is not an image in {', '.join(_FORMATS)}.") from None
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        raise RequestError(f"{sent.where} is a damaged image ({error!s:.200}). Save it again.") from None
