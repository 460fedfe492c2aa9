"""Has each tile's vectors ready by the step that reads its tokens.

The tower runs on the engine's thread, in slices between steps, so other streams go on. It runs only for tiles that a
running sequence is about to read, so one in a cached prefix costs nothing, and few vectors are ever held.
"""

import time
from collections.abc import Container, Generator, Iterator
from typing import Protocol

import numpy as np

from jaxinfer.engine.request import Choice
from jaxinfer.images.tiles import ImageFormat, Tile
from jaxinfer.models.chunk import Chunk, ImageRows


class Encoder(Protocol):
    def encode(self, pixels: np.ndarray) -> Generator[None, None, np.ndarray]: ...


class ImageFeed:
    def __init__(self, encoder: Encoder, form: ImageFormat, step_tokens: int, most_tokens: int) -> None:
        self._encoder, self._format, self._step_tokens, self._most_tokens = encoder, form, step_tokens, most_tokens
        self._choices: dict[Choice, None] = {}
        """Those with images, the oldest first."""
        self._vectors: dict[bytes, np.ndarray] = {}
        self.blocks_run = 0
        self._job: tuple[bytes, Generator[None, None, np.ndarray]] | None = None

    def add(self, choice: Choice) -> None:
        if choice.request.tiles:
            self._choices[choice] = None

    def work(self, running: Container[Choice], seconds: float) -> tuple[Choice, Exception] | None:
        """Runs the tower for about so long, if it is needed. It gives the choice whose tile failed, if one did."""
        if not self._choices:
            return None
        self._choices = {choice: None for choice in self._choices if not choice.finish_reason}
        wanted, deadline = self._wanted(running), time.perf_counter() + seconds
        self._vectors = {digest: self._vectors[digest] for digest in wanted if digest in self._vectors}
        if self._job and self._job[0] not in wanted:
            self._job = None
        while missing := [digest for digest in wanted if digest not in self._vectors]:
            digest, steps = self._job = self._job or (missing[0], self._encoder.encode(wanted[missing[0]][1].pixels))
            self.blocks_run += 1
            try:
                next(steps)
            except StopIteration as done:
                self._vectors[digest], self._job = done.value, None
            except Exception as error:
                self._job = None
                return wanted[digest][0], error
            if time.perf_counter() > deadline:
                break
        return None

    def reach(self, choice: Choice, start: int, stop: int, latest: int) -> int:
        """Where a span may end, in place of `stop`. A tile that is seen whole may take it as far as `latest`."""
        for tile in _overlapping(choice, start, stop):
            if tile.digest not in self._vectors:
                return tile.start
            if self._format.is_seen_whole and tile.stop > stop:
                return tile.stop if tile.start <= start and tile.stop <= latest else tile.start
        return stop

    def completed(self, choice: Choice, chunk: Chunk) -> Chunk:
        """With all that the choice's images change in it."""
        start, stop = chunk.first_position, chunk.first_position + len(chunk.token_ids)
        shift = sum(self._shift(tile) for tile in choice.request.tiles if tile.stop <= start)
        if not (tiles := list(_overlapping(choice, start, stop))):
            return chunk._replace(rope_shift=shift)
        token_ids, horizons = np.array(chunk.token_ids), np.arange(start, stop)
        places, vectors = np.tile(horizons + shift, (3, 1)), []
        for tile in tiles:
            own = np.arange(max(start, tile.start), min(stop, tile.stop))
            token_ids[own - start] = self._format.blank_id
            vectors.append((own[0] - start, self._vectors[tile.digest][own[0] - tile.start :][: len(own)]))
            if self._format.is_seen_whole:
                horizons[own - start] = tile.stop - 1
            if self._format.has_grid_positions:
                grid = np.stack([0 * own, *np.divmod(own - tile.start, tile.columns)])
                places[:, own - start] = tile.start + shift + grid
                places[:, tile.stop - start :] += self._shift(tile)
                shift += self._shift(tile)
        return chunk._replace(token_ids=token_ids.tolist(), images=ImageRows(vectors, places, horizons))

    def _shift(self, tile: Tile) -> int:
        """On a grid, a tile takes up only as many positions as its longer side has tokens."""
        return max(tile.rows, tile.columns) - tile.rows * tile.columns if self._format.has_grid_positions else 0

    def _wanted(self, running: Container[Choice]) -> dict[bytes, tuple[Choice, Tile]]:
        """The tiles of the next steps, as far as there is room. The oldest choice always has enough to go on."""
        wanted: dict[bytes, tuple[Choice, Tile]] = {}
        room = self._most_tokens
        for choice in self._choices:
            if choice.computed >= choice.request.tiles[-1].stop or choice not in running:
                continue
            for tile in _overlapping(choice, choice.settled, choice.computed + self._step_tokens):
                if tile.digest not in wanted:
                    if (room := room - (tile.stop - tile.start)) < 0:
                        return wanted
                    wanted[tile.digest] = choice, tile
        return wanted


def _overlapping(choice: Choice, start: int, stop: int) -> Iterator[Tile]:
    return (tile for tile in choice.request.tiles if tile.start < stop and tile.stop > start)
