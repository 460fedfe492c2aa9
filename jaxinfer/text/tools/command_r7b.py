"""Command R7B and A: `<|START_ACTION|>[{"tool_call_id": ..., "tool_name": ..., "parameters": {...}}]<|END_ACTION|>`."""

from jaxinfer.text.lark import LarkBuilder
from jaxinfer.text.tools.syntax import Schemas, ToolSyntax, json_call_rule, parse_json_calls, repeated, write_json_call

_START, _END = "<|START_ACTION|>[\n", "\n]<|END_ACTION|>"


def _grammar(lark: LarkBuilder, schemas: Schemas, many: bool) -> str:
    number = " ".join([lark.literal('    {"tool_call_id": "'), "/[0-9]{1,4}/", lark.literal('", ')])
    call = lark.rule(f"{number} {json_call_rule(lark, schemas, 'tool_name', 'parameters')}")
    calls = repeated(call, lark.literal(",\n"), many=many)
    return f"{lark.literal(_START)} {calls} {lark.literal(_END)}"


SYNTAX = ToolSyntax(
    template_marks=("<|START_ACTION|>",),
    opener="<|START_ACTION|>",
    closer="<|END_ACTION|>",
    wrappers=("<|START_RESPONSE|>", "<|END_RESPONSE|>"),
    parse=lambda body, _: parse_json_calls(body, name_key="tool_name"),
    write=lambda call: _START + write_json_call(call, "tool_name", "parameters") + _END,
    grammar=_grammar,
)
