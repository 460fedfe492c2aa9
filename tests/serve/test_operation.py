import json
import logging
import math
import socket
from types import SimpleNamespace

import anthropic
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from jaxinfer.errors import EngineError, UsageError
from jaxinfer.options import ServerOptions
from jaxinfer.serve import limits
from jaxinfer.serve.listener import claim_port, start_listening
from jaxinfer.serve.run import _prepare_text, run
from jaxinfer.serve.status import PAGE_FILES
from tests.serve.live import HI, LiveServer, wait_until
from tests.serve.scripted import PLAN, ScriptedLLM
from tests.text.helpers import PLAIN_TEMPLATE, byte_tokenizer

CHAT = "/v1/chat/completions"


def send_request(server, path, body):
    """A client that reads nothing."""
    connection, data = socket.socket(), json.dumps(body)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(server.address)
    connection.sendall(f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(data)}\r\n\r\n{data}".encode())
    return connection


def test_key_guards_every_route_but_health_and_the_page(start):
    server = start(api_key="secret")
    for path in ("/health", *PAGE_FILES):
        assert server.http.get(path).status_code == 200
    for path in ("/metrics", "/plan", "/v1/models", "/tokenize", "/detokenize", CHAT, "/static/other", "/health/"):
        assert server.http.get(path).status_code == server.http.post(path).status_code == 401
    assert server.http.get("/plan", headers={"authorization": "Bearer é".encode()}).status_code == 401

    assert server.openai("secret").models.list().data[0].id == "scripted"
    assert server.anthropic("secret").messages.count_tokens(model="any", messages=HI).input_tokens == 20
    with pytest.raises(openai.AuthenticationError):
        server.openai("secre").models.list()
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        server.anthropic("secrets").messages.count_tokens(model="any", messages=HI)


def test_cors_is_closed_except_to_the_allowed_origins(server, start):
    def allowed(server, origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        responses = server.http.options(CHAT, headers=headers), server.http.get("/plan", headers=headers)
        return [response.headers.get("access-control-allow-origin") for response in responses]

    opened = start(allowed_origins=("https://app.example/",), api_key="secret")
    assert allowed(server, "https://app.example") == allowed(opened, "https://other.example") == [None, None]
    assert allowed(opened, "https://app.example") == ["https://app.example"] * 2


def test_served_names_are_listed_and_any_name_is_accepted(start):
    server = start(served_model_name=("org/first", "second"))
    client = server.openai()
    assert [model.id for model in client.models.list()] == ["org/first", "second"]
    assert client.models.retrieve("org/first").id == "org/first"
    assert {server.chat(model=name)["model"] for name in (None, "", "other")} == {"org/first"}


def test_plan_and_tokenizer_routes(server):
    assert server.http.get("/plan").json() == PLAN
    reply = server.post("/tokenize", prompt="é!", return_token_strs=True)
    assert (reply["count"], reply["max_model_len"], reply["token_strs"]) == (3, 4096, ["Ã", "©", "!"])
    assert server.post("/detokenize", tokens=reply["tokens"]) == {"prompt": "é!"}
    assert server.post("/tokenize", messages=HI)["count"] == server.chat()["usage"]["prompt_tokens"]


def test_metrics_count_requests_and_tokens(start):
    server = start()
    server.chat()
    server.http.get("/no/such/path")
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}
    assert samples["jaxinfer_generation_tokens_total",] == 6
    assert samples["jaxinfer_http_requests_total", CHAT, "200"] == 1
    assert samples["jaxinfer_http_requests_total", "other", "404"] == 1
    for name in ("time_to_first_token", "time_per_output_token", "request_duration"):
        assert samples[f"jaxinfer_{name}_seconds_count",] == 1
    for name in ("requests_running", "requests_waiting", "kv_cache_usage_ratio", "compilations_total"):
        assert samples[f"jaxinfer_{name}",] == 0


def test_log_has_one_line_per_request_and_no_text_of_it(server, caplog, monkeypatch):
    logger = logging.getLogger("jaxinfer.serve.access")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    caplog.set_level(logging.INFO, logger.name)
    server.complete("private words")
    wait_until(lambda: caplog.messages)  # A line is written after the reply has gone.
    server.http.get("/a%0Aforged?key=private")
    wait_until(lambda: len(caplog.messages) == 2)
    assert "POST /v1/completions 200" in caplog.messages[0] and "prompt=13 cached=16 output=6" in caplog.messages[0]
    assert not any(text in message for message in caplog.messages for text in ("private", "Hello", "\n"))


def test_log_probability_of_minus_infinity_is_valid_json(server):
    server.llm.say("a", logprob=-math.inf)
    assert server.chat(logprobs=True, top_logprobs=1)["choices"][0]["logprobs"]["content"][0]["logprob"] == -9999
    assert server.chunks("/v1/completions", prompt="a", logprobs=1)[0]["choices"][0]["logprobs"]["token_logprobs"] == [
        -9999
    ]


@pytest.mark.parametrize(("path", "line"), [(CHAT, ": keep-alive"), ("/v1/messages", "event: ping")])
def test_silent_stream_sends_keep_alives(server, monkeypatch, path, line):
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.02)
    server.llm.say("", then_wait=True)
    with server.stream(path, messages=HI, max_tokens=9) as lines:
        assert line in lines and line in lines


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_aborts_every_prompt(server, stream):
    server.llm.say("a", then_wait=True)
    with send_request(server, "/v1/completions", {"prompt": ["a", "b"], "stream": stream}):
        wait_until(lambda: server.llm.stats().requests_running == 2)
    wait_until(lambda: server.llm.stats().requests_running == server.service.open_sequences == 0)


def test_client_that_stops_reading_holds_up_only_its_own_stream(start):
    server = start()
    server.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    server.llm.say("a" * 4000)
    with send_request(server, CHAT, {"messages": HI, "stream": True, "n": 128}):  # 100 MB, were it all sent
        connections = server.server.server_state.connections
        wait_until(lambda: any(each.flow and each.flow.write_paused for each in list(connections)))
        server.llm.say("b")
        assert server.chat()["choices"][0]["message"]["content"] == "b"
        assert server.llm.streams[0].tokens_read < 1000
    wait_until(lambda: server.llm.streams[0].is_closed)


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="only Linux drops such a client")
def test_client_that_reads_nothing_is_dropped(start, monkeypatch):
    monkeypatch.setattr(limits, "STALLED_CLIENT_SECONDS", 1)
    server = start()
    server.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    server.llm.say("a" * 4000)
    with send_request(server, CHAT, {"messages": HI, "stream": True, "n": 128}):
        wait_until(lambda: server.llm.streams and server.llm.streams[0].is_closed, seconds=30)
        wait_until(lambda: server.service.open_sequences == 0)


def test_draining_finishes_running_requests_and_fails_those_past_the_deadline(start):
    server = start(shutdown_timeout=600)
    server.llm.say("a", then_wait=True)
    with server.stream(CHAT, messages=HI) as finishing, server.stream(CHAT, messages=HI) as overdue:
        server.loop.call_soon_threadsafe(server.server.drain)
        wait_until(lambda: not server.server.servers[0].is_serving())
        server.llm.streams[0].is_released = True
        assert "data: [DONE]" in list(finishing)
        server.loop.call_soon_threadsafe(server.server.drain)  # a second signal brings the deadline forward
        assert "shutting down" in list(overdue)[-2]
    wait_until(lambda: not server.thread.is_alive())


def test_dead_engine_fails_open_requests_new_requests_and_health(start):
    server = start()
    server.llm.say("a", then_wait=True)
    stream = server.openai().chat.completions.create(model="any", messages=HI, stream=True)
    server.server.stop, stop = lambda after_seconds: None, server.server.stop
    server.llm.failure = EngineError("The device was lost.")
    assert server.http.get("/health").status_code == server.http.post(CHAT, json={"messages": HI}).status_code == 503
    server.server.stop = stop
    server.loop.call_soon_threadsafe(stop, 0)
    with pytest.raises(openai.APIError, match="device was lost"):
        list(stream)


def test_port_claimed_by_a_server_that_is_still_loading_is_reported_before_loading():
    with claim_port("127.0.0.1", 0) as taken, pytest.raises(UsageError, match=r"already in use.*--port"):
        run(lambda: pytest.fail("the model was loaded"), ServerOptions(port=taken.getsockname()[1]))


def test_port_can_be_claimed_again_as_soon_as_the_server_has_stopped():
    with LiveServer(ScriptedLLM()) as server:
        server.http.get("/health", headers={"connection": "close"})
    with claim_port(*server.address) as again:
        start_listening(again)
        assert again.getsockname() == server.address


def test_unknown_parser_is_reported_before_loading():
    with pytest.raises(UsageError, match="--reasoning-parser 'other'"):
        run(lambda: pytest.fail("the model was loaded"), ServerOptions(port=0, reasoning_parser="other"))


@pytest.mark.parametrize(
    ("host", "key", "warns"), [("0.0.0.0", None, True), ("0.0.0.0", "k", False), ("localhost", None, False)]
)
def test_binding_beyond_loopback_with_no_key_warns(monkeypatch, host, key, warns):
    warnings = []
    monkeypatch.setattr("jaxinfer.serve.run.logger.warning", lambda message, *_: warnings.append(message))

    def give_up():
        raise InterruptedError  # before the port is opened

    with pytest.raises(InterruptedError):
        run(give_up, ServerOptions(host=host, port=0, api_key=key))
    assert any("--api-key" in warning for warning in warnings) == warns


def test_template_whose_calls_cannot_be_read_gets_one_line_at_start_up(caplog):
    llm = ScriptedLLM(byte_tokenizer("{{ tools }}" + PLAIN_TEMPLATE))
    llm.grammars = SimpleNamespace(prepare=lambda: None)
    _prepare_text(llm, ServerOptions())
    [line] = caplog.messages
    assert "way of writing tool calls is not known" in line and "--tool-call-parser" in line
