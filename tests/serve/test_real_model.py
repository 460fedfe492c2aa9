"""The protocols against SmolLM2-135M-Instruct in float32."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from jaxinfer.engine.async_llm import AsyncLLM
from jaxinfer.options import EngineOptions
from jaxinfer.planner.api import prepare
from jaxinfer.serve.openai.requests import ChatRequest
from tests.real import real_model
from tests.serve.live import HI, LiveServer, wait_until
from tests.serve.tool_clients import CLIENTS
from tests.text.conversations import WEATHER
from tests.text.test_grammar import SCHEMA

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
CONTEXT = 512
COUNTING = "1, 2, 3, 4, 5,"

# The client marks its call for plain completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def live():
    options = EngineOptions.parse(dtype="float32", max_model_len=CONTEXT, max_num_seqs=24, enforce_eager=True)
    llm = AsyncLLM.from_plan(*prepare(real_model(), options), options, warm_up=False)
    with llm, LiveServer(llm) as server:
        yield server


def streamed_text(chunks):
    return [
        choice.get("text") or choice.get("delta", {}).get("content") or "" for c in chunks for choice in c["choices"]
    ]


def test_openai_client_gets_the_same_answer_streamed_and_not(live):
    create = live.openai().chat.completions.create
    request = {"model": "any", "messages": HI, "temperature": 0, "max_tokens": 6, "logprobs": True, "top_logprobs": 2}
    whole = create(**request)
    *chunks, last = create(**request, stream=True, stream_options={"include_usage": True})
    [choice] = whole.choices
    assert choice.message.content.startswith("Hello")
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == choice.message.content
    assert "".join(entry.top_logprobs[0].token for entry in choice.logprobs.content) == choice.message.content
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage.prompt_tokens, last.usage.completion_tokens) == ([], 31, 6)
    assert last.usage.prompt_tokens_details.cached_tokens == 16


@pytest.mark.parametrize(
    ("messages", "tokens"),
    [
        ([{"role": "user", "content": [{"type": "text", "text": "Hi"}]}], 31),
        ([{"role": "developer", "content": "Be brief."}, *HI], 18),
    ],
)
def test_content_parts_and_the_developer_role_give_the_usual_tokens(live, messages, tokens):
    assert live.chat(messages, max_tokens=1)["usage"]["prompt_tokens"] == tokens


def test_nulls_and_unknown_fields_are_accepted(live):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [*HI, {"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": "3"}]
    fields = dict.fromkeys(ChatRequest.model_fields) | {"messages": messages, "max_tokens": 1, "store": True}
    assert live.chat(**fields)["usage"]["completion_tokens"] == 1


def test_logit_bias_with_max_completion_tokens(live):
    [choice] = live.chat(max_completion_tokens=5, logit_bias={"49": 100})["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("AAAAA", "length")


def test_no_part_of_a_stop_string_is_streamed_and_a_failed_match_is_released(live):
    request = {"prompt": COUNTING, "temperature": 0, "max_tokens": 9}
    assert "".join(streamed_text(live.chunks(COMPLETE, **request, stop=["7, 8"]))) == " 6, "
    assert "".join(streamed_text(live.chunks(COMPLETE, **request, stop=["7, 9", "8,!"]))) == " 6, 7, 8,"


def test_anthropic_client_is_told_which_stop_sequence_matched(live):
    messages = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": COUNTING}]
    reply = live.anthropic().messages.create(
        model="any", messages=messages, max_tokens=9, stop_sequences=["7"], extra_body={"temperature": 0}
    )
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (" 6, ", "stop_sequence", "7")


def test_character_that_spans_tokens_streams_whole(live):
    chunks = live.chunks(
        CHAT, messages=HI, structured_outputs={"choice": ["🦩龘"]}, stream_options={"include_usage": True}
    )
    assert chunks[-1]["usage"]["completion_tokens"] > 3
    assert "".join(streamed_text(chunks)) == "🦩龘"


def test_seed_gives_the_same_draws_alone_and_in_a_crowd_and_minus_one_is_random(live):
    def sample(seed):
        return live.complete("Once", seed=seed, temperature=1.5, max_tokens=6, ignore_eos=True)["choices"][0]["text"]

    alone = sample(7)
    with ThreadPoolExecutor(4) as threads:
        seeded, *unseeded = threads.map(sample, [7, -1, -1, -1])
    assert seeded == alone and len(set(unseeded)) > 1


def test_echo_scores_a_prompt_of_token_ids(live):
    token_ids = live.post("/tokenize", prompt=COUNTING)["tokens"]
    [choice] = live.complete(token_ids, echo=True, max_tokens=0, logprobs=1)["choices"]
    scores = choice["logprobs"]
    assert choice["text"] == "".join(scores["tokens"]) == COUNTING
    assert scores["text_offset"] == [len("".join(scores["tokens"][:index])) for index in range(len(token_ids))]
    assert scores["token_logprobs"][0] is None and scores["top_logprobs"][0] is None
    [next_token] = live.complete(token_ids[:-1], max_tokens=1, temperature=0, logprobs=0)["choices"]
    assert scores["token_logprobs"][-1] == pytest.approx(next_token["logprobs"]["token_logprobs"][0], abs=1e-3)


def test_choices_of_several_prompts_are_numbered_in_order_streamed_and_not(live):
    request = {"prompt": [COUNTING, "a, b, c,"], "n": 2, "temperature": 0, "max_tokens": 2, "echo": True}
    expected = [COUNTING + " 6"] * 2 + ["a, b, c, d,"] * 2
    reply = live.openai().completions.create(model="any", **request)
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(expected))
    choices = [choice for chunk in live.chunks(COMPLETE, **request) for choice in chunk["choices"]]
    assert ["".join(choice["text"] for choice in choices if choice["index"] == i) for i in range(4)] == expected


@pytest.mark.parametrize(
    "fields",
    [{"prompt": [49152]}, {"prompt": [-1]}, {"logit_bias": {"49152": 1}}, {"structured_outputs": {"regex": "("}}],
)
def test_what_only_the_engine_can_check_is_still_a_400(live, fields):
    assert live.http.post(COMPLETE, json={"prompt": "a", "stream": True} | fields).status_code == 400


def test_hanging_up_frees_the_pages(live):
    before = live.llm.stats().generation_tokens_total
    with live.stream(COMPLETE, prompt="Once", max_tokens=CONTEXT, ignore_eos=True) as lines:
        next(lines)
    wait_until(lambda: live.llm.stats().requests_running == live.llm.stats().kv_cache_usage_ratio == 0)
    assert live.llm.stats().generation_tokens_total - before < CONTEXT / 2


def test_output_under_a_schema_validates_at_temperature_1_8(live):
    response_format = {"type": "json_schema", "json_schema": {"name": "person", "schema": SCHEMA}}
    for choice in live.chat(response_format=response_format, temperature=1.8, n=8, seed=0)["choices"]:
        jsonschema.validate(json.loads(choice["message"]["content"]), SCHEMA)


@pytest.mark.slow
def test_max_tokens_beyond_the_context_is_clamped(live):
    reply = live.complete([49] * (CONTEXT - 2), max_tokens=32000, ignore_eos=True)
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (CONTEXT, "length")


@pytest.mark.slow
@pytest.mark.parametrize(("client", "streamed"), CLIENTS)
def test_forced_tool_call_and_the_turn_after_it(live, client, streamed):
    conversation = client(live, streamed)
    first = conversation.next_turn("named")
    [call] = first.calls
    jsonschema.validate(call.arguments, WEATHER["function"]["parameters"])
    second = conversation.next_turn("none")
    assert first.ended_for_tools and second.text and not second.calls


def test_24_clients_at_once_each_get_the_answer_that_they_get_alone(live):
    client = live.openai()

    def ask(number):
        prompt = f"{number} is a number, and" + " so" * (number % 5)
        return client.completions.create(model="any", prompt=prompt, temperature=0, max_tokens=3).choices[0].text

    with ThreadPoolExecutor(24) as threads:
        together = list(threads.map(ask, range(24)))
    assert together == list(map(ask, range(24)))
    assert len(set(together)) > 3
