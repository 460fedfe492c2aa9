"""Replies in the shapes of OpenAI's guide to Harmony, and in those that gpt-oss writes besides."""

import json

import jsonschema
import pytest

from jaxinfer.text.conversation import Constraint, ToolChoice
from jaxinfer.text.reasoning import Reasoning
from jaxinfer.text.tools.syntax import ToolCall, ToolCallArguments, ToolCallStart
from tests.text.conversations import WEATHER
from tests.text.helpers import accepts, byte_tokenizer, public_template, write_at_random
from tests.text.replies import pieces_of, read
from tests.text.test_turn import HI, compile_turn, make_turn

MARKERS = [f"<|{name}|>" for name in ("start", "end", "message", "channel", "constrain", "return", "call")]
NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm.{NEXT}"
FINAL = "<|channel|>final<|message|>"
PREAMBLE = f"<|channel|>commentary<|message|>Looking.{NEXT}"
OSLO = ToolCall("get_weather", {"city": "Oslo"})
CALL = f"<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{OSLO.arguments_json}"


def named_turn(**fields):
    return make_turn("openai", reasoning="openai_gptoss", **fields)


def own_tokenizer():
    return byte_tokenizer(public_template("gpt-oss"), special=MARKERS)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{FINAL}Cold.", ("", "Cold.", [])),
        (f"{THOUGHT}{THOUGHT}{FINAL}a < b", ("Hm.\n\nHm.", "a < b", [])),
        (f"{PREAMBLE}{THOUGHT}{FINAL}Cold.<|return|>", ("Hm.", "Looking.\n\nCold.", [])),
        (f"{THOUGHT}{PREAMBLE}{CALL}<|call|>", ("Hm.", "Looking.", [OSLO])),
        (f"{THOUGHT}<|channel|>final <|constrain|>json<|message|>{{}}", ("Hm.", "{}", [])),
        (f"{THOUGHT}{FINAL}Send it to=functions.f", ("Hm.", "Send it to=functions.f", [])),
        (f"{THOUGHT}<|channel|>final Cold.", ("Hm.", "Cold.", [])),
        (f"{THOUGHT}<|channel|>analysis to=python code<|message|>1 + 1", ("Hm.\n\n1 + 1", "", [])),
        (CALL.replace('":', '"'), ("", '{"city" "Oslo"}', [])),
        (" to be continued", ("", " to be continued", [])),
    ],
)
def test_each_message_is_read_by_its_header(text, expected):
    assert read(named_turn(), text) == expected


@pytest.mark.parametrize(
    "header",
    [
        " to=functions.get_weather<|channel|>commentary json",
        " to=functions.get_weather<|channel|>analysis",
        "<|channel|>analysis to=functions.get_weather code",
        "<|channel|>commentary to=get_weather<|constrain|>json",
        "<|channel|>commentary to=functions.get_weather<|channel|>commentary",
    ],
)
@pytest.mark.parametrize("before", ["", THOUGHT], ids=["first", "after a thought"])
def test_a_message_to_a_function_is_a_call_on_any_channel(before, header):
    assert read(named_turn(), f"{before}{header}<|message|>{OSLO.arguments_json}")[1:] == ("", [OSLO])


@pytest.mark.parametrize("reply", [f"{THOUGHT}{PREAMBLE}{CALL}", f"{THOUGHT}{FINAL}Looking."])
def test_a_reply_that_is_cut_after_any_token_shows_no_header(reply):
    tokenizer, turn = byte_tokenizer(special=MARKERS), named_turn()
    ids = tokenizer.encode(reply, add_special_tokens=False)
    for length in range(len(ids)):
        for kind, value in pieces_of(turn, [tokenizer.decode(ids[:length])], cut=True):
            assert {Reasoning: "Hm.", str: "Looking."}[kind].startswith(value), length


def test_reasoning_and_long_arguments_are_sent_as_they_are_written():
    parser, begun = named_turn().parser(), '{"city": "' + "a" * 80
    assert parser.push("<|channel|>analysis<|message|>Hm", last=False) == [Reasoning("Hm")]
    pieces = parser.push(NEXT + CALL.replace(OSLO.arguments_json, begun), last=False)
    assert pieces == [ToolCallStart("get_weather"), ToolCallArguments(begun)]


def test_an_answer_that_the_prompt_began_goes_on_as_content():
    messages = [*HI, {"role": "assistant", "content": "It is"}]
    turn = make_turn(None, own_tokenizer(), messages=messages, continue_final_message=True)
    assert turn.prompt.endswith(f"{FINAL}It is")
    assert read(turn, " cold.") == ("", " cold.", [])


@pytest.mark.parametrize("names", [None, ("get_weather",)], ids=["required", "named"])
def test_a_required_call_may_follow_a_thought_and_whatever_is_allowed_reads_as_one(names):
    tokenizer = own_tokenizer()
    turn = make_turn(None, tokenizer, tool_choice=ToolChoice(required=True, names=names))
    grammar = compile_turn(turn, tokenizer)
    assert accepts(grammar, tokenizer, THOUGHT + CALL) and accepts(grammar, tokenizer, CALL)
    assert not accepts(grammar, tokenizer, f"{THOUGHT}{FINAL}Cold.")
    for seed in range(5):
        _, content, [call] = read(turn, write_at_random(grammar, tokenizer, seed))
        assert content == "" and call.name in (names or ("get_weather", "get_clock"))


def test_structured_output_follows_a_thought_and_comes_back_bare():
    tokenizer, schema = own_tokenizer(), WEATHER["function"]["parameters"] | {"additionalProperties": False}
    turn = make_turn(None, tokenizer, tools=(), constraint=Constraint("json", schema))
    grammar = compile_turn(turn, tokenizer)
    assert accepts(grammar, tokenizer, THOUGHT + FINAL + OSLO.arguments_json)
    assert not accepts(grammar, tokenizer, f"{THOUGHT}{FINAL}Cold.")
    for seed in range(5):
        jsonschema.validate(json.loads(read(turn, write_at_random(grammar, tokenizer, seed))[1]), schema)
