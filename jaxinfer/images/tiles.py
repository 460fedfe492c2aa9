"""How a model wants an image: resized, cut into tiles, and set among its markup. A tile is one input of the tower."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from hashlib import sha256
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image


class Size(NamedTuple):
    width: int
    height: int


class View(NamedTuple):
    """A part of the resized image."""

    size: Size
    corner: tuple[int, int] | None = None
    """Where it is cut from, by left and top. None shrinks the whole image to this size instead."""


class Cut(NamedTuple):
    sizes: tuple[Size, ...]
    """The image is resized to each in turn."""
    pieces: tuple[str | View, ...]
    """As they stand in the prompt. The first and the last are text."""


@dataclass(frozen=True)
class ImageFormat:
    cut: Callable[[Size], Cut]
    token_side: int
    """A token stands for a square of this many pixels."""
    most_tokens: int
    """In one tile."""
    resample: int
    """Pillow's number of the filter."""
    placeholder: str
    """What a chat template, or a plain prompt, has in an image's place."""
    token: str
    """What each of a tile's positions holds in the prompt's ids."""
    blank_id: int = 0
    """The id that the model itself is given there."""
    is_seen_whole: bool = False
    """A tile's tokens attend to the later ones too, so one step must compute them all."""
    has_grid_positions: bool = False
    """RoPE counts a tile's tokens by row and by column."""

    def tokens_of(self, cut: Cut) -> int:
        sizes = (each.size for each in cut.pieces if isinstance(each, View))
        return sum((width // self.token_side) * (height // self.token_side) for width, height in sizes)

    def pieces_of(self, image: "Image") -> Iterator["str | np.ndarray"]:
        """The markup, and the pixels of each tile."""
        cut = self.cut(Size(*image.size))
        for size in cut.sizes:
            image = image.resize(size, self.resample)
        for piece in cut.pieces:
            if isinstance(piece, str):
                yield piece
                continue
            source = image.resize(piece.size, self.resample) if piece.corner is None else image
            # As a convolution does, this drops the pixels past the last whole patch.
            (left, top), (width, height) = piece.corner or (0, 0), (n - n % self.token_side for n in piece.size)
            yield np.asarray(source.crop((left, top, left + width, top + height)))


@dataclass(frozen=True, eq=False)
class Tile:
    start: int
    """The position of its first token in the prompt."""
    rows: int
    columns: int
    pixels: np.ndarray
    """uint8, `[height, width, 3]`."""
    digest: bytes

    @classmethod
    def at(cls, start: int, pixels: np.ndarray, token_side: int) -> "Tile":
        digest = sha256(repr(pixels.shape).encode())
        digest.update(pixels.data)
        return cls(start, pixels.shape[0] // token_side, pixels.shape[1] // token_side, pixels, digest.digest())

    @property
    def stop(self) -> int:
        return self.start + self.rows * self.columns
