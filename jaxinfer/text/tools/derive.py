"""Describes a syntax from how a template wrote known calls, and checks that a description reads such calls back."""

import re
from typing import Any

from jaxinfer.text.conversation import ToolChoice
from jaxinfer.text.tools.parser import ToolCallParser
from jaxinfer.text.tools.pattern import ARGUMENTS, ID, INDEX, KEY, NAME, VALUE, common_end, common_start
from jaxinfer.text.tools.syntax import (
    CallForm,
    JsonArguments,
    LiteralArguments,
    TaggedArguments,
    ToolCall,
    ToolSyntax,
)

FIRST_NAME, SECOND_NAME = _NAMES = ("probe_first", "probe_second")
CALL_IDS = ("probeIdAa", "probeIdBb")  # Mistral's templates take only nine letters or digits
_KEY, _TEXT = "probe_key", "ProbeValue"

PAIR = [ToolCall(name, {_KEY: _TEXT}) for name in _NAMES]
"""They show what is written around and between calls."""
MIXED = ToolCall(FIRST_NAME, {_KEY: _TEXT, "probe_later": "ProbeLater", "probe_number": 7351})
"""It shows what is written around and between arguments."""
UNSORTED = ToolCall(FIRST_NAME, {"probe_later": "ProbeLater", _KEY: _TEXT})
PLAIN_CHECK = [MIXED, PAIR[1]]
HARD_CHECK = [
    ToolCall(
        FIRST_NAME,
        {
            _KEY: "if a < b & c:\n\tsay(\"Zürich\\n\", '東京')",
            "probe_later": "42",
            "probe_nested": {"items": [1.5, 'a, "b"\n', {"on": True}], "none": []},
            "probe_switch": False,
        },
    ),
    ToolCall(SECOND_NAME, {}),
]

_TYPES = {_KEY: "string", "probe_later": "string", "probe_nested": "object", "probe_number": "integer"}
_PROPERTIES = {
    key: {"type": kind, "description": "A value."} for key, kind in (_TYPES | {"probe_switch": "boolean"}).items()
}
_PROPERTIES["probe_nested"] |= {"additionalProperties": {"type": "string"}}  # type: ignore[dict-item]
SCHEMAS: dict[str, Any] = {name: {"type": "object", "properties": _PROPERTIES, "required": []} for name in _NAMES}

_JSON_OBJECT = re.compile(rf"""\{{\s*(["']){_KEY}\1\s*:\s*\1{_TEXT}\1\s*\}}""")
_MIXED_VALUES = re.compile(
    "(.*?)".join(["", FIRST_NAME, *(str(each) for item in MIXED.arguments.items() for each in item)]), re.DOTALL
)
_NUMBER_OF_THE_CALL = re.compile(r"(?<![A-Za-z0-9])[012](?![A-Za-z0-9])")
_NAME_OR_ARGUMENTS = re.compile(f"{re.escape(NAME)}|{re.escape(ARGUMENTS)}")

Arguments = JsonArguments | TaggedArguments | LiteralArguments


def derive_form(pair: str, mixed: str, unsorted: str) -> CallForm | None:
    """Each text is the model's part of a turn with those calls. `pair` may hold only the first call."""
    style: Arguments = JsonArguments()
    pattern, count = _JSON_OBJECT.subn(ARGUMENTS, pair)
    if not count:
        if not (found := _derive_arguments(pair, mixed, unsorted)):
            return None
        style = found
        pattern = pair.replace(_as_the_template_writes(style, mixed), ARGUMENTS)
    is_single = SECOND_NAME not in pattern
    for name, call_id in zip(_NAMES, CALL_IDS, strict=True):
        pattern = pattern.replace(name, NAME).replace(call_id, ID)
    pattern = _NUMBER_OF_THE_CALL.sub(INDEX, pattern).rstrip()
    holes = list(_NAME_OR_ARGUMENTS.finditer(pattern))
    if NAME not in pattern or pattern.count(ARGUMENTS) != (1 if is_single else 2):
        return None
    if is_single:
        return CallForm(pattern, style, is_single=True)
    first, last, second = holes[0], holes[len(holes) // 2 - 1], holes[len(holes) // 2]
    before, between, after = pattern[: first.start()], pattern[last.end() : second.start()], pattern[holes[-1].end() :]
    head = _shared_opening(before, between)
    between = between.removesuffix(head)
    tail = common_start(between, after)
    call = head + pattern[first.start() : last.end()] + tail
    return CallForm(call, style, before.removesuffix(head), between.removeprefix(tail), after.removeprefix(tail))


def reads_back(syntax: ToolSyntax, text: str, calls: list[ToolCall]) -> bool:
    pieces = ToolCallParser(syntax, SCHEMAS, ToolChoice()).push(text, last=True)
    expected = [call for call in calls if call.name in text]  # some templates write only the first
    return bool(expected) and [piece for piece in pieces if isinstance(piece, str | ToolCall)] == expected


def _derive_arguments(pair: str, mixed: str, unsorted: str) -> TaggedArguments | LiteralArguments | None:
    if not (gaps := _MIXED_VALUES.match(mixed)):
        return None
    _, before_key, before_text, between, _, before_other, before_number = gaps.groups()
    quote = before_text.removeprefix(before_number)
    if before_text.startswith(before_number) and quote.strip() and between.startswith(quote):
        sorts_keys = unsorted.find(_KEY) < unsorted.find("probe_later")
        raw_quote = None if quote in "\"'" else quote
        return LiteralArguments(before_number, between.removeprefix(quote), raw_quote, sorts_keys)
    between = between.replace(_KEY, KEY)
    opening = _shared_opening(before_key, between)
    between = between.removesuffix(opening)
    closing = common_start(between, pair.partition(_TEXT)[2].replace(_KEY, KEY))
    other_opening = before_other.replace("probe_later", KEY).removeprefix(between)
    text, other = (
        f"{start}{KEY}{middle}{VALUE}{closing}"
        for start, middle in ((opening, before_text), (other_opening, before_number))
    )
    return TaggedArguments(text, None if other == text else other, between.removeprefix(closing))


def _shared_opening(first: str, second: str) -> str:
    """Both may end an earlier tag in the same way, which is no part of it."""
    return common_end(first, second).removeprefix('">').removeprefix(">")


def _as_the_template_writes(style: Arguments, mixed: str) -> str:
    """The arguments of `PAIR`. We write strings in double quotes, and some templates in single ones."""
    written = style.write(PAIR[0].arguments)
    return written if written in mixed else written.replace('"', "'")
