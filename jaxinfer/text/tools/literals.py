"""Reads a value in JSON's notation, Python's or one with markers for quotes, and writes it as JSON as it goes."""

import json
import math
import re
from collections.abc import Iterator

from jaxinfer.text.tools.cursor import Cursor, Emit, MismatchError, Reading
from jaxinfer.text.tools.syntax import BARE_KEY, to_json

MAX_WORD_CHARS = 512
_MAX_DEPTH = 64
_WORD = re.compile(r"[\w.+-]*")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_ESCAPES = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", **{each: each for each in "\"'/\\"}}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_LOW_SURROGATE = re.compile(r"\\u[dD][c-fC-F][0-9a-fA-F]{2}")


def in_string(emit: Emit) -> Emit:
    """Takes the text of a string, and passes it on as it stands between JSON's quotes."""
    return lambda text: emit(to_json(text)[1:-1])


def discard(text: str) -> None:
    pass


class LiteralReader:
    """It allows what models get slightly wrong: real newlines in strings, unknown escapes and a last comma."""

    def __init__(self, cursor: Cursor, raw_quote: str | None = None) -> None:
        self._cursor = cursor
        self._raw_quote = raw_quote
        self._quotes = ('"', "'", *filter(None, [raw_quote]))

    def value(self, emit: Emit, depth: int = 0) -> Reading[None]:
        cursor = self._cursor
        yield from cursor.space()
        if depth > _MAX_DEPTH:
            raise MismatchError
        if (yield from cursor.accept("{")):
            yield from self.members(emit, ":", "}", depth)
        elif (yield from cursor.accept("[")):
            emit("[")
            for separator in _separators():
                if not (yield from self.has_more("]", is_first=not separator)):
                    break
                emit(separator)
                yield from self.value(emit, depth + 1)
            emit("]")
        elif quote := (yield from self._open_quote()):
            emit('"')
            yield from self._string(quote, in_string(emit))
            emit('"')
        else:
            emit(_word_as_json((yield from cursor.run(_WORD, MAX_WORD_CHARS))))

    def members(self, emit: Emit, assign: str, closer: str, depth: int = 0) -> Reading[None]:
        """An object whose opening bracket has been read."""
        emit("{")
        for separator in _separators():
            if not (yield from self.has_more(closer, is_first=not separator)):
                break
            emit(f"{separator}{to_json((yield from self.key(assign)))}: ")
            yield from self.value(emit, depth + 1)
        emit("}")

    def has_more(self, closer: str, *, is_first: bool) -> Reading[bool]:
        """Reads the comma before an item, or else the closer."""
        yield from self._cursor.space()
        is_separated = is_first or (yield from self._cursor.accept(","))
        yield from self._cursor.space()
        if (yield from self._cursor.accept(closer)):
            return False
        if not is_separated:
            raise MismatchError
        return True

    def key(self, assign: str) -> Reading[str]:
        key = yield from self.string()
        if key is None and not (key := (yield from self._cursor.run(BARE_KEY, MAX_WORD_CHARS))):
            raise MismatchError
        yield from self._cursor.space()
        if not (yield from self._cursor.accept(assign)):
            raise MismatchError
        yield from self._cursor.space()
        return key

    def string(self) -> Reading[str | None]:
        """A whole string, or None if something else is next."""
        if not (quote := (yield from self._open_quote())):
            return None
        pieces: list[str] = []
        yield from self._string(quote, pieces.append)
        return "".join(pieces)

    def _open_quote(self) -> Reading[str | None]:
        for quote in self._quotes:
            if (yield from self._cursor.accept(quote)):
                return quote
        return None

    def _string(self, quote: str, emit: Emit) -> Reading[None]:
        cursor = self._cursor
        markers = (quote,) if quote == self._raw_quote else (quote, "\\")
        while marker := (yield from cursor.scan(markers, emit)):
            cursor.take(len(marker))
            if marker == "\\":
                emit((yield from self._escape()))
            elif quote != "'":
                return
            else:
                # Templates do not escape apostrophes, so one ends a string only where a value may end.
                space = yield from cursor.space()
                if (yield from cursor.peek()) in ",:)]}":
                    return
                emit(quote + space)
        raise MismatchError

    def _escape(self) -> Reading[str]:
        cursor = self._cursor
        if not (letter := (yield from cursor.peek())):
            raise MismatchError
        if letter in _ESCAPES:
            return _ESCAPES[cursor.take(1)]
        count = _HEX_DIGITS.get(letter, 0)
        digits = (yield from cursor.peek(1 + count))[1:]
        if not count or not re.fullmatch(f"[0-9a-fA-F]{{{count}}}", digits) or int(digits, 16) > 0x10FFFF:
            return "\\"  # as in Python, a backslash that escapes nothing stays
        cursor.take(1 + count)
        text = chr(int(digits, 16))
        if "\ud800" <= text < "\udc00" and _LOW_SURROGATE.fullmatch((yield from cursor.peek(6))):
            text += chr(int(cursor.take(6)[2:], 16))
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def whole_value(text: str) -> str | None:
    """The JSON for a text that is one literal, or else None."""
    cursor, pieces = Cursor(), list[str]()
    cursor.feed(text, last=True)
    try:
        next(LiteralReader(cursor).value(pieces.append), None)
    except MismatchError:
        return None
    return None if cursor.take().strip() else "".join(pieces)


def _separators() -> Iterator[str]:
    yield ""
    while True:
        yield ", "


def _word_as_json(word: str) -> str:
    try:
        value = json.loads(_PYTHON_WORDS.get(word, word))
    except ValueError:
        raise MismatchError from None
    if isinstance(value, float) and not math.isfinite(value):
        raise MismatchError
    return to_json(value)
