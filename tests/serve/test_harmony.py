"""A tool loop of gpt-oss through each official client, with its own template and no flag."""

import json

import pytest

from tests.serve.live import HI
from tests.serve.tool_clients import CLIENTS, Answer
from tests.text.conversations import WEATHER
from tests.text.test_harmony import CALL, FINAL, OSLO, THOUGHT, own_tokenizer

# As the guide to Harmony has a call and its result in a prompt, but for the quotes that the template adds.
HISTORY = (
    f"<|start|>assistant{THOUGHT} to=functions.get_weather<|channel|>commentary json<|message|>{OSLO.arguments_json}"
    '<|call|><|start|>functions.get_weather to=assistant<|channel|>commentary<|message|>"3 degrees"<|end|>'
    "<|start|>assistant"
)


@pytest.fixture
def server(start):
    return start(own_tokenizer())


def test_chat_and_messages_complete_a_tool_loop_streamed_and_not(server):
    for client, streamed in CLIENTS:
        conversation = client(server, streamed)
        server.llm.say(THOUGHT + CALL)
        assert conversation.next_turn() == Answer("Hm.", "", [OSLO], True)
        server.llm.say(f"{THOUGHT}{FINAL}Cold.")
        assert conversation.next_turn() == Answer("Hm.", "Cold.", [], False)
        assert server.llm.last_prompt.endswith(HISTORY)


def test_responses_complete_a_tool_loop_at_the_effort_asked_for(server):
    client = server.openai()
    request = {"model": "any", "tools": [{"type": "function", **WEATHER["function"]}], "reasoning": {"effort": "high"}}
    server.llm.say(THOUGHT + CALL)
    with client.responses.stream(input="Hi", **request) as stream:
        first = stream.get_final_response()
    thought, call = first.output
    assert (thought.content[0].text, call.name, json.loads(call.arguments)) == ("Hm.", OSLO.name, OSLO.arguments)

    server.llm.say(f"{THOUGHT}{FINAL}Cold.")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "3 degrees"}
    assert client.responses.create(input=[result], previous_response_id=first.id, **request).output_text == "Cold."
    assert server.llm.last_prompt.endswith(HISTORY) and "Reasoning: high" in server.llm.last_prompt


def test_an_earlier_answer_is_written_back_without_its_thought_and_no_effort_closes_the_next(server):
    earlier = {"role": "assistant", "content": "Cold.", "reasoning_content": "Hm."}
    server.post("/v1/chat/completions", messages=[*HI, earlier, *HI], reasoning_effort="none")
    assert f"Hi<|end|><|start|>assistant{FINAL}Cold.<|end|><|start|>user" in server.llm.last_prompt
    assert "Reasoning: low" in server.llm.last_prompt
    assert server.llm.streams[-1].params.thinking_token_budget == 0
