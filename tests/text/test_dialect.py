"""What is learned from chat templates. The expected replies are the templates' own renderings."""

import json
import re
from functools import partial
from itertools import product
from os.path import commonprefix

import pytest

from jaxinfer.text.chat_template import TemplateRefusalError, run_template
from jaxinfer.text.conversation import Conversation, ToolChoice
from jaxinfer.text.dialect import tool_call_warning
from jaxinfer.text.grammar import GrammarCompiler
from jaxinfer.text.tools.syntax import ToolCall
from jaxinfer.text.turn import Turn
from tests.text.conversations import PUBLIC_TEMPLATES, SPECIAL_TOKENS
from tests.text.helpers import PLAIN_TEMPLATE, accepts, byte_tokenizer, public_template
from tests.text.replies import read

PATHS = sorted(PUBLIC_TEMPLATES.parent.glob("*templates/*.jinja"))
ASKED = [{"role": "user", "content": "Edit it."}]


def typed(kind, **more):
    return {"type": kind, "description": "Any", **more}


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    return {"type": "function", "function": {"name": name, "description": "Does it", "parameters": parameters}}


SPAN = typed("object", properties={"from": typed("integer"), "note": typed("string")})
TOOLS = [
    tool("write-file", body=typed("string"), count=typed("string"), spans=typed("array", items=SPAN)),
    tool("search", exact=typed("boolean"), query=typed("string")),
]
BODY = 'def f(a):\n\tif a < 1 and a != "\\n":\n        return {\'Grüße\': ["世界 🌍"]}'
CALLS = [
    ToolCall("write-file", {"body": BODY, "count": "12", "spans": [{"from": 1, "note": 'é "x",\ny'}, {"from": -2}]}),
    ToolCall("search", {"exact": True, "query": "naïve"}),
]

WRITE_NO_CALLS = {
    "gemma-2": None,
    "Phi-3.5": None,
    "SmolLM3": None,
    "rwkv": None,
    "LFM2": '<|tool_call_start|>[search(exact=True, query="naïve")]<|tool_call_end|>',
    "granite-3.3": '<|tool_call|>[{"name": "search", "arguments": {"exact": true, "query": "naïve"}}]',
    # These fail in Jinja's sandbox, as they do in transformers.
    "MiroThinker": None,
    **dict.fromkeys(
        ("Kimi-K2-Instruct", "Kimi-K2-Thinking"),
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.search:0<|tool_call_argument_begin|>"
        '{"exact": true, "query": "naïve"}<|tool_call_end|><|tool_calls_section_end|>',
    ),
}
"""With a reply in the syntax that the model's makers give, or None for the one that our own instructions ask for."""
OTHER_JSON_STYLES = ("Seed-OSS", "Reka", "command-r-plus")
"""Python's notation, escapes for all but ASCII, and indentation: they are read, but a grammar asks for plain JSON."""


def tokenizer_for(template):
    markers = set(re.findall(r"<[|｜][^<>\s']+[|｜]>|<[\w/:|]+>|\[/?[A-Z_]+\]|｜DSML｜|\[e~\[", template))
    return byte_tokenizer(template, special=sorted(markers - {"<s>", "</s>"}))


def turn_for(tokenizer, tools=TOOLS, **fields):
    return Turn(tokenizer, Conversation(messages=ASKED, tools=tools, **fields))


def rendering(template, message=None):
    """In the first shape that the template takes."""
    for tools in ({"tools": TOOLS}, {}, {"functions": "[]", "datetime": "today"}):
        variables = {**SPECIAL_TOKENS, **tools, "add_generation_prompt": message is None}
        try:
            return run_template(template, variables | {"messages": [*ASKED, message] if message else ASKED})
        except TemplateRefusalError:
            continue
    return ""


def as_generated(tokenizer, turn, message):
    """The tokens that the rendering adds to the prompt, up to one at which the engine would stop."""
    template = tokenizer.chat_templates["default"]
    prompt, whole = (
        tokenizer.encode(rendering(template, each).rpartition("Edit it.")[2], add_special_tokens=False)
        for each in (None, message)
    )
    reply = whole[len(commonprefix([prompt, whole])) :]  # noqa: RUF071
    stops = turn.stop_token_ids | tokenizer.eos_token_ids
    text = tokenizer.decode(reply[: next((index for index, id_ in enumerate(reply) if id_ in stops), None)])
    if "SYSTEM_TOKEN" in text or "<|CHATBOT_TOKEN|>" in text:  # Command R puts instructions after the last turn
        text = text.rpartition("<|CHATBOT_TOKEN|>")[2].partition("<|START_OF_TURN_TOKEN|>")[0]
    text = text.removesuffix("<|message_sep|>\n\n")  # GigaChat 3 also begins a call with it, so it cannot stop there
    return text if turn.starts_in_reasoning else text.removeprefix(turn.reasoning.closer)


def written_calls(tokenizer, turn, calls):
    for encode, content in product([dict, partial(json.dumps, ensure_ascii=False)], ["", None]):
        listed = [
            {
                "id": f"abcdefgh{index}",
                "type": "function",
                "function": {"name": call.name, "arguments": encode(call.arguments)},
            }
            for index, call in enumerate(calls)
        ]
        text = as_generated(tokenizer, turn, {"role": "assistant", "content": content, "tool_calls": listed})
        if calls[0].name in text:
            return text
    return ""


@pytest.mark.slow
@pytest.mark.skipif(not PATHS, reason="other projects' chat templates are not beside this checkout")
@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_every_public_template_has_its_calls_read_back_and_allowed_by_the_grammar(path):
    tokenizer = tokenizer_for(path.read_text())
    assert tool_call_warning(tokenizer) is None
    turn = turn_for(tokenizer)
    if names := [name for name in WRITE_NO_CALLS if name in path.name]:
        assert not written_calls(tokenizer, turn, CALLS[:1])
        hermes = f'<tool_call>{{"name": "search", "arguments": {CALLS[1].arguments_json}}}</tool_call>'
        assert read(turn, WRITE_NO_CALLS[names[0]] or hermes) == ("", "", CALLS[1:])
        return
    replies = [(written_calls(tokenizer, turn, CALLS), CALLS)]
    if "search" not in replies[0][0]:  # It takes one call in a turn.
        replies = [(written_calls(tokenizer, turn, [call]), [call]) for call in CALLS]
    strict = [each | {"function": each["function"] | {"strict": True}} for each in TOOLS]
    compiler = GrammarCompiler(tokenizer, tokenizer.vocab_size, tokenizer.eos_token_ids)
    turns = [turn_for(tokenizer, tool_choice=ToolChoice(required=True)), turn_for(tokenizer, strict)]
    for text, calls in replies:
        assert read(turn, text) == ("", "", calls)
        if turn.starts_in_reasoning and turn.reasoning.closer not in text:
            text = turn.reasoning.closer + text
        for constrained in () if any(name in path.name for name in OTHER_JSON_STYLES) else turns:
            grammar = compiler.compile("grammar", constrained.grammar())
            assert accepts(grammar, tokenizer, text.rstrip())
            assert not accepts(grammar, tokenizer, text.rstrip().replace("spans", "spams").replace("query", "quarry"))


@pytest.mark.slow
@pytest.mark.skipif(not PATHS, reason="other projects' chat templates are not beside this checkout")
@pytest.mark.parametrize("path", [path for path in PATHS if "MiroThinker" not in path.name], ids=lambda path: path.stem)
def test_every_public_template_has_its_answer_read_back_to_the_end_of_the_turn(path):
    tokenizer = tokenizer_for(path.read_text())
    turn = turn_for(tokenizer)
    reasoning = dict.fromkeys(("reasoning_content", "thinking"), "Pondering.")
    text = as_generated(tokenizer, turn, {"role": "assistant", "content": "Done.", **reasoning})
    if turn.starts_in_reasoning and turn.reasoning.closer not in text:
        text = turn.reasoning.closer + text
    if "Pondering." in text and not turn.starts_in_reasoning and turn.reasoning.opener not in text:
        text = turn.reasoning.opener + text  # the prompt has an empty thought
    thought, content, calls = read(turn, text)
    assert (thought, content.strip(), calls) == ("Pondering." if "Pondering." in text else "", "Done.", [])


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("gemma-2", ["<end_of_turn>"]),
        ("Phi-3.5", ["<|end|>"]),
        ("GLM-4.6", ["<|user|>", "<|observation|>"]),
        ("gpt-oss", ["<|return|>", "<|call|>"]),
        ("command-r7b", ["<|END_OF_TURN_TOKEN|>"]),
        ("medium-v3.1", ["<|eot_id|>", "<|eom_id|>"]),
        ("GigaChat3-10B", []),
    ],
)
def test_end_of_a_turn_is_found_in_the_template(name, ends):
    tokenizer = tokenizer_for(public_template(name))
    assert turn_for(tokenizer).stop_token_ids == {tokenizer.added_tokens[end] for end in ends}


def made_up(call, start="", separator="", end=""):
    """A template of our own, with `call` for each call, whose function is `f`."""
    return (
        "{{ tools | tojson }}{% for m in messages %}<|{{ m.role }}|>"
        "{% if m.reasoning_content %}<|muse|>{{ m.reasoning_content }}<|speak|>{% endif %}{{ m.content }}"
        "{% if m.tool_calls %}" + start + "{% for c in m.tool_calls %}{% set f = c.function %}" + call
        + "{% if not loop.last %}" + separator + "{% endif %}{% endfor %}" + end + "{% endif %}[e~[{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )  # fmt: skip


def each_argument(text):
    spelled = "{% set v = value if value is string else value | tojson %}"
    return "{% for k, value in f.arguments.items() %}" + spelled + text + "{% endfor %}"


MADE_UP = {
    "other keys": made_up('<|act|>{{ {"input": f.arguments, "id": c.id, "tool": f.name} | tojson }}<|done|>'),
    "nested object": made_up('{{ {"type": "function", "function": f} | tojson }}', "<calls>[", ", ", "]</calls>"),
    "words": made_up("Action: {{ f.name }}\nAction Input: {{ f.arguments | tojson }}", separator="\n\n"),
    "name as tag": made_up("<use:{{ f.name }}>{{ f.arguments | tojson }}</use:{{ f.name }}>"),
    "keys as tags": made_up('<run tool="{{ f.name }}">' + each_argument("<{{ k }}>{{ v }}</{{ k }}>") + "</run>"),
    "numbered": made_up(
        "<|call|>{{ loop.index }}<|name|>{{ f.name }}<|with|>"
        + each_argument("<|key|>{{ k }}<|is|>{{ v }}<|stop|>{{ '' if loop.last else '; ' }}")
        + "<|run|>"
    ),
    "name twice": made_up(
        '{{ f.name }}<|call|>{"name":"{{ f.name }}","args":{{ f.arguments | tojson }}}', "", "<|next|>"
    ),
    "spaces in tags": made_up(
        '<x call to="{{ f.name }}">' + each_argument('<x arg key="{{ k }}">{{ v }}</x arg>') + "</x call>",
        "<x calls>",
        end="</x calls>",
    ),
    "python": made_up(
        "{{ f.name }}(" + each_argument("{{ k }}={{ value | tojson }}{{ '' if loop.last else ', ' }}") + ")",
        "<code>",
        "\n\n",
        "</code>",
    ),
}


@pytest.mark.parametrize("name", MADE_UP)
def test_syntax_that_has_no_name_is_learned(name):
    tokenizer = tokenizer_for(MADE_UP[name])
    turn = turn_for(tokenizer, tool_choice=ToolChoice(required=True))
    assert tool_call_warning(tokenizer) is None
    assert turn.stop_token_ids == {tokenizer.added_tokens["[e~["]}
    text = written_calls(tokenizer, turn, CALLS)
    assert read(turn, f"<|muse|>Pondering.<|speak|>{text}") == ("Pondering.", "", CALLS)
    compiler = GrammarCompiler(tokenizer, tokenizer.vocab_size, tokenizer.eos_token_ids)
    assert accepts(compiler.compile("grammar", turn.grammar()), tokenizer, text)


@pytest.mark.parametrize(
    ("template", "parser", "warning"),
    [
        (made_up("<tool_call>{{ f.name }} {{ f.arguments.values() | join(' ') }}</tool_call>"), None, "is not known"),
        ("{{ tools }}" + PLAIN_TEMPLATE, None, "is not known"),
        (made_up("<run={{ f.name }}>" + each_argument("<a={{ k }}>{{ v | e }}</a>") + "</run>"), None, "be changed"),
        (MADE_UP["other keys"], "hermes", "hermes does not read"),
    ],
    ids=["positional", "no calls", "escaped", "wrong option"],
)
def test_calls_that_would_be_misread_are_warned_of(template, parser, warning):
    assert warning in tool_call_warning(byte_tokenizer(template), parser)


def test_template_with_no_tools_has_nothing_to_warn_of():
    assert tool_call_warning(byte_tokenizer(PLAIN_TEMPLATE)) is None
