import pytest

from jaxinfer.text.tools.table import NAMES
from tests.serve.live import HI
from tests.serve.tool_clients import CLIENTS, Answer
from tests.text.conversations import WEATHER
from tests.text.helpers import byte_tokenizer, public_template
from tests.text.samples import CALLS, MARKERS, REPLIES


def converse(server, reply, calls):
    for client, streamed in CLIENTS:
        conversation = client(server, streamed)
        server.llm.say(reply)
        first = conversation.next_turn()
        assert first[1:] == ("", calls, True)
        server.llm.say("It is cold.")
        assert conversation.next_turn() == Answer("", "It is cold.", [], False)
        assert server.llm.last_prompt.count("3 degrees") == len(calls) and "Zürich" in server.llm.last_prompt
        yield first


@pytest.mark.parametrize("syntax", NAMES)
def test_both_clients_complete_a_two_turn_conversation_streamed_and_not(start, syntax):
    server = start(byte_tokenizer(special=MARKERS), tool_call_parser=syntax)
    answers = converse(server, f"<think>Look it up.</think>\n{REPLIES[syntax]}", CALLS)
    assert [answer.reasoning for answer in answers] == ["Look it up."] * len(CLIENTS)


@pytest.mark.parametrize(
    ("template", "reply", "count"),
    [
        ("Qwen2.5", REPLIES["hermes"], 2),
        ("Qwen3", REPLIES["hermes"], 2),
        ("Llama-3.1", REPLIES["llama3_json"].partition(";")[0], 1),
        ("Llama-3.1", REPLIES["llama3_json"], 2),
        ("Mistral", REPLIES["mistral"], 2),
        ("command-r-plus", REPLIES["command_r"], 2),
        ("command-r7b", REPLIES["command_r7b"], 2),
    ],
    ids=lambda value: str(value)[:14],
)
def test_conversation_goes_through_a_models_own_template_with_no_flag(start, template, reply, count):
    server = start(byte_tokenizer(public_template(template), special=MARKERS))
    server.llm.max_model_len = 16384
    assert len(list(converse(server, reply, CALLS[:count]))) == len(CLIENTS)


def test_two_streamed_calls_have_indexes_0_and_1(server):
    server.llm.say(REPLIES["hermes"])
    chunks = server.chunks("/v1/chat/completions", messages=HI, tools=[WEATHER])
    assert [call["index"] for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", [])] == [0, 1]


def test_parallel_calls_can_be_turned_off_in_either_protocol(server):
    server.llm.say(REPLIES["hermes"])
    message = server.chat(tools=[WEATHER], parallel_tool_calls=False)["choices"][0]["message"]
    assert (message["content"], len(message["tool_calls"])) == (None, 1)
    tools, choice = [{"name": "get_weather", "input_schema": {}}], {"type": "auto", "disable_parallel_tool_use": True}
    reply = server.post("/v1/messages", messages=HI, max_tokens=999, tools=tools, tool_choice=choice)
    assert [block["type"] for block in reply["content"]] == ["tool_use"]


def test_call_cut_short_comes_back_as_text(server):
    server.llm.say(REPLIES["hermes"])
    [choice] = server.chat(tools=[WEATHER], max_tokens=30)["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (REPLIES["hermes"][:30], "length")
