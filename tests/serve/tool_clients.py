"""One turn of a tool conversation through each official client, streamed or not, with the same result type."""

import json
from typing import NamedTuple

from jaxinfer.text.tools.syntax import ToolCall
from tests.text.conversations import WEATHER

TOOL_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
    "{% for m in messages %}<{{ m.role }}>"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}"
    "{{ '\n' }}{% endfor %}<assistant>"
)


class Answer(NamedTuple):
    reasoning: str
    text: str
    calls: list[ToolCall]
    ended_for_tools: bool


class OpenAIConversation:
    def __init__(self, server, streamed):
        self._client, self._streamed = server.openai(), streamed
        self._messages = [{"role": "user", "content": "What is the weather in Paris?"}]

    def next_turn(self, tool_choice="auto"):
        choice = {"type": "function", "function": {"name": "get_weather"}} if tool_choice == "named" else tool_choice
        request = {"model": "any", "messages": self._messages, "tools": [WEATHER], "tool_choice": choice}
        request |= {"temperature": 0, "max_tokens": 24 if tool_choice == "none" else 600}
        if self._streamed:
            with self._client.chat.completions.stream(**request) as stream:
                stream.until_done()
                [choice] = stream.current_completion_snapshot.choices
        else:
            [choice] = self._client.chat.completions.create(**request).choices
        calls = choice.message.tool_calls or []
        assert len({call.id for call in calls}) == len(calls)
        self._messages.append(choice.message.model_dump())
        self._messages += [{"role": "tool", "tool_call_id": call.id, "content": "3 degrees"} for call in calls]
        return Answer(
            getattr(choice.message, "reasoning_content", ""),
            choice.message.content or "",
            [ToolCall(call.function.name, json.loads(call.function.arguments)) for call in calls],
            choice.finish_reason == "tool_calls",
        )


class AnthropicConversation:
    def __init__(self, server, streamed):
        self._client, self._streamed = server.anthropic(), streamed
        self._messages = [{"role": "user", "content": "What is the weather in Paris?"}]

    def next_turn(self, tool_choice="auto"):
        function = WEATHER["function"]
        tool = {
            "name": function["name"],
            "description": function["description"],
            "input_schema": function["parameters"],
        }
        choice = {"type": "tool", "name": tool["name"]} if tool_choice == "named" else {"type": tool_choice}
        request = {"model": "any", "messages": self._messages, "tools": [tool], "tool_choice": choice}
        request |= {"max_tokens": 24 if tool_choice == "none" else 600, "extra_body": {"temperature": 0}}
        if self._streamed:
            with self._client.messages.stream(**request) as stream:
                message = stream.get_final_message()
        else:
            message = self._client.messages.create(**request)
        calls = [block for block in message.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": "3 degrees"} for call in calls]
        self._messages += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
        return Answer(
            "".join(block.thinking for block in message.content if block.type == "thinking"),
            "".join(block.text for block in message.content if block.type == "text"),
            [ToolCall(call.name, call.input) for call in calls],
            message.stop_reason == "tool_use",
        )


CLIENTS = [
    (conversation, streamed)
    for conversation in (OpenAIConversation, AnthropicConversation)
    for streamed in (False, True)
]
