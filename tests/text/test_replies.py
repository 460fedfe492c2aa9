"""Replies that are long, cut off or loosely written, and the grammars of strict and allowed tools."""

import contextlib
import json
import random

import jsonschema
import pytest

from jaxinfer.errors import RequestError
from jaxinfer.text.conversation import Conversation, ToolChoice
from jaxinfer.text.reasoning import Reasoning
from jaxinfer.text.tools.syntax import ToolCall, ToolCallArguments, ToolCallStart
from jaxinfer.text.tools.table import NAMED, NAMES
from jaxinfer.text.turn import Turn
from tests.text.conversations import WEATHER
from tests.text.helpers import accepts, byte_tokenizer, write_at_random
from tests.text.replies import pieces_of, read
from tests.text.samples import CALLS, KINDS, MARKERS, REPLIES
from tests.text.test_turn import BYTES, CLOCK, compile_turn, make_turn

REQUIRED = ToolChoice(required=True)
LONG = ToolCall("get_weather", {"city": 'A "long"\nname, é 🌍. ' * 20})
STRICT_WEATHER = {"type": "function", "function": WEATHER["function"] | {"strict": True}}


def tool_with(properties, **fields):
    return {"function": {"name": "f", "parameters": {"type": "object", "properties": properties, **fields}}}


@pytest.mark.parametrize("syntax", NAMES)
def test_long_arguments_are_sent_as_they_are_written(syntax):
    text, parser, sent = NAMED[syntax].write(LONG), make_turn(syntax).parser(), ""
    for character in text[: text.rindex("🌍") + 1]:
        sent += "".join(piece.text for piece in parser.push(character, last=False) if type(piece) is ToolCallArguments)
    assert sent == LONG.arguments_json.removesuffix('. "}')
    assert read(make_turn(syntax), text) == ("", "", [LONG])


@pytest.mark.parametrize("syntax", ["qwen3_coder", "deepseek_v32"])
def test_long_list_between_tags_is_sent_as_it_is_written(syntax):
    call = ToolCall("f", {"edits": [{"old": "a" * 100, "new": "END"}]})
    parser = make_turn(syntax, tools=[tool_with({"edits": {"type": "array"}})]).parser()
    pieces = parser.push(NAMED[syntax].write(call).partition("END")[0], last=False)
    assert pieces == [ToolCallStart("f"), ToolCallArguments(call.arguments_json.partition("END")[0])]


@pytest.mark.parametrize("syntax", KINDS)
@pytest.mark.parametrize("choice", [REQUIRED, ToolChoice()], ids=["required", "auto"])
def test_reply_cut_anywhere_in_its_second_call_gives_the_first_and_no_markup(syntax, choice):
    turn, text = make_turn(syntax, tool_choice=choice), REPLIES[syntax]
    is_first_whole = False
    for length in range(len(text) + 1):
        pieces = pieces_of(turn, [text[:length]], cut=True)
        calls = [call for kind, call in pieces if kind is ToolCall]
        assert calls == CALLS[: len(calls)] and bool(calls) >= is_first_whole
        is_first_whole = bool(calls)
        if calls or choice.required:
            assert [kind for kind, _ in pieces] == [ToolCallStart, ToolCallArguments, ToolCall] * len(calls), length
    assert calls == CALLS


def test_long_call_that_is_cut_off_is_left_unfinished():
    pieces = pieces_of(make_turn("hermes"), ["So.", NAMED["hermes"].write(LONG)[:200]], cut=True)
    assert [kind for kind, _ in pieces] == [str, ToolCallStart, ToolCallArguments]


def test_long_call_that_turns_out_broken_comes_back_as_text_and_the_next_is_read():
    broken = NAMED["hermes"].write(LONG).replace('"}}', '" oops}}')
    assert read(make_turn("hermes"), broken + REPLIES["hermes"]) == ("", broken, CALLS)


@pytest.mark.parametrize("outer", ["{}", "<tool_call>\n{}\n</tool_call>", "{}\n</tool_call>"])
def test_two_function_blocks_are_two_calls_whatever_is_around_them(outer):
    blocks = REPLIES["qwen3_coder"].replace("<tool_call>\n", "").replace("\n</tool_call>", "")
    assert read(make_turn("qwen3_coder"), outer.format(blocks), everywhere=True) == ("", "", CALLS)


@pytest.mark.parametrize("syntax", [name for name in KINDS if name != "llama3_json"])
def test_calls_that_end_a_thought_that_is_never_closed_are_calls(syntax):
    turn, calls = make_turn(syntax), REPLIES[syntax]
    assert read(turn, f"<think>Hm.\n{calls}\n") == ("Hm.", "", CALLS)
    assert read(turn, f"<think>{calls} or rather\n{calls}") == (f"{calls} or rather", "", CALLS)
    assert read(turn, f"<think>Maybe {calls}</think>No.") == (f"Maybe {calls}", "No.", [])
    assert read(turn, f"<think>Maybe {calls}", cut=True) == (f"Maybe {calls}", "", [])
    assert read(turn, f"<think>Maybe {calls[:60]}</think>{calls}") == (f"Maybe {calls[:60]}".rstrip(), "", CALLS)


def test_reasoning_goes_on_streaming_after_it_mentions_a_call():
    text = f"Maybe {REPLIES['hermes']} or <tool_call> would do"
    assert make_turn("hermes").parser().push(f"<think>{text}", last=False) == [Reasoning(text)]


def test_gpt_oss_is_read_by_its_channels():
    turn = make_turn("openai", reasoning="openai_gptoss")
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    preamble = "<|channel|>commentary<|message|>Looking.<|end|><|start|>assistant"
    assert read(turn, f"{thought}<|channel|>final<|message|>Cold.", everywhere=True) == ("Hm.", "Cold.", [])
    assert read(turn, thought + preamble + REPLIES["openai"]) == ("Hm.", "Looking.", CALLS)


@pytest.mark.parametrize(
    "body",
    [
        '{"arguments": {"a": 1}, "name": "f"}',
        '{"type": "function", "name": "f", "parameters": {"a": 1,}}',
        '{"name": "f", "arguments": "{\\"a\\": 1}"}',
        '[{"name": "f", "arguments": {"a": 0, "a": 1}}]',
    ],
)
def test_call_in_json_may_be_spelled_in_other_ways(body):
    assert read(make_turn("hermes"), f"<tool_call>{body}</tool_call>") == ("", "", [ToolCall("f", {"a": 1})])


@pytest.mark.parametrize(("written", "value"), [("7", 7), ("true", "true"), ('"a"', '"a"'), ("7 up", "7 up")])
def test_bare_value_is_read_only_as_a_type_that_its_schema_allows(written, value):
    turn = make_turn("glm47", tools=[tool_with({"a": {"type": ["string", "integer"]}})])
    assert read(turn, NAMED["glm47"].write(ToolCall("f", {"a": written})))[2] == [ToolCall("f", {"a": value})]


@pytest.mark.parametrize("syntax", ["hermes", "qwen3_coder", "lfm2", "gemma4"])
def test_odd_schema_is_followed_or_refused_with_a_reason(syntax):
    odd = [
        True,
        [],
        {"$ref": "#/properties/a"},
        {"$ref": 1},
        {"type": []},
        {"type": [{}]},
        {"enum": []},
        {"anyOf": [1]},
    ]
    odd += [{"type": "string", "enum": [1]}, {"items": 1, "maxItems": -1}, {"properties": 1, "required": [{}]}]
    for schema in odd:
        turn = make_turn(syntax, tools=[tool_with({"a": schema})], tool_choice=REQUIRED)
        call = ToolCall("f", {"a": "x"})
        assert read(turn, NAMED[syntax].write(call))[2] == [call]
        with contextlib.suppress(RequestError):
            compile_turn(turn)


def test_answer_in_json_is_not_held_back_by_a_syntax_with_no_marker():
    assert make_turn("llama3_json").parser().push('{"age": 36, "bio', last=False) == ['{"age": 36, "bio']


def test_arguments_are_those_that_pythons_json_reads():
    chance, turn = random.Random(0), make_turn("hermes")

    def value(depth):
        text = "".join(chance.choices("a\"\\/\n\t\0é🌍'<>{}[],: ", k=chance.randint(0, 12)))
        plain = [text, chance.randint(-(10**20), 10**20), chance.gauss(0, 1e9), True, None]
        nested = [[value(depth - 1) for _ in "ab"], {text: value(depth - 1)}, [], {}] if depth else []
        return chance.choice(plain + nested)

    for index in range(40):
        arguments = json.dumps({"a": value(3), "b": value(2)}, ensure_ascii=index % 2, indent=index % 3 or None)
        [call] = read(turn, f'<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call>')[2]
        assert call.arguments_json == json.dumps(json.loads(arguments), ensure_ascii=False)


def test_half_a_surrogate_pair_and_endless_nesting_do_no_harm():
    text = '<tool_call>{"name": "f", "arguments": {"a": %s}}</tool_call>'
    assert read(make_turn("hermes"), text % '"\\ud83d!"')[2] == [ToolCall("f", {"a": "\ufffd!"})]
    deep = text % ("[" * 2000 + "]" * 2000)
    assert read(make_turn("hermes"), deep) == ("", deep, [])


@pytest.mark.slow
@pytest.mark.parametrize("syntax", NAMES)
def test_damaged_replies_are_read_the_same_however_they_are_cut(syntax):
    chance, turn = random.Random(0), make_turn(syntax)
    for _ in range(30):
        text = chance.choice(["", "So. ", "<think>"]) + chance.choice(
            [REPLIES[syntax], NAMED[syntax].write(LONG, *CALLS)]
        )
        for _ in range(chance.randint(1, 3)):
            start, source = chance.randrange(len(text) + 1), chance.randrange(len(text) + 1)
            inserted = chance.choice(["", " ", "</think>", text[source : source + 30]])
            text = text[:start] + inserted + text[start + chance.choice([0, 1, 9, 999]) :]
        read(turn, text, cut=chance.random() < 0.5)


@pytest.mark.parametrize("markers", [pytest.param((), marks=pytest.mark.slow), MARKERS], ids=["text", "special"])
@pytest.mark.parametrize("syntax", KINDS)
def test_strict_tool_obeys_its_schema_while_the_model_is_free_to_answer(syntax, markers):
    tokenizer = byte_tokenizer(special=markers)
    grammar = compile_turn(make_turn(syntax, tokenizer, tools=[STRICT_WEATHER, CLOCK]), tokenizer)
    write, before = NAMED[syntax].write, "" if syntax == "llama3_json" else "I will look.\n"
    allowed = ["", 'a < b, {"name": "Ada"}', '{"name": "Ada"}', before + write(CALLS[0])]
    allowed.append(write(ToolCall("get_clock", {"zone": "CET", "hours": [12]})))
    refused = [ToolCall("get_weather", {}), ToolCall("get_weather", {"city": "Oslo", "days": "two"})]
    assert [text for text in allowed if not accepts(grammar, tokenizer, text)] == []
    assert [call for call in refused if accepts(grammar, tokenizer, before + write(call))] == []


def test_strict_tool_cannot_be_called_freely_by_leaving_out_the_outer_tag():
    grammar = compile_turn(make_turn("qwen3_coder", tools=[STRICT_WEATHER]))
    bare = NAMED["qwen3_coder"].write(CALLS[1]).removeprefix("<tool_call>\n")
    assert accepts(grammar, BYTES, bare) and not accepts(grammar, BYTES, bare.replace("city", "town"))


def test_reply_is_free_when_no_tool_is_strict():
    assert make_turn("hermes").grammar() is None
    assert make_turn("hermes", tools=[STRICT_WEATHER], tool_choice=ToolChoice(allowed=False)).grammar() is None


@pytest.mark.parametrize("syntax", KINDS)
def test_only_allowed_tools_may_be_called_and_all_stay_in_the_prompt(syntax):
    turn = make_turn(syntax, tool_choice=ToolChoice(names=["get_clock"]))
    grammar, clock = compile_turn(turn), NAMED[syntax].write(ToolCall("get_clock", {}))
    assert turn.prompt == make_turn(syntax).prompt
    assert accepts(grammar, BYTES, "Hello") and accepts(grammar, BYTES, clock)
    assert not accepts(grammar, BYTES, NAMED[syntax].write(CALLS[0]))
    assert read(turn, NAMED[syntax].write(CALLS[0]))[2] == []


@pytest.mark.slow
@pytest.mark.parametrize("syntax", ["qwen3_coder", "lfm2", "deepseek_v32", "gemma4"])
def test_nested_and_recursive_arguments_obey_their_schema_in_any_notation(syntax):
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/Node"}, "on": {"type": "boolean"}}}
    properties = {
        "node": {"$ref": "#/$defs/Node"},
        "tags": {"type": "array", "items": {"enum": ["a", "b"]}, "minItems": 1, "maxItems": 3},
        "size": {"anyOf": [{"type": "integer", "minimum": 1, "maximum": 9}, {"enum": ["big"]}, {"type": "null"}]},
    }
    definitions = {"$defs": {"Node": node | {"additionalProperties": False}}}
    tool, tokenizer = tool_with(properties, required=list(properties), **definitions), byte_tokenizer(special=MARKERS)
    turn = make_turn(syntax, tokenizer, tools=[tool], tool_choice=ToolChoice(required=True, parallel=False))
    grammar = compile_turn(turn, tokenizer)
    for seed in range(8):
        [call] = read(turn, write_at_random(grammar, tokenizer, seed))[2]
        jsonschema.validate(call.arguments, tool["function"]["parameters"])


def test_saying_that_no_tool_is_needed_costs_no_call_beside_it():
    turn, syntax, no_tool = make_turn("command_r"), NAMED["command_r"], ToolCall("directly-answer", {})
    for calls in ([no_tool, *CALLS], [*CALLS, no_tool]):
        assert read(turn, syntax.write(*calls)) == ("", "", CALLS)
    assert read(turn, syntax.write(no_tool)) == ("", syntax.write(no_tool), [])


@pytest.mark.parametrize("syntax", ["qwen3_coder", "pythonic"])
def test_each_argument_brings_into_the_grammar_only_the_definitions_that_it_refers_to(syntax):
    definitions = {f"d{number}": {"type": "array", "description": "a" * 2000} for number in range(20)}
    definitions["d0"]["items"] = {"$ref": "#/properties/size"}
    properties = {name: {"$ref": f"#/$defs/{name}"} for name in definitions} | {"size": {"type": "integer"}}
    turn = make_turn(syntax, tools=[tool_with(properties, **{"$defs": definitions})], tool_choice=REQUIRED)
    for item, is_allowed in ((1, True), ("a", False)):
        assert accepts(compile_turn(turn), BYTES, NAMED[syntax].write(ToolCall("f", {"d0": [item]}))) == is_allowed


def test_grammar_that_would_be_far_larger_than_its_schema_is_refused_before_it_is_whole():
    properties = {f"p{number}": {"$ref": "#/$defs/big", "title": str(number)} for number in range(1000)}
    tool = tool_with(properties, **{"$defs": {"big": {"type": "object", "description": "a" * 30_000}}})
    with pytest.raises(RequestError, match="over the limit of 262144"):
        make_turn("qwen3_coder", tools=[tool], tool_choice=REQUIRED).grammar()


def test_endless_chain_of_references_is_refused_with_a_reason():
    chain = {f"d{number}": {"properties": {"a": {"$ref": f"#/$defs/d{number + 1}"}}} for number in range(300)}
    tool = tool_with({"a": {"$ref": "#/$defs/d0"}}, **{"$defs": chain})
    with pytest.raises(RequestError, match="chain of"):
        make_turn("gemma4", tools=[tool], tool_choice=REQUIRED).grammar()


def test_message_that_is_continued_may_have_its_reasoning_as_a_part():
    parts = [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "It is"}]
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": parts}]
    assert Turn(BYTES, Conversation(messages=messages, continue_final_message=True)).prompt.endswith("It is")
