"""Separates tool calls from text as a reply streams in. The result does not depend on how the reply is cut."""

import json
from collections.abc import Iterator

from jaxinfer.text.incremental import StopStrings
from jaxinfer.text.tools.syntax import Schemas, ToolCall, ToolSyntax


class ToolCallParser:
    """A block is held until it is whole, because one that does not parse must come back as text."""

    def __init__(self, syntax: ToolSyntax, schemas: Schemas, *, parallel: bool = True) -> None:
        """With no `schemas` there are no calls, and only the syntax's wrappers are removed."""
        self._syntax = syntax
        self._schemas = schemas
        self._parallel = parallel
        self._markers = [*syntax.wrappers, *(filter(None, [syntax.opener, syntax.body_start]) if schemas else [])]
        self._scanner = StopStrings(self._markers)
        self._opener = ""
        self._body: list[str] | None = None
        self._unquoted: list[str] = []  # the part of the body whose quotes have not been counted
        self._quotes = 0
        self._space: list[str] = []  # held, since space beside a call is not content
        self._has_text = False
        self._has_calls = False

    def push(self, text: str) -> Iterator[str | ToolCall]:
        while text:
            passed = self._scanner.push(text)
            marker, text = self._scanner.matched, self._scanner.rest
            if self._body is None and self._begins_bare_body(passed):
                yield from self._text(passed[: len(passed) - len(passed.lstrip())])
                text = passed.lstrip() + (marker or self._scanner.flush()) + text
                self._open("")
            elif self._body is None:
                yield from self._text(passed)
                if marker == self._syntax.opener:
                    self._open(marker)
                elif marker and marker == self._syntax.body_start:
                    self._open("")
                    text = marker + text
                elif marker:
                    self._scanner = StopStrings(self._markers)
            else:
                self._unquoted.append(passed)
                if marker:
                    yield from self._reach_closer(marker)

    def finish(self) -> Iterator[str | ToolCall]:
        held = self._scanner.flush()
        if self._body is None:
            yield from self._text(held)
        else:
            yield from self._close("".join(self._body + self._unquoted), held)
        if not self._has_calls and (space := "".join(self._space)):
            yield space

    def _begins_bare_body(self, text: str) -> bool:
        start = self._syntax.bare_start
        return bool(self._schemas and start and not self._has_text and text.lstrip().startswith(start))

    def _open(self, opener: str) -> None:
        self._opener, self._body, self._unquoted, self._quotes = opener, [], [], 0
        self._scanner = StopStrings([self._syntax.closer or ""])

    def _reach_closer(self, closer: str) -> Iterator[str | ToolCall]:
        assert self._body is not None
        self._body.append("".join(self._unquoted))
        self._quotes += self._syntax.count_quotes(self._body[-1])
        if self._quotes % 2:
            self._unquoted, self._scanner = [closer], StopStrings([closer])
        else:
            yield from self._close("".join(self._body), closer)

    def _close(self, body: str, closer: str) -> Iterator[str | ToolCall]:
        self._body, self._scanner = None, StopStrings(self._markers)
        try:
            calls = self._syntax.parse(body, self._schemas)
            json.dumps([call.arguments for call in calls], allow_nan=False)
        except (ValueError, RecursionError):
            calls = []
        if not calls:
            yield from self._text(self._opener + body + closer)
        for call in calls:
            if self._parallel or not self._has_calls:
                self._has_calls = True
                yield call

    def _text(self, text: str) -> Iterator[str]:
        visible = text.rstrip() if self._schemas else text
        if visible:
            shown = "".join(self._space) + visible
            yield shown.lstrip() if self._has_calls and not self._has_text else shown
            self._space, self._has_text = [], True
        self._space.append(text[len(visible) :])
