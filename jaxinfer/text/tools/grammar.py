"""The grammar of a syntax's calls, in which each tool's arguments obey its schema."""

import re
from collections.abc import Callable, Collection, Sequence
from itertools import takewhile
from typing import Any

from jaxinfer.text.grammar import quote
from jaxinfer.text.lark import LarkBuilder
from jaxinfer.text.tools.pattern import ARGUMENTS, HOLE, ID, INDEX, KEY, NAME, VALUE, atoms, fill, first_marker
from jaxinfer.text.tools.schemas import (
    Schema,
    as_schema,
    closed,
    listed_values,
    options_of,
    properties_of,
    required_of,
    type_of,
    with_definitions,
)
from jaxinfer.text.tools.syntax import (
    CallForm,
    Entry,
    LiteralArguments,
    Schemas,
    TaggedArguments,
    ToolSyntax,
    to_json,
)

_FREE_HOLES = {ID: "/[A-Za-z0-9_-]{1,40}/", INDEX: "/[0-9]{1,4}/", KEY: r"/[\w$@.-]{1,128}/"}
_JSON_TOKEN = re.compile(r'"[^"]*"|[:,] ?|[\[{]|[^":,\[{]+|"')
_SINGLE_QUOTED = r"/'([^'\\\n]|\\['\\nrt])*'/"
_STRING_LIMITS = {"minLength": "min_chars", "maxLength": "max_chars", "pattern": "pattern"}


class CallGrammar:
    def __init__(self, lark: LarkBuilder, syntax: ToolSyntax, schemas: Schemas, *, parallel: bool) -> None:
        self._lark = lark
        self._syntax = syntax
        self._schemas = schemas
        self._parallel = parallel

    def calls(self) -> str:
        """One call or more, written in full."""
        entries = [form.entries[0] for form in self._syntax.forms]
        return self._lark.rule(" | ".join(self._from(entry, in_json_tokens=not entry.opener) for entry in entries))

    def text(self, all_names: Collection[str]) -> str:
        """Free text, with nothing in it that the parser would take for the start of a call."""
        entries = self._syntax.entries
        return self._lark.text(
            without=[entry.opener for entry in entries if entry.opener],
            not_starting=[_bare_start(entry, name) for entry in entries if not entry.opener for name in all_names],
        )

    def text_then_calls(self, all_names: Collection[str]) -> str:
        text, options = self.text(all_names), []
        for entry in self._syntax.entries:
            before = self._lark.followed_by(text, entry.opener) if entry.opener else ""
            options.append(f"{before} {self._from(entry, skipped=entry.opener)}")
        return self._lark.rule(" | ".join(options))

    def _from(self, entry: Entry, skipped: str = "", *, in_json_tokens: bool = False) -> str:
        form = entry.form
        first = self._call(form, entry.pattern.removeprefix(skipped), in_json_tokens)
        more = f"{self._call(form, form.separator + form.call)}*" if self._parallel and not form.is_single else ""
        return f"{first} {more} {self._lark.literal(form.end)}"

    def _call(self, form: CallForm, pattern: str, in_json_tokens: bool = False) -> str:
        calls = (
            self._pattern(pattern, {ARGUMENTS: self._arguments(form, schema)}, in_json_tokens, name=name)
            for name, schema in self._schemas.items()
        )
        return self._lark.rule(" | ".join(calls))

    def _pattern(self, pattern: str, rules: dict[str, str], in_json_tokens: bool = False, /, **values: str) -> str:
        """The lexer takes the longest literal that may go on, and never goes back to a shorter one.

        So fixed text is kept whole, to outlast free text, or is cut as JSON is, to leave room for an answer in JSON.
        """

        def literal(text: str) -> str:
            return " ".join(map(self._lark.literal, _JSON_TOKEN.findall(text) if in_json_tokens else [text]))

        holes = {hole: rule for hole, rule in (_FREE_HOLES | rules).items() if hole[1:] not in values}
        expression, text = [], ""
        for part in HOLE.split(pattern):
            if part in holes:
                expression += [literal(text), holes[part]]
                text = ""
            else:
                text += fill(part, **values)
        return " ".join([*expression, literal(text)])

    def _arguments(self, form: CallForm, schema: Schema) -> str:
        style = form.arguments
        if isinstance(style, LiteralArguments):
            return _LiteralGrammar(self._lark, style, schema).members(schema)
        if isinstance(style, TaggedArguments):
            return _members(
                self._lark, schema, style.separator, lambda key, each: self._tagged(style, key, each, schema)
            )
        return self._lark.json(closed(schema), lenient=True)

    def _tagged(self, style: TaggedArguments, key: str | None, schema: Schema, root: Schema) -> str:
        """One argument. With no key it is any argument."""
        lark, values = self._lark, {} if key is None else {"key": key}
        options = options_of(schema, root)
        texts = [
            option for option in options if type_of(option) == "string" or not (type_of(option) or "allOf" in option)
        ]
        others = [option for option in options if type_of(option) != "string"]
        before, _, after = style.text.partition(VALUE)
        rules = []
        for option in texts:
            if listed := listed_values(option):
                strings = (value for value in listed if isinstance(value, str))
                rules += [self._pattern(style.text, {}, value=value, **values) for value in strings]
            else:
                end = fill(after, **values)
                fixed, *free = HOLE.split(end, maxsplit=1)
                value = lark.text_until(fixed, without=[first_marker(end)], **_string_limits(option))
                rules.append(f"{self._pattern(before, {}, **values)} {value} {self._pattern(''.join(free), {})}")
        # Free text covers the other types too, unless they have a pattern of their own.
        if others and (style.other or all(map(_is_limited, texts))):
            rest = {"anyOf": others} if texts else schema
            value = _with_python_booleans(lark.json(with_definitions(rest, root), lenient=True), others)
            rules.append(self._pattern(style.other or style.text, {VALUE: value}, **values))
        return lark.rule(" | ".join(rules))


class _LiteralGrammar:
    """Values are JSON, which Python's notation can be read as, unless strings have a quote of their own."""

    def __init__(self, lark: LarkBuilder, style: LiteralArguments, root: Schema) -> None:
        self._lark = lark
        self._style = style
        self._root = root

    def members(self, schema: Schema) -> str:
        lark, style = self._lark, self._style

        def member(key: str | None, value: Schema) -> str:
            name = f"{_FREE_HOLES[KEY]} {quote(style.assign)}" if key is None else lark.literal(style.write_key(key))
            return f"{name} {self._value(value)}"

        return _members(lark, schema, style.separator, member, sorts_keys=style.sorts_keys)

    def _value(self, schema: Schema) -> str:
        lark = self._lark
        options = options_of(schema, self._root)
        if not self._style.raw_quote:
            rule = _with_python_booleans(lark.json(with_definitions(schema, self._root), lenient=True), options)
            is_any_text = any(type_of(each) in ("string", "") and not _is_limited(each) for each in options)
            return f"({rule} | {_SINGLE_QUOTED})" if is_any_text else rule
        key = (self._style, id(self._root) if schema else None, to_json(schema))
        return lark.recursive_rule(key, lambda: " | ".join(map(self._raw_option, options)))

    def _raw_option(self, schema: Schema) -> str:
        lark, style, kind = self._lark, self._style, type_of(schema)
        assert style.raw_quote
        if listed := listed_values(schema):
            return " | ".join(lark.literal(style.write_value(value)) for value in listed)
        if not kind:
            kinds = ("string", "object", "array", "number", "boolean", "null")
            return " | ".join(self._raw_option({**schema, "type": each}) for each in kinds)
        if kind == "string":
            return f"{lark.literal(style.raw_quote)} {lark.text_until(style.raw_quote, **_string_limits(schema))}"
        if kind == "object":
            return f'"{{" {self.members(schema)} "}}"'
        if kind != "array":
            return lark.json(schema, lenient=True)
        least, most = (each if isinstance(each := schema.get(key), int) else None for key in ("minItems", "maxItems"))
        if most == 0:
            return '"[" "]"'
        item = self._value(as_schema(schema.get("items")))
        count = f"{{{max((least or 0) - 1, 0)},{'' if most is None else most - 1}}}"
        more = "" if most == 1 else f"({quote(style.separator)} {item}){count}"
        return f'"[" ({item} {more}){"" if least else "?"} "]"'


def _members(
    lark: LarkBuilder,
    schema: Schema,
    separator: str,
    member: Callable[[str | None, Schema], str],
    *,
    sorts_keys: bool = False,
) -> str:
    """The members come in the schema's order, and whichever is the first has no separator before it."""
    between, options = lark.literal(separator), []
    for option in options_of(schema, schema) if "properties" not in schema else [schema]:
        required = required_of(option)
        properties = properties_of(option)
        properties |= {key: {} for key in required if isinstance(key, str) and key not in properties}
        extra = option.get("additionalProperties", "properties" not in option)
        as_first = after_another = '""'
        if extra is not False:
            free = lark.rule(member(None, as_schema(extra)))
            after_another = lark.rule(f"({between} {free})*")
            as_first = lark.rule(f"({free} {after_another})?")
        for key in reversed(sorted(properties, key=str.lower) if sorts_keys else properties):
            rule = lark.rule(member(key, properties[key]))
            as_first = lark.rule(f"{rule} {after_another}" + ("" if key in required else f" | {as_first}"))
            after_another = lark.rule(f"({between} {rule}){'' if key in required else '?'} {after_another}")
        options.append(as_first)
    return lark.rule(" | ".join(options))


def _string_limits(schema: Schema) -> dict[str, Any]:
    return {keyword: schema.get(key) for key, keyword in _STRING_LIMITS.items()}


def _is_limited(schema: Schema) -> bool:
    return bool(listed_values(schema) or {*_STRING_LIMITS, "format", "allOf"} & schema.keys())


def _with_python_booleans(rule: str, options: Sequence[Schema]) -> str:
    has_boolean = any(type_of(option) == "boolean" and not listed_values(option) for option in options)
    return f'({rule} | "True" | "False")' if has_boolean else rule


def _bare_start(entry: Entry, name: str) -> str:
    """A regex for a call with no marker, as far as the end of its name."""
    before = takewhile(lambda atom: atom != NAME, atoms(entry.pattern))
    escaped = [re.sub(r"([^\w\s<>])", r"\\\1", text) for text in (*before, name)]
    return r"\s*" + r"\s*".join(escaped) + r'["\n({<]'
