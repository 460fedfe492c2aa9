"""Requests are admitted against one pool. `test_peak.py` checks the pool against a real process."""

import contextlib
import copy
import http.client
import json
import socket
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

from jaxinfer.planner import estimates
from jaxinfer.runtime.step import TokenResult
from jaxinfer.serve import costs, limits
from jaxinfer.serve.body import Shape, parse_body
from jaxinfer.serve.memory import Hold, MemoryPool
from jaxinfer.units import KIB, MIB
from tests.serve.live import HI, LiveServer, wait_until
from tests.serve.scripted import ScriptedLLM
from tests.serve.test_bad_requests import CHAT, COMPLETE, MESSAGES, error_of


def server_with(request_bytes):
    llm = ScriptedLLM()
    llm.plan = copy.copy(llm.plan)
    llm.plan.layout = SimpleNamespace(request_bytes=request_bytes, template_workers=1)
    return LiveServer(llm)


@pytest.fixture(scope="module")
def _tight_server():
    with server_with(8 * MIB) as server:
        server.http.headers["connection"] = "close"
        yield server


@pytest.fixture
def tight(_tight_server):
    """However a test's requests end, they give back all that they took."""
    _tight_server.llm.say("a")
    yield _tight_server
    wait_until(lambda: _tight_server.service.memory.requests.used_bytes == 0)


@contextlib.contextmanager
def filled(server, spare_bytes):
    share = server.service.memory.requests
    taken = share.limit_bytes - spare_bytes - share.used_bytes
    assert share.try_take(taken)
    try:
        yield
    finally:
        share.give_back(taken)


def response_on(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, response.headers, json.loads(response.read())


def test_large_requests_get_429_while_small_ones_pass(tight):
    large = {"messages": HI, "max_tokens": 9, "padding": "x" * 1_000_000}
    with filled(tight, spare_bytes=3 * MIB):
        for path in (CHAT, MESSAGES):
            response = tight.http.post(path, json=large)
            assert "busy" in error_of(response, 429) and response.headers["retry-after"]
        assert tight.chat()["choices"]
    assert tight.chat(**large)["choices"]


def test_health_and_metrics_are_answered_when_no_request_fits(tight):
    with filled(tight, spare_bytes=200 * KIB):
        error_of(tight.http.post(CHAT, json={"messages": HI}), 429)
        assert tight.http.get("/health").status_code == 200
        assert "jaxinfer_request_memory_limit_bytes 8.388608e+06" in tight.http.get("/metrics").text


def test_connection_that_does_not_fit_gets_503_even_while_it_sends(tight):
    with filled(tight, spare_bytes=0):
        response = tight.http.post(CHAT, content=b" " * (4 * MIB))
    assert "busy" in error_of(response, 503) and response.headers["retry-after"]


@pytest.mark.parametrize(
    ("path", "fields", "purpose"),
    [
        (CHAT, {"messages": HI, "padding": [1000] * 200_000}, "JSON"),
        (CHAT, {"messages": HI, "chat_template_kwargs": {"a": "x" * 400_000}}, "conversation"),
        (CHAT, {"messages": HI, "n": 64, "structured_outputs": {"regex": "a"}}, "grammar"),
        (CHAT, {"messages": HI, "n": 128, "logit_bias": dict.fromkeys(range(400), 1)}, "choices"),
        (COMPLETE, {"prompt": ["a" * 4000] * 100}, "text|tokens"),
        (COMPLETE, {"prompt": "a" * 4000, "prompt_logprobs": 5}, "log-probabilities"),
        ("/tokenize", {"prompt": "a" * 30_000}, "text"),
        ("/detokenize", {"tokens": [5] * 40_000}, "text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_request_that_could_never_fit_gets_400_that_names_the_cause_and_the_flag(tight, path, fields, purpose):
    cause, _, advice = error_of(tight.http.post(path, json=fields)).partition(",")
    assert any(word in cause for word in purpose.split("|")) and "--request-memory" in advice


def test_conversation_too_large_to_render_is_still_called_too_long(tight):
    response = tight.http.post(CHAT, json={"messages": [{"role": "user", "content": "a" * 400_000}]})
    assert "prompt is too long: 400000 tokens" in error_of(response)


def test_image_in_a_tools_result_is_not_charged_as_text_to_render(tight):
    image = {"type": "input_image", "image_url": "data:image/png;base64," + "A" * 500_000}
    call = {"type": "function_call", "call_id": "1", "name": "view_image", "arguments": "{}"}
    tight.post("/v1/responses", input=[*HI, call, {"type": "function_call_output", "call_id": "1", "output": [image]}])
    assert "[image left out" in tight.llm.last_prompt


def test_outputs_that_nobody_reads_end_their_request_once_they_outgrow_the_pool(tight):
    tight.llm.say("a", then_wait=True)
    with tight.stream(CHAT, messages=HI, logprobs=True, top_logprobs=20) as lines:
        tight.llm.streams[-1].unread_entries = 21 * 1000
        assert "log-probabilities of its reply" in list(lines)[-2]
    assert tight.llm.streams[-1].is_closed


def test_grammar_that_outgrows_the_pool_ends_its_own_request(tight):
    tight.llm.say("a", then_wait=True)
    with tight.stream(CHAT, messages=HI, structured_outputs={"regex": "a+"}) as lines:
        tight.llm.streams[-1].grammar_bytes = 8 * MIB
        assert "With its grammar" in list(lines)[-2]


def test_running_request_grows_into_room_that_newcomers_cannot_have(tight):
    tight.llm.say("a", then_wait=True)
    share = tight.service.memory.requests
    with tight.stream(CHAT, messages=HI) as lines, filled(tight, spare_bytes=400 * KIB):
        error_of(tight.http.post(CHAT, json={"messages": HI}), 429)
        wait_until(lambda: len(tight.server.connections.open) == 1)
        before = share.used_bytes
        tight.llm.streams[-1].unread_entries = 1000
        wait_until(lambda: share.used_bytes > before + 100 * KIB)
        tight.llm.streams[-1].is_released = True
        assert "data: [DONE]" in list(lines)


def test_stalled_sender_is_turned_away_only_when_others_need_its_room(tight, monkeypatch):
    monkeypatch.setattr(limits, "STALLED_SENDER_SECONDS", 0)
    large = {"messages": HI, "padding": "x" * 1_000_000}
    tight.loop.call_soon_threadsafe(tight.server.connections.sweep)
    with socket.create_connection(tight.address, timeout=30) as stalled:
        stalled.sendall(
            b"POST /v1/messages HTTP/1.1\r\nHost: test\r\nContent-Length: 2500001\r\n\r\n" + b" " * 2_500_000
        )
        wait_until(lambda: tight.service.memory.requests.used_bytes > 5_000_000)
        assert tight.http.post(CHAT, json=large).status_code in (429, 503)
        status, headers, body = response_on(stalled)
        assert (status, headers["retry-after"], body["type"]) == (503, "1", "error")
        wait_until(lambda: tight.service.memory.requests.used_bytes == 0)
    monkeypatch.undo()
    assert tight.chat(**large)["choices"]


@pytest.mark.parametrize("headers", [{f"h{number}": "a" for number in range(129)}, {"long": "a" * 33_000}])
def test_huge_head_gets_431(tight, headers):
    assert "128 headers" in error_of(tight.http.get("/health", headers=headers), 431)


def test_head_that_never_arrives_times_out(tight, monkeypatch):
    monkeypatch.setattr(limits, "BODY_TIMEOUT_SECONDS", 0)
    with socket.create_connection(tight.address, timeout=30) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\n")
        assert response_on(connection)[0] == 408


def test_request_of_full_context_fits_the_least_pool_that_is_planned():
    context = 32768
    with server_with(estimates.least_request_bytes(SimpleNamespace(tower=None, max_model_len=context))) as server:
        server.llm.max_model_len = context
        messages = [{"role": "user", "content": "a" * (context - 100)}]
        assert server.chat(messages, response_format={"type": "json_object"})["usage"]["prompt_tokens"] > context - 100


@pytest.mark.parametrize(("prompts", "top"), [(125, 1), (11, 20)])
def test_a_batch_of_half_a_million_prompt_logprobs_fits_the_pool_that_is_planned(prompts, top):
    with server_with(
        estimates.ample_request_bytes(SimpleNamespace(tower=None, max_model_len=8192, max_num_seqs=64, draws=True))
    ) as server:
        reply = server.complete([[97] * 2000] * prompts, echo=True, logprobs=top, max_tokens=1)
        assert [choice["index"] for choice in reply["choices"]] == list(range(prompts))
        assert reply["usage"]["prompt_tokens"] == 2000 * prompts


@pytest.mark.parametrize("context", [8192, 32768])
def test_a_full_context_with_20_prompt_logprobs_fits_the_pool_that_is_planned(context):
    with server_with(
        estimates.ample_request_bytes(SimpleNamespace(tower=None, max_model_len=context, max_num_seqs=1, draws=True))
    ) as server:
        server.llm.max_model_len = context
        assert server.complete([97] * context, prompt_logprobs=20, max_tokens=0)["usage"]["prompt_tokens"] == context


def test_a_chats_log_probabilities_are_held_as_text_and_not_as_objects():
    text, choices = "Log-probabilities" * 10, 16
    with server_with(16 * MIB) as server:
        assert len(text) * choices * costs.scored_token_bytes(20, as_lists=False) > 32 * MIB
        server.llm.say(text)
        reply = server.chat(n=choices, logprobs=True, top_logprobs=20, max_tokens=len(text))
    assert [choice["index"] for choice in reply["choices"]] == list(range(choices))
    for choice in reply["choices"]:
        assert "".join(each["token"] for each in choice["logprobs"]["content"]) == choice["message"]["content"] == text


@pytest.mark.parametrize("top", [0, 1, 20])
def test_bare_scores_cost_no_more_than_is_held_for_them(top):
    ids, scores = np.arange(1000, 1020), np.linspace(-1, -9, 20)
    tracemalloc.start()
    try:
        kept = [TokenResult(1000 + at, at / 7, 500 + at, ids[:top].tolist(), scores[:top].tolist()) for at in range(99)]
        used_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert used_bytes <= len(kept) * costs.bare_score_bytes(top)


def test_work_in_a_thread_keeps_its_memory_after_the_request_has_ended():
    pool = MemoryPool(8 * MIB)
    hold = Hold(pool)
    hold.take(MIB, "its body")
    with hold.kept():
        hold.release()
        assert pool.requests.used_bytes == MIB
    assert pool.requests.used_bytes == 0


class Anything(Shape):
    value: object


@pytest.mark.parametrize("item", [1000, 0.5, "ab", "é😀", {"a": 1}, [], {}, "a" * 50 + "😀"], ids=repr)
def test_parsed_json_costs_no_more_than_is_held_for_it(item):
    body = bytearray(json.dumps({"value": [item] * 1000}, separators=(",", ":"), ensure_ascii=False).encode())
    hold = Hold(MemoryPool(64 * MIB))
    hold.take(costs.COPIES_IN_TRANSIT * len(body), "its body")
    tracemalloc.start()
    try:
        parsed = parse_body(body, Anything, hold)
        ours = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/json/*")])
    finally:
        tracemalloc.stop()
    assert len(parsed.value) == 1000
    assert 0 < sum(trace.size for trace in ours.traces) <= hold.nbytes
