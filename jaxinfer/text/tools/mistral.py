"""Mistral: `[TOOL_CALLS][{"name": ..., "arguments": {...}}]`, or in later models `[TOOL_CALLS]name[ARGS]{...}`."""

import hashlib
import json
import re

from jaxinfer.text.lark import LarkBuilder
from jaxinfer.text.rearrange import no_user_after_result
from jaxinfer.text.tools.syntax import (
    Schemas,
    ToolCall,
    ToolSyntax,
    json_call_rule,
    parse_json_calls,
    repeated,
    write_json_call,
)

_NAME_BEFORE_ARGUMENTS = re.compile(r"\s*(?:\[TOOL_CALLS\]\s*)?([\w.-]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*(?=\{)")


def _parse(body: str, _: Schemas) -> list[ToolCall]:
    calls, position = [], 0
    while match := _NAME_BEFORE_ARGUMENTS.match(body, position):
        arguments, position = json.JSONDecoder(strict=False).raw_decode(body, match.end())
        calls.append(ToolCall(match[1], arguments))
    return calls + parse_json_calls(body[position:])


def _grammar(lark: LarkBuilder, schemas: Schemas, many: bool) -> str:
    call = lark.rule('"{" ' + json_call_rule(lark, schemas, "name", "arguments"))
    calls = repeated(call, '", "', many=many)
    return f'{lark.literal("[TOOL_CALLS]")} " "? "[" {calls} "]"'


def _nine_characters(call_id: str) -> str:
    if re.fullmatch("[A-Za-z0-9]{9}", call_id):
        return call_id
    return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]


SYNTAX = ToolSyntax(
    template_marks=("[TOOL_CALLS]",),
    opener="[TOOL_CALLS]",
    parse=_parse,
    write=lambda call: f"[TOOL_CALLS][{write_json_call(call, 'name', 'arguments')}]",
    grammar=_grammar,
    template_call_id=_nine_characters,
    rearrange=no_user_after_result,
)
