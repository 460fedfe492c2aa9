"""What is refused, and what decoding costs. docs/images.md lists these."""

from jaxinfer.errors import RequestError
from jaxinfer.units import MIB, format_bytes

MAX_IMAGE_BYTES = 20 * MIB
MAX_PIXELS = 64_000_000
MAX_SIDE = 32768
MAX_REQUEST_PIXELS = 400_000_000
USUAL_MOST_IMAGES = 100

FETCH_SECONDS = 15
"""For all of a request's images together."""
MAX_REDIRECTS = 3

DECODING_BYTES_PER_PIXEL = 16
"""Pillow keeps four bytes a pixel, and a rotated, transparent WebP is held four times at once."""


def too_many_bytes(where: str) -> RequestError:
    return RequestError(f"{where} is an image of over {format_bytes(MAX_IMAGE_BYTES)}. Shrink or compress it.")
