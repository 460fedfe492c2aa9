"""Other ways to write a conversation that the protocols allow and a chat template refuses.

Each takes normalized messages, leaves them as they were, and loses no text.
"""

from itertools import takewhile
from typing import Any

Messages = list[dict[str, Any]]


def one_system_message(messages: Messages) -> Messages:
    """Agents open with several, or with a `system` and a `developer` message."""
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    if len(leading) < 2:
        return messages
    return [leading[0] | {"content": "\n\n".join(each["content"] for each in leading)}, *messages[len(leading) :]]


def one_call_per_turn(messages: Messages) -> Messages:
    """Each of a message's calls becomes a turn of its own, followed by its result."""
    arranged: Messages = []
    position = 0
    while position < len(messages):
        message, position = messages[position], position + 1
        if len(calls := message.get("tool_calls", ())) < 2:
            arranged.append(message)
            continue
        results = list(takewhile(lambda later: later["role"] == "tool", messages[position : position + len(calls)]))
        position += len(results)
        order = {call.get("id"): index for index, call in enumerate(calls)}
        results.sort(key=lambda result: order.get(result.get("tool_call_id"), len(calls)))
        for index, call in enumerate(calls):
            arranged.append(({"role": message["role"], "content": ""} if index else message) | {"tool_calls": [call]})
            arranged += results[index : index + 1]
    return arranged


def no_user_after_result(messages: Messages) -> Messages:
    """What the user adds to a tool's result, as agents do with their reminders, goes at the end of that result."""
    arranged: Messages = []
    for message in messages:
        if message["role"] == "user" and arranged and arranged[-1]["role"] == "tool":
            arranged[-1] = arranged[-1] | {"content": f"{arranged[-1]['content']}\n\n{message['content']}"}
        else:
            arranged.append(message)
    return arranged
