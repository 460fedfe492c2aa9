"""Llama 3.1 to 3.3: a reply that is nothing but `{"name": ..., "parameters": {...}}`."""

from jaxinfer.text.lark import LarkBuilder
from jaxinfer.text.rearrange import one_call_per_turn
from jaxinfer.text.tools.syntax import Schemas, ToolCall, ToolSyntax, json_call_rule, parse_json_calls, write_json_call


def _parse(body: str, schemas: Schemas) -> list[ToolCall]:
    calls = parse_json_calls(body)
    # Only the name tells a call from an answer in JSON.
    if not all(call.name in schemas for call in calls):
        raise ValueError("no such tool")
    return calls


def _grammar(lark: LarkBuilder, schemas: Schemas, many: bool) -> str:
    """Always one call, since the template refuses a turn with several."""
    return '"{" ' + json_call_rule(lark, schemas, "name", "parameters")


SYNTAX = ToolSyntax(
    template_marks=("<|start_header_id|>", "ipython"),
    opener="<|python_tag|>",
    bare_start="{",
    parse=_parse,
    write=lambda call: write_json_call(call, "name", "parameters"),
    grammar=_grammar,
    rearrange=one_call_per_turn,
)
