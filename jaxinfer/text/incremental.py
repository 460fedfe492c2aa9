"""Turns tokens into text as they arrive, showing no part of a character or of a stop string."""

import codecs
from collections.abc import Iterable, Sequence

from jaxinfer.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Each token costs the same however many came before. A character still unfinished at the end is dropped."""

    def __init__(
        self, tokenizer: Tokenizer, prompt_token_ids: Sequence[int] = (), *, skip_special_tokens: bool = True
    ) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_token_ids if skip_special_tokens else frozenset()
        self._utf8 = _Utf8Decoder(errors="replace")
        # After a prompt with any text in it, a leading space is a real one.
        self._drop_space = tokenizer.drops_first_space and tokenizer.special_token_ids.issuperset(prompt_token_ids)

    def push(self, token_id: int) -> str:
        """The characters that this token completes."""
        if token_id in self._skipped:
            return ""
        text = self._utf8.decode(self._tokenizer.token_bytes(token_id))
        if self._drop_space and text:
            self._drop_space = False
            return text.removeprefix(" ")
        return text


class StopStrings:
    """Passes text on up to the first stop string, holding back whatever may yet become one."""

    def __init__(self, stops: Iterable[str], *, include_stop: bool = False) -> None:
        self._stops = [stop for stop in stops if stop]
        self._first_characters = {stop[0] for stop in self._stops}
        self._include_stop = include_stop
        self._held = ""
        self._starts = [0] * len(self._stops)
        """Where in the held text each may yet begin. A start that has failed is never tried again."""
        self.matched: str | None = None
        self.rest = ""
        """What followed the match in the text that completed it."""

    def push(self, text: str, *, may_stop: bool = True) -> str:
        """The text that is safe to show. With `may_stop=False`, a stop string that ends here is ordinary text."""
        if self.matched is not None:
            return ""
        text = self._held + text
        if not self._held and self._first_characters.isdisjoint(text):
            return text
        if may_stop and (found := self._first_to_end(text)):
            end, start = found
            self.matched, self.rest, self._held = text[start:end], text[end:], ""
            return text[: end if self._include_stop else start]
        starts = [_start_of_partial_match(text, *each) for each in zip(self._stops, self._starts, strict=True)]
        safe = min(starts)
        self._held, self._starts = text[safe:], [start - safe for start in starts]
        return text[:safe]

    def flush(self) -> str:
        """The held text, once no more will come."""
        held, self._held, self._starts = self._held, "", [0] * len(self._stops)
        return held

    def _first_to_end(self, text: str) -> tuple[int, int] | None:
        """Choosing by end, not by start, gives the same match however the text was cut into pieces."""
        starts = ((text.find(stop, start), len(stop)) for stop, start in zip(self._stops, self._starts, strict=True))
        return min(((start + length, start) for start, length in starts if start >= 0), default=None)


def _start_of_partial_match(text: str, stop: str, earliest: int) -> int:
    start = text.find(stop[0], max(earliest, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
