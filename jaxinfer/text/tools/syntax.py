"""What a tool-call syntax must say about itself, and the pieces that the JSON ones share."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxinfer.text.lark import LarkBuilder
from jaxinfer.text.rearrange import Messages

Schemas = Mapping[str, Mapping[str, Any]]
"""The JSON schema of each tool's arguments, by the tool's name."""

_ESCAPE_OR_QUOTE = re.compile(r'\\.|"', re.DOTALL)
_LOOKAROUND = re.compile(r"\(\?<?[=!]|\\[1-9bB]")  # back-references and word boundaries too
_BETWEEN_VALUES = re.compile(r"[\s;,]*")


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]

    @property
    def arguments_json(self) -> str:
        return json.dumps(self.arguments, ensure_ascii=False)


@dataclass(frozen=True)
class ToolCallStart:
    """A call begins. If no `ToolCall` closes it before the next piece of another kind, it was cut off or broken."""

    name: str


@dataclass(frozen=True)
class ToolCallArguments:
    """The pieces of one call add up to its `arguments_json`."""

    text: str


def count_json_quotes(text: str) -> int:
    return _ESCAPE_OR_QUOTE.findall(text).count('"')


@dataclass(frozen=True, kw_only=True)
class ToolSyntax:
    """Calls come in blocks: an opener, a body that holds one call or several, and a closer."""

    template_marks: tuple[str, ...]
    """A chat template that contains all of these uses this syntax."""
    opener: str
    closer: str | None = None
    """None if a block runs to the end of the reply."""
    parse: Callable[[str, Schemas], list[ToolCall]]
    """Reads a body; raises ValueError if it is not well formed."""
    write: Callable[[ToolCall], str]
    """A whole block, for templates that cannot write one themselves."""
    grammar: Callable[[LarkBuilder, Schemas, bool], str]
    """A Lark expression for one call of any of the tools or, given True, for one or more."""
    count_quotes: Callable[[str], int] = count_json_quotes
    """After an odd number of these, a closer is part of an argument."""
    bare_start: str | None = None
    """A reply that begins with this is a body with no opener."""
    body_start: str | None = None
    """This begins a body anywhere, for models that sometimes leave the opener out."""
    wrappers: tuple[str, ...] = ()
    """Markers around ordinary text, which the client should not see."""
    template_call_id: Callable[[str], str] = str
    """A call's id in the form that the template accepts."""
    rearrange: Callable[[Messages], Messages] = list
    """Tried on a conversation that the template refuses."""


def json_values(text: str) -> Iterator[Any]:
    """The values in a text that holds nothing else. Models put real newlines in strings, so those are allowed."""
    decoder = json.JSONDecoder(strict=False)
    position = 0
    while (gap := _BETWEEN_VALUES.match(text, position)) and gap.end() < len(text):
        value, position = decoder.raw_decode(text, gap.end())
        yield value


def parse_json_calls(body: str, *, name_key: str = "name") -> list[ToolCall]:
    """Objects with a name and arguments, side by side or in a list."""
    objects = [item for value in json_values(body) for item in (value if isinstance(value, list) else [value])]
    return [_call_from_object(item, name_key) for item in objects]


def write_json_call(call: ToolCall, name_key: str, arguments_key: str) -> str:
    return json.dumps({name_key: call.name, arguments_key: call.arguments}, ensure_ascii=False)


def json_call_rule(lark: LarkBuilder, schemas: Schemas, name_key: str, arguments_key: str) -> str:
    """A call's object from its name on: the caller writes the opening brace."""
    alternatives = []
    for name, schema in schemas.items():
        head = f'"{name_key}": {json.dumps(name, ensure_ascii=False)}, "{arguments_key}": '
        alternatives.append(f'{lark.literal(head)} {lark.json(closed(schema), lenient=True)} "}}"')
    return lark.rule(" | ".join(alternatives))


def repeated(item: str, separator: str, *, many: bool) -> str:
    return f"{item} ({separator} {item})*" if many else item


def closed(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Tools rarely forbid arguments that they do not list, and a model that is forced to call one invents some."""
    required = schema.get("required")
    is_plain = (
        isinstance(properties := schema.get("properties"), Mapping)
        and not {"allOf", "anyOf", "oneOf", "$ref", "patternProperties", "minProperties"} & schema.keys()
        and all(name in list(properties) for name in (required if isinstance(required, Sequence) else ()))
    )
    return {"type": "object", **({"additionalProperties": False} if is_plain else {}), **schema}


def without_lookaround(schema: Any) -> Any:
    """A grammar cannot follow such a `pattern`, and zod writes one for every e-mail address."""
    if isinstance(schema, list):
        return list(map(without_lookaround, schema))
    if not isinstance(schema, Mapping):
        return schema
    return {
        key: value if key in ("const", "enum") else without_lookaround(value)
        for key, value in schema.items()
        if not (key == "pattern" and isinstance(value, str) and _LOOKAROUND.search(value))
    }


def _call_from_object(item: Any, name_key: str) -> ToolCall:
    if not isinstance(item, dict) or not isinstance(item.get(name_key), str) or not item[name_key]:
        raise ValueError("a call needs a name")
    arguments: Any = next((item[key] for key in ("arguments", "parameters") if item.get(key) is not None), {})
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("arguments must be an object")
    return ToolCall(item[name_key], arguments)
