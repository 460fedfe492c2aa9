"""Reads one call, by its form, and gives its name and the JSON of its arguments as they come."""

import re
from collections.abc import Callable

from jaxinfer.text.tools.cursor import Cursor, Emit, MismatchError, Reading
from jaxinfer.text.tools.literals import MAX_WORD_CHARS, LiteralReader, discard, in_string, whole_value
from jaxinfer.text.tools.pattern import HOLES, KEY, NAME, VALUE, atoms, fill
from jaxinfer.text.tools.schemas import Schema, as_schema, options_of, type_of
from jaxinfer.text.tools.syntax import Entry, LiteralArguments, Schemas, TaggedArguments, to_json

_ENDS_OF_A_NAME = frozenset(" \t\r\n<>()[]{}\"'")
_ENDS_OF_A_KEY = frozenset('\n<>"')
_ARGUMENTS_KEYS = ("arguments", "parameters")
_OTHER_KEYS = ("type", "id")
_MAY_BE_A_LITERAL = re.compile(r'\s*([\[{"\d-]|true|false|null|True|False|None|\Z)')
_MAY_BE_NULL = re.compile("null|None")
_KINDS_BY_START = {"{": {"object"}, "[": {"array"}, "t": {"boolean"}, "f": {"boolean"}, "n": {"null"}, '"': set()}


class CallReader:
    def __init__(self, cursor: Cursor, schemas: Schemas) -> None:
        self._cursor = cursor
        self._schemas = schemas
        self._json = LiteralReader(cursor)
        self._ends_of_a_name = _ENDS_OF_A_NAME.difference(*schemas)

    def call(self, entry: Entry, on_name: Callable[[str], None], emit: Emit, name: str = "") -> Reading[None]:
        """Reads to the end of the arguments, which leaves the markers that close the call."""
        form = entry.form
        holes = yield from self._expect(entry.lead)
        if form.parts.object_keys:
            yield from self._object(*form.parts.object_keys, on_name, emit, is_marked=bool(entry.lead.strip()))
            return
        on_name(name := holes.get(NAME, name))
        closer = "".join(atoms(fill(form.parts.trail, name=name))[:1])
        if isinstance(style := form.arguments, TaggedArguments):
            yield from self._tagged(style, self._schemas.get(name, {}), closer, emit)
        elif isinstance(style, LiteralArguments):
            yield from LiteralReader(self._cursor, style.raw_quote).members(emit, style.assign.strip(), closer)
        else:
            yield from self._expect("{")
            yield from self._json.members(emit, ":", "}")

    def skip(self, pattern: str) -> Reading[dict[str, str] | None]:
        """What fills the pattern's holes, if it is next. Otherwise nothing is read."""
        start = self._cursor.position
        try:
            return (yield from self._expect(pattern))
        except MismatchError:
            self._cursor.rewind(start)
            return None

    def _expect(self, pattern: str) -> Reading[dict[str, str]]:
        cursor, holes, expected = self._cursor, {}, atoms(pattern)
        for index, atom in enumerate(expected):
            yield from cursor.space()
            if atom in HOLES:
                ends = {NAME: self._ends_of_a_name, KEY: _ENDS_OF_A_KEY}.get(atom, _ENDS_OF_A_NAME)
                ends |= {following[0] for following in expected[index + 1 : index + 2]}
                characters = re.compile(f"[^{re.escape(''.join(sorted(ends)))}]*")
                holes[atom] = (yield from cursor.run(characters, MAX_WORD_CHARS)).strip()
            elif not (yield from cursor.accept(atom)):
                raise MismatchError
        return holes

    def _object(
        self, name_key: str, arguments_key: str, on_name: Callable[[str], None], emit: Emit, *, is_marked: bool
    ) -> Reading[None]:
        yield from self.skip("[")
        yield from self._expect("{")
        has_name = has_arguments = False
        is_first = True
        while (yield from self._json.has_more("}", is_first=is_first)):
            is_first = False
            key = yield from self._json.key(":")
            if key == name_key and not has_name:
                on_name((yield from self._json.string()) or "")
                has_name = True
            elif key in (arguments_key, *_ARGUMENTS_KEYS) and not has_arguments:
                has_arguments = yield from self._arguments_member(emit)
            elif is_marked or has_name or key in _OTHER_KEYS or key.endswith("_id"):
                yield from self._json.value(discard)
            else:
                raise MismatchError  # an answer in JSON, which need not be held back any longer
        if not has_name:
            raise MismatchError
        if not has_arguments:
            emit("{}")

    def _arguments_member(self, emit: Emit) -> Reading[bool]:
        """An object, a string that holds one, or null, for which the result is False."""
        if (yield from self._cursor.accept("{")):
            yield from self._json.members(emit, ":", "}")
        elif (yield from self._cursor.accept("null")):
            return False
        elif (written := whole_value((yield from self._json.string()) or "")) and written.startswith("{"):
            emit(written)
        else:
            raise MismatchError
        return True

    def _tagged(self, style: TaggedArguments, schema: Schema, closer: str, emit: Emit) -> Reading[None]:
        emit("{")
        separator = ""
        while not closer or (yield from self.skip(closer)) is None:
            yield from self.skip(style.separator)
            for pattern in filter(None, (style.text, style.other)):
                before, _, after = pattern.partition(VALUE)
                if holes := (yield from self.skip(before)):
                    break
            else:
                raise MismatchError
            key = holes[KEY]
            emit(f"{separator}{to_json(key)}: ")
            separator = ", "
            yield from self._cursor.accept(before[len(before.rstrip()) :])
            options = options_of(as_schema(as_schema(schema.get("properties")).get(key)), schema)
            kinds = set(map(type_of, options))
            if style.other:
                kinds = {"string"} if pattern == style.text else kinds - {"string"}
            followers = (
                closer,
                *(style.separator + each.partition(KEY)[0] for each in (style.text, style.other or style.text)),
            )
            yield from self._tagged_value(kinds, fill(after, key=key), followers, emit)
        emit("}")

    def _tagged_value(self, kinds: set[str], end: str, followers: tuple[str, ...], emit: Emit) -> Reading[None]:
        """A value streams if its type is clear from its schema and its start. Otherwise it waits for its end."""
        start = yield from self._cursor.peek(len("false"))
        is_text = kinds - {"null"} == {"string"}
        if kinds <= {"array", "object", "null"} and kinds and start.startswith(("[", "{")):
            yield from self._json.value(emit)
            yield from self._expect(end)
        elif not ("null" in kinds and _MAY_BE_NULL.match(start) if is_text else _MAY_BE_A_LITERAL.match(start)):
            emit('"')
            yield from self._bare_text(end, followers, in_string(emit))
            emit('"')
        else:
            pieces: list[str] = []
            yield from self._bare_text(end, followers, pieces.append)
            text = "".join(pieces)
            literal = whole_value(text)
            is_allowed = "string" not in kinds or kinds & _KINDS_BY_START.get(
                (literal or "")[:1], {"integer", "number"}
            )
            emit(literal if literal and is_allowed else to_json(text))

    def _bare_text(self, end: str, followers: tuple[str, ...], emit: Emit) -> Reading[None]:
        """Nothing is escaped in it, so its end tag counts only before another argument or the end of the call."""
        cursor = self._cursor
        if not (tag := "".join(atoms(end)[:1])):
            raise MismatchError
        while marker := (yield from cursor.scan((end[: end.index(tag)] + tag, tag), emit)):
            start = cursor.position
            if (yield from self.skip(end)) is not None:
                after = cursor.position
                for follower in followers:
                    if (yield from self.skip(follower)) is not None:
                        cursor.rewind(after)
                        return
                if cursor.ran_out:
                    break
            cursor.rewind(start)
            emit(cursor.take(len(marker)))
        raise MismatchError
