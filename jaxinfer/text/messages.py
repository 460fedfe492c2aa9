"""Brings chat messages and tools, as clients write them, into the one shape that templates expect."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from jaxinfer.errors import RequestError

_ROLE_SYNONYMS = {"developer": "system", "function": "tool"}
_TEXT_FIELD_OF_PART = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


def normalize_messages(messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Content becomes a string, tool arguments an object, and null fields go. The input is left as it was."""
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages must be a list of at least one message, each with a role and content.")
    return [_normalize(message, f"messages[{index}]") for index, message in enumerate(messages)]


def normalize_tools(tools: Sequence[Any]) -> list[dict[str, Any]]:
    return [_normalize_tool(tool, f"tools[{index}]") for index, tool in enumerate(tools)]


def text_of(content: Any, where: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        raise RequestError(f"{where} must be a string or a list of text parts.")
    return "\n".join(_text_of_part(part, f"{where}[{index}]") for index, part in enumerate(content))


def _normalize(message: Any, where: str) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str) or not message["role"]:
        raise RequestError(f"{where} must be an object with a role, such as system, user, assistant or tool.")
    result = {key: value for key, value in message.items() if value is not None}
    result["role"] = _ROLE_SYNONYMS.get(message["role"], message["role"])
    result["content"] = text_of(message.get("content"), f"{where}.content")
    # Templates test for the key, so an empty list must go too.
    if calls := result.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise RequestError(f"{where}.tool_calls must be a list.")
        result["tool_calls"] = [_normalize_call(call, f"{where}.tool_calls[{i}]") for i, call in enumerate(calls)]
    if reasoning := next((result[key] for key in _REASONING_FIELDS if key in result), None):
        result |= {"reasoning_content": reasoning, "thinking": result.get("thinking", reasoning)}
    return result


def _text_of_part(part: Any, where: str) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type", "text") if isinstance(part, Mapping) else None
    if not isinstance(kind, str) or kind not in _TEXT_FIELD_OF_PART:
        raise RequestError(f"{where} has type {kind!r:.40}, but this model reads only text.")
    if not isinstance(text := part.get(_TEXT_FIELD_OF_PART[kind]), str):
        raise RequestError(f"{where}.{_TEXT_FIELD_OF_PART[kind]} must be a string.")
    return text


def _normalize_call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError(f"{where} must have a function with a name.")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments.strip() or "{}") or {}
        except (ValueError, RecursionError) as error:
            raise RequestError(f"{where}.function.arguments is not valid JSON: {error}.") from None
    if not isinstance(arguments, Mapping):
        raise RequestError(f"{where}.function.arguments must be a JSON object.")
    known = {key: value for key, value in call.items() if value is not None}
    return {"type": "function", **known, "function": {"name": function["name"], "arguments": arguments}}


def _normalize_tool(tool: Any, where: str) -> dict[str, Any]:
    function = tool.get("function") if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str) or not function["name"]:
        raise RequestError(f'{where} must be {{"type": "function", "function": {{"name": ...}}}}.')
    known = {key: value for key, value in function.items() if value is not None}
    # Several templates fail without these two.
    known.setdefault("description", "")
    known["parameters"] = known.get("parameters") or {"type": "object", "properties": {}}
    if not isinstance(known["parameters"], Mapping):
        raise RequestError(f"The parameters of {where} must be a JSON schema object.")
    return {"type": "function", "function": known}
