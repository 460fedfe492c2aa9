"""Writes tools, calls and results into ordinary messages, for a chat template that would leave them out."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxinfer.text.presence import SOURCES
from jaxinfer.text.rearrange import Message, Messages, exchanges

WriteCall = Callable[[str, dict[str, Any]], str]
"""From a tool's name and arguments to the call as the model writes it."""

RESULT_FORM = "<tool_response>\n{}\n</tool_response>"

_INSTRUCTIONS = """You can call these tools:
{tools}

To call one, reply in this form, and wait for its result:
{example}"""


def describe_tools(messages: Messages, tools: Sequence[Mapping[str, Any]], write: WriteCall) -> Messages:
    """No system message is added, since it would displace the template's own."""
    instructions = _INSTRUCTIONS.format(
        tools="\n".join(json.dumps(tool["function"], ensure_ascii=False, default=str) for tool in tools),
        example=write("tool_name", {"argument_name": "value"}),
    )
    first = messages[0]
    if first["role"] not in ("system", "user"):
        return [{"role": "user", "content": instructions}, *messages]
    parts = (first["content"], instructions) if first["role"] == "system" else (instructions, first["content"])
    return [first | {"content": "\n\n".join(parts)}, *messages[1:]]


def inline_calls(messages: Messages, write: WriteCall) -> Messages:
    return [_with_calls_written(message, write) for message in messages]


def inline_unanswered_calls(messages: Messages, write: WriteCall) -> Messages:
    arranged: Messages = []
    for message, results in exchanges(messages):
        arranged += [message, *results] if results else [_with_calls_written(message, write)]
    return arranged


def inline_results(messages: Messages, form: str) -> Messages:
    return _results_as_user(messages, [message["role"] == "tool" for message in messages], form)


def inline_stray_results(messages: Messages, form: str) -> Messages:
    """A result is stray if it answers none of the calls before it, as when a client has trimmed its history."""
    are_stray = []
    for message, results in exchanges(messages):
        are_stray.append(message["role"] == "tool")
        open_ids = {str(call.get("id")) for call in message.get("tool_calls", ())}
        has_ids = all("id" in call for call in message.get("tool_calls", ()))
        is_stray = False  # One stray result parts those after it from their calls too.
        for number, result in enumerate(results):
            if has_ids and "tool_call_id" in result:
                is_stray |= str(result["tool_call_id"]) not in open_ids
                open_ids.discard(str(result["tool_call_id"]))
            is_stray |= number >= len(message["tool_calls"])
            are_stray.append(is_stray)
    return _results_as_user(messages, are_stray, form)


def _with_calls_written(message: Message, write: WriteCall) -> Message:
    if "tool_calls" not in message:
        return message
    written = [write(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    sources = message.get(SOURCES, [])
    return others | {
        "content": "\n".join(filter(None, [message["content"], *written])),
        SOURCES: sources + [source._replace(text=text) for source in sources[-1:] for text in written],
    }


def _results_as_user(messages: Messages, chosen: Sequence[bool], form: str) -> Messages:
    """Results in a row, and the user's text after them, make one message, since many templates insist on turns."""
    runs: list[Messages] = []
    after_result = False
    for message, is_chosen in zip(messages, chosen, strict=True):
        if is_chosen:
            message = {"role": "user", "content": form.format(message["content"]), SOURCES: message.get(SOURCES, [])}
        if after_result and message["role"] == "user":
            runs[-1].append(message)
        else:
            runs.append([message])
        after_result = is_chosen
    return [
        run[0]
        | {
            "content": "\n".join(each["content"] for each in run),
            SOURCES: [source for each in run for source in each.get(SOURCES, ())],
        }
        for run in runs
    ]
