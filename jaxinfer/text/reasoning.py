"""Separates a model's reasoning from its answer as a reply streams in."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from jaxinfer.errors import UsageError
from jaxinfer.text.incremental import StopStrings


class ReasoningSyntax(NamedTuple):
    opener: str
    closer: str


THINK = ReasoningSyntax("<think>", "</think>")
_SYNTAXES = {
    "think": THINK,
    "qwen3": THINK,
    "deepseek_r1": THINK,
    "mistral": ReasoningSyntax("[THINK]", "[/THINK]"),
    "command_r7b": ReasoningSyntax("<|START_THINKING|>", "<|END_THINKING|>"),
    "none": None,
}


def reasoning_syntax_named(name: str) -> ReasoningSyntax | None:
    try:
        return _SYNTAXES[name.lower().replace("-", "_")]
    except KeyError:
        raise UsageError(f"--reasoning-parser {name!r} is not one of {', '.join(_SYNTAXES)}.") from None


def detect_reasoning_syntax(template: str) -> ReasoningSyntax:
    """Many models think in `<think>` though their templates never mention it."""
    return next((syntax for syntax in _SYNTAXES.values() if syntax and syntax.closer in template), THINK)


@dataclass(frozen=True)
class Reasoning:
    text: str


class ReasoningParser:
    """Reasoning counts only at the start of a reply. The space around it is dropped."""

    def __init__(self, syntax: ReasoningSyntax, *, opened_by_prompt: bool) -> None:
        self._opener = syntax.opener
        self._closer = StopStrings([syntax.closer])
        self._state = self._thinking if opened_by_prompt else self._undecided
        self._held = ""
        self._has_reasoning = False

    def push(self, text: str) -> Iterator[Reasoning | str]:
        return self._state(text)

    def finish(self) -> Iterator[Reasoning | str]:
        if self._state == self._thinking:
            yield from self._reasoning(self._closer.flush())
        elif self._state == self._undecided and self._held:
            yield self._held

    def _undecided(self, text: str) -> Iterator[Reasoning | str]:
        self._held += text
        start = self._held.lstrip()
        if start.startswith(self._opener):
            self._held, self._state = "", self._thinking
            yield from self._thinking(start.removeprefix(self._opener))
        elif not self._opener.startswith(start):
            self._state = self._answering
            yield self._held

    def _thinking(self, text: str) -> Iterator[Reasoning | str]:
        yield from self._reasoning(self._closer.push(text))
        if self._closer.matched:
            self._state = self._before_answer
            yield from self._before_answer(self._closer.rest)

    def _before_answer(self, text: str) -> Iterator[Reasoning | str]:
        if text := text.lstrip():
            self._state = self._answering
            yield text

    def _answering(self, text: str) -> Iterator[Reasoning | str]:
        if text:
            yield text

    def _reasoning(self, text: str) -> Iterator[Reasoning]:
        if visible := text.rstrip():
            yield Reasoning(self._held + visible if self._has_reasoning else visible.lstrip())
            self._held, self._has_reasoning = "", True
        self._held += text[len(visible) :]
