import jsonschema
import pytest

from jaxinfer.errors import RequestError, UsageError
from jaxinfer.text.conversation import Constraint, Conversation, ToolChoice
from jaxinfer.text.grammar import GrammarCompiler
from jaxinfer.text.tools.syntax import ToolCall
from jaxinfer.text.tools.table import NAMES, tool_syntax_named
from jaxinfer.text.turn import Turn
from tests.text.conversations import CONVERSATIONS, WEATHER
from tests.text.helpers import PLAIN_TEMPLATE, accepts, byte_tokenizer, public_template, write_at_random
from tests.text.replies import read
from tests.text.samples import CALLS, KINDS, MARKERS, REPLIES

HI = [{"role": "user", "content": "Hi"}]
CLOCK = {"type": "function", "function": {"name": "get_clock"}}
BYTES = byte_tokenizer()
THINKING_TEMPLATE = PLAIN_TEMPLATE + "{# </think> #}"


def make_turn(syntax=None, tokenizer=BYTES, *, messages=HI, tools=(WEATHER, CLOCK), reasoning=None, **fields):
    conversation = Conversation(messages=messages, tools=tools, **fields)
    return Turn(tokenizer, conversation, tool_call_parser=syntax, reasoning_parser=reasoning)


def compile_turn(turn, tokenizer=BYTES):
    return GrammarCompiler(tokenizer, tokenizer.vocab_size, tokenizer.eos_token_ids).compile("grammar", turn.grammar())


@pytest.mark.parametrize("syntax", NAMES)
def test_two_calls_are_read_after_reasoning(syntax):
    assert read(make_turn(syntax), f"<think>\nLook it up.\n</think>\n\n{REPLIES[syntax]}\n") == (
        "Look it up.",
        "",
        CALLS,
    )


@pytest.mark.parametrize("syntax", NAMES)
def test_only_the_first_call_is_kept_when_parallel_calls_are_off(syntax):
    assert read(make_turn(syntax, tool_choice=ToolChoice(parallel=False)), REPLIES[syntax]) == ("", "", CALLS[:1])


@pytest.mark.parametrize("syntax", NAMES)
def test_call_that_does_not_parse_comes_back_as_the_same_text(syntax):
    broken = REPLIES[syntax].replace('"city":', '"city"').replace("</function>", "").replace("city=", "city ")
    broken = (
        broken.replace("</arg_key>", "").replace('name="city"', "").replace("city:", "city ").partition("<|start|>")[0]
    )
    for text in (broken, " " + REPLIES[syntax][:24], "Plain <tool text [TOOL, {a} Action: none \n"):
        assert read(make_turn(syntax), text) == ("", text, [])


@pytest.mark.parametrize("syntax", NAMES)
def test_calls_are_text_when_tools_are_off(syntax):
    text = REPLIES[syntax].partition("<|start|>")[0]
    assert read(make_turn(syntax, tool_choice=ToolChoice(allowed=False)), text) == ("", text, [])


@pytest.mark.parametrize("syntax", NAMES)
def test_markers_inside_an_argument_do_not_end_the_call(syntax):
    call = ToolCall("get_weather", {"city": '\\" </tool_call> <|END_ACTION|> </TOOLCALL> [TOOL_CALLS] ``` "\n  x \\'})
    assert read(make_turn(syntax), tool_syntax_named(syntax).write(call)) == ("", "", [call])


@pytest.mark.parametrize(
    ("syntax", "text", "content", "calls"),
    [
        ("hermes", f"I will look.\n{REPLIES['hermes']} Done.", "I will look.\n\n Done.", CALLS),
        ("hermes", REPLIES["hermes"].removesuffix("</tool_call>"), "", CALLS),
        ("hermes", f"<tool_call>no</tool_call>{REPLIES['hermes']}", "<tool_call>no</tool_call>", CALLS),
        ("hermes", '<tool_call>{"name": "get_clock"}</tool_call>', "", [ToolCall("get_clock", {})]),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": NaN}}</tool_call>', None, []),
        ("llama3_json", "<|python_tag|>" + REPLIES["llama3_json"], "", CALLS),
        ("llama3_json", '{"name": "Ada", "age": 36}', None, []),
        ("mistral", "".join(f"[TOOL_CALLS]{c.name}[ARGS]{c.arguments_json}" for c in CALLS), "", CALLS),
        ("command_r", 'Action: ```json\n[{"tool_name": "directly-answer", "parameters": {}}]```', None, []),
        ("command_r7b", "<|START_RESPONSE|>Cold.<|END_RESPONSE|>", "Cold.", []),
    ],
)
def test_variations_of_a_syntax(syntax, text, content, calls):
    assert read(make_turn(syntax), text) == ("", text if content is None else content, calls)


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ("", {}),
        ("from=True, to = None, by=-1.5e3,", {"from": True, "to": None, "by": -1500}),
        ("""a=['x', False], b={"c": null, 'd': [true,]}""", {"a": ["x", False], "b": {"c": None, "d": [True]}}),
        ("""a='it's 5" long', b='\n', c=''""", {"a": """it's 5" long""", "b": "\n", "c": ""}),
        (r"""a='\'f(x=True)\', \n\x41\u00fc\d\\'""", {"a": "'f(x=True)', \nAü\\d\\"}),
        ('"odd key"=1', {"odd key": 1}),
        *((broken, None) for broken in ("1", "a=b", "a=g()", "a=1 + 2", "a='open", "a=1 2", "a=1e999")),
    ],
)
def test_pythonic_arguments_are_read_as_literals(written, arguments):
    text = f"<|tool_call_start|>[my-tools.find({written})]<|tool_call_end|>Looking."
    expected = (text, []) if arguments is None else ("Looking.", [ToolCall("my-tools.find", arguments)])
    assert read(make_turn("lfm2"), text)[1:] == expected


def test_pythonic_grammar_lets_optional_arguments_be_left_out_anywhere():
    parameters = {"properties": {key: {"type": "boolean"} for key in "abc"}, "required": ["b"]}
    tools = [
        {"function": {"name": "f", "parameters": parameters}},
        {"function": {"name": "g", "parameters": parameters | {"required": []}}},
    ]
    grammar = compile_turn(make_turn("lfm2", tools=tools, tool_choice=ToolChoice(required=True)))
    allowed = ["f(b=True)", "f(a=false, b=true)", "f(b=true, c=False)", "g()", "g(c=true)", "g(a=true, c=true)"]
    for call in [*allowed, "f()", "f(a=true)", "f(, b=true)", "f(b=1)", "g(d=true)"]:
        assert accepts(grammar, BYTES, f"<|tool_call_start|>[{call}]<|tool_call_end|>") == (call in allowed), call


def test_pythonic_grammar_takes_single_quotes_for_a_string_with_no_limits():
    tools = [{"function": {"name": "f", "parameters": {"properties": {"a": {"type": "string"}, "b": {"enum": ["x"]}}}}}]
    grammar = compile_turn(make_turn("pythonic", tools=tools, tool_choice=ToolChoice(required=True)))
    assert accepts(grammar, BYTES, r"[f(a='it\'s\n')]") and not accepts(grammar, BYTES, "[f(b='y')]")


def test_qwen3_5_takes_instructions_in_mid_conversation_without_changing_what_came_before():
    tokenizer = byte_tokenizer(public_template("Qwen3.5"))
    messages = [{"role": "system", "content": "Be brief."}, *HI]
    earlier = make_turn(tokenizer=tokenizer, messages=messages, add_generation_prompt=False).prompt
    later = make_turn(tokenizer=tokenizer, messages=[*messages, {"role": "developer", "content": "Plan first."}]).prompt
    assert later == f"{earlier}<|im_start|>user\nPlan first.<|im_end|>\n<|im_start|>assistant\n<think>\n"


def test_a_required_call_follows_the_reasoning_that_qwen3_5s_prompt_opens():
    tokenizer = byte_tokenizer(public_template("Qwen3.5"), added=["<think>", "</think>", *MARKERS])
    grammar = compile_turn(make_turn(tokenizer=tokenizer, tool_choice=ToolChoice(required=True)), tokenizer)
    assert accepts(grammar, tokenizer, "Hm.\n</think>\n\n" + REPLIES["qwen3_coder"])
    assert not accepts(grammar, tokenizer, "Hm.\n</think>\n\nNo call.")


@pytest.mark.parametrize("name", ["Nemotron-3", "Qwen3.5"])
def test_a_reply_starts_in_its_reasoning_unless_thinking_is_off(name):
    tokenizer = byte_tokenizer(public_template(name))
    assert read(make_turn(tokenizer=tokenizer), "Hm.\n</think>\n" + REPLIES["qwen3_coder"]) == ("Hm.", "", CALLS)
    assert read(make_turn(tokenizer=tokenizer, template_kwargs={"enable_thinking": False}), "Hi") == ("", "Hi", [])


def test_xml_values_take_their_types_from_the_schema():
    kinds = {"text": "string", "flag": "boolean", "items": "array", "maybe": ["string", "null"]}
    parameters = {"properties": {name: {"type": kind} for name, kind in kinds.items()}}
    values = {"text": "true", "flag": "True", "items": "[1]", "maybe": "null"}
    text = tool_syntax_named("qwen3_coder").write(ToolCall("f", values))
    turn = make_turn("qwen3_coder", tools=[{"function": {"name": "f", "parameters": parameters}}])
    assert read(turn, text)[2] == [ToolCall("f", {"text": "true", "flag": True, "items": [1], "maybe": None})]


def test_xml_strings_that_look_like_numbers_stay_strings_behind_a_reference():
    level = {"$ref": "#/$defs/Level"}
    parameters = {
        "$defs": {"Level": {"type": "string", "enum": ["1", "2"]}},
        "properties": {"level": level, "maybe": {"anyOf": [level, {"type": "null"}]}, "fixed": {"const": "true"}},
    }
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    turn = make_turn("qwen3_coder", tools=tools, tool_choice=ToolChoice(required=True))
    call = ToolCall("f", {"level": "1", "maybe": "2", "fixed": "true"})
    text = tool_syntax_named("qwen3_coder").write(call)
    assert read(turn, text)[2] == [call]
    assert accepts(compile_turn(turn), BYTES, text)
    assert not accepts(compile_turn(turn), BYTES, text.replace("1", "3"))


@pytest.mark.parametrize(
    ("template", "text", "reasoning", "content"),
    [
        (PLAIN_TEMPLATE, "\n<think>a\n\nb </thin</think> c", "a\n\nb </thin", "c"),
        (PLAIN_TEMPLATE, "<think>cut short </th", "cut short </th", ""),
        (PLAIN_TEMPLATE, "</think>\nNo thought", "", "No thought"),
        (PLAIN_TEMPLATE, " <thin", "", " <thin"),
        (PLAIN_TEMPLATE, "Write <think>a</think>", "", "Write <think>a</think>"),
        (PLAIN_TEMPLATE + "<think>\n\n", "a</think>b", "a", "b"),
        (PLAIN_TEMPLATE + "{# <|END_THINKING|> #}", "<|START_THINKING|>a<|END_THINKING|>b", "a", "b"),
    ],
)
def test_reasoning_is_separated(template, text, reasoning, content):
    assert read(make_turn(tokenizer=byte_tokenizer(template), tools=()), text) == (reasoning, content, [])


def test_reasoning_parser_none_leaves_it_in_the_content():
    assert read(make_turn(reasoning="none"), "<think>a</think>b") == ("", "<think>a</think>b", [])


@pytest.mark.parametrize("name", ["gemma", "Phi"])
def test_template_that_knows_no_tools_still_shows_them_to_the_model(name):
    messages = CONVERSATIONS["tool result"]["messages"]
    prompt = make_turn(tokenizer=byte_tokenizer(public_template(name)), messages=messages).prompt
    assert all(text in prompt for text in ("How far ahead", '"arguments": {"city": "Zürich"}', '{"celsius": 3}'))


@pytest.mark.parametrize(
    "markers",
    [
        pytest.param({}, marks=pytest.mark.slow, id="text"),
        pytest.param({"added": MARKERS}, marks=pytest.mark.slow, id="added"),
        pytest.param({"special": MARKERS}, id="special"),
    ],
)
@pytest.mark.parametrize("syntax", [*KINDS, "mistral", "command_r", "command_r7b", "openai"])
def test_whatever_the_grammar_of_a_required_call_allows_is_read_as_valid_calls(syntax, markers):
    tokenizer = byte_tokenizer(**markers)
    turn = make_turn(syntax, tokenizer, tool_choice=ToolChoice(required=True))
    grammar, names = compile_turn(turn, tokenizer), set()
    assert turn.needs_special_tokens == (
        "special" in markers and syntax not in ("command_r", "pythonic", "firefunction")
    )
    for seed in range(6):
        calls = turn.parser().push(write_at_random(grammar, tokenizer, seed), last=True)[2::3]
        assert calls and all(isinstance(call, ToolCall) for call in calls)
        for call in calls:
            names.add(call.name)
            schema = WEATHER["function"]["parameters"] if call.name == "get_weather" else {"maxProperties": 0}
            jsonschema.validate(call.arguments, schema)
    assert names == {"get_weather", "get_clock"}


@pytest.mark.parametrize("syntax", [name for name in NAMES if name not in ("llama3_json", "command_r", "openai")])
def test_grammar_allows_the_models_own_spelling_and_obeys_the_choice(syntax):
    def is_allowed(**choice):
        turn = make_turn(syntax, tool_choice=ToolChoice(required=True, **choice))
        return accepts(compile_turn(turn), BYTES, REPLIES[syntax])

    assert (is_allowed(), is_allowed(parallel=False), is_allowed(names=["get_clock"])) == (True, False, False)


@pytest.mark.parametrize("markers", ["added", "special"])
def test_model_may_reason_before_constrained_output(markers):
    tokenizer = byte_tokenizer(THINKING_TEMPLATE, **{markers: ["<think>", "</think>"]})
    turn = make_turn(tokenizer=tokenizer, tools=(), constraint=Constraint("choice", ["yes", "no"]))
    grammar = compile_turn(turn, tokenizer)
    assert accepts(grammar, tokenizer, "<think>\nHm, <b>.\n</think>\n\nyes") and accepts(grammar, tokenizer, "no")
    for seed in range(10):
        assert turn.parser().push(write_at_random(grammar, tokenizer, seed), last=True)[-1] in ("yes", "no")


def test_reasoning_that_the_prompt_opened_must_be_closed():
    tokenizer = byte_tokenizer(PLAIN_TEMPLATE + "<think>")
    grammar = compile_turn(make_turn(tokenizer=tokenizer, constraint=Constraint("regex", "a+")), tokenizer)
    assert accepts(grammar, tokenizer, "Hm</think>aa")
    assert not accepts(grammar, tokenizer, "aa") and not accepts(grammar, tokenizer, "</think>b</think>a")


@pytest.mark.parametrize("syntax", ["hermes", "llama3_json"])
def test_response_format_leaves_the_model_free_to_call_a_tool(syntax):
    schema = {"type": "object", "properties": {"name": {"const": "Ada"}}, "additionalProperties": False}
    grammar = compile_turn(make_turn(syntax, constraint=Constraint("json", schema, or_tool_calls=True)))
    assert accepts(grammar, BYTES, '{"name": "Ada"}') and accepts(
        grammar, BYTES, tool_syntax_named(syntax).write(CALLS[0])
    )
    assert not accepts(grammar, BYTES, "Hello")


def test_choices_that_cannot_be_met_are_refused():
    with pytest.raises(RequestError, match="no tools"):
        make_turn(tools=(), tool_choice=ToolChoice(required=True))
    with pytest.raises(RequestError, match="'other'"):
        make_turn(tool_choice=ToolChoice(required=True, names=["other"]))
    with pytest.raises(UsageError, match="hermes"):
        tool_syntax_named("morse")


def call_of(city):
    return {"id": city, "function": {"name": "get_weather", "arguments": {"city": city}}}


def result_of(city):
    return {"role": "tool", "tool_call_id": city, "content": f"Cold in {city}"}


def prompt_of(template, *messages):
    return make_turn(tokenizer=byte_tokenizer(public_template(template)), messages=messages).prompt


def test_several_calls_go_back_to_llama_as_turns_of_one_call_and_its_own_result():
    both = {"role": "assistant", "tool_calls": [call_of("Oslo"), call_of("Rome")]}
    oslo, rome = ([{"role": "assistant", "tool_calls": [call_of(city)]}, result_of(city)] for city in ("Oslo", "Rome"))
    assert prompt_of("Llama-3.1", *HI, both, rome[1], oslo[1]) == prompt_of("Llama-3.1", *HI, *oslo, *rome)


def test_users_text_after_a_result_reaches_mistral():
    asked = {"role": "assistant", "tool_calls": [call_of("Oslo")]}
    prompt = prompt_of("Mistral", *HI, asked, result_of("Oslo"), {"role": "user", "content": "Be brief."})
    assert "Cold in Oslo\n\nBe brief." in prompt


def test_opening_system_messages_are_joined_only_for_a_template_that_refuses_several():
    opening = [{"role": "system", "content": "Be brief."}, {"role": "developer", "content": "Be kind."}]
    assert "[INST]Be brief.\n\nBe kind.\n\nHi[/INST]" in prompt_of("Mistral", *opening, *HI)
    assert "<|im_start|>system\nBe kind." in prompt_of("Qwen2.5", *opening, *HI)


@pytest.mark.parametrize("mention", ["You have no tools.", "{{ messages[0].tools }}", "{{ messages[0]['tools'] }}"])
def test_template_that_only_mentions_tools_still_shows_them_to_the_model(mention):
    assert "How far ahead" in make_turn(tokenizer=byte_tokenizer(PLAIN_TEMPLATE + mention)).prompt


def test_role_that_the_template_would_leave_out_is_refused():
    with pytest.raises(RequestError, match=r"messages\[1\] has the role 'human'"):
        prompt_of("Qwen2.5", *HI, {"role": "human", "content": "Listen."})
    assert "<narrator>Listen." in make_turn(messages=[{"role": "narrator", "content": "Listen."}], tools=()).prompt


def test_xml_call_is_read_without_its_opener():
    text = "I will look.\n" + REPLIES["qwen3_coder"].removeprefix("<tool_call>\n")
    assert read(make_turn("qwen3_coder"), text) == ("", "I will look.", CALLS)
    assert read(make_turn("qwen3_coder"), "Write <function=f> there.") == ("", "Write <function=f> there.", [])


@pytest.mark.parametrize(
    ("schema", "written"),
    [
        ({"type": ["string", "null"], "description": "A place"}, "where: str"),
        ({"type": ["string", "integer", "object"]}, "where: Union[str,int]"),
        ({"type": "object"}, "where: Dict[str, "),
        ({"type": "object", "additionalProperties": {"type": ["integer", "null"]}}, "where: Dict[str, int]"),
        ({"type": "null"}, "where: "),
        (True, "where: "),
    ],
)
def test_command_r_is_shown_parameters_that_its_template_cannot_write(schema, written):
    tools = [{"function": {"name": "go", "parameters": {"required": ["where"], "properties": {"where": schema}}}}]
    assert written in make_turn(tokenizer=byte_tokenizer(public_template("command-r-plus")), tools=tools).prompt


@pytest.mark.parametrize("syntax", ["hermes", "qwen3_coder"])
def test_required_call_passes_over_a_pattern_that_looks_ahead_and_keeps_the_others(syntax):
    patterns = {"to": r"^(?!\.)[a-z.]+@[a-z]+$", "pattern": "^[0-9]+$"}
    properties = {name: {"type": "string", "pattern": pattern} for name, pattern in patterns.items()}
    tools = [{"function": {"name": "send", "parameters": {"properties": properties}}}]
    grammar = compile_turn(make_turn(syntax, tools=tools, tool_choice=ToolChoice(required=True)))
    for value, is_allowed in [("12", True), ("ab", False)]:
        call = tool_syntax_named(syntax).write(ToolCall("send", {"to": "a@b", "pattern": value}))
        assert accepts(grammar, BYTES, call) == is_allowed


@pytest.mark.parametrize(
    ("begun", "reasoning", "content"), [("<think>Hm", "a", "b"), ("<think>Hm</think>So", "", "a</think>b")]
)
def test_reasoning_that_a_continued_message_left_open_goes_on(begun, reasoning, content):
    turn = make_turn(messages=[*HI, {"role": "assistant", "content": begun}], continue_final_message=True)
    assert read(turn, "a</think>b") == (reasoning, content, [])
