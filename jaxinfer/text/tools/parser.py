"""Separates tool calls from text as a reply streams in, in linear time and however the reply is cut."""

import json
from collections.abc import Iterable, Sequence
from itertools import groupby

from jaxinfer.text.conversation import ToolChoice
from jaxinfer.text.reasoning import Reasoning
from jaxinfer.text.tools.call_reader import CallReader
from jaxinfer.text.tools.cursor import Cursor, MismatchError, Reading
from jaxinfer.text.tools.pattern import atoms, is_marker
from jaxinfer.text.tools.syntax import (
    CallForm,
    Entry,
    JsonArguments,
    Schemas,
    ToolCall,
    ToolCallArguments,
    ToolCallStart,
    ToolSyntax,
)

Piece = str | Reasoning | ToolCallStart | ToolCallArguments | ToolCall

HELD_ARGUMENT_CHARS = 64
"""A call is announced once it is whole or has this much, so that a short broken one is never announced."""


class _Attempt:
    """What has been read of something that may be a call."""

    def __init__(self, pieces: list[Piece], names: Iterable[str] | None, no_tool_names: set[str]) -> None:
        self._pieces = pieces
        self._names = names
        self._no_tool_names = no_tool_names
        self._arguments: list[str] = []
        self._length = 0
        self.name = ""
        self.is_announced = False

    def set_name(self, name: str) -> None:
        if name in self._no_tool_names:
            self._pieces = []
        elif not name or (self._names is not None and name not in self._names):
            raise MismatchError
        self.name = name
        self.add("")

    def add(self, text: str) -> None:
        self._arguments.append(text)
        self._length += len(text)
        if self.is_announced and text:
            self._pieces.append(ToolCallArguments(text))
        elif self.name and self._length >= HELD_ARGUMENT_CHARS:
            self._announce()

    def close(self) -> None:
        self._announce()
        text = "".join(self._arguments)
        self._pieces.append(ToolCall(self.name, json.loads(text), text))

    def _announce(self) -> None:
        if not self.is_announced:
            self.is_announced = True
            self._pieces += [ToolCallStart(self.name), ToolCallArguments("".join(self._arguments))]


class ToolCallParser:
    """What does not parse comes back as the same text, unless it is a call that was cut off."""

    def __init__(self, syntax: ToolSyntax, schemas: Schemas, choice: ToolChoice, *, answer_start: str = "") -> None:
        """With no `schemas` there are no calls, and only the wrappers and `answer_start` are removed."""
        self._syntax = syntax
        self._schemas = schemas
        self._choice = choice
        self._answer_start = answer_start
        self._no_tool_names = set(syntax.no_tool_names).difference(schemas)
        self._entries: dict[str, list[Entry]] = {}
        for entry in syntax.entries if schemas else ():
            self._entries.setdefault(entry.opener, []).append(entry)
        self._openers = tuple(filter(None, self._entries))
        self._cursor = Cursor()
        self._reader = CallReader(self._cursor, schemas)
        self._pieces: list[Piece] = []
        self._call_pieces = self._pieces
        self._space: list[str] = []  # held, since space beside a call is not content
        self._has_text = self._has_calls = self._is_cut = False
        self._broken_length = 0  # of what failed to be a call, from the cursor on
        self._broken_was_announced = False
        self._reading = self._read()

    def push(self, text: str, *, last: bool = False, cut: bool = False) -> list[Piece]:
        self._is_cut = cut
        self._cursor.feed(text, last=last)
        next(self._reading, None)
        if last and not self._has_calls:
            self._pieces += filter(None, self._space)
            self._space = []
        pieces = _joined(self._pieces)
        self._pieces.clear()
        return pieces

    def _read(self) -> Reading[None]:
        cursor = self._cursor
        if self._answer_start or "" in self._entries:
            self._text((yield from cursor.space()))
            if not (self._answer_start and (yield from cursor.accept(self._answer_start))):
                yield from self._calls_or_text(self._entries.get("", ()))
        while marker := (yield from cursor.scan(self._openers + self._syntax.wrappers, self._text)):
            cursor.forget()
            if marker not in self._syntax.wrappers:
                if not (yield from self._calls_or_text(self._entries[marker])):
                    self._text(cursor.take(len(marker)))
            elif not (yield from self._calls_or_text(self._entries.get(marker, ()), is_wrapper=True)):
                cursor.take(len(marker))
                yield from self._calls_or_text(self._entries.get("", ()))  # a new message may begin here
        if not self._ends_in_markup():
            self._text(cursor.take())

    def _calls_or_text(self, entries: Sequence[Entry], *, is_wrapper: bool = False) -> Reading[bool]:
        """Whether anything was read."""
        start = self._cursor.position
        if not (yield from self._calls(entries)) and is_wrapper and not self._broken_was_announced:
            return False
        if self._broken_length and self._ends_in_markup(is_announced=self._broken_was_announced):
            self._cursor.take()
        self._text(self._cursor.take(self._broken_length))
        return self._cursor.position > start

    def _ends_in_markup(self, *, is_announced: bool = False) -> bool:
        """Whether the rest is to be dropped. A reply that has shown no sign of a call keeps it as text."""
        is_among_calls = is_announced or self._has_calls
        return self._cursor.ran_out and (self._choice.required or (self._is_cut and is_among_calls))

    def _calls(self, entries: Sequence[Entry]) -> Reading[bool]:
        """Reads calls for as long as they follow each other, and says whether there was one."""
        start = self._cursor.position
        first = entry = yield from self._call(entries)
        while first and entry and (yield from self._closing(entry.form)):
            entry = yield from self._call((Entry(entry.form, entry.form.call), *entry.form.entries), first)
        if first and not self._has_calls:  # They only said that no tool is needed.
            self._broken_length += self._cursor.position - start
            self._cursor.rewind(start)
            return False
        return first is not None

    def _call(self, entries: Sequence[Entry], first: Entry | None = None, name: str = "") -> Reading[Entry | None]:
        """The entry by which a call was read. If there is none, the cursor stays. A `name` has been read already."""
        cursor = self._cursor
        start = cursor.position
        self._broken_length, self._broken_was_announced = 0, False
        for entry in entries:
            is_marked = name or is_marker((first or entry).opener)
            # Where no marker says so, only the name tells a call from an answer.
            names = self._choice.names or (None if is_marked else self._schemas)
            pieces = self._call_pieces if self._choice.parallel or not self._has_calls else []
            attempt = _Attempt(pieces, names, self._no_tool_names)
            try:
                yield from self._reader.call(entry, attempt.set_name, attempt.add, name)
            except MismatchError:
                self._broken_length = max(self._broken_length, cursor.position - start)
                self._broken_was_announced = attempt.is_announced
                cursor.rewind(start)
                if attempt.is_announced:
                    break
            else:
                attempt.close()
                self._has_calls |= attempt.name not in self._no_tool_names
                self._broken_length = 0
                return entry
        return None

    def _closing(self, form: CallForm) -> Reading[bool]:
        """Reads what follows a call's arguments, of which models may leave out any part. True if a call may follow."""
        # The reader of any other arguments has taken the first atom to find their end.
        trail = atoms(form.parts.trail)[0 if isinstance(form.arguments, JsonArguments) else 1 :]
        is_closed = (yield from self._reader.skip(" ".join(trail))) is not None
        if is_closed and form.parts.trail.rstrip().endswith(">") and not (form.end + form.separator).strip():
            return False
        glue = dict.fromkeys([*trail, *atoms(form.separator + form.end), *(",;]" if form.parts.object_keys else "")])
        while not form.end.strip() or (yield from self._reader.skip(form.end)) is None:
            for atom in glue:
                if not atom.startswith("$") and (yield from self._reader.skip(atom)) is not None:
                    break
            else:
                self._between_calls((yield from self._cursor.space()))
                return True
        return False

    def _between_calls(self, space: str) -> None:
        if self._ends_in_markup():
            self._cursor.take()
        self._text(space)

    def _text(self, text: str) -> None:
        visible = text.rstrip() if self._schemas else text
        if visible:
            shown = "".join(self._space) + visible
            self._pieces.append(shown.lstrip() if self._has_calls and not self._has_text else shown)
            self._space, self._has_text = [], True
        self._space.append(text[len(visible) :])


class ThoughtParser(ToolCallParser):
    """For reasoning. Calls count only if they end a thought that the model never closed; others are mentions.

    A thought that is closed or cut off is ended with `cut`.
    """

    def _read(self) -> Reading[None]:
        cursor = self._cursor
        while marker := (yield from cursor.scan(self._openers, self._text)):
            cursor.forget()
            start, self._call_pieces = cursor.position, []
            while marker and (yield from self._calls(self._entries[marker])) and not self._broken_length:
                yield from cursor.space()
                if not (yield from cursor.peek()) and not self._is_cut:
                    self._pieces += self._call_pieces
                    return
                marker = yield from self._opener_here()
            length = max(cursor.position - start + self._broken_length, 1)
            cursor.rewind(start)
            self._has_calls = False
            self._text(cursor.take(length))
        self._text(cursor.take())

    def _opener_here(self) -> Reading[str | None]:
        start = self._cursor.position
        for opener in self._openers:
            if (yield from self._cursor.accept(opener)):
                self._cursor.rewind(start)
                return opener
        return None

    def _between_calls(self, space: str) -> None:
        pass


def _joined(pieces: list[Piece]) -> list[Piece]:
    joined: list[Piece] = []
    for kind, run in groupby(pieces, type):
        if kind in (str, Reasoning, ToolCallArguments):
            joined.append(kind("".join(getattr(piece, "text", piece) for piece in run)))
        else:
            joined += run
    return joined
