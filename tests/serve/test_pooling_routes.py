"""/v1/embeddings, /v1/rerank and /score, on a real engine."""

import numpy as np
import pytest

from jaxinfer import AsyncLLM
from jaxinfer.serve import limits
from tests.pooling import EXPECTED, FEW_SHAPES, FOLDER, assert_close
from tests.serve.live import HI, LiveServer, wait_until

CASE = EXPECTED["bert"]
QUERY = "What does the text say?"


@pytest.fixture(scope="module")
def server():
    with AsyncLLM(FOLDER / "bert", **FEW_SHAPES) as llm, LiveServer(llm) as server:
        yield server


def test_openais_client_gets_the_same_vectors_as_base64_and_as_numbers(server):
    client, texts, before = server.openai(), CASE["texts"][:3], server.llm.stats().compilations_total
    numbers = client.embeddings.create(model="any", input=texts, encoding_format="float")
    packed = client.with_options(_extra_kwargs={"_strict_response_validation": False}).embeddings.create(
        model="any", input=texts
    )

    assert [each.index for each in numbers.data] == [0, 1, 2]
    assert_close([each.embedding for each in numbers.data], CASE["plain"][:3])
    assert [each.embedding for each in packed.data] == [np.float32(each.embedding).tolist() for each in numbers.data]
    assert numbers.usage.total_tokens == sum(server.post("/tokenize", prompt=text)["count"] for text in texts)
    assert server.llm.stats().compilations_total == before


def test_settings_reach_the_model(server):
    def embedded(**body):
        return [each["embedding"] for each in server.post("/v1/embeddings", **body)["data"]]

    ids = server.post("/tokenize", prompt="Hi")["tokens"]
    assert_close(embedded(input=CASE["texts"][:2], dimensions=8), CASE["eight"])
    assert_close(embedded(input=CASE["texts"], prompt_name="query", truncate_prompt_tokens=-1), CASE["query"])
    assert_close(embedded(input=CASE["texts"][4], truncate=True), CASE["plain"][4:5])
    assert_close(embedded(input=ids) + embedded(input=[ids]), CASE["plain"][:1] * 2)
    assert np.linalg.norm(embedded(input="Hi", normalize=False)) > 2


def test_rerank_sorts_what_score_lists(server):
    texts, best = CASE["texts"][:2], int(np.argmax(CASE["cosines"]))
    listed = server.post("/score", text_1=QUERY, text_2=texts)["data"]
    ranked = server.post("/v1/rerank", query=QUERY, documents=[texts[0], {"text": texts[1]}])["results"]

    assert_close([each["score"] for each in listed], CASE["cosines"])
    assert server.post("/v1/score", queries=[QUERY] * 2, documents=texts)["data"] == listed
    assert [(each["index"], each["document"]["text"]) for each in ranked] == [(i, texts[i]) for i in (best, 1 - best)]
    top = server.post("/rerank", query=QUERY, documents=texts, top_n=1, return_documents=False)["results"]
    assert top == [{"index": best, "relevance_score": listed[best]["score"]}]


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/embeddings", {"input": "a " * 63}, "maximum context length is 64"),
        ("/v1/embeddings", {"input": "a " * 10**6}, "has over"),
        ("/v1/embeddings", {"input": ["a"] * (limits.MAX_TEXTS + 1)}, "the limit is 2048"),
        ("/v1/embeddings", {"input": ["a"] * 1000, "instruction": "a " * 10**5}, "--request-memory"),
        ("/v1/embeddings", {}, "input: Field required"),
        ("/v1/embeddings", {"input": []}, "empty list"),
        ("/v1/embeddings", {"input": [1, "a"]}, "must be a string"),
        ("/v1/embeddings", {"input": [[2**70]]}, "token id"),
        ("/v1/embeddings", {"input": "a", "dimensions": 10**12}, "vectors have 32"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "bytes"}, "encoding_format"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, "embed_dtype"),
        ("/v1/rerank", {"query": "a", "documents": [7]}, "must be strings"),
        ("/score", {"text_1": ["a", "b"], "text_2": "c"}, "2 queries and 1 documents"),
        ("/v1/chat/completions", {"messages": HI}, "is an embedding model"),
        ("/v1/messages", {"messages": HI, "max_tokens": 1}, "is an embedding model"),
        ("/v1/completions", {"prompt": "Hi"}, "is an embedding model"),
    ],
)
def test_a_bad_request_gets_a_400_and_keeps_nothing(server, path, body, message):
    response = server.http.post(path, json=body)
    assert (response.status_code, message in response.json()["error"]["message"]) == (400, True), response.text
    wait_until(lambda: server.service.open_sequences == 0)


@pytest.mark.slow
def test_the_most_texts_that_openai_allows_fit_the_pool(server):
    assert len(server.post("/v1/embeddings", input=["Hi"] * 2048, encoding_format="base64")["data"]) == 2048
    assert len(server.post("/v1/rerank", query="Hi", documents=["Hi"] * 2048)["results"]) == 2048
