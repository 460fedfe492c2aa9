"""Brings chat messages and tools, as clients write them, into the one shape that templates expect."""

import base64
import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxinfer.errors import RequestError
from jaxinfer.text.image_parts import join_parts

SENT_AS = "jaxinfer_sent_as"
"""Under this key, a message translated from another protocol says where in the request it stood."""
IS_REPLAYED = "jaxinfer_is_replayed"
"""Under this key, a part says that it came with a tool's result, and so is named if it cannot be read."""
DEFINED_IN_MESSAGES = "jaxinfer_defined_in_messages"
"""Under this key, a function says that a message defines it, so that it is left out of the list that opens a prompt."""

# Claude Code opens its system prompt with a stamp that differs between requests, and would defeat the prefix cache.
_BILLING_STAMP = re.compile(
    r"^x-anthropic-billing-header:(?:[ \t]*+[\w.-]++=[^;\s]*+;)*+(?:[ \t]*+(?:[\w.-]++=[^;\s]*+$|(?<=: )\S++$))?\s*",
    re.MULTILINE,
)
_ROLE_SYNONYMS = {"developer": "system", "function": "tool"}
_TEXT_FIELD_OF_PART = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_SENT_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_READ_REASONING_KEYS = (*_SENT_REASONING_KEYS, "thought")
_MAX_LABEL_CHARS = 200
_MAX_ARGUMENT_DEPTH = 64
_SURROGATE = re.compile(r"[\ud800-\udfff]")


class UnreadPartError(RequestError):
    def __init__(self, where: str, kind: object, why: str = "this model reads only text.") -> None:
        super().__init__(f"{where} has type {kind!r:.40}, but {why}")
        self.where, self.kind, self.why = where, kind, why

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.where, self.kind, self.why)


def normalize_messages(messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Content becomes a string, arguments an object, reasoning `reasoning_content`, and null fields go.

    The input is left as it was.
    """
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
    return join_parts(text_of_part(part, f"{where}[{index}]") for index, part in enumerate(content))


def text_of_part(part: Any, where: str) -> str:
    if isinstance(part, str):
        return part
    if (document := _text_of_document(part, where)) is not None:
        return document
    kind = part.get("type", "text") if isinstance(part, Mapping) else None
    if not isinstance(kind, str) or kind not in _TEXT_FIELD_OF_PART:
        if kind and part.get(IS_REPLAYED):
            return _text_of_result_part(part, where)
        raise UnreadPartError(f"{part.get(SENT_AS, where) if kind else where!s:.80}", kind)
    if not isinstance(text := part.get(_TEXT_FIELD_OF_PART[kind]), str):
        raise RequestError(f"{where}.{_TEXT_FIELD_OF_PART[kind]} must be a string.")
    return text


def text_of_result(content: Any, where: str) -> str:
    """A client replays a tool's result in every later turn, so what the model cannot read is named, not refused."""
    if isinstance(content, Mapping):
        return json.dumps(content, ensure_ascii=False, default=str)
    if not isinstance(content, list | tuple):
        return text_of(content, where)
    return join_parts(_text_of_result_part(part, f"{where}[{index}]") for index, part in enumerate(content))


def with_result_as_text(message: Any, where: str) -> Any:
    """A message that has not been checked yet, without the bulk of any image that a tool gave."""
    match message:
        case {"role": "tool", "content": list(parts)}:
            return {**message, "content": text_of_result(parts, f"{message.get(SENT_AS, where)!s:.80}.content")}
    return message


def without_billing_stamp(system: str) -> str:
    return _BILLING_STAMP.sub("", system)


def with_reasoning_for(template: str, messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Templates differ in the key under which they look for a message's reasoning."""
    keys = [key for key in _READ_REASONING_KEYS if key in template]
    return [
        each | dict.fromkeys(keys, each["reasoning_content"]) if "reasoning_content" in each else each
        for each in messages
    ]


def _normalize(message: Any, where: str) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str) or not message["role"]:
        raise RequestError(f"{where} must be an object with a role, such as system, user, assistant or tool.")
    result = {key: value for key, value in message.items() if value is not None}
    result["role"] = _ROLE_SYNONYMS.get(message["role"], message["role"])
    content, thoughts = result.get("content", result.get("refusal")), ""
    if result["role"] == "assistant":
        content, thoughts = _without_thoughts(content, f"{where}.content")
    result["content"] = (text_of_result if result["role"] == "tool" else text_of)(content, f"{where}.content")
    if result["role"] == "tool":
        result["content"] = _whole_characters(result["content"])
    elif result["role"] == "system":
        result["content"] = without_billing_stamp(result["content"])
    older_form = [{"function": result.pop("function_call")}] if result.get("function_call") else None
    # Templates test for the key, so an empty list must go too.
    if calls := result.pop("tool_calls", None) or older_form:
        if not isinstance(calls, list | tuple):
            raise RequestError(f"{where}.tool_calls must be a list.")
        result["tool_calls"] = [_normalize_call(call, f"{where}.tool_calls[{i}]") for i, call in enumerate(calls)]
    sent = [text_of(result.pop(key, None), f"{where}.{key}") for key in _SENT_REASONING_KEYS]
    if reasoning := next(filter(None, sent), thoughts):
        result["reasoning_content"] = reasoning
    return result


def _without_thoughts(content: Any, where: str) -> tuple[Any, str]:
    """Mistral's clients send reasoning as parts of the content."""
    if not isinstance(content, list | tuple):
        return content, ""
    others, thoughts = [], []
    for index, part in enumerate(content):
        if isinstance(part, Mapping) and part.get("type") == "thinking":
            thoughts.append(text_of(part.get("thinking"), f"{where}[{index}].thinking"))
        else:
            others.append(part)
    return others, "\n".join(thoughts)


def _text_of_result_part(part: Any, where: str) -> str:
    match part:
        case {"type": str(kind)} if kind not in _TEXT_FIELD_OF_PART:
            if (document := _text_of_document(part, where)) is not None:
                return document
            noun = kind.removeprefix("input_").removesuffix("_url")
            label = f"{noun} {_title(part)}".strip()[:_MAX_LABEL_CHARS]
            return f"[{label} left out: this model reads only text]"
    return text_of_part(part, where)


def _text_of_document(part: Any, where: str) -> str | None:
    """The title and text of a part that holds a document, in any protocol's shape. None if it holds no text."""
    text: str | None
    match part:
        case {"type": "document", "source": {"type": "text", "data": str(data)}}:
            text = data
        case {"type": "document", "source": {"type": "content", "content": inner}} | {
            "type": "search_result",
            "content": inner,
        }:
            text = text_of_result(inner, where)
        case {"type": "document", "source": {"type": "base64", "media_type": str(kind), "data": str(data)}}:
            text = _decoded_text(f"data:{kind};base64,{data}")
        case {"type": "file", "file": {"file_data": str(url)}} | {"type": "input_file", "file_data": str(url)}:
            text = _decoded_text(url)
        case {"type": "resource", "resource": {"text": str(data)}}:
            text = data
        case _:
            return None
    if text is None:
        return None
    about = (part.get(key) for key in ("source", "context"))
    return "\n".join(filter(None, [_title(part), *(each for each in about if isinstance(each, str)), text]))


def _title(part: Mapping[str, Any]) -> str:
    match part:
        case {"title": str(title)} | {"filename": str(title)} | {"file": {"filename": str(title)}}:
            return title
    return ""


def _decoded_text(data_url: str) -> str | None:
    header, _, data = data_url.partition(",")
    if not header.startswith(("data:text/", "data:application/json")) or not header.endswith(";base64"):
        return None
    try:
        return base64.b64decode(data).decode()
    except ValueError:
        return None


def _normalize_call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError(f"{where} must have a function with a name.")
    arguments = _read_arguments(function.get("arguments"))
    known = {key: value for key, value in call.items() if value is not None}
    return {"type": "function", **known, "function": {"name": function["name"], "arguments": arguments}}


def _read_arguments(sent: Any) -> Mapping[str, Any]:
    """A model may have written them badly, or been cut off, and the client replays them in every later turn."""
    if not isinstance(sent, str):
        return (sent or {}) if not sent or isinstance(sent, Mapping) else {"invalid_arguments": sent}
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(sent.strip() or "{}", strict=False) or {}
        if isinstance(value, dict) and _is_shallow(value):
            json.dumps(value, ensure_ascii=False).encode()  # An escape may have been half of a surrogate pair.
            return value
    return {"invalid_arguments": _whole_characters(sent)}


def _is_shallow(value: Any) -> bool:
    level = [value]
    for _ in range(_MAX_ARGUMENT_DEPTH):
        items = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        if not (level := [item for item in items if isinstance(item, dict | list)]):
            return True
    return False


def _whole_characters(text: str) -> str:
    """JavaScript clients cut long output in the middle of a surrogate pair."""
    return _SURROGATE.sub("\ufffd", text)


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
