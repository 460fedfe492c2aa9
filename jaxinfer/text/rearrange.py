"""Other ways to write a conversation that the protocols allow and a chat template refuses or cuts.

Each takes normalized messages or tools, leaves them as they were, and loses no text. None changes a message because of
a later turn, so the tokens of earlier turns stay the same as a conversation grows.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

from jaxinfer.text.presence import SOURCES, split_reasoning

Message = dict[str, Any]
Messages = list[Message]

_PLAIN_TYPES = ("string", "number", "integer", "boolean", "array", "object")


def exchanges(messages: Messages) -> Iterator[tuple[Message, Messages]]:
    """Each message, with the results that follow it if it makes calls."""
    position = 0
    while position < len(messages):
        start = position = position + 1
        if "tool_calls" in messages[start - 1]:
            while position < len(messages) and messages[position]["role"] == "tool":
                position += 1
        yield messages[start - 1], messages[start:position]


def joined(run: Sequence[Message]) -> Message:
    """One message with the role of the first, and the texts and calls of all."""
    if len(run) == 1:
        return run[0]
    # A template cuts whatever precedes the end of a thought, so only the first message may keep one in its text.
    texts = [run[0]["content"], *(split_reasoning(each)[1] for each in run[1:])]
    fields = {
        "reasoning_content": "\n\n".join(each["reasoning_content"] for each in run if "reasoning_content" in each),
        "tool_calls": [call for each in run for call in each.get("tool_calls", ())],
        SOURCES: [source for each in run for source in each.get(SOURCES, ())],
    }
    return run[0] | {"content": "\n\n".join(filter(None, texts))} | {key: fields[key] for key in fields if fields[key]}


def one_system_message(messages: Messages) -> Messages:
    """Agents open with several, or with a `system` and a `developer` message."""
    leading = _leading_system(messages)
    return [joined(leading), *messages[len(leading) :]] if leading else messages


def no_late_system_message(messages: Messages) -> Messages:
    """Agents add instructions in mid-conversation. They stay in place as the user's, so the prefix is unchanged.

    After a result they join it instead, since a user's turn makes many templates rewrite the turns before it.
    """
    leading = _leading_system(messages)
    return leading + list(map(_as_user, _join_runs(messages[len(leading) :], "tool", "system")))


def no_system_message(messages: Messages) -> Messages:
    """The opening instructions join the first user message."""
    count = len(_leading_system(messages))
    if count == 0:
        return messages
    count += count < len(messages) and messages[count]["role"] == "user"
    return [_as_user(joined(messages[:count])), *messages[count:]]


def user_first(messages: Messages) -> Messages:
    count = len(_leading_system(messages))
    if count < len(messages) and messages[count]["role"] == "user":
        return messages
    return [*messages[:count], {"role": "user", "content": ""}, *messages[count:]]


def one_user_message_in_a_row(messages: Messages) -> Messages:
    return _join_runs(messages, "user", "user")


def one_assistant_message_in_a_row(messages: Messages) -> Messages:
    return _join_runs(messages, "assistant", "assistant")


def no_user_after_result(messages: Messages) -> Messages:
    """What the user adds to a tool's result, as agents do with their reminders, goes at the end of that result."""
    return _join_runs(messages, "tool", "user")


def no_empty_content(messages: Messages) -> Messages:
    return [each if each["content"] or "tool_calls" in each else each | {"content": " "} for each in messages]


def text_before_calls(messages: Messages) -> Messages:
    """What the assistant says beside its calls becomes a message of its own."""
    arranged: Messages = []
    for message in messages:
        if _has_text_and_calls(message):
            said, message = _parted(message)
            arranged.append(said)
        arranged.append(message)
    return arranged


def text_in_results(messages: Messages) -> Messages:
    """For a template that has no place for it, what the assistant says beside its calls opens their first result."""
    arranged: Messages = []
    for message, results in exchanges(messages):
        if _has_text_and_calls(message) and results:
            said, message = _parted(message)
            note = f"[With this call, the assistant said: {split_reasoning(said)[1]}]"
            results = [
                joined([results[0] | {"content": note, SOURCES: said.get(SOURCES, [])}, results[0]]),
                *results[1:],
            ]
        arranged += [message, *results]
    return arranged


def results_in_order(messages: Messages) -> Messages:
    return [each for message, results in exchanges(messages) for each in (message, *_in_order(message, results))]


def one_call_per_turn(messages: Messages) -> Messages:
    """Each of a message's calls becomes a turn of its own, followed by its result."""
    arranged: Messages = []
    for message, results in exchanges(messages):
        if len(calls := message.get("tool_calls", ())) < 2:
            arranged += [message, *results]
            continue
        by_id = {str(each["tool_call_id"]): each for each in reversed(results) if "tool_call_id" in each}
        own = [by_id.pop(str(call.get("id")), None) for call in calls]
        claimed = set(map(id, own))
        others = (each for each in results if id(each) not in claimed)
        for index, call in enumerate(calls):
            arranged.append(({"role": message["role"], "content": ""} if index else message) | {"tool_calls": [call]})
            if result := own[index] or next(others, None):
                arranged.append(result)
        arranged += others
    return arranged


def with_ids_and_names(messages: Messages) -> Messages:
    """Calls and results that have no id are paired in order, and each result gets the name of its tool."""
    arranged: Messages = []
    for message, results in exchanges(messages):
        if "tool_calls" not in message:
            arranged.append({"tool_call_id": "", "name": "", **message} if message["role"] == "tool" else message)
            continue
        calls = [{"id": f"call_{len(arranged)}_{n}", **call} for n, call in enumerate(message["tool_calls"])]
        names = {str(call["id"]): call["function"]["name"] for call in calls}
        arranged.append(message | {"tool_calls": calls})
        for index, result in enumerate(results):
            call_id = result.get("tool_call_id", calls[min(index, len(calls) - 1)]["id"])
            arranged.append({"tool_call_id": call_id, "name": names.get(str(call_id), ""), **result})
    return arranged


def with_short_ids(messages: Messages) -> Messages:
    """Mistral's templates take only ids of nine letters and digits."""
    with_calls = _map_calls(messages, lambda call: call | {"id": _nine_characters(call.get("id"))})
    return [
        each | {"tool_call_id": _nine_characters(each.get("tool_call_id"))} if each["role"] == "tool" else each
        for each in with_calls
    ]


def with_arguments_as_text(messages: Messages) -> Messages:
    def written(call: Message) -> Message:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return _map_calls(messages, written)


def with_null_beside_calls(messages: Messages) -> Messages:
    return [each | {"content": each["content"] or None} if "tool_calls" in each else each for each in messages]


def with_reasoning_as_part(messages: Messages) -> Messages:
    def parts(message: Message) -> Messages:
        text = [{"type": "text", "text": message["content"]}] if message["content"] else []
        return [{"type": "thinking", "thinking": message["reasoning_content"]}, *text]

    return [
        each | {"content": parts(each)} if each["role"] == "assistant" and "reasoning_content" in each else each
        for each in messages
    ]


def with_plain_types(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """Command R's and Hermes' templates write each parameter as a Python type, and fail on much that schemas allow."""
    function = tool["function"]
    properties = function["parameters"].get("properties")
    plain = {
        name: {"description": "", **_plain_type(schema)}
        for name, schema in (properties.items() if isinstance(properties, Mapping) else ())
    }
    return {**tool, "function": {**function, "parameters": {**function["parameters"], "properties": plain}}}


def _plain_type(schema: Any) -> dict[str, Any]:
    plain = {key: value for key, value in schema.items() if value is not None} if isinstance(schema, Mapping) else {}
    named = plain.pop("type", None)
    kinds = [kind for kind in (named if isinstance(named, list) else [named]) if kind in _PLAIN_TYPES]
    if len(kinds) > 1:
        kinds = [kind for kind in kinds if kind not in ("array", "object")] or kinds[:1]
    if kinds == ["object"]:
        plain["additionalProperties"] = _plain_type(plain.get("additionalProperties"))
    return plain | ({"type": kinds if len(kinds) > 1 else kinds[0]} if kinds else {})


def _leading_system(messages: Messages) -> Messages:
    return list(takewhile(lambda message: message["role"] == "system", messages))


def _as_user(message: Message) -> Message:
    return message | {"role": "user"} if message["role"] == "system" else message


def _join_runs(messages: Messages, first_role: str, later_role: str) -> Messages:
    runs: list[Messages] = []
    for message in messages:
        if runs and runs[-1][0]["role"] == first_role and message["role"] == later_role:
            runs[-1].append(message)
        else:
            runs.append([message])
    return list(map(joined, runs))


def _has_text_and_calls(message: Message) -> bool:
    return "tool_calls" in message and bool(split_reasoning(message)[1].strip())


def _parted(message: Message) -> tuple[Message, Message]:
    said = {key: value for key, value in message.items() if key not in ("tool_calls", "reasoning_content")}
    return said, message | {"content": "", SOURCES: []}


def _in_order(message: Message, results: Messages) -> Messages:
    order = {str(call.get("id")): index for index, call in enumerate(message.get("tool_calls", ()))}
    return sorted(results, key=lambda result: order.get(str(result.get("tool_call_id")), len(order)))


def _map_calls(messages: Messages, change: Callable[[Message], Message]) -> Messages:
    return [
        each | {"tool_calls": list(map(change, each["tool_calls"]))} if "tool_calls" in each else each
        for each in messages
    ]


def _nine_characters(call_id: Any) -> str:
    if re.fullmatch("[A-Za-z0-9]{9}", str(call_id)):
        return str(call_id)
    return hashlib.sha256(str(call_id).encode(errors="replace")).hexdigest()[:9]
