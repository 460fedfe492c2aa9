"""Translates Anthropic's messages and tools, block by block, into those that chat templates read."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, Literal

from pydantic import Field

from jaxinfer.errors import RequestError
from jaxinfer.serve import limits
from jaxinfer.serve.body import Shape, validate
from jaxinfer.serve.wire import Json
from jaxinfer.text.image_parts import is_image
from jaxinfer.text.messages import DEFINED_IN_MESSAGES, IS_REPLAYED, SENT_AS, text_of_part, text_of_result


class Tool(Shape):
    name: str
    description: str = ""
    input_schema: dict[str, Any]
    input_examples: list[Any] = Field(default_factory=list)
    strict: bool = False
    defer_loading: bool = False

    def function(self) -> Json:
        examples = [f"Example input: {json.dumps(each, ensure_ascii=False)}" for each in self.input_examples]
        description = "\n".join([self.description, *examples])
        return {"name": self.name, "description": description, "parameters": self.input_schema}


class Effort(Shape):
    effort: str | None = None


class Message(Shape):
    role: Literal["user", "assistant", "system"]
    content: Any = None
    output_config: Effort = Effort()
    clear_at: Literal["never", "next_user_message"] = "never"


class Toolbox:
    """A request's tools. One that is loaded in mid-conversation is defined there, so that the prefix cache holds."""

    def __init__(self, tools: Sequence[Any]) -> None:
        self._tools = [_read_tool(tool, f"tools.{index}") for index, tool in enumerate(tools)]
        self._waiting = {tool.name: tool for tool in self._tools if tool.defer_loading}
        self._loaded: set[str] = set()
        self._has_list = len(self._waiting) < len(self._tools)  # It is what tells the model how to call them.

    def load(self, name: str) -> str:
        notice = f"[The tool {name} is available.]"
        if not self._has_list or not (tool := self._waiting.pop(name, None)):
            return notice
        self._loaded.add(name)
        return f"{notice}\n{json.dumps(tool.function(), ensure_ascii=False)}"

    def define(self, definition: Any, where: str) -> str:
        if len(self._tools) >= limits.MAX_TOOLS:
            raise RequestError(f"{where} adds a tool beyond the limit of {limits.MAX_TOOLS}.")
        tool = _read_tool(definition, where)
        self._tools.append(tool)
        self._waiting[tool.name] = tool
        return self.load(tool.name)

    def translated(self) -> list[Json]:
        def marks(tool: Tool) -> Json:
            values = {"strict": tool.strict, DEFINED_IN_MESSAGES: tool.name in self._loaded}
            return {key: True for key in values if values[key]}

        return [{"type": "function", "function": tool.function() | marks(tool)} for tool in self._tools]


def translate_messages(messages: Sequence[Message], toolbox: Toolbox) -> Iterator[Json]:
    last_user = max((index for index, message in enumerate(messages) if message.role == "user"), default=-1)
    for index, message in enumerate(messages):
        is_cleared = message.clear_at == "next_user_message" and index < last_user
        only_sets_effort = not message.content and message.output_config.effort
        if message.role != "system" or not (is_cleared or only_sets_effort):
            yield from _translate(message, toolbox, f"messages.{index}")


def join_neighbours(messages: Sequence[Json]) -> list[Json]:
    """The protocol treats neighbours of one role as one turn."""
    joined: list[Json] = []
    for role, group in groupby(messages, lambda each: each.keys() <= {"role", "content", SENT_AS} and each["role"]):
        run = list(group)
        joined += (
            [run[0] | {"content": _content([part for each in run for part in _parts(each["content"])])}]
            if role
            else run
        )
    return joined


def _parts(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [content]


def _content(parts: list[Any]) -> str | list[Any]:
    """It stays a list only if it has images."""
    return "\n".join(parts) if all(isinstance(part, str) for part in parts) else parts


def _read_tool(tool: Any, where: str) -> Tool:
    match tool:
        case {"type": str(kind)} if kind != "custom" and "input_schema" not in tool:
            raise RequestError(
                f"{where} has type {kind!r:.60}, which only Anthropic defines. Give a tool with an input_schema."
            )
    return validate(tool, Tool, where)


def _translate(message: Message, toolbox: Toolbox, sent_as: str) -> Iterator[Json]:
    """Each tool result becomes a message of its own, ahead of the user's text."""
    blocks = _parts(message.content)
    has_results = any(isinstance(block, dict) and block.get("type") == "tool_result" for block in blocks)
    texts: list[Any] = []
    thoughts, calls = [], []
    for index, block in enumerate(blocks):
        where = f"{sent_as}.content.{index}"
        match block:
            case str(text) | {"type": "text", "text": str(text)} | {"type": "compaction", "content": str(text)}:
                texts.append(text)
            case {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case {"type": "redacted_thinking" | "compaction"}:
                pass
            case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": arguments}:
                calls.append({"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}})
            case {"type": "tool_result", "tool_use_id": str(call_id)}:
                yield {
                    "role": "tool",
                    "tool_call_id": call_id,
                    "content": _result(block, toolbox, where),
                    SENT_AS: where,
                }
            case {"type": "tool_addition", "tool": {"definition": definition}}:
                texts.append(toolbox.define(definition, f"{where}.tool.definition"))
            case {"type": "tool_addition", "tool": {"name": str(name)}}:
                texts.append(toolbox.load(name))
            case {"type": "tool_removal", "tool": {"name": str(name)}}:
                texts.append(f"[The tool {name} is no longer available.]")
            case {"type": "text" | "thinking" | "tool_use" | "tool_result" | "tool_addition" | "tool_removal" as kind}:
                raise RequestError(f"{where} is a {kind} block with a field missing or of the wrong type.")
            case {"type": "image"}:
                texts.append(block | {SENT_AS: where, IS_REPLAYED: has_results})
            case {"type": str()} if has_results:  # Clients also put what a tool read beside its result.
                texts.append(text_of_result([block], where))
            case {"type": _}:
                texts.append(text_of_part(block, where))
            case _:
                raise RequestError(f"{sent_as}.content must be a string or a list of blocks, each with a type.")
    if texts or calls or thoughts or not has_results:
        extras = {"reasoning_content": "\n".join(thoughts), "tool_calls": calls}
        given = {key: extras[key] for key in extras if extras[key]}
        yield {"role": message.role, "content": _content(texts), SENT_AS: sent_as, **given}


def _result(block: Json, toolbox: Toolbox, where: str) -> str | list[Any]:
    def expanded(part: Any) -> Any:
        match part:
            case {"type": "tool_reference", "tool_name": str(name)}:
                return toolbox.load(name)
        return part

    content = block.get("content")
    if isinstance(content, list) and any(map(is_image, content)):
        return ["Error:"] * bool(block.get("is_error")) + list(map(expanded, content))
    text = text_of_result(list(map(expanded, content)) if isinstance(content, list) else content, f"{where}.content")
    return f"Error: {text}" if block.get("is_error") else text
