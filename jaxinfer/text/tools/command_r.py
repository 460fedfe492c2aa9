"""Command R and R+: `Action:`, then a fenced JSON list of `{"tool_name": ..., "parameters": {...}}`."""

from jaxinfer.text.lark import LarkBuilder
from jaxinfer.text.tools.syntax import (
    Schemas,
    ToolCall,
    ToolSyntax,
    json_call_rule,
    parse_json_calls,
    repeated,
    write_json_call,
)

_START, _END = "Action:\n```json\n[\n", "\n]```"
_NO_TOOL = "directly-answer"


def _parse(body: str, schemas: Schemas) -> list[ToolCall]:
    listed = body.strip().removeprefix("```").removeprefix("json").removesuffix("```")
    calls = parse_json_calls(listed, name_key="tool_name")
    return [call for call in calls if call.name in schemas or call.name.replace("_", "-") != _NO_TOOL]


def _grammar(lark: LarkBuilder, schemas: Schemas, many: bool) -> str:
    call = lark.rule('"    {" ' + json_call_rule(lark, schemas, "tool_name", "parameters"))
    calls = repeated(call, lark.literal(",\n"), many=many)
    return f"{lark.literal(_START)} {calls} {lark.literal(_END)}"


SYNTAX = ToolSyntax(
    template_marks=("Action:", '"tool_name"'),
    opener="Action:",
    parse=_parse,
    write=lambda call: _START + write_json_call(call, "tool_name", "parameters") + _END,
    grammar=_grammar,
)
