"""POST /v1/embeddings in OpenAI's shape, and /v1/rerank and /score in vLLM's."""

import base64
import os
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import AliasChoices, Field, StrictBool, StrictInt

from jaxinfer.engine.pooling_params import PoolingParams
from jaxinfer.errors import RequestError
from jaxinfer.serve import costs, limits
from jaxinfer.serve.body import Shape
from jaxinfer.serve.exchange import Exchange
from jaxinfer.serve.wire import Json, JsonParts, json_bytes

if TYPE_CHECKING:
    from jaxinfer.engine.pooling import PoolingCall

# A request, its stream, and its entry in the reply.
_TEXT_BYTES = 8 << 10
# An id as it is tokenized, and then again as it is framed and scheduled, with its type.
_TOKEN_BYTES = 40
# A character of the widest kind, and in lower case.
_CHAR_BYTES = 8
# A value in float32, and then as text.
_VALUE_BYTES = 24
_MOST_SEQUENCES = limits.MAX_OPEN_SEQUENCES // 8


class PoolingFields(Shape):
    model: str = ""
    truncate_prompt_tokens: StrictInt | None = None
    truncate: StrictBool = False
    truncation_side: Literal["right"] = "right"
    use_activation: StrictBool | None = Field(None, validation_alias=AliasChoices("use_activation", "normalize"))
    dimensions: StrictInt | None = None
    prompt_name: str | None = None
    instruction: str | None = None

    def params(self) -> PoolingParams:
        limit = -1 if self.truncate and self.truncate_prompt_tokens is None else self.truncate_prompt_tokens
        return PoolingParams(self.dimensions, self.use_activation, limit, self.prompt_name, self.instruction)


class EmbeddingRequest(PoolingFields):
    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "little"
    add_special_tokens: Literal[True] = True


class RerankRequest(PoolingFields):
    query: str
    documents: Annotated[list[Any], Field(min_length=1)]
    top_n: Annotated[StrictInt, Field(ge=0)] = 0
    return_documents: StrictBool = True


class ScoreRequest(PoolingFields):
    text_1: Any = Field(validation_alias=AliasChoices("text_1", "queries", "data_1"))
    text_2: Any = Field(validation_alias=AliasChoices("text_2", "documents", "items", "data_2"))


async def create_embeddings(exchange: Exchange, request: EmbeddingRequest) -> JsonParts:
    inputs, intake, params = request.input, exchange.service.llm.pooling, request.params()
    inputs = [inputs] if isinstance(inputs, list) and inputs and type(inputs[0]) is int else _as_list(inputs, "input")

    def prepare(meter: Any) -> "PoolingCall":
        if not all(isinstance(each, str) or _is_token_ids(each) for each in inputs):
            raise RequestError("input must be a string, a list of token ids, or a list of either.")
        return intake.embed(inputs, params, meter)

    call = await _run(exchange, len(inputs), min(params.dimensions or intake.width, intake.width), prepare)
    write = _as_base64 if request.encoding_format == "base64" else _as_numbers
    entries = (
        b'{"object":"embedding","index":%d,"embedding":%b}' % (index, write(vector))
        for index, (vector, _) in enumerate(call.results())
    )
    return await exchange.in_thread(_reply, _envelope(exchange, "embd"), "data", entries)


async def rerank(exchange: Exchange, request: RerankRequest) -> JsonParts:
    texts = [each.get("text") if isinstance(each, dict) else each for each in _as_list(request.documents, "documents")]
    scores = await _scores(exchange, [request.query], texts, request)
    order = sorted(range(len(texts)), key=lambda index: -scores[index])[: request.top_n or None]

    def entry(index: int) -> bytes:
        document = {"document": {"text": texts[index]}} if request.return_documents else {}
        encoded = json_bytes({"index": index, **document, "relevance_score": scores[index]})
        exchange.hold.take(len(encoded), "its reply", is_running=True)
        return encoded

    return await exchange.in_thread(_reply, _envelope(exchange, "rerank"), "results", map(entry, order))


async def score(exchange: Exchange, request: ScoreRequest) -> JsonParts:
    scores = await _scores(exchange, _as_list(request.text_1, "text_1"), _as_list(request.text_2, "text_2"), request)
    entries = (json_bytes({"index": index, "object": "score", "score": each}) for index, each in enumerate(scores))
    return await exchange.in_thread(_reply, _envelope(exchange, "score"), "data", entries)


async def _scores(exchange: Exchange, queries: list[Any], documents: list[Any], request: PoolingFields) -> list[float]:
    intake = exchange.service.llm.pooling
    embeds = intake.pooling.task == "embed"
    count = len(documents) + (len(queries) if embeds else 0)
    prepare = partial(intake.score, queries, documents, request.params())
    call = await _run(exchange, count, intake.width if embeds else 0, prepare)
    return await exchange.in_thread(lambda: [value for value, _ in call.results()])


async def _run(exchange: Exchange, count: int, width: int, prepare: Callable[[Any], "PoolingCall"]) -> "PoolingCall":
    # Its texts take turns, so the rest of them keep nobody out of the queue.
    exchange.admit(min(count, _MOST_SEQUENCES))
    exchange.hold_bytes(count * (_TEXT_BYTES + _VALUE_BYTES * width), "its results")
    call = await exchange.in_thread(prepare, _Meter(exchange))
    exchange.usage.prompt_tokens = sum(len(request.prompt_token_ids) for request in call.requests)
    outputs = await exchange.service.llm.run_pooling(call)
    exchange.usage.cached_tokens = sum(output.num_cached_tokens for output in outputs)
    return call


class _Meter:
    def __init__(self, exchange: Exchange) -> None:
        self._hold = exchange.hold

    def tokenizing(self, text_bytes: int) -> AbstractContextManager[object]:
        return self._hold.briefly(costs.tokenizing_bytes(text_bytes, tokens=text_bytes), "its text")

    def keep(self, tokens: int) -> None:
        self._hold.take(_TOKEN_BYTES * tokens, "its tokens")

    def copy(self, chars: int) -> None:
        self._hold.take(_CHAR_BYTES * chars, "its prompt before each text")


def _as_list(value: Any, name: str) -> list[Any]:
    if value == []:
        raise RequestError(f"{name} is an empty list. Give at least one text.")
    if isinstance(value, list) and len(value) > limits.MAX_TEXTS:
        raise RequestError(f"{name} has {len(value)} texts; the limit is {limits.MAX_TEXTS}.")
    return value if isinstance(value, list) else [value]


def _is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(each) is int for each in value)


def _as_base64(vector: np.ndarray) -> bytes:
    return b'"%b"' % base64.b64encode(vector.astype("<f4").tobytes())


def _as_numbers(vector: np.ndarray) -> bytes:
    """Nine digits give a float32 back exactly. The exponent keeps a zero from being read as an integer."""
    return b"[%b]" % (b",".join([b"%.8e"] * len(vector)) % tuple(vector.tolist()))


def _envelope(exchange: Exchange, prefix: str) -> Json:
    tokens = exchange.usage.prompt_tokens
    return {
        "id": f"{prefix}-{os.urandom(16).hex()}",
        "object": "list",
        "created": int(time.time()),
        "model": exchange.model_name,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


def _reply(envelope: Json, key: str, entries: Iterable[bytes]) -> JsonParts:
    opening = json_bytes(envelope)[:-1] + b',"%b":[' % key.encode()
    return JsonParts([opening, *(b"," * bool(index) + entry for index, entry in enumerate(entries)), b"]}"])
