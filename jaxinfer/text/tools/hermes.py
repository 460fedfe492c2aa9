"""Hermes, Qwen2.5 and Qwen3: `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`."""

from jaxinfer.text.lark import LarkBuilder
from jaxinfer.text.tools.syntax import Schemas, ToolSyntax, json_call_rule, parse_json_calls, repeated, write_json_call


def _grammar(lark: LarkBuilder, schemas: Schemas, many: bool) -> str:
    start, end = lark.literal("<tool_call>\n{"), lark.literal("\n</tool_call>")
    block = lark.rule(f"{start} {json_call_rule(lark, schemas, 'name', 'arguments')} {end}")
    return repeated(block, lark.literal("\n"), many=many)


SYNTAX = ToolSyntax(
    template_marks=("<tool_call>",),
    opener="<tool_call>",
    closer="</tool_call>",
    parse=lambda body, _: parse_json_calls(body),
    write=lambda call: f"<tool_call>\n{write_json_call(call, 'name', 'arguments')}\n</tool_call>",
    grammar=_grammar,
)
