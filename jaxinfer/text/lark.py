"""Assembles one grammar, in llguidance's dialect of Lark, from literals, schemas and other grammars."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxinfer.errors import RequestError
from jaxinfer.text.grammar import json_rule, quote

_ANY_TEXT = "/(?s:.*)/"
_MARKER = re.compile(r"(<[^<>\s]+>|\[[A-Z_/]+\])")


class LarkBuilder:
    """Each method gives an expression to use in later ones."""

    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        self._added_tokens = added_tokens
        self._lines: list[str] = []

    def build(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, expression: str) -> str:
        return self._define("rule", expression)

    def literal(self, text: str) -> str:
        """A marker that is a token of its own is named by id, as llguidance never lets text match a special token."""
        parts = filter(None, _MARKER.split(text))
        return " ".join(
            f"<[{self._added_tokens[part]}]>" if part in self._added_tokens and _MARKER.match(part) else quote(part)
            for part in parts
        )

    def json(self, schema: Mapping[str, Any], *, lenient: bool = False) -> str:
        return self.rule(json_rule(schema, lenient=lenient))

    def nested(self, lark: str) -> str:
        return self.rule(f"%lark {{\n{lark}\n}}")

    def text_until(
        self,
        end: str,
        *,
        without: Sequence[str] = (),
        min_chars: Any = None,
        max_chars: Any = None,
        pattern: Any = None,
    ) -> str:
        """Free text and then `end`. The bounds and the pattern are those of a JSON schema's string."""
        if not all(isinstance(bound, int | None) for bound in (min_chars, max_chars)):
            raise RequestError("minLength and maxLength must be whole numbers.")
        conditions = [f"/(?s:.{{{min_chars or 0},{'' if max_chars is None else max_chars}}})/"]
        conditions += [f"~({_ANY_TEXT} {quote(text)} {_ANY_TEXT})" for text in (end, *without)]
        if isinstance(pattern, str):
            conditions.append(_search_pattern(pattern))
        text = self._define("TEXT", " & ".join(conditions))
        if end in self._added_tokens:
            return f"{text} {self.literal(end)}"
        return self._define("rule", f"{text} {quote(end)}", attributes="[lazy]")

    def _define(self, prefix: str, expression: str, attributes: str = "") -> str:
        name = f"{prefix}_{len(self._lines)}"
        self._lines.append(f"{name}{attributes}: {expression}")
        return name


def _search_pattern(pattern: str) -> str:
    """A schema's pattern may match anywhere unless it is anchored; a grammar's must match the whole text."""
    import llguidance

    before = "" if pattern.startswith("^") else _ANY_TEXT
    after = "" if pattern.endswith("$") else _ANY_TEXT
    return f"({before} /{llguidance.regex_to_lark(pattern, 'dw')}/ {after})"
