import copy
import json
import subprocess
import sys

import pytest

from jaxinfer.errors import RequestError
from jaxinfer.text import chat_template
from jaxinfer.text.chat_template import render_chat
from jaxinfer.text.files import read_tokenizer
from jaxinfer.text.messages import normalize_messages
from tests.text.conversations import CONVERSATIONS, DATA, SPECIAL_TOKENS, WEATHER, digest
from tests.text.helpers import public_template

EXPECTED = json.loads((DATA / "expected.json").read_text())["templates"]
HI = [{"role": "user", "content": "Hi"}]


def render(template, messages=HI, **options):
    return render_chat({"default": template}, SPECIAL_TOKENS, messages, **options)


@pytest.mark.parametrize("name", EXPECTED)
def test_public_template_renders_or_fails_as_in_transformers(name):
    template, digests = public_template(name), {}
    for case, conversation in CONVERSATIONS.items():
        try:
            digests[case] = digest(render(template, **conversation))
        except RequestError:
            digests[case] = None
    assert digests == EXPECTED[name]


def test_template_that_writes_its_own_bos_gives_one():
    tokenizer = read_tokenizer(DATA / "sentencepiece")
    tokenizer.chat_templates = {"default": "{{ bos_token }}{{ messages[0].content }}"}
    assert tokenizer.encode_chat(HI).count(tokenizer.bos_token_id) == 1


def test_tool_use_template_is_chosen_when_there_are_tools():
    templates = {"default": "plain", "tool_use": "{% generation %}{{ tools[0].function.name }}{% endgeneration %}"}
    assert render_chat(templates, {}, HI) == "plain"
    assert render_chat(templates, {}, HI, tools=[WEATHER]) == "get_weather"


def test_template_arguments_cannot_replace_the_messages():
    assert render("{{ messages[0].content }}{{ x }}", chat_template_kwargs={"messages": [], "x": 1}) == "Hi1"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("\n{% if %}", "line 2"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ messages[0].content * 10**10 }}", "too much memory"),
        ("{{ messages[0].content.ljust(10**10) }}", "too much memory"),
        ("{{ messages[0].content * 20000000 }}", "more than 33554432 characters"),
    ],
)
def test_failing_template_is_a_request_error_and_the_next_one_renders(template, message):
    with pytest.raises(RequestError, match=message):
        render(template)
    assert render("{{ messages[0].content }}") == "Hi"


def test_endless_template_is_stopped(monkeypatch):
    monkeypatch.setattr(chat_template, "CPU_SECONDS", 1)
    chat_template._stop_idle_workers()
    with pytest.raises(RequestError, match="more than 1 seconds"):
        render("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}")
    monkeypatch.undo()
    assert render("{{ messages[0].content }}") == "Hi"


def test_model_without_a_template_names_the_flag():
    with pytest.raises(RequestError, match="--chat-template"):
        render_chat({}, {}, HI)


def test_messages_are_normalized_without_changing_the_callers():
    call = {"id": "1", "function": {"name": "f", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], "name": None},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "assistant", "content": "c", "tool_calls": []},
    ]
    before = copy.deepcopy(messages)
    parsed = {"id": "1", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
    assert normalize_messages(messages) == [
        {"role": "system", "content": "a\nb"},
        {"role": "assistant", "content": "", "tool_calls": [parsed]},
        {"role": "assistant", "content": "c"},
    ]
    assert messages == before


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "at least one"),
        ("Hi", "at least one"),
        ([{"content": "Hi"}], "role"),
        ([{"role": "user", "content": 3}], r"messages\[0\].content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "only text"),
        ([{"role": "assistant", "tool_calls": [{"function": {"arguments": "{}"}}]}], "a function with a name"),
    ],
)
def test_malformed_messages_are_named(messages, message):
    with pytest.raises(RequestError, match=message):
        normalize_messages(messages)


def test_forked_child_renders_with_workers_of_its_own():
    script = """
import os
from jaxinfer.text import chat_template

def render():
    assert chat_template.run_template("{{ pid }}", {"pid": os.getpid()}) == str(os.getpid())
    return chat_template._idle_workers.queue[0].pid

parents = render()
if not (child := os.fork()):
    os._exit(0 if render() != parents else 1)
assert os.waitpid(child, 0)[1] == 0 and render() == parents
"""
    subprocess.run([sys.executable, "-W", "error", "-c", script], check=True, timeout=60)
