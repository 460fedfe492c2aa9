"""The changes that a conversation may need before a chat template takes it whole, and one attempt with some of them."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from enum import Flag, auto
from functools import lru_cache, partial
from typing import Any

from jaxinfer.errors import RequestError
from jaxinfer.text import rearrange
from jaxinfer.text.chat_template import END_OF_MESSAGE, ROLES, run_template, unknown_role
from jaxinfer.text.image_parts import with_image_parts
from jaxinfer.text.messages import SENT_AS, with_reasoning_for
from jaxinfer.text.presence import HIDDEN, MARKER, SOURCES, missing_message, missing_tool, split_reasoning
from jaxinfer.text.rearrange import Messages
from jaxinfer.text.tools import fallback

_ADVICE = "Remove it, or use another --chat-template."


class Repair(Flag):
    NONE = 0
    EMPTY_TOOLS = auto()
    """No tools are an empty list, and not null."""
    TOOLS_AS_TEXT = auto()
    """FireFunction's template reads the tools as JSON in `functions`, and needs a `datetime`."""
    PLAIN_TYPES = auto()
    DESCRIBE_TOOLS = auto()
    HIDE_MARKERS = auto()
    """The template's markup, where a message only quotes it, is hidden from the template and put back afterwards."""
    INLINE_CALLS = auto()
    INLINE_RESULTS = auto()
    INLINE_STRAY_RESULTS = auto()
    INLINE_UNANSWERED_CALLS = auto()
    NO_LATE_SYSTEM = auto()
    ONE_SYSTEM = auto()
    NO_SYSTEM = auto()
    PIN_SYSTEM = auto()
    """The template moves the system prompt to the last turn. That is left to it in a plain chat, and otherwise is
    `NO_SYSTEM`."""
    USER_FIRST = auto()
    JOIN_USERS = auto()
    JOIN_ASSISTANTS = auto()
    NO_USER_AFTER_RESULT = auto()
    IDS_AND_NAMES = auto()
    RESULTS_IN_ORDER = auto()
    ONE_CALL_PER_TURN = auto()
    TEXT_BEFORE_CALLS = auto()
    TEXT_IN_RESULTS = auto()
    NO_EMPTY_CONTENT = auto()
    SHORT_IDS = auto()
    ARGUMENTS_AS_TEXT = auto()
    NULL_BESIDE_CALLS = auto()
    REASONING_AS_PART = auto()


class LeftOutError(RequestError):
    """The template rendered a conversation without some of it."""


@dataclass(frozen=True, kw_only=True)
class Rendering:
    """All that decides a prompt but the repairs."""

    template: str
    messages: Messages
    """Normalized, and with their sources."""
    tools: Sequence[Mapping[str, Any]]
    write: fallback.WriteCall
    variables: Mapping[str, Any] = field(default_factory=dict)
    may_call: bool = True
    marks_end: bool = False
    """Whether `END_OF_MESSAGE` follows the last message's text."""

    def attempt(self, repairs: Repair) -> str:
        """The prompt, checked. Raises `TemplateRefusalError` or `LeftOutError`."""
        tools = self.tools if self.may_call or Repair.DESCRIBE_TOOLS not in repairs else []
        messages = self._arranged(repairs, tools)
        shown = [{key: value for key, value in each.items() if key not in (SOURCES, SENT_AS)} for each in messages]
        variables = {
            **self._tool_variables(repairs),
            "messages": [with_image_parts(self.template, each) for each in with_reasoning_for(self.template, shown)],
        }
        prompt = run_template(self.template, variables)
        if Repair.HIDE_MARKERS in repairs:
            prompt = prompt.replace(HIDDEN, "")
        if (index := missing_message(prompt, messages)) is not None:
            raise LeftOutError(self.refusal_of(index, "leaves out"))
        if (index := missing_tool(prompt, tools)) is not None:
            name = tools[index]["function"]["name"]
            raise LeftOutError(f"This model's chat template leaves out the tool {name!r:.80}. {_ADVICE}")
        return prompt

    def refusal_of(self, index: int, verb: str) -> str:
        message = self.messages[index]
        where, role = str(message.get(SENT_AS, f"messages[{index}]"))[:80], message["role"]
        if role not in ROLES:
            return unknown_role(where, role)
        return f"This model's chat template {verb} {where}, whose role is {role}. {_ADVICE}"

    def _tool_variables(self, repairs: Repair) -> dict[str, Any]:
        tools = [] if Repair.DESCRIBE_TOOLS in repairs else list(self.tools)
        if Repair.PLAIN_TYPES in repairs:
            tools = list(map(rearrange.with_plain_types, tools))
        defaults = {}
        if Repair.TOOLS_AS_TEXT in repairs:
            functions = json.dumps([tool["function"] for tool in tools], indent=4, ensure_ascii=False, default=str)
            defaults = {"functions": functions, "datetime": date.today().isoformat()}
        return {**defaults, **self.variables, "tools": tools if tools or Repair.EMPTY_TOOLS in repairs else None}

    def _arranged(self, repairs: Repair, tools: Sequence[Mapping[str, Any]]) -> Messages:
        messages = self.messages
        hide = self._hide if Repair.HIDE_MARKERS in repairs else str

        def write(name: str, arguments: dict[str, Any]) -> str:
            return hide(self.write(name, arguments))

        result_form = hide(fallback.RESULT_FORM)
        if Repair.HIDE_MARKERS in repairs:
            messages = [self._with_markers_hidden(message) for message in messages]
        if Repair.PIN_SYSTEM in repairs and (self.tools or not _is_plain_chat(messages)):
            repairs |= Repair.NO_SYSTEM
        if self.marks_end:
            messages = [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + END_OF_MESSAGE}]
        if not tools:
            repairs &= ~Repair.DESCRIBE_TOOLS
        # Each step leaves what those before it have established.
        steps: dict[Repair, Callable[[Messages], Messages]] = {
            Repair.NO_LATE_SYSTEM: rearrange.no_late_system_message,
            Repair.ONE_SYSTEM: rearrange.one_system_message,
            Repair.DESCRIBE_TOOLS: partial(fallback.describe_tools, tools=tools, write=write),
            Repair.INLINE_STRAY_RESULTS: partial(fallback.inline_stray_results, form=result_form),
            Repair.IDS_AND_NAMES: rearrange.with_ids_and_names,
            Repair.RESULTS_IN_ORDER: rearrange.results_in_order,
            Repair.INLINE_RESULTS: partial(fallback.inline_results, form=result_form),
            Repair.INLINE_CALLS: partial(fallback.inline_calls, write=write),
            Repair.INLINE_UNANSWERED_CALLS: partial(fallback.inline_unanswered_calls, write=write),
            Repair.NO_SYSTEM: rearrange.no_system_message,
            Repair.USER_FIRST: rearrange.user_first,
            Repair.JOIN_USERS: rearrange.one_user_message_in_a_row,
            Repair.JOIN_ASSISTANTS: rearrange.one_assistant_message_in_a_row,
            Repair.NO_USER_AFTER_RESULT: rearrange.no_user_after_result,
            Repair.ONE_CALL_PER_TURN: rearrange.one_call_per_turn,
            Repair.TEXT_BEFORE_CALLS: rearrange.text_before_calls,
            Repair.TEXT_IN_RESULTS: rearrange.text_in_results,
            Repair.NO_EMPTY_CONTENT: rearrange.no_empty_content,
            Repair.SHORT_IDS: rearrange.with_short_ids,
            Repair.ARGUMENTS_AS_TEXT: rearrange.with_arguments_as_text,
            Repair.NULL_BESIDE_CALLS: rearrange.with_null_beside_calls,
            Repair.REASONING_AS_PART: rearrange.with_reasoning_as_part,
        }
        for repair, step in steps.items():
            if repair in repairs:
                messages = step(messages)
        return messages

    def _with_markers_hidden(self, message: rearrange.Message) -> rearrange.Message:
        reasoning, text = split_reasoning(message)
        hidden = {"content": reasoning + self._hide(text)}
        return (
            message
            | hidden
            | {key: self._hide(message[key]) for key in ("reasoning_content", "tool_calls") if key in message}
        )

    def _hide(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._hide, value))
        if isinstance(value, Mapping):
            return {key: self._hide(item) for key, item in value.items()}
        if not isinstance(value, str):
            return value
        known = _markers_of(self.template)
        return MARKER.sub(lambda found: found[0][0] + HIDDEN + found[0][1:] if found[0] in known else found[0], value)


@lru_cache(maxsize=8)
def _markers_of(template: str) -> frozenset[str]:
    return frozenset(MARKER.findall(template))


def _is_plain_chat(messages: Messages) -> bool:
    return messages[-1]["role"] == "user" and all(each["role"] in ("user", "assistant") for each in messages[1:])
