"""Images and adapters through the three protocols, with their real clients and a real engine."""

import base64

import numpy as np
import pytest

from jaxinfer import AsyncLLM
from tests import pictures
from tests.engine.test_adapters import ADAPTERS, BASE, IDS, by_peft
from tests.images.test_decoding import png_header
from tests.pictures import VISION, data_url, noise, part, saved, text
from tests.serve.live import LiveServer

pytestmark = pytest.mark.slow
PICTURE, CASE = noise(90, 50), pictures.expected("gemma3")["one"]
BLOCK = {
    "type": "image",
    "source": {"type": "base64", "media_type": "image/png", "data": base64.b64encode(saved(PICTURE)).decode()},
}
ITEM = {"type": "input_image", "image_url": data_url(PICTURE), "detail": "auto"}
SIZES = {"dtype": "float32", "enforce_eager": True, "max_num_seqs": 2, "max_num_batched_tokens": 32}
IMAGE_ID, IMAGE_TOKENS = 3, 25


@pytest.fixture(scope="module")
def seeing():
    options = {"max_model_len": 256, "limit_mm_per_prompt": {"image": 12}, "allowed_media_domains": "127.0.0.1"}
    with AsyncLLM(VISION / "gemma3", **options, **SIZES) as llm, LiveServer(llm) as server:
        server.answer = llm.tokenizer.decode(CASE["reply"], skip_special_tokens=True)
        yield server


def refusal(server, parts):
    response = server.http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": parts}]})
    assert response.status_code == 400
    return response.json()["error"]["message"]


def test_each_protocol_gets_the_answer_of_transformers(seeing):
    question, greedy = "What is it? ", {"model": "any", "temperature": 0}
    messages = [{"role": "user", "content": [part(PICTURE), text(question)]}]
    chat = seeing.openai().chat.completions.create(messages=messages, max_tokens=6, **greedy)
    assert (chat.choices[0].message.content, chat.usage.prompt_tokens) == (seeing.answer, len(CASE["ids"]))
    assert seeing.post("/tokenize", messages=messages)["tokens"] == CASE["ids"]

    messages = [{"role": "user", "content": [BLOCK, text(question)]}]
    message = seeing.anthropic().messages.create(messages=messages, max_tokens=6, model="any", extra_body=greedy)
    assert message.content[0].text == seeing.answer
    assert seeing.anthropic().messages.count_tokens(messages=messages, model="any").input_tokens == len(CASE["ids"])

    items = [{"role": "user", "content": [ITEM, {"type": "input_text", "text": question}]}]
    first = seeing.openai().responses.create(input=items, max_output_tokens=6, **greedy)
    assert first.output_text == seeing.answer
    second = seeing.openai().responses.create(
        input="More", previous_response_id=first.id, max_output_tokens=1, **greedy
    )
    assert second.usage.input_tokens_details.cached_tokens >= 32


def test_an_image_in_a_tool_result_is_seen_in_each_protocol(seeing):
    def bodies(image):
        call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
        use = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "1", "content": [text("Here")] + [BLOCK] * image}
        output = [{"type": "input_text", "text": "Here"}] + [ITEM] * image
        hello = {"role": "user", "content": "Hi"}
        tool = {"role": "tool", "tool_call_id": "1", "content": [text("Here")] + [part(PICTURE)] * image}
        turns = [hello, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
        items = [hello, {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}]
        items.append({"type": "function_call_output", "call_id": "1", "output": output})
        return [
            seeing.chat([hello, {"role": "assistant", "tool_calls": [call]}, tool], max_tokens=1)["usage"][
                "prompt_tokens"
            ],
            seeing.post("/v1/messages/count_tokens", model="any", messages=turns)["input_tokens"],
            seeing.post("/v1/responses", input=items, max_output_tokens=1)["usage"]["input_tokens"],
        ]

    added = np.subtract(bodies(image=True), bodies(image=False))
    assert len(set(added)) == 1 and IMAGE_TOKENS < added[0] < 2 * IMAGE_TOKENS


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ([part(saved(PICTURE)[:200])], "messages[0].content[0] is a damaged image"),
        ([text("Hi"), part(png_header(9000, 9000))], "messages[0].content[1] is an image of 9000 x 9000"),
        ([part(saved(PICTURE).ljust(21 << 20))], "over 20 MiB"),
        ([part(PICTURE)] * 13, "messages[0].content[12] is an image too many"),
        ([part(png_header(100, 100))] * 11, "prompt is too long"),
        ([part(png_header(8000, 8000))] * 7, "pixels together"),
        ([{"type": "image_url", "image_url": {"url": str(VISION / "gemma3" / "config.json")}}], "No file is ever read"),
        ([{"type": "image_url", "image_url": 5}], "holds no image"),
        ([{"type": "input_audio"}], "reads only text and images"),
    ],
    ids=range(9),
)
def test_a_bad_image_gets_400_and_costs_no_memory(seeing, parts, cause):
    assert cause in refusal(seeing, parts)
    assert seeing.chat(max_tokens=1)["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize("url", ["data:image/svg+xml;base64,AAAA", "https://unlisted.invalid/a.png", None])
def test_an_image_that_cannot_be_read_in_a_tool_result_is_named_and_not_refused(seeing, url):
    result = {"role": "tool", "content": [{"type": "image_url", "image_url": {"url": url}}]}
    assert "[image left out" in seeing.llm.tokenizer.decode(seeing.post("/tokenize", messages=[result])["tokens"])


def test_an_address_is_fetched_only_from_a_listed_host(seeing):
    """The server's own page stands in for a site."""

    def at(host):
        return [{"type": "image_url", "image_url": {"url": f"http://{host}:{seeing.address[1]}/static/icon.svg"}}]

    assert "is not an image in PNG" in refusal(seeing, at("127.0.0.1"))
    assert "not among --allowed-media-domains" in refusal(seeing, at("localhost"))


def test_a_request_picks_its_adapter_by_model():
    options = {"lora_modules": [f"tuned={ADAPTERS / 'all'}"], "max_model_len": 80}
    with AsyncLLM(BASE, **options, **SIZES) as llm, LiveServer(llm, served_model_name=("base",)) as server:
        assert [model.id for model in server.openai().models.list()] == ["base", "tuned"]
        for name, adapter in (("tuned", "all"), ("base", None), ("", None)):
            reply = server.complete(IDS, model=name, max_tokens=1, prompt_logprobs=0)
            scores = [
                each[str(token)]["logprob"]
                for token, each in zip(IDS[1:], reply["choices"][0]["prompt_logprobs"][1:], strict=True)
            ]
            assert (reply["model"], scores) == (name or "base", pytest.approx(by_peft(adapter)["logprobs"], abs=0.01))
        unknown = server.http.post("/v1/completions", json={"model": "tunde", "prompt": IDS})
        assert (unknown.status_code, "base, tuned" in unknown.text) == (404, True)
