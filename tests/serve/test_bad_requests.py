import copy
import json
import socket

import pytest

from jaxinfer.serve import limits
from tests.serve.live import HI, wait_until
from tests.text.conversations import CONVERSATIONS, WEATHER
from tests.text.helpers import byte_tokenizer

CHAT, COMPLETE, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/messages"
VALID = {CHAT: {"messages": HI}, COMPLETE: {"prompt": "Hi"}, MESSAGES: {"messages": HI, "max_tokens": 5}}


def error_of(response, status=400):
    assert response.status_code == status, response.text
    body = response.json()
    if response.url.path.startswith(MESSAGES):
        assert (body["type"], set(body["error"])) == ("error", {"type", "message"})
    else:
        assert set(body["error"]) == {"message", "type", "param", "code"}
    return body["error"]["message"]


@pytest.mark.parametrize(
    ("path", "fields", "message"),
    [
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": HI * (limits.MAX_MESSAGES + 1)}, "10000"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text"),
        (CHAT, {"messages": [{"role": "user", "content": "\ud83d"}]}, "surrogate"),
        (CHAT, {"n": 129}, "128"),
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"stop": ["a"] * 65}, "64"),
        (CHAT, {"stop": "a" * 1025}, "1024"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "20"),
        (CHAT, {"tools": [WEATHER] * (limits.MAX_TOOLS + 1)}, "512"),
        (CHAT, {"tool_choice": "required"}, "no tools"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "--chat-template"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "schema"),
        (CHAT, {"structured_outputs": {"json": {"title": "x" * 300_000}}}, "262144"),
        (CHAT, {"structured_outputs": {"regex": "a", "choice": ["a"]}}, "only one"),
        (COMPLETE, {"prompt": ["a"] * (limits.MAX_PROMPTS + 1)}, "256"),
        (COMPLETE, {"prompt": ["a"] * 200, "n": 100}, "2048"),
        (COMPLETE, {"prompt": [1, "a"]}, "prompt must be"),
        (COMPLETE, {"prompt": []}, "prompt must be"),
        (COMPLETE, {"prompt": "a" * 5000}, "5000 tokens > 4096 maximum"),
        (COMPLETE, {"prompt": "a" * 4096}, "--max-model-len 6144"),
        (COMPLETE, {"prompt": "a" * 7_000_000}, "7000000 tokens > 4096 maximum (estimated"),
        (COMPLETE, {"logprobs": 21}, "20"),
        (COMPLETE, {"prompt": "a" * 4000, "echo": True, "logprobs": 20, "n": 8}, "log-probabilities of its prompts"),
        (COMPLETE, {"suffix": "a"}, "suffix is not supported"),
        (COMPLETE, {"bad_words": ["a"]}, "bad_words is not supported"),
        (COMPLETE, {"allowed_token_ids": [3]}, "allowed_token_ids is not supported"),
        (CHAT, {"cache_salt": "team"}, "cache_salt is not supported"),
        (CHAT, {"structured_outputs": {"structural_tag": "{}"}}, "structural_tag is not supported"),
        (CHAT, {"logit_bias": dict.fromkeys(range(10_000), 1), "n": 128}, "1280000 entries of logit_bias"),
        (COMPLETE, {"prompt": ["a"] * 200, "stop_token_ids": [3] * 6000}, "1200000 entries of logit_bias"),
        (MESSAGES, {"max_tokens": None}, "max_tokens"),
        (MESSAGES, {"messages": [{"role": "robot", "content": "Hi"}]}, "messages.0.role"),
        (MESSAGES, {"tools": [{"name": "f"}]}, "tools.0.input_schema"),
        (MESSAGES, {"system": "a" * 5000}, "prompt is too long"),
        ("/tokenize", {}, "either prompt or messages"),
        ("/detokenize", {"tokens": [258]}, "outside the vocabulary"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_request_gets_400_even_when_it_asks_for_a_stream(server, path, fields, message):
    body = json.dumps({**VALID.get(path, {}), **fields, "stream": True})
    assert message in error_of(server.http.post(path, content=body))
    assert not server.llm.streams


@pytest.mark.parametrize("path", [CHAT, MESSAGES])
@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"", 400, "not valid JSON"),
        (b'{"a": "\xff"}', 400, "UTF-8"),
        (b'{"temperature": NaN}', 400, "NaN"),
        (b'{"temperature": 1e999}', 400, "too large a number"),
        (b"[]", 400, "JSON object"),
        (b'{"a\\\\":' + b"[" * 50_000 + b"]" * 50_000 + b"}", 400, "nested 50001 deep"),
        (b'{"a":[' + b"[]," * 300_000 + b"1]}", 400, "objects and arrays"),
        (b" " * (limits.MAX_BODY_BYTES + 1), 413, "8388608 bytes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_body_that_is_not_acceptable_json_is_refused(server, path, body, status, message):
    assert message in error_of(server.http.post(path, content=body), status)


def test_body_of_unstated_length_is_cut_off_at_the_limit(server):
    error_of(server.http.post(CHAT, content=(b" " * (1 << 20) for _ in range(9))), 413)


def test_body_that_never_arrives_times_out(server, monkeypatch):
    monkeypatch.setattr(limits, "BODY_TIMEOUT_SECONDS", 0.05)
    with socket.create_connection(server.address, timeout=30) as connection:
        connection.sendall(b"POST /tokenize HTTP/1.1\r\nHost: test\r\nContent-Length: 9\r\n\r\n{")
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


def test_brackets_in_strings_and_a_byte_order_mark_are_harmless(server):
    body = "\ufeff" + json.dumps({"prompt": '\\"[{' * 200})
    assert server.http.post("/tokenize", content=body.encode()).json()["count"] == 800


def test_full_queue_gets_429_until_there_is_room(start, monkeypatch):
    monkeypatch.setattr(limits, "MAX_OPEN_SEQUENCES", 2)
    server = start()
    server.llm.say("a", then_wait=True)
    with server.stream(CHAT, messages=HI, n=2):
        for path, body in VALID.items():
            response = server.http.post(path, json=body)
            assert "queue is full" in error_of(response, 429) and response.headers["retry-after"]
    wait_until(lambda: server.service.open_sequences == 0)
    server.llm.say("a")
    assert server.chat()["choices"][0]["message"]["content"] == "a"


def test_template_that_raises_gives_400_with_its_message(start):
    server = start(byte_tokenizer("{{ raise_exception('Roles must alternate') }}"))
    assert "Roles must alternate" in error_of(server.http.post(CHAT, json=VALID[CHAT]))


def test_unknown_route_and_method_are_answered_in_the_error_shape(server):
    assert CHAT in error_of(server.http.post("/chat/completions"), 404)
    error_of(server.http.get(MESSAGES), 405)


def replacements(value):
    """`value` with each of its parts, in turn, replaced by something of the wrong kind."""
    yield from (None, -1, "x", [[]], {"x": 1})
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        for replacement in replacements(value[key]):
            changed = copy.copy(value)
            changed[key] = replacement
            yield changed


FULL_REQUESTS = {
    CHAT: {
        **CONVERSATIONS["tool result"],
        "tool_choice": {"type": "function", "function": {"name": "get_weather"}},
        "logit_bias": {"1": 1},
        "stop": ["a"],
        "chat_template_kwargs": {"a": 1},
    },
    COMPLETE: {"prompt": [[1, 2]], "echo": True, "stop_token_ids": [1], "structured_outputs": {"choice": ["a"]}},
    MESSAGES: {
        "system": [{"type": "text", "text": "a"}],
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [{"text": "a"}]}]},
        ],
        "tools": [{"name": "f", "input_schema": {"properties": {"a": {"anyOf": [{"enum": ["b"]}, {"type": "null"}]}}}}],
        "tool_choice": {"type": "any"},
        "max_tokens": 1,
    },
}


@pytest.mark.parametrize("syntax", ["qwen3_coder", pytest.param("hermes", marks=pytest.mark.slow)])
def test_wrong_type_anywhere_in_a_request_is_never_a_server_error(start, syntax):
    server = start(tool_call_parser=syntax)
    server.llm.say("")
    for path, request in FULL_REQUESTS.items():
        server.post(path, **request)
        for body in replacements(request):
            assert server.http.post(path, json=body).status_code in (200, 400), body
