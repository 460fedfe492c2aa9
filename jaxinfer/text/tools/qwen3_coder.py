"""Qwen3-Coder: `<tool_call><function=name><parameter=key>value</parameter></function></tool_call>`.

Strings are written bare, so only a tool's schema says whether `42` is a number.
"""

import json
import re
from collections.abc import Container, Mapping
from typing import Any

from jaxinfer.text.lark import LarkBuilder
from jaxinfer.text.tools.syntax import Schemas, ToolCall, ToolSyntax, repeated

_FUNCTION = re.compile(r"\s*<function=([^<>\n]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^<>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))", re.DOTALL)
_END_OF_VALUE = "\n</parameter>\n"
_DEFINITIONS = ("$defs", "definitions")
_PYTHON_SPELLINGS = {"True": True, "False": False, "None": None}


def _parse(body: str, schemas: Schemas) -> list[ToolCall]:
    if not (function := _FUNCTION.fullmatch(body)):
        raise ValueError("no function")
    name, parameters = function[1].strip(), function[2]
    schema = schemas.get(name, {})
    properties, strings = _section(schema, "properties"), _string_definitions(schema)
    arguments, position = {}, 0
    while match := _PARAMETER.match(parameters, position):
        key, position = match[1].strip(), match.end()
        arguments[key] = _read_value(match[2], _types(properties.get(key), strings))
    if parameters[position:].strip():
        raise ValueError("text outside a parameter")
    return [ToolCall(name, arguments)]


def _read_value(text: str, types: set[str]) -> Any:
    if types - {"null"} == {"string"}:
        return None if "null" in types and text in ("null", "None") else text
    try:
        return json.loads(text, strict=False)
    except ValueError:
        return _PYTHON_SPELLINGS.get(text.strip(), text)


def _section(schema: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    return section if isinstance(section := schema.get(key), Mapping) else {}


def _string_definitions(schema: Mapping[str, Any]) -> dict[str, Any]:
    """By their `$ref`. pydantic writes every enum as one."""
    definitions = ((f"#/{key}/{name}", each) for key in _DEFINITIONS for name, each in _section(schema, key).items())
    return {pointer: each for pointer, each in definitions if _types(each, ()) == {"string"}}


def _types(schema: Any, strings: Container[str]) -> set[str]:
    if not isinstance(schema, Mapping):
        return set()
    if str(schema.get("$ref")) in strings:
        return {"string"}
    if named := schema.get("type"):
        return set(map(str, named if isinstance(named, list) else [named]))
    if isinstance(options := schema.get("anyOf") or schema.get("oneOf"), list):
        return {kind for option in options for kind in _types(option, strings) or {"any"}}
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    return {"string"} if isinstance(listed, list) and all(isinstance(value, str) for value in listed) else set()


def _write(call: ToolCall) -> str:
    parameters = "".join(f"<parameter={key}>\n{_spell(value)}{_END_OF_VALUE}" for key, value in call.arguments.items())
    return f"<tool_call>\n<function={call.name}>\n{parameters}</function>\n</tool_call>"


def _spell(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _grammar(lark: LarkBuilder, schemas: Schemas, many: bool) -> str:
    function = lark.rule(" | ".join(_function_rule(lark, name, schema) for name, schema in schemas.items()))
    start, end = lark.literal("<tool_call>\n"), lark.literal("</function>\n</tool_call>")
    return repeated(lark.rule(f"{start} {function} {end}"), lark.literal("\n"), many=many)


def _function_rule(lark: LarkBuilder, name: str, schema: Mapping[str, Any]) -> str:
    definitions = {key: schema[key] for key in _DEFINITIONS if key in schema}
    required = listed if isinstance(listed := schema.get("required"), list) else []
    strings = {pointer: _value_rule(lark, each, {}) for pointer, each in _string_definitions(schema).items()}
    parts = [lark.literal(f"<function={name}>\n")]
    for key, value_schema in _section(schema, "properties").items():
        start = lark.literal(f"<parameter={key}>\n")
        value = _value_rule(lark, {**definitions, **value_schema} if isinstance(value_schema, Mapping) else {}, strings)
        parts.append(f"({start} {value})" + ("" if key in required else "?"))
    return " ".join(parts)


def _value_rule(lark: LarkBuilder, schema: Mapping[str, Any], strings: Mapping[str, str]) -> str:
    """A value, with the tag that ends it. `strings` has the rules of the definitions that are strings."""
    if str(schema.get("$ref")) in strings:
        return strings[schema["$ref"]]
    if _types(schema, strings) - {"null"} != {"string"}:
        return f"{lark.json(schema, lenient=True)} {lark.literal(_END_OF_VALUE)}"
    options = schema.get("anyOf") or schema.get("oneOf")
    if "type" not in schema and isinstance(options, list):
        return _value_rule(lark, next(option for option in options if "string" in _types(option, strings)), strings)
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(listed, list) and listed:
        return lark.rule(" | ".join(lark.literal(_spell(value) + _END_OF_VALUE) for value in listed))
    return lark.text_until(
        _END_OF_VALUE,
        without=("<parameter=", "</parameter>"),
        min_chars=schema.get("minLength"),
        max_chars=schema.get("maxLength"),
        pattern=schema.get("pattern"),
    )


SYNTAX = ToolSyntax(
    template_marks=("<tool_call>", "<function=", "<parameter="),
    opener="<tool_call>",
    closer="</tool_call>",
    body_start="<function=",
    count_quotes=lambda text: text.count("<parameter=") + text.count("</parameter>"),
    parse=_parse,
    write=_write,
    grammar=_grammar,
)
