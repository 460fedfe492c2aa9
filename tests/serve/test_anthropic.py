import json

import anthropic
import pytest

from tests.serve.live import HI
from tests.text.helpers import PLAIN_TEMPLATE, byte_tokenizer
from tests.text.samples import REPLIES


def test_stream_has_the_protocols_events_in_order(server):
    server.llm.say("<think>a</think>b" + REPLIES["hermes"])
    tools = [{"name": "get_weather", "input_schema": {}}]
    with server.stream("/v1/messages", messages=HI, max_tokens=999, tools=tools) as lines:
        lines = [line.partition(": ")[2] for line in lines if line]
    names, events = lines[::2], list(map(json.loads, lines[1::2]))
    assert names == [event["type"] for event in events]
    assert [(e.get("index"), e.get("content_block", e.get("delta", {})).get("type", e["type"])) for e in events] == [
        (None, "message_start"),
        *[(0, kind) for kind in ("thinking", "thinking_delta", "signature_delta", "content_block_stop")],
        *[(1, kind) for kind in ("text", "text_delta", "content_block_stop")],
        *[(index, kind) for index in (2, 3) for kind in ("tool_use", "input_json_delta", "content_block_stop")],
        (None, "message_delta"),
        (None, "message_stop"),
    ]


def test_system_blocks_with_cache_control_and_the_counted_tokens_agree_with_usage(server):
    client, cached = server.anthropic(), {"cache_control": {"type": "ephemeral"}}
    system = [{"type": "text", "text": text, **cached} for text in ("x-anthropic-billing-header: cch=1;", "Be brief.")]
    request = {"model": "any", "system": system, "messages": HI + HI}
    with client.messages.stream(**request, max_tokens=3) as stream:
        streamed = stream.get_final_message()
    assert server.llm.last_prompt == "<system>Be brief.\n<user>Hi\nHi\n<assistant>"
    for message in (streamed, client.messages.create(**request, max_tokens=3)):
        usage = message.usage
        assert (message.content[0].text, message.stop_reason, usage.output_tokens) == ("Hel", "max_tokens", 3)
        assert usage.cache_read_input_tokens == 16
        assert usage.input_tokens + 16 == client.messages.count_tokens(**request).input_tokens == 41


def test_last_assistant_message_is_continued(server):
    server.post("/v1/messages", messages=[*HI, {"role": "assistant", "content": "Well,"}], max_tokens=5)
    assert server.llm.last_prompt.endswith("<assistant>Well,")


def test_thinking_reaches_the_template(start):
    server = start(byte_tokenizer(PLAIN_TEMPLATE + "{{ enable_thinking }}"))
    for thinking, expected in [({"type": "enabled", "budget_tokens": 1024}, "True"), (None, "False")]:
        server.post("/v1/messages", messages=HI, max_tokens=5, thinking=thinking)
        assert server.llm.last_prompt.endswith(expected)


def test_image_is_refused_in_anthropics_error_shape(server):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    with pytest.raises(anthropic.BadRequestError, match="only text") as caught:
        server.anthropic().messages.create(model="any", max_tokens=5, messages=[{"role": "user", "content": [image]}])
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")


def test_plain_text_document_is_read_as_text(server):
    document = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Notes."}}
    server.post("/v1/messages", messages=[{"role": "user", "content": [document, "Sum up."]}], max_tokens=5)
    assert server.llm.last_prompt == "<user>Notes.\nSum up.\n<assistant>"
