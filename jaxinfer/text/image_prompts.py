"""Makes a prompt's tokens and tiles out of its text and its images."""

import asyncio
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, Protocol

import numpy as np
from PIL import Image

from jaxinfer.errors import PromptTooLongError, RequestError
from jaxinfer.images import limits
from jaxinfer.images.decoding import SentImage, decode, measure
from jaxinfer.images.tiles import ImageFormat, Tile
from jaxinfer.text.conversation import Conversation
from jaxinfer.text.image_parts import IMAGE_MARKER, is_image, marker_for, source_of
from jaxinfer.text.messages import IS_REPLAYED, SENT_AS
from jaxinfer.text.tokenizer import Tokenizer

# A resized image, the one before it, and the rows that Pillow holds between its two passes, at four bytes a pixel.
_RESIZING_BYTES_PER_PIXEL = 12


class Meter(Protocol):
    """Memory that must be asked for, as a server's."""

    def take(self, nbytes: int, purpose: str) -> None: ...

    def briefly(self, nbytes: int, purpose: str) -> AbstractContextManager[Any]: ...


class Unmetered:
    def take(self, nbytes: int, purpose: str) -> None:
        pass

    def briefly(self, nbytes: int, purpose: str) -> AbstractContextManager[Any]:
        return nullcontext()


@dataclass(frozen=True)
class ImageReader:
    format: ImageFormat
    most_images: int
    domains: tuple[str, ...]
    vocab_rows: int
    meter: Meter = Unmetered()  # noqa: RUF009

    def attach(self, conversation: Conversation) -> Conversation:
        """Moves the images out of its messages, which have not been checked yet. Doing it again changes nothing."""
        images = list(conversation.images)

        def marked(part: Any, where: str, is_result: bool) -> Any:
            if not is_image(part):
                return part
            # A client replays a tool's result in every later turn, so refusing it would end the conversation.
            if (is_result or part.get(IS_REPLAYED)) and not SentImage(source_of(part), where).may_be_read(self.domains):
                return "[image left out: it came in a form that cannot be read]"
            images.append(self._sent(source_of(part), f"{part.get(SENT_AS, where)!s:.80}", len(images)))
            return marker_for(len(images) - 1)

        def without_images(message: Any, where: str) -> Any:
            if not (isinstance(message, Mapping) and isinstance(parts := message.get("content"), list | tuple)):
                return message
            where = f"{message.get(SENT_AS, where)!s:.60}.content"
            is_result = message.get("role") == "tool"
            return {**message, "content": [marked(part, f"{where}[{at}]", is_result) for at, part in enumerate(parts)]}

        if not isinstance(conversation.messages, list | tuple):
            return conversation
        messages = [without_images(each, f"messages[{index}]") for index, each in enumerate(conversation.messages)]
        return replace(conversation, messages=messages, images=tuple(images))

    def attach_to_text(self, text: str, given: Any) -> tuple[str, list[SentImage]]:
        """For vLLM's `multi_modal_data`, beside a text that has the model's placeholder for each image."""
        if not isinstance(given, Mapping) or given.keys() != {"image"}:
            raise RequestError('multi_modal_data must be {"image": ...}, with an image or a list of them.')
        sources = given["image"] if isinstance(given["image"], list | tuple) else [given["image"]]
        placeholder, numbers = self.format.placeholder, count()
        if text.count(placeholder) != len(sources):
            raise RequestError(
                f"There are {len(sources)} images, and the prompt has {placeholder} {text.count(placeholder)} times. "
                "Write it once for each."
            )
        images = [self._sent(each, f"multi_modal_data.image[{index}]", index) for index, each in enumerate(sources)]
        return re.sub(re.escape(placeholder), lambda _: marker_for(next(numbers)), text), images

    async def fetch(self, images: Sequence[SentImage]) -> tuple[SentImage, ...]:
        if not any(each.web_address for each in images):
            return tuple(images)
        from jaxinfer.images.fetching import fetch_images  # Slow to import, and seldom needed.

        return await fetch_images(images, self.domains, lambda size: self.meter.take(2 * size, "its images"))

    def encode(
        self, tokenizer: Tokenizer, text: str, images: Sequence[SentImage], add_special_tokens: bool, room: int | None
    ) -> tuple[str, list[int], tuple[Tile, ...]]:
        """`text` has markers. The text that is returned has the model's placeholders instead.

        Tiles are placed by their markers, and never found among the ids, so a user's text cannot pose as one.
        """
        if any(each.web_address for each in images):
            with ThreadPoolExecutor(1) as apart:  # A notebook's thread has an event loop already.
                images = apart.submit(lambda: asyncio.run(self.fetch(images))).result()
        placeholder = self.format.placeholder
        first, *rest = re.split(rf"(?:{re.escape(placeholder)}(\s*))?{IMAGE_MARKER.pattern}", text)
        numbers = list(map(int, rest[1::3]))
        afters = [(space or "") + after for space, after in zip(rest[::3], rest[2::3], strict=True)]
        if left_out := sorted({*range(len(images))} - {*numbers}):
            raise RequestError(f"This model's chat template leaves out the image at {images[left_out[0]].where}.")
        self._check_sizes([images[number] for number in numbers], room, lambda: len(tokenizer.encode(text)))

        filler = tokenizer.added_tokens.get(self.format.token, self.vocab_rows)
        filler = filler if filler < self.vocab_rows else self.format.blank_id
        token_ids: list[int] = []
        tiles: list[Tile] = []
        pending = first
        for number, after in zip(numbers, afters, strict=True):
            for piece in self._pieces(images[number]):
                if isinstance(piece, str):
                    pending += piece
                    continue
                token_ids += tokenizer.encode(pending, add_special_tokens=add_special_tokens and not tiles)
                tiles.append(tile := Tile.at(len(token_ids), piece, self.format.token_side))
                token_ids += [filler] * (tile.stop - tile.start)
                pending = ""
            pending += after
        token_ids += tokenizer.encode(pending, add_special_tokens=False)
        return placeholder.join([first, *afters]), token_ids, tuple(tiles)

    def _sent(self, source: Any, where: str, number: int) -> SentImage:
        if number >= self.most_images:
            raise RequestError(
                f"{where} is an image too many: a prompt may have {self.most_images} (--limit-mm-per-prompt)."
            )
        if not isinstance(source, str | bytes | Image.Image):
            raise RequestError(f"{where} holds no image. Give it as data, in a URL such as data:image/png;base64,...")
        return SentImage(source, where)

    def _check_sizes(self, images: Sequence[SentImage], room: int | None, text_tokens: Callable[[], int]) -> None:
        """From headers, before any image is decoded."""
        sizes = []
        for image in images:
            with self.meter.briefly(_copies_bytes(image), "its images"):
                sizes.append(measure(image))
        if (pixels := sum(size.width * size.height for size in sizes)) > limits.MAX_REQUEST_PIXELS:
            raise RequestError(
                f"The images have {pixels:,} pixels together; the limit is {limits.MAX_REQUEST_PIXELS:,}. Shrink them."
            )
        tokens = sum(self.format.tokens_of(self.format.cut(size)) for size in sizes)
        if room is not None and tokens > room:
            raise PromptTooLongError(tokens + text_tokens(), room, is_estimate=True)

    def _pieces(self, image: SentImage) -> list[str | np.ndarray]:
        with self.meter.briefly(_copies_bytes(image), "its images"):
            cut = self.format.cut(size := measure(image))
            self.meter.take(3 * self.format.token_side**2 * self.format.tokens_of(cut), "its images")
            needed_bytes = limits.DECODING_BYTES_PER_PIXEL * size.width * size.height
            needed_bytes += _RESIZING_BYTES_PER_PIXEL * max(each.width * each.height for each in cut.sizes)
            with self.meter.briefly(needed_bytes, f"decoding the image at {image.where}"):
                return list(self.format.pieces_of(decode(image)))


def _copies_bytes(image: SentImage) -> int:
    """Its base64 without the header, as text and as bytes, and then decoded."""
    return 3 * len(image.source) if isinstance(image.source, str) else 0
