"""Input items: checks them, and turns them into the messages that chat templates read."""

import base64
import secrets
from collections.abc import Iterable
from itertools import groupby, starmap
from typing import Any, Literal

from pydantic import Field

from jaxinfer.errors import RequestError
from jaxinfer.serve.body import Shape, Tools, validate
from jaxinfer.serve.responses.tools import function_name
from jaxinfer.serve.wire import Json
from jaxinfer.text.image_parts import is_image
from jaxinfer.text.messages import SENT_AS, UnreadPartError

ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
    "additional_tools": "at",
}
_PACKED = "jaxinfer:"


class Item(Shape):
    id: str = Field(default="", max_length=256)
    status: Literal["in_progress", "completed", "incomplete"] = "completed"


class Message(Item):
    role: Literal["user", "assistant", "system", "developer"]
    content: Any


class Text(Shape):
    text: str


class Reasoning(Item):
    summary: list[Text] = Field(default_factory=list, fail_fast=True)
    content: list[Text] = Field(default_factory=list, fail_fast=True)
    encrypted_content: str | None = None


class Call(Item):
    call_id: str
    name: str
    namespace: str | None = None


class FunctionCall(Call):
    arguments: str


class CustomCall(Call):
    input: str


class CallOutput(Item):
    call_id: str
    output: Any


class AdditionalTools(Item):
    role: Literal["developer"] = "developer"
    tools: Tools


_SHAPES: dict[str, type[Item]] = {
    "message": Message,
    "reasoning": Reasoning,
    "function_call": FunctionCall,
    "function_call_output": CallOutput,
    "custom_tool_call": CustomCall,
    "custom_tool_call_output": CallOutput,
    "additional_tools": AdditionalTools,
}


def referenced_id(item: Any) -> str | None:
    """The id, if the item only stands for one of a stored response. Such an item may leave its type out."""
    if isinstance(item, dict) and (item.get("type") or ("role" not in item and "item_reference")) == "item_reference":
        return item["id"] if isinstance(item.get("id"), str) else None
    return None


def read_item(given: Any, where: str) -> Json:
    """The item in the form in which the protocol lists it."""
    kind = (given.get("type") or "message") if isinstance(given, dict) else "message"
    if not isinstance(kind, str) or kind not in _SHAPES:
        known = ", ".join([*_SHAPES, "item_reference with an id"])
        raise RequestError(f"{where} has type {kind!r:.40}, which is not supported. These are: {known}.")
    item = validate(given, _SHAPES[kind], where)
    fields = {"type": kind, **{name: value for name, value in item if value is not None}}
    if isinstance(item, Message):
        part = output_text if item.role == "assistant" else lambda text: {"type": "input_text", "text": text}
        parts = _parts(item.content, f"{where}.content", takes_images=item.role != "assistant")
        fields["content"] = [part(each) if isinstance(each, str) else each for each in parts]
    elif isinstance(item, Reasoning):
        fields["summary"] = [{"type": "summary_text", "text": part.text} for part in item.summary]
        fields["content"] = [reasoning_text(part.text) for part in item.content]
    elif isinstance(item, CallOutput) and not isinstance(item.output, str | list):
        raise RequestError(f"{where}.output must be a string or a list of parts.")
    return fields


def give_ids(items: Iterable[Json]) -> None:
    """Pages of a list are found by id, so no two items may share one."""
    seen = {""}
    for item in items:
        if item["id"] in seen:
            item["id"] = f"{ID_PREFIXES[item['type']]}_{secrets.token_hex(12)}"
        seen.add(item["id"])


def messages_of(items: list[Json], earlier: int) -> list[Json]:
    """The reasoning, text and calls that stand together are one turn of the assistant's."""
    messages: list[Json] = []
    spoken = ((index, item) for index, item in enumerate(items, -earlier) if item["type"] != "additional_tools")
    for is_assistants, grouped in groupby(spoken, lambda pair: _is_assistants(pair[1])):
        run = list(grouped)
        made = _assistant_messages([item for _, item in run]) if is_assistants else list(starmap(_message, run))
        for (index, item), message in zip(run, made, strict=False):
            messages.append(message | {SENT_AS: f"input.{index}" if index >= 0 else f"the stored item {item['id']}"})
    return messages


def output_text(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def reasoning_text(text: str) -> Json:
    return {"type": "reasoning_text", "text": text}


def pack_reasoning(text: str) -> str:
    """For `encrypted_content`, the only part that some clients send back. The text is no secret from them."""
    return _PACKED + base64.b64encode(text.encode()).decode()


def _is_assistants(item: Json) -> bool:
    return item["type"] in ("reasoning", "function_call", "custom_tool_call") or item.get("role") == "assistant"


def _message(index: int, item: Json) -> Json:
    if item["type"] == "message" and any(map(is_image, item["content"])):
        where = f"input.{index}" if index >= 0 else f"the stored item {item['id']}"
        parts = [part | {SENT_AS: f"{where}.content.{at}"} for at, part in enumerate(item["content"])]
        return {"role": item["role"], "content": parts}
    if item["type"] == "message":
        return {"role": item["role"], "content": _joined(item["content"])}
    return {"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]}


def _assistant_messages(turn: list[Json]) -> list[Json]:
    thought = "\n".join(filter(None, (_thought(item) for item in turn if item["type"] == "reasoning")))
    texts = [_joined(item["content"]) for item in turn if item["type"] == "message"]
    calls = [_call(item) for item in turn if "call_id" in item]
    if not (thought or texts or calls):
        return []
    extras = {key: value for key, value in [("reasoning_content", thought), ("tool_calls", calls)] if value}
    return [{"role": "assistant", "content": "\n".join(texts), **extras}]


def _call(item: Json) -> Json:
    arguments = item["arguments"] if item["type"] == "function_call" else {"input": item["input"]}
    function = {"name": function_name(item["name"], item.get("namespace")), "arguments": arguments}
    return {"id": item["call_id"], "type": "function", "function": function}


def _thought(item: Json) -> str:
    return _joined(item["content"]) or _unpacked(item.get("encrypted_content") or "") or _joined(item["summary"])


def _unpacked(packed: str) -> str:
    """Another server's is unreadable, and a conversation that began there must still go on."""
    try:
        return base64.b64decode(packed.removeprefix(_PACKED)).decode() if packed.startswith(_PACKED) else ""
    except ValueError:
        return ""


def _joined(parts: list[Json]) -> str:
    return "\n".join(part["text"] for part in parts)


def _parts(content: Any, where: str, *, takes_images: bool) -> Iterable[str | Json]:
    if isinstance(content, str):
        yield content
        return
    if not isinstance(content, list):
        raise RequestError(f"{where} must be a string or a list of parts.")
    for index, part in enumerate(content):
        match part:
            case {"type": "input_text" | "output_text" | "text", "text": str(text)}:
                yield text
            case {"type": "refusal", "refusal": str(text)}:
                yield text
            case {"type": "input_image"} if takes_images:
                yield {"detail": "auto", **part}
            case {"type": str(kind)} if kind not in ("input_text", "output_text", "text", "refusal"):
                raise UnreadPartError(f"{where}.{index}", kind, "this model reads only text there.")
            case _:
                raise RequestError(f'{where}.{index} must be {{"type": "input_text", "text": ...}}.')
