"""Assembles one grammar, in llguidance's dialect of Lark, from literals, schemas and other grammars."""

import re
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from itertools import groupby
from typing import Any

from jaxinfer.errors import RequestError
from jaxinfer.text.grammar import MAX_GRAMMAR_CHARS, json_rule, quote

_ANY_TEXT = "/(?s:.*)/"
_MARKER = re.compile(r"(<[^<>\s]+>|\[[A-Z_/]+\])")


class LarkBuilder:
    """Each method gives an expression to use in later ones. An expression that is asked for twice is defined once."""

    def __init__(self, added_tokens: Mapping[str, int], special_token_ids: Container[object] = ()) -> None:
        self._tokens = {
            text: id_ for text, id_ in added_tokens.items() if _MARKER.fullmatch(text) or id_ in special_token_ids
        }
        others = sorted((text for text in self._tokens if not _MARKER.fullmatch(text)), key=len, reverse=True)
        self._others = re.compile("(" + ("|".join(map(re.escape, others)) or "(?!)") + ")")
        self._lines: list[str] = []
        self._chars = 0
        self._names: dict[Hashable, str] = {}

    def build(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, expression: str) -> str:
        return self._define("rule", expression)

    def recursive_rule(self, key: Hashable, expression: Callable[[], str]) -> str:
        """A rule whose expression may ask for the same key again."""
        if key not in self._names:
            name = self._names[key] = f"rule_{len(self._names)}"
            self._add_line(f"{name}: {expression()}")
        return self._names[key]

    def literal(self, text: str) -> str:
        """A marker that is a token of its own is named by id, as llguidance never lets text match a special token."""
        return " ".join(
            f"<[{self._tokens[part]}]>" if part in self._tokens else quote(part) for part in self._split(text)
        )

    def json(self, schema: Mapping[str, Any], *, lenient: bool = False) -> str:
        return self.rule(json_rule(schema, lenient=lenient))

    def nested(self, lark: str) -> str:
        return self.rule(f"%lark {{\n{lark}\n}}")

    def text(
        self,
        *,
        without: Sequence[str] = (),
        not_starting: Sequence[str] = (),
        min_chars: Any = None,
        max_chars: Any = None,
        pattern: Any = None,
    ) -> str:
        """Free text. `not_starting` has regexes; the bounds and the pattern are those of a JSON schema's string."""
        if not all(isinstance(bound, int | None) for bound in (min_chars, max_chars)):
            raise RequestError("minLength and maxLength must be whole numbers.")
        conditions = [f"/(?s:.{{{min_chars or 0},{'' if max_chars is None else max_chars}}})/"]
        conditions += [f"~({_ANY_TEXT} {quote(text)} {_ANY_TEXT})" for text in dict.fromkeys(without)]
        if not_starting:
            conditions.append(f"~(/{'|'.join(not_starting)}/ {_ANY_TEXT})")
        if isinstance(pattern, str):
            conditions.append(_search_pattern(pattern))
        return self._define("TEXT", " & ".join(conditions))

    def followed_by(self, text: str, end: str) -> str:
        """`text` came from the method of that name, and cannot hold `end`."""
        first, *rest = self._split(end)
        if first in self._tokens:
            return f"{text} {self.literal(end)}"
        if rest:  # the token that follows ends the text
            return f"{self._define('TEXT', f'{text} {quote(first)}')} {self.literal(''.join(rest))}"
        return self._define("rule", f"{text} {quote(end)}", attributes="[lazy]")

    def text_until(self, end: str, *, without: Sequence[str] = (), **limits: Any) -> str:
        return self.followed_by(self.text(without=(end, *without), **limits), end)

    def _split(self, text: str) -> list[str]:
        """Into tokens, and the longest stretches between them."""
        parts = (
            part
            for each in filter(None, self._others.split(text))
            for part in ([each] if each in self._tokens else _MARKER.split(each))
        )
        runs = groupby(filter(None, parts), self._tokens.__contains__)
        return [part for is_token, run in runs for part in (run if is_token else ["".join(run)])]

    def _define(self, prefix: str, expression: str, attributes: str = "") -> str:
        key = (prefix, expression, attributes)
        if key not in self._names:
            self._names[key] = f"{prefix}_{len(self._names)}"
            self._add_line(f"{self._names[key]}{attributes}: {expression}")
        return self._names[key]

    def _add_line(self, line: str) -> None:
        """The size is checked as it grows, since a small schema may have a definition written out many times."""
        self._chars += len(line)
        if self._chars > MAX_GRAMMAR_CHARS:
            raise RequestError(
                f"The request's schemas make a grammar that is over the limit of {MAX_GRAMMAR_CHARS} characters. "
                "Shorten them, or name fewer tools in tool_choice."
            )
        self._lines.append(line)


def _search_pattern(pattern: str) -> str:
    """A schema's pattern may match anywhere unless it is anchored; a grammar's must match the whole text."""
    import llguidance

    before = "" if pattern.startswith("^") else _ANY_TEXT
    after = "" if pattern.endswith("$") else _ANY_TEXT
    return f"({before} /{llguidance.regex_to_lark(pattern, 'dw')}/ {after})"
