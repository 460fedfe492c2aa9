"""Builds a response from the pieces of a reply, and the numbered events that tell a client how it grew."""

import secrets
import time
from dataclasses import dataclass, field
from typing import Any

from jaxinfer.serve.exchange import Usage
from jaxinfer.serve.responses.items import ID_PREFIXES, output_text, pack_reasoning, reasoning_text
from jaxinfer.serve.responses.store import output_item_id
from jaxinfer.serve.responses.tools import CustomInput, Toolbox
from jaxinfer.serve.wire import Json, named_event
from jaxinfer.text.reasoning import Reasoning
from jaxinfer.text.tools.parser import Piece
from jaxinfer.text.tools.syntax import ToolCall, ToolCallArguments, ToolCallStart

# For each type of item: the name of its events, and the field of the last one that has the whole text.
_TEXT_EVENTS = {
    "message": ("output_text", "text"),
    "reasoning": ("reasoning_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}
_PARTS = {"message": output_text, "reasoning": reasoning_text}


@dataclass
class _OpenItem:
    item: Json
    texts: list[str] = field(default_factory=list)
    custom_input: CustomInput | None = None


class ResponseWriter:
    def __init__(self, settings: Json, toolbox: Toolbox, *, packs_reasoning: bool) -> None:
        self.id = f"resp_{secrets.token_hex(16)}"
        self.response: Json = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            **settings,
        }
        self._toolbox = toolbox
        self._packs_reasoning = packs_reasoning
        self._output: list[Json] = []
        self._open: _OpenItem | None = None
        self._events: list[Json] = []
        self._sequence_number = 0

    @property
    def has_reasoning(self) -> bool:
        return any(item["type"] == "reasoning" for item in self._output)

    def add(self, piece: Piece) -> None:
        match piece:
            case ToolCallStart():
                self._start_call(piece.name)
            case ToolCallArguments():
                assert self._open
                self._write(self._open.custom_input.push(piece.text) if self._open.custom_input else piece.text)
            case ToolCall():
                assert self._open
                if self._open.custom_input:
                    self._write(self._open.custom_input.finish(piece.arguments))
                self._close("completed")
            case Reasoning():
                self._write_part("reasoning", piece.text, summary=[])
            case _:
                self._write_part("message", piece, role="assistant")

    def finish(self, usage: Json, *, is_cut: bool, at_limit: bool) -> None:
        if not is_cut and all(item["type"] == "reasoning" for item in self._output):
            self._write_part("message", "", role="assistant")
        self._leave_item("incomplete" if is_cut else "completed")
        self.response |= {"output": self._output, "usage": usage}
        if is_cut:
            details = {"reason": "max_output_tokens"} if at_limit else {}
            self.response |= {"status": "incomplete", "incomplete_details": details}
        else:
            self.response |= {"status": "completed", "completed_at": int(time.time())}

    def fail(self, code: str, message: str) -> None:
        self._leave_item("incomplete")
        self.response |= {"status": "failed", "output": self._output, "error": {"code": code, "message": message}}

    def announce(self, kind: str | None = None) -> None:
        """Adds an event with the response, by default the one for its status."""
        self._events.append({"type": f"response.{kind or self.response['status']}", "response": self.response})

    def take_events(self) -> bytes:
        events, self._events = self._events, []
        first, self._sequence_number = self._sequence_number, self._sequence_number + len(events)
        return b"".join(named_event(event | {"sequence_number": number}) for number, event in enumerate(events, first))

    def _start_call(self, function_name: str) -> None:
        target = self._toolbox.target(function_name)
        kind = "custom_tool_call" if target.is_custom else "function_call"
        fields = {"call_id": f"call_{secrets.token_hex(12)}", "name": target.name, _TEXT_EVENTS[kind][1]: ""}
        opened = self._start(kind, fields | ({"namespace": target.namespace} if target.namespace else {}))
        opened.custom_input = CustomInput() if target.is_custom else None

    def _write_part(self, kind: str, text: str, **fields: Any) -> None:
        if not self._open or self._open.item["type"] != kind:
            self._start(kind, {**fields, "content": []})
            self._item_event("content_part.added", part=_PARTS[kind](""))
        self._write(text)

    def _start(self, kind: str, fields: Json) -> _OpenItem:
        self._leave_item("completed")
        item_id = output_item_id(ID_PREFIXES[kind], self.id, len(self._output))
        item = {"id": item_id, "type": kind, "status": "in_progress", **fields}
        self._events.append({"type": "response.output_item.added", "output_index": len(self._output), "item": {**item}})
        self._output.append(item)
        self._open = _OpenItem(item)
        return self._open

    def _write(self, text: str) -> None:
        assert self._open
        if text:
            self._open.texts.append(text)
            self._text_event("delta", delta=text)

    def _leave_item(self, status: str) -> None:
        """A call that is still open gets no closing events, since Codex runs a tool as soon as its item is done."""
        if self._open and (kind := self._open.item["type"]) not in _PARTS:
            self._open.item |= {"status": "incomplete", _TEXT_EVENTS[kind][1]: "".join(self._open.texts)}
            self._open = None
        elif self._open:
            self._close(status)

    def _close(self, status: str) -> None:
        assert self._open
        item, text = self._open.item, "".join(self._open.texts)
        whole = {_TEXT_EVENTS[item["type"]][1]: text}
        self._text_event("done", **whole)
        if make_part := _PARTS.get(item["type"]):
            self._item_event("content_part.done", part=make_part(text))
            item["content"] = [make_part(text)]
        else:
            item |= whole
        if item["type"] == "reasoning" and self._packs_reasoning:
            item["encrypted_content"] = pack_reasoning(text)
        item["status"] = status
        self._events.append({"type": "response.output_item.done", "output_index": len(self._output) - 1, "item": item})
        self._open = None

    def _text_event(self, stage: str, **fields: Any) -> None:
        assert self._open
        kind = self._open.item["type"]
        self._item_event(
            f"{_TEXT_EVENTS[kind][0]}.{stage}", **fields, **({"logprobs": []} if kind == "message" else {})
        )

    def _item_event(self, name: str, **fields: Any) -> None:
        assert self._open
        item = self._open.item
        place = {"item_id": item["id"], "output_index": len(self._output) - 1}
        part = {"content_index": 0} if item["type"] in _PARTS else {}
        self._events.append({"type": f"response.{name}", **place, **part, **fields})


def usage_of(usage: Usage, reasoning_tokens: int) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
