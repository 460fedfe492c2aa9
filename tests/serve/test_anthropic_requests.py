"""The shapes here are those that Claude Code 2.1 sends."""

import pytest

from jaxinfer.errors import RequestError
from jaxinfer.serve.anthropic.requests import MessagesRequest
from jaxinfer.serve.body import validate
from jaxinfer.text.prompt import PromptReader
from tests.text.helpers import PLAIN_TEMPLATE, byte_tokenizer

HI = [{"role": "user", "content": "Hi"}]
STAMP = "x-anthropic-billing-header: cc_version=9.9; cch=1a2b3;"
READ = {"name": "Read", "input_schema": {"type": "object"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}


def request_of(messages=HI, **fields):
    return validate({"messages": messages, "max_tokens": 4096, **fields}, MessagesRequest)


def prompt_of(messages=HI, template=PLAIN_TEMPLATE, **fields):
    tokenizer = byte_tokenizer(template)
    return PromptReader(lambda: tokenizer).render(request_of(messages, **fields).conversation()).prompt


def exchange(content, *beside):
    return [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "toolu_0", "name": "Read", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "toolu_0", "content": content}, *beside]},
    ]


@pytest.mark.parametrize(
    "system",
    [
        f"{STAMP} Be brief; a=b.",
        f"{STAMP}Be brief; a=b.",
        f"{STAMP}\nBe brief; a=b.",
        f"{STAMP[:-1]}\n\nBe brief; a=b.",
        "x-anthropic-billing-header: 1a2b3\nBe brief; a=b.",
        [{"type": "text", "text": STAMP}, {"type": "text", "text": "Be brief; a=b."}],
    ],
)
def test_the_billing_stamp_goes_and_the_system_prompt_stays(system):
    expected = "<system>Be brief; a=b.\n<user>Hi\n<assistant>"
    assert prompt_of(system=system) == expected
    assert byte_tokenizer().apply_chat_template([{"role": "system", "content": system}, *HI]) == expected


def test_images_and_documents_in_a_result_or_beside_it_become_placeholders():
    prompt = prompt_of(HI + exchange([{"type": "text", "text": "Two files"}, IMAGE], PDF))
    assert "Two files\n[image left out" in prompt and "[document left out" in prompt


@pytest.mark.parametrize(
    ("thinking", "variables", "budget"),
    [
        ({"type": "enabled", "budget_tokens": 1024}, {"enable_thinking": True, "reasoning_effort": "high"}, 1024),
        ({"type": "adaptive", "display": "omitted"}, {"enable_thinking": True, "reasoning_effort": "high"}, None),
        ({"type": "disabled"}, {"enable_thinking": False}, None),
    ],
)
def test_thinking_and_effort_are_passed_on(thinking, variables, budget):
    request = request_of(thinking=thinking, output_config={"effort": "high"})
    assert (request.conversation().template_kwargs, request.params().thinking_token_budget) == (variables, budget)


def test_a_system_message_may_set_the_effort_or_last_for_one_turn():
    passing = {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}
    messages = [*HI, passing, {"role": "system", "output_config": {"effort": "low"}}]
    request = request_of(messages, thinking={"type": "adaptive"}, output_config={"effort": "high"})
    assert request.conversation().template_kwargs["reasoning_effort"] == "low"
    assert prompt_of(messages) == "<user>Hi\n<system>Hurry.\n<assistant>"
    assert "Hurry." not in prompt_of(messages + exchange("Done"))


def test_a_tools_strictness_and_examples_are_passed_on():
    [tool] = request_of(tools=[READ | {"strict": True, "input_examples": [{"a": 1}]}]).conversation().tools
    assert tool["function"]["strict"] is True and '{"a": 1}' in tool["function"]["description"]


def test_a_tool_loaded_in_mid_conversation_is_defined_there_and_the_prefix_holds():
    edit = {"name": "Edit", "description": "Changes a file", "input_schema": {}}
    searched = HI + exchange([{"type": "tool_reference", "tool_name": "Edit"}])
    addition = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": edit}}
    earlier = prompt_of(tools=[READ]).removesuffix("<assistant>")
    for messages, tools in [
        (searched, [edit | {"defer_loading": True}, READ]),
        ([*HI, {"role": "system", "content": [addition]}], [READ]),
    ]:
        later = prompt_of(messages, tools=tools)
        assert later.startswith(earlier) and later.count("Changes a file") == 1
        assert "Edit" in [tool["function"]["name"] for tool in request_of(messages, tools=tools).conversation().tools]


@pytest.mark.parametrize(
    ("fields", "refusal"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools.0 has type 'web_search_20250305'"),
        ({"mcp_servers": [{"type": "url"}]}, "mcp_servers"),
        ({"messages": [{"role": "system", "output_config": {"effort": "low"}}]}, "at least one message"),
        (
            {"system": "Be brief.", "template": "{{ messages[0].content }}", "messages": HI + exchange("Done")},
            "messages.1,",
        ),
    ],
)
def test_what_cannot_be_served_is_named_in_the_requests_own_terms(fields, refusal):
    with pytest.raises(RequestError, match=refusal):
        prompt_of(**fields)
