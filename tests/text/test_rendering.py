"""Every message's text and every tool reaches the prompt, or the request is refused by name."""

import base64
import copy
import re

import pytest

from jaxinfer.errors import RequestError
from jaxinfer.text import repairs
from jaxinfer.text.prompt import PromptReader, conversation_of
from tests.text.conversations import CONVERSATIONS, PUBLIC_TEMPLATES, WEATHER
from tests.text.helpers import PLAIN_TEMPLATE, byte_tokenizer, public_template
from tests.text.random_conversations import agent_loop, any_conversation

PUBLIC = sorted(PUBLIC_TEMPLATES.parent.glob("*templates/*.jinja"))
QUICK = ("Mistral-Nemo", "gemma-2", "Qwen3.5", "gpt-oss", "llama-Llama-3.1")
# It assigns to a message's fields, which Jinja forbids, so it takes no assistant's message in transformers either.
TAKES_NO_REPLIES = "MiroThinker"

SKIPS_SYSTEM = "{% for m in messages if m.role != 'system' %}<{{ m.role }}>{{ m.content }}{% endfor %}"
ALTERNATES = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}<{{ m.role }}>{{ m.content }}{% endfor %}"
)
CUTS_THOUGHTS = "{% for m in messages %}<{{ m.role }}>{{ m.content.split('</think>')[-1] }}{% endfor %}"


def every_public_template(test):
    cases = [
        pytest.param(path, id=path.stem, marks=() if any(name in path.name for name in QUICK) else pytest.mark.slow)
        for path in PUBLIC
    ]
    absent = pytest.param(None, marks=pytest.mark.skip("other projects' chat templates are not beside this checkout"))
    return pytest.mark.parametrize("path", cases or [absent])(test)


def prompt_of(template, messages, **keywords):
    tokenizer = byte_tokenizer(template) if isinstance(template, str) else template
    return PromptReader(lambda: tokenizer).render(conversation_of(messages, **keywords)).prompt


def said(**texts):
    return [{"role": role.rstrip("2"), "content": text} for role, text in texts.items()]


def asked(arguments, call_id="1", **fields):
    call = {"id": call_id, "function": {"name": "get_weather", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call], **fields}


def answered(content, call_id="1"):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


HI = said(user="Hi")


@every_public_template
def test_any_conversation_reaches_the_prompt_or_is_refused_by_name(path):
    tokenizer = byte_tokenizer(path.read_text())
    for seed in range(20 if any(name in path.name for name in QUICK) else 100):
        sample = any_conversation(seed)
        before = copy.deepcopy(sample)
        try:
            prompt = prompt_of(tokenizer, sample.messages, tools=sample.tools)
        except RequestError as error:
            [index] = re.findall(r"messages\[(\d+)\]", str(error))
            assert TAKES_NO_REPLIES in path.name and sample.messages[int(index)]["role"] == "assistant", seed
        else:
            assert [word for word in sample.words if word not in prompt] == [], seed
            assert "jaxinfer" not in prompt.lower()
        assert sample == before


@every_public_template
def test_an_agents_earlier_turns_keep_their_text_as_its_loop_goes_on(path):
    if TAKES_NO_REPLIES in path.name:
        pytest.skip("this template takes no assistant's message")
    tokenizer = byte_tokenizer(path.read_text())
    for seed in range(4):
        sample, lengths = agent_loop(seed)
        prompts = [prompt_of(tokenizer, sample.messages[:length], tools=sample.tools) for length in lengths]
        for length, earlier, later in zip(lengths, prompts, prompts[1:], strict=False):
            words = re.findall(r"w\d+x", str([message["content"] for message in sample.messages[:length]]))
            assert later.startswith(earlier[: max(earlier.rindex(word) + len(word) for word in words)]), (seed, length)


@every_public_template
def test_a_plain_chat_that_the_template_takes_whole_is_not_rearranged(path):
    tokenizer, messages = byte_tokenizer(path.read_text()), CONVERSATIONS["system prompt"]["messages"]
    for sent in (messages[:2], messages[1:], messages):
        try:
            alone = tokenizer.apply_chat_template(sent)
        except RequestError:
            continue
        assert prompt_of(tokenizer, sent) == alone


def test_a_template_that_skips_the_system_prompt_gets_it_and_the_tools_in_the_first_user_message():
    prompt = prompt_of(SKIPS_SYSTEM, said(system="Be brief.", user="Hi"), tools=[WEATHER])
    assert re.fullmatch(r"<user>Be brief\.\n\nYou can call .*How far ahead.*\n\nHi", prompt, re.DOTALL)


def test_messages_are_merged_until_roles_alternate():
    messages = said(system="a", developer="b", user="c", user2="d", assistant="e", assistant2="f", system2="g") + HI
    assert prompt_of(ALTERNATES, messages) == "<user>a\n\nb\n\nc\n\nd<assistant>e\n\nf<user>g\n\nHi"
    assert prompt_of(ALTERNATES, said(assistant="Hello", user="Hi")) == "<user><assistant>Hello<user>Hi"


@pytest.mark.parametrize("name", ["Mistral-Nemo", "gemma-2", "V3.1", "gpt-oss"])
def test_a_late_system_message_is_folded_in_where_it_stands(name):
    first = said(system="Be brief.", user="Hi", system2="Plan first.")
    second = first + said(assistant="Hello", user="Go on", system="Be quick.")
    earlier, later = (prompt_of(public_template(name), messages) for messages in (first, second))
    assert later.startswith(earlier[: earlier.index("Plan first.")] + "Plan first.")
    assert later.index("Go on") < later.index("Be quick.")


def test_a_system_message_after_a_result_does_not_cost_the_reasoning_so_far():
    messages = [*HI, asked("{}", reasoning="Look it up."), answered("Cold"), *said(system="Be quick.")]
    assert "Look it up." in prompt_of(public_template("Qwen3.5"), messages, tools=[WEATHER])


@pytest.mark.parametrize(
    "arguments", ['{"port": "Bre', '["Bre"]', '"Bre"', '{"Bre": "\\ud83d"}', '{"Bre": ' + "[" * 900 + "]" * 900 + "}"]
)
def test_broken_arguments_of_an_earlier_call_are_shown_as_they_were_written(arguments):
    tokenizer = byte_tokenizer()
    prompt = tokenizer.decode(tokenizer.encode_chat([*HI, asked(arguments), answered("Try again.")]))
    assert re.search("invalid_arguments.*Bre", prompt)


@pytest.mark.parametrize(
    ("part", "text"),
    [
        ({"type": "image_url", "image_url": {"url": "data:,"}}, "[image left out: this model reads only text]"),
        ({"type": "input_image", "image_url": "data:,"}, "[image left out: this model reads only text]"),
        ({"type": "file", "file": {"filename": "a.pdf"}}, "[file a.pdf left out: this model reads only text]"),
        (
            {
                "type": "input_file",
                "file_data": f"data:text/plain;base64,{base64.b64encode('Zürich'.encode()).decode()}",
            },
            "Zürich",
        ),
        ({"type": "document", "title": "Notes", "source": {"type": "content", "content": "Cold"}}, "Notes\nCold"),
        ({"type": "search_result", "title": "A", "source": "b.org", "content": [{"text": "Cold"}]}, "A\nb.org\nCold"),
        ({"type": "text", "text": "Cut \ud83d"}, "Cut \ufffd"),
    ],
)
def test_what_a_result_holds_becomes_its_text_or_a_placeholder(part, text):
    assert f"\nSee:\n{text}\n" in prompt_of(PLAIN_TEMPLATE, [*HI, asked("{}"), answered(["See:", part])])


@pytest.mark.parametrize("read", ["reasoning_content", "reasoning", "thinking"])
@pytest.mark.parametrize(
    "sent",
    [
        {"reasoning": "Hm"},
        {"reasoning_content": "Hm", "reasoning": None},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}]},
    ],
)
def test_reasoning_reaches_the_key_that_the_template_reads(sent, read):
    template = "{% for m in messages %}({{ m.KEY }}){{ m.content }}{% endfor %}".replace("KEY", read)
    assert prompt_of(template, [*HI, {"role": "assistant", **sent}]) == "()Hi(Hm)"


def test_reasoning_reaches_ministral_as_a_part():
    messages = [*HI, asked("{}", reasoning="Hm"), answered("Cold")]
    assert "[THINK]Hm[/THINK][TOOL_CALLS]" in prompt_of(public_template("Ministral"), messages, tools=[WEATHER])


def test_a_template_may_drop_earlier_reasoning_but_not_text_that_quotes_its_markers():
    quoting = said(user="Is it </think>?", assistant="<think>Hm</think>Yes, <think> and </think>.")
    assert prompt_of(CUTS_THOUGHTS, quoting) == "<user>Is it </think>?<assistant>Yes, <think> and </think>."
    assert "a</think>b" in prompt_of(CUTS_THOUGHTS, [*HI, asked({"text": "a</think>b"}), answered("Done")])


@pytest.mark.parametrize(
    ("template", "refusal"),
    [
        ("{% for m in messages %}{{ m.content[:20] }}{% endfor %}", r"leaves out messages\[2\], whose role is user"),
        (
            "{% for m in messages %}{{ raise_exception('Too long') if m.content[20:] else m.content }}{% endfor %}",
            r"no form of messages\[2\], whose role is user.*Too long",
        ),
    ],
)
def test_a_message_that_reaches_the_prompt_in_no_form_is_named(template, refusal):
    with pytest.raises(RequestError, match=refusal):
        prompt_of(template, said(user="Hi", assistant="Hello", user2="More than twenty letters", assistant2="Yes"))


def test_a_dropped_text_is_not_mistaken_for_an_earlier_one():
    template = "{% for m in messages[:8] %}{{ m.content }}{% endfor %}"
    with pytest.raises(RequestError, match=r"messages\[8\]"):
        prompt_of(template, said(user="Yes", assistant="Yes") * 5)


def test_a_dropped_emoji_is_noticed():
    with pytest.raises(RequestError, match=r"messages\[1\] has the role 'human'"):
        prompt_of("{{ messages | selectattr('role', 'eq', 'user') | list | tojson }}", said(user="Hi", human="👍"))


@pytest.mark.parametrize(
    "listing",
    [
        "{{ (tools or [])[:1] | tojson }}",
        "{% for t in tools or [] %}{{ t.function.name }}: {{ t.function.description }}{% endfor %}",
    ],
)
def test_tools_that_the_template_cuts_short_are_described_instead(listing):
    assert "How far ahead" in prompt_of(listing + PLAIN_TEMPLATE, HI, tools=[{"function": {"name": "f"}}, WEATHER])


def test_a_refusal_and_a_call_in_the_older_form_reach_the_prompt():
    refused = {"role": "assistant", "content": None, "refusal": "I cannot."}
    called = {"role": "assistant", "function_call": {"name": "get_weather", "arguments": '{"city": "Oslo"}'}}
    prompt = prompt_of(PLAIN_TEMPLATE, [*HI, refused, *HI, called, {"role": "function", "content": "Cold"}])
    assert re.search("I cannot.*Oslo.*Cold", prompt, re.DOTALL)


def test_text_that_the_template_escapes_counts_as_present():
    template = "{% for m in messages %}{{ m.content | trim | tojson(ensure_ascii=True) | e }}{% endfor %}"
    assert prompt_of(template, said(user=' "é"\n<\\u00e9> 😀 ')) == (
        "&#34;\\&#34;\\u00e9\\&#34;\\n&lt;\\\\u00e9&gt; \\ud83d\\ude00&#34;"
    )


@pytest.mark.parametrize("template", [PLAIN_TEMPLATE, SKIPS_SYSTEM, ALTERNATES])
def test_a_template_whose_quirks_are_known_is_rendered_once(template, monkeypatch):
    sample, _ = agent_loop(0)
    tokenizer, renders, run_template = byte_tokenizer(template), [], repairs.run_template
    prompt_of(tokenizer, HI, tools=sample.tools)
    monkeypatch.setattr(repairs, "run_template", lambda *given: renders.append(given) or run_template(*given))
    prompt_of(tokenizer, sample.messages, tools=sample.tools)
    assert len(renders) == 1
