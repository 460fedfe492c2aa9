"""The `openai` package's types are the oracle for every object and event."""

import json
import logging

import openai
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent
from openai.types.responses.response_item_list import ResponseItemList

from jaxinfer.errors import EngineError
from jaxinfer.serve import limits
from jaxinfer.serve.responses.tools import CustomInput
from tests.serve.live import LiveServer
from tests.serve.scripted import ScriptedLLM, hermes_call
from tests.serve.tool_clients import TOOL_TEMPLATE
from tests.text.conversations import WEATHER
from tests.text.helpers import byte_tokenizer

PATH = "/v1/responses"
FUNCTION = {"type": "function", **WEATHER["function"]}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: /x/"}}
AGENTS = {"type": "namespace", "name": "agents", "description": "Helpers.", "tools": [FUNCTION, PATCH]}
PARIS = hermes_call("get_weather", city="Paris")
LONG_TEXT = 'def f():\n\treturn "é😀\\"\n' * 12
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def _server():
    with LiveServer(ScriptedLLM(byte_tokenizer(TOOL_TEMPLATE))) as server:
        server.client = server.openai()
        yield server


@pytest.fixture
def server(_server):
    _server.llm.say("Hello")
    return _server


def unknown_fields(value):
    if isinstance(value, pydantic.BaseModel):
        return {*value.model_extra}.union(*(unknown_fields(field) for _, field in value))
    return set().union(*map(unknown_fields, value)) if isinstance(value, list) else set()


def checked(parsed):
    # OpenAI sends these two as well, though its types leave them out.
    assert unknown_fields(parsed) <= {"store", "status"}
    return parsed


def create(server, **body):
    return checked(Response.model_validate(server.post(PATH, **{"input": "Hi"} | body), strict=True))


def parse_events(lines):
    fields = [line.partition(": ")[2] for line in lines if line]
    events = [checked(EVENT.validate_json(data, strict=True)) for data in fields[1::2]]
    assert [(event.sequence_number, event.type) for event in events] == list(enumerate(fields[::2]))
    return events


def stream(server, **body):
    with server.stream(PATH, **{"input": "Hi"} | body) as lines:
        return parse_events(lines)


def kinds(events):
    names = [event.type.removeprefix("response.") for event in events]
    return [name for name, before in zip(names, [None, *names], strict=False) if name != before]


def without_ids(items):
    return [item.model_dump(exclude={"id", "call_id"}) for item in items]


def test_client_creates_streams_and_parses(server):
    class Place(pydantic.BaseModel):
        city: str

    responses, request = server.client.responses, {"model": "any", "input": "Hi", "instructions": "Be brief."}
    response = responses.create(**request, temperature=0.5, metadata={"a": "b"})
    assert (response.output_text, response.status, response.metadata) == ("Hello", "completed", {"a": "b"})
    assert server.llm.last_prompt == "<system>Be brief.\n<user>Hi\n<assistant>"
    assert server.llm.streams[-1].params.temperature == 0.5
    usage = response.usage
    assert (usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens) == (38, 16, 6)
    assert responses.input_tokens.count(**request).input_tokens == 38

    server.llm.say('{"city": "Paris"}')
    assert responses.parse(**request, text_format=Place).output_parsed == Place(city="Paris")
    assert '"city"' in server.llm.streams[-1].params.structured_outputs.grammar
    with responses.stream(**request, text_format=Place) as events:
        assert events.get_final_response().output_parsed == Place(city="Paris")

    server.llm.say(hermes_call("Place", city="Paris"))
    with responses.stream(**request, tools=[openai.pydantic_function_tool(Place)]) as events:
        assert events.get_final_response().output[0].parsed_arguments == Place(city="Paris")


def test_events_come_in_order_and_add_up_to_the_whole_response(server):
    server.llm.say(f"<think>Hm.</think>Look.{PARIS}{hermes_call('patch', input=LONG_TEXT)}")
    request = {"tools": [FUNCTION, PATCH], "include": ["reasoning.encrypted_content"]}
    events = stream(server, **request)

    def item(name, has_part=False):
        text = [f"{name}.delta", f"{name}.done"]
        inside = ["content_part.added", *text, "content_part.done"] if has_part else text
        return ["output_item.added", *inside, "output_item.done"]

    assert kinds(events) == [
        *("created", "in_progress"),
        *item("reasoning_text", has_part=True),
        *item("output_text", has_part=True),
        *item("function_call_arguments"),
        *item("custom_tool_call_input"),
        "completed",
    ]
    response = events[-1].response
    assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
    assert without_ids(response.output) == without_ids(create(server, **request).output)
    texts = dict.fromkeys((item.id for item in response.output), "")
    for event in events:
        if event.type.endswith(".delta"):
            texts[event.item_id] += event.delta
            assert response.output[event.output_index].id == event.item_id
    thought, message, call, custom = response.output
    assert list(texts.values()) == ["Hm.", "Look.", '{"city": "Paris"}', LONG_TEXT]
    assert list(texts.values()) == [thought.content[0].text, message.content[0].text, call.arguments, custom.input]
    assert response.usage.output_tokens_details.reasoning_tokens == len("<think>Hm.</think>")


@pytest.mark.slow
@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.text(st.characters() | st.sampled_from('"\\u😀\n')), st.booleans(), st.integers(1, 7))
def test_custom_input_is_what_json_reads_however_it_is_cut(text, is_escaped, size):
    arguments, reader = json.dumps({"input": text, "more": "x"}, ensure_ascii=is_escaped), CustomInput()
    pieces = [reader.push(arguments[start : start + size]) for start in range(0, len(arguments), size)]
    assert ("".join(pieces), reader.finish(json.loads(arguments))) == (json.loads(arguments)["input"], "")


def test_custom_input_under_another_name_is_still_the_input(server):
    server.llm.say(hermes_call("patch", text=LONG_TEXT))
    assert stream(server, tools=[PATCH])[-1].response.output[0].input == LONG_TEXT


@pytest.mark.parametrize("way", ["items", "encrypted", "previous", "references"])
def test_each_way_of_going_on_gives_the_same_prompt(server, way):
    said = f"<think>Hm.</think>Look.{PARIS}{hermes_call('agents__patch', input='x')}"
    server.llm.say(said)
    request = {"tools": [FUNCTION, AGENTS], "instructions": "Be brief."}
    first = create(server, **request, include=["reasoning.encrypted_content"])
    before, output = server.llm.last_prompt, [item.to_dict() for item in first.output]
    results = [
        {"type": "function_call_output", "call_id": output[2]["call_id"], "output": "Snow"},
        {
            "type": "custom_tool_call_output",
            "call_id": output[3]["call_id"],
            "output": [{"type": "input_text", "text": "Ok"}],
        },
    ]
    if way == "encrypted":
        del output[0]["content"]
    elif way == "references":
        output = [{"type": "item_reference", "id": item["id"]} for item in output]
    replayed = {"input": [{"role": "user", "content": "Hi"}, *output, *results]}
    second = create(
        server, **request, **{"previous_response_id": first.id, "input": results} if way == "previous" else replayed
    )
    assert server.llm.last_prompt == f"{before}{said}\n<tool>Snow\n<tool>Ok\n<assistant>"
    listed = server.http.get(f"{PATH}/{second.id}/input_items?order=asc").text
    items = checked(ResponseItemList.model_validate_json(listed, strict=True)).data
    assert [item.type for item in items] == [
        "message",
        *(item.type for item in first.output),
        *(r["type"] for r in results),
    ]


def test_instructions_do_not_carry_over_and_foreign_reasoning_gives_its_summary(server):
    summary = [{"type": "summary_text", "text": "Hm."}]
    thought = {"type": "reasoning", "encrypted_content": "gAAAA", "summary": summary}
    items = [
        {"role": "user", "content": "A"},
        thought,
        {"role": "assistant", "content": "B"},
        {"role": "user", "content": "C"},
    ]
    create(server, previous_response_id=create(server, input=items, instructions="Old.").id)
    expected = "<user>A\n<assistant><think>Hm.</think>B\n<user>C\n<assistant>Hello\n<user>Hi\n<assistant>"
    assert server.llm.last_prompt == expected


def test_namespaces_are_flattened_and_hosted_tools_left_out_with_one_log_line(server, caplog):
    server.llm.say(hermes_call("agents__get_weather", city="Paris"))
    developer = [{"role": "developer", "content": [{"type": "input_text", "text": text}]} for text in ("One.", "Two.")]
    tools = [{"type": "web_search", "external_web_access": False}, AGENTS]
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            response = create(server, input=[*developer, {"role": "user", "content": "Hi"}], tools=tools, store=False)
    [call], [line] = response.output, caplog.messages
    assert (call.namespace, call.name, [tool.type for tool in response.tools]) == (
        "agents",
        "get_weather",
        ["namespace"],
    )
    assert "web_search" in line and "web_search" not in server.llm.last_prompt
    assert all(text in server.llm.last_prompt for text in ("One.", "Two.", "Helpers.", "start: /x/"))
    assert server.http.get(f"{PATH}/{response.id}").status_code == 404


def test_tools_may_come_as_an_item(server):
    server.llm.say(PARIS)
    items = [{"type": "additional_tools", "role": "developer", "tools": [FUNCTION]}, {"role": "user", "content": "Hi"}]
    first = create(server, input=items)
    assert [first.output[0].type, create(server, previous_response_id=first.id).output[0].type] == ["function_call"] * 2


def test_reply_cut_by_the_limit_is_incomplete(server):
    for response in (create(server, max_output_tokens=3), stream(server, max_output_tokens=3)[-1].response):
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert (response.output_text, response.output[0].status) == ("Hel", "incomplete")


def test_silence_is_broken_by_numbered_events_and_a_failure_ends_the_stream(server, monkeypatch):
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.02)
    server.llm.say("a", then_wait=True)
    with server.stream(PATH, input="Hi") as lines:
        seen = []
        for line in lines:
            seen.append(line)
            if seen.count("event: response.in_progress") >= 3 and "event: response.output_text.delta" in seen:
                server.llm.streams[-1].error = EngineError("A step hung.")
    last = parse_events(seen)[-1]
    assert (last.type, last.response.error.code, last.response.error.message) == (
        "response.failed",
        "server_error",
        "A step hung.",
    )
    assert server.client.responses.retrieve(last.response.id).status == "failed"


def test_stored_response_is_retrieved_paged_and_deleted(server):
    responses, texts = server.client.responses, ["é\u2028", "b", "c", "d", "e"]
    response = responses.create(model="any", input=[{"role": "user", "content": text, "id": "same"} for text in texts])
    assert responses.retrieve(response.id).to_dict() == response.to_dict()
    assert [item.content[0].text for item in responses.input_items.list(response.id, limit=2)] == texts[::-1]
    responses.delete(response.id)
    for use in (responses.retrieve, responses.delete, responses.input_items.list):
        with pytest.raises(openai.NotFoundError, match=response.id):
            use(response.id)
    with pytest.raises(openai.NotFoundError, match=response.id):
        responses.create(model="any", input="Hi", previous_response_id=response.id)


def test_store_drops_what_was_used_longest_ago_and_stays_within_its_share(start):
    server = start()
    share = server.service.memory.stored
    kept = create(server).id
    share.limit_bytes = 3 * share.used_bytes + 100
    later = []
    for _ in range(4):
        later.append(create(server).id)
        assert server.http.get(f"{PATH}/{kept}").status_code == 200 and share.used_bytes <= share.limit_bytes
    assert create(server, metadata=dict.fromkeys("abcdefghijklmnop", "x" * 512)).store is False
    statuses = [server.http.delete(f"{PATH}/{name}").status_code for name in [kept, *later]]
    assert (statuses, share.used_bytes) == ([200, 404, 404, 200, 200], 0)


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt"),
        ({"context_management": [{"type": "compaction"}]}, "context_management"),
        ({"truncation": "auto"}, "truncation"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"response_format": {"type": "json_object"}}, "text.format"),
        ({"n": 2}, "n is not"),
        ({"input": []}, "no input"),
        ({"input": 3}, "input must"),
        ({"input": [3]}, "input.0"),
        ({"input": [{"type": ["message"]}]}, "input.0"),
        ({"input": [{"type": "compaction"}]}, "compaction"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input.0.call_id"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        ({"input": "x" * 5000}, "context_length_exceeded"),
        ({"tools": [{"type": "local_shell"}]}, "local_shell"),
        ({"tools": [WEATHER]}, "tools.0.name"),
        ({"tools": [AGENTS, {**FUNCTION, "name": "agents__patch"}]}, "Rename"),
        ({"tool_choice": {"type": "web_search"}}, "web_search"),
        ({"tools": [FUNCTION], "tool_choice": {"type": "function", "name": "absent"}}, "absent"),
        ({"text": {"format": {"type": "json_schema"}}}, "schema"),
        ({"reasoning": {"effort": "some"}}, "reasoning.effort"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_done_is_refused_by_name_before_a_stream_starts(server, body, named):
    reply = server.http.post(PATH, json={"input": "Hi", "stream": True} | body)
    assert reply.status_code == 400 and named in reply.text
