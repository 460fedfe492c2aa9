"""A description of how a model writes tool calls. The parser, the grammar and the writer all follow it."""

import contextlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from jaxinfer.text.tools.pattern import ARGUMENTS, NAME, atoms, fill, first_marker, is_marker

Schemas = Mapping[str, Mapping[str, Any]]
"""The JSON schema of each tool's arguments, by the tool's name."""

BARE_KEY = re.compile(r"""[^\s,:=()\[\]{}<'"]*""")
_TAG_THAT_HOLDS_THE_NAME = re.compile(r"<[^<>]+\Z")


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    streamed_json: str | None = field(default=None, compare=False, repr=False)
    """The arguments as they were sent, which differs from `arguments` only if the model repeated a key."""

    @property
    def arguments_json(self) -> str:
        return self.streamed_json or to_json(self.arguments)


@dataclass(frozen=True)
class ToolCallStart:
    """A call begins. If no `ToolCall` closes it before the next piece of another kind, it was cut off or broken."""

    name: str


@dataclass(frozen=True)
class ToolCallArguments:
    """The pieces of one call add up to its `arguments_json`."""

    text: str


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class JsonArguments:
    """One JSON object."""

    def write(self, arguments: Mapping[str, Any]) -> str:
        return to_json(arguments)


@dataclass(frozen=True)
class TaggedArguments:
    """Each value stands bare between tags, so only the tool's schema may say whether `42` is a number."""

    text: str
    """The pattern of an argument, with `$key` and `$value`."""
    other: str | None = None
    """The pattern of one that is not a string, if the syntax tells them apart."""
    separator: str = ""

    def write(self, arguments: Mapping[str, Any]) -> str:
        return self.separator.join(
            fill(self.text, key=key, value=value)
            if isinstance(value, str)
            else fill(self.other or self.text, key=key, value=to_json(value))
            for key, value in arguments.items()
        )


@dataclass(frozen=True)
class LiteralArguments:
    """Bare keys with literal values, as in `city="Oslo", days=2`."""

    assign: str = "="
    separator: str = ", "
    raw_quote: str | None = None
    """A marker that stands for quotes and needs no escapes. Nested objects then have bare keys too."""
    sorts_keys: bool = False

    def write(self, arguments: Mapping[str, Any]) -> str:
        keys = sorted(arguments, key=str.lower) if self.sorts_keys else arguments
        return self.separator.join(self.write_key(key) + self.write_value(arguments[key]) for key in keys)

    def write_key(self, key: str) -> str:
        return (key if key and BARE_KEY.fullmatch(key) else self.write_value(key)) + self.assign

    def write_value(self, value: Any) -> str:
        if self.raw_quote and isinstance(value, str):
            return self.raw_quote + value + self.raw_quote
        if self.raw_quote and isinstance(value, Mapping):
            return "{" + self.write(value) + "}"
        if self.raw_quote and isinstance(value, list):
            return "[" + self.separator.join(map(self.write_value, value)) + "]"
        return to_json(value)


class CallParts(NamedTuple):
    lead: str
    """Up to the arguments or, if the call is a JSON object, up to that."""
    trail: str
    object_keys: tuple[str, str] | None = None
    """If the call is a JSON object, the keys of its name and arguments. They are read in any order."""


@dataclass(frozen=True)
class CallForm:
    """A turn's calls are `start`, then `call` for each with `separator` between, then `end`."""

    call: str
    """A pattern with `$name` and `$arguments`, and perhaps `$id` or `$index`."""
    arguments: JsonArguments | TaggedArguments | LiteralArguments = field(default_factory=JsonArguments)
    start: str = ""
    separator: str = ""
    end: str = ""
    is_single: bool = False
    """The template writes one call in a turn, so the grammar allows no more."""

    @cached_property
    def parts(self) -> CallParts:
        as_json = fill(self.call, arguments=to_json(ARGUMENTS), index="0")
        for brace in re.finditer("{", as_json):
            with contextlib.suppress(ValueError):
                members, end = json.JSONDecoder().raw_decode(as_json, brace.start())
                keys = {value: key for key, value in members.items() if value in (NAME, ARGUMENTS)}
                if len(keys) == 2:
                    return CallParts(as_json[: brace.start()], as_json[end:], (keys[NAME], keys[ARGUMENTS]))
        lead, _, trail = self.call.partition(ARGUMENTS)
        return CallParts(lead, trail)

    @cached_property
    def entries(self) -> tuple["Entry", ...]:
        """The ways in which a first call may begin: in full, and without the outer markers, which models drop."""
        full = (self.start + self.call).lstrip()
        before_name = self.call.partition(NAME)[0]
        patterns = [full]
        if is_marker(first_marker(self.call)):
            patterns.append(self.call.lstrip())
        if tag := _TAG_THAT_HOLDS_THE_NAME.search(before_name):
            patterns.append(self.call[tag.start() :])
        if full.startswith(NAME) and self.separator.strip():
            patterns.append(self.separator.lstrip() + self.call)
        return tuple(Entry(self, pattern) for pattern in dict.fromkeys(patterns))

    def write(self, *calls: ToolCall) -> str:
        written = (
            fill(
                self.call,
                name=call.name,
                arguments=self.arguments.write(call.arguments),
                id=f"call{index:05}",
                index=str(index),
            )
            for index, call in enumerate(calls)
        )
        return (self.start + self.separator.join(written) + self.end).strip()


@dataclass(frozen=True)
class Entry:
    """One way into a form."""

    form: CallForm
    pattern: str
    """All of a first call."""

    @cached_property
    def lead(self) -> str:
        """What the pattern has before the arguments, or before the call's object and any list around that."""
        lead = CallForm(self.pattern).parts.lead
        return lead.rstrip().removesuffix("[") if self.form.parts.object_keys else lead

    @cached_property
    def opener(self) -> str:
        """What to look for in a reply. It is empty for a call with no marker, which counts only at the start."""
        opener = first_marker(CallForm(self.pattern).parts.lead)
        return "" if opener and atoms(opener)[0] in "[{" else opener


@dataclass(frozen=True)
class ToolSyntax:
    forms: tuple[CallForm, ...]
    """All are read, and the first is written."""
    wrappers: tuple[str, ...] = ()
    """Markers around ordinary text, which the client should not see."""
    template_marks: tuple[str, ...] = ()
    """A template that writes no call itself uses this syntax if it contains all of these."""
    no_tool_names: tuple[str, ...] = ()
    """What the model calls to say that it needs no tool. Alone that is text, and beside real calls it is dropped."""

    @cached_property
    def entries(self) -> tuple[Entry, ...]:
        return tuple(entry for form in self.forms for entry in form.entries)

    @cached_property
    def markup(self) -> str:
        """All the fixed text of a call, in which to look for a token."""
        texts = (text for form in self.forms for text in (form.start, form.call, form.separator, form.end))
        styles = (text for form in self.forms for text in vars(form.arguments).values() if isinstance(text, str))
        return "\0".join([*texts, *styles])

    def write(self, *calls: ToolCall) -> str:
        """For templates that cannot write a call themselves."""
        return self.forms[0].write(*calls)
