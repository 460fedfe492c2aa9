"""A place in a text that is still arriving.

Readers are generators that yield when they need more text. None decides anything until the text that it needs has
come, so what they read does not depend on how the text was cut into pieces.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

_T = TypeVar("_T")
Reading = Generator[None, None, _T]
Emit = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class MismatchError(Exception):
    """The text is not what the reader expects."""


class Cursor:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._is_whole = False
        self._taken: list[str] = []
        self.position = 0
        self.ran_out = False
        """The text has ended inside something that a reader was looking for."""

    def feed(self, text: str, *, last: bool) -> None:
        self._text, self._at, self._is_whole = self._text[self._at :] + text, 0, last

    def take(self, count: int | None = None) -> str:
        """That many characters, or all that have come."""
        taken = self._text[self._at : None if count is None else self._at + count]
        if taken:
            self._taken.append(taken)
            self._at += len(taken)
            self.position += len(taken)
        return taken

    def rewind(self, position: int) -> None:
        """To a position that the cursor has had since it last forgot."""
        undone = []
        count = self.position - position
        while self.position > position:
            undone.append(self._taken.pop())
            self.position -= len(undone[-1])
        if count <= self._at:
            self._at -= count
        else:
            self._text, self._at = "".join(reversed(undone)) + self._text[self._at :], 0

    def forget(self) -> None:
        self._taken.clear()

    def peek(self, count: int = 1) -> Reading[str]:
        """Fewer characters come back only at the end of the text."""
        while len(self._text) - self._at < count and not self._is_whole:
            yield
        self.ran_out |= self._at == len(self._text)
        return self._text[self._at : self._at + count]

    def accept(self, literal: str) -> Reading[bool]:
        while not self._text.startswith(literal, self._at):
            if not literal.startswith(self._text[self._at : self._at + len(literal)]):
                return False
            if self._is_whole:
                self.ran_out = True
                return False
            yield
        self.take(len(literal))
        return True

    def run(self, characters: re.Pattern[str], most: int | None = None) -> Reading[str]:
        """The longest run that a pattern such as `[a-z]*` matches. One of more than `most` is a mismatch."""
        pieces, limit = [], None if most is None else self.position + most + 1
        while True:
            end = len(self._text) if limit is None else self._at + limit - self.position
            match = characters.match(self._text, self._at, end)
            pieces.append(self.take(match.end() - self._at if match else 0))
            if self.position == limit:
                raise MismatchError
            if self._at < len(self._text) or self._is_whole:
                self.ran_out |= self._at == len(self._text)
                return "".join(pieces)
            yield

    def space(self) -> Reading[str]:
        return self.run(_SPACE)

    def scan(self, markers: tuple[str, ...], emit: Emit) -> Reading[str | None]:
        """Passes text on up to the first marker, which is returned and not taken. Of two there, the longer wins.

        With no marker the result is None, and only what might have become one is left.
        """
        whole, begun, longest = _searches(markers)
        while True:
            found = whole.search(self._text, self._at)
            if found and (self._is_whole or found.start() + longest <= len(self._text)):
                break
            partial = begun.search(self._text, max(self._at, len(self._text) - longest))
            safe = partial.start() if partial else len(self._text)
            if found and found.start() < safe:
                break
            emit(self.take(safe - self._at))
            if self._is_whole:
                self.ran_out = True
                return None
            yield
        emit(self.take(found.start() - self._at))
        return found[0]


@lru_cache(maxsize=256)
def _searches(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], int]:
    """For any of the markers, and for the start of one at the end of the text."""
    starts = {marker[:length] for marker in markers for length in range(1, len(marker))}
    whole, begun = (
        "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)" for texts in (markers, starts)
    )
    return re.compile(whole), re.compile(rf"(?:{begun})\Z"), max(map(len, markers), default=0)
