"""Turns a call that embeds or scores into one request for each text, and their rows of the head into its answer.

Such a request shares the scheduler with those that generate. It ends with its prompt, and draws nothing.
"""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from jaxinfer.engine.outputs import RequestMetrics
from jaxinfer.engine.pooling_params import (
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingParams,
    ScoringOutput,
    ScoringRequestOutput,
)
from jaxinfer.engine.request import Choice, Request
from jaxinfer.engine.sampling_params import SamplingParams
from jaxinfer.engine.scheduler import Span
from jaxinfer.engine.vocabulary import Vocabulary
from jaxinfer.errors import EngineError, RequestError
from jaxinfer.models.description import ModelDescription
from jaxinfer.runtime.step import Readout, TokenResult
from jaxinfer.text.frames import (
    QWEN3_RERANK_TEMPLATE,
    Frame,
    Framed,
    Meter,
    Tokens,
    special_token_frame,
    template_frame,
    tokenize,
)
from jaxinfer.text.prompt import PromptReader

_NO_DRAW = SamplingParams(max_tokens=1, temperature=0)
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")
_LEAST_NORM = 1e-12


@dataclass(eq=False, kw_only=True)
class PoolingRequest(Request):
    types: list[int]
    pooled: slice
    """The tokens whose mean an encoder takes."""
    columns: slice | list[int]
    values: np.ndarray | None = None
    """Those columns of the head's row, once the request has finished."""

    def new_choices(self, cache_salt: bytes) -> list[Choice]:
        return [_PoolingChoice(self, 0, cache_salt)]


class _PoolingChoice(Choice):
    request: PoolingRequest

    def make_inputs(self) -> np.ndarray:
        inputs, pooled = np.zeros((self.length, 2), np.float32), self.request.pooled
        inputs[:, 0], inputs[pooled, 1] = self.request.types, 1 / len(range(self.length)[pooled])
        return inputs

    def readouts(self, span: Span[Choice], first_row: int) -> list[Readout]:
        is_last = span.stop == self.length
        return [Readout(first_row + span.tokens - 1, columns=self.request.columns)] if is_last else []

    def accept(self, results: Sequence[TokenResult], guesses: Sequence[int]) -> int:
        values = self.request.values = results[0].values
        if values is None or not np.isfinite(values).all():
            raise EngineError(
                "The model's output is not numbers. Its weights may be damaged, or overflow their type: "
                "try --dtype float32."
            )
        self.finish("stop")
        return 0


class PoolingCall(NamedTuple):
    """Each result is a vector or a score, with the tokens that it was made from."""

    requests: list[PoolingRequest]
    results: Callable[[], Iterable[tuple[Any, list[int]]]]
    """For when all the requests have finished."""

    def embeddings(self) -> list[EmbeddingRequestOutput]:
        return [EmbeddingRequestOutput(EmbeddingOutput(vector.tolist()), ids) for vector, ids in self.results()]

    def scores(self) -> list[ScoringRequestOutput]:
        return [ScoringRequestOutput(ScoringOutput(score), ids) for score, ids in self.results()]


class PoolingIntake:
    """Checks a call against the model, off the engine's thread. If one text is refused, none is run."""

    def __init__(self, model: ModelDescription, vocabulary: Vocabulary, max_model_len: int) -> None:
        self.pooling, self.width = model.pooling, model.config.hidden_size
        self._name, self._config = model.checkpoint.name, model.config
        self._vocabulary, self._max_model_len = vocabulary, max_model_len

    def require_generation(self) -> None:
        if self.pooling.task != "generate":
            raise RequestError(f"{self._name} is {self.pooling.noun}, and does not generate text. {self._uses}")

    def embed(self, prompts: Any, params: PoolingParams, meter: Meter | None = None) -> PoolingCall:
        if self.pooling.task != "embed":
            advice = "--pooling last would make one of it." if self.pooling.task == "generate" else self._uses
            raise RequestError(f"{self._name} is {self.pooling.noun}, and not an embedding model. {advice}")
        requests = self._embedded(_listed(prompts), params, self._prompt(params), meter, "Input")
        normalize = self.pooling.normalize if params.use_activation is None else params.use_activation
        finish = _normalized if normalize else np.asarray
        return PoolingCall(requests, lambda: ((finish(each.values), each.prompt_token_ids) for each in requests))

    def score(self, queries: Any, documents: Any, params: PoolingParams, meter: Meter | None = None) -> PoolingCall:
        """One query with each document, or each with its own."""
        if self.pooling.task == "generate" and not self.pooling.answers:
            raise RequestError(f"{self._name} is {self.pooling.noun}. Scores need a reranker or an embedding model.")
        queries, documents = _listed(queries), _listed(documents)
        if not all(isinstance(text, str) for text in (*queries, *documents)):
            raise RequestError("Queries and documents must be strings.")
        if len(queries) not in (1, len(documents)):
            raise RequestError(
                f"There are {len(queries)} queries and {len(documents)} documents. Give one, or as many."
            )
        if self.pooling.task == "embed":
            return self._similarities(queries, documents, params, meter)
        if params.dimensions is not None:
            raise RequestError("A reranker's score has no dimensions. Leave that setting out.")
        pairs = list(zip(queries * len(documents) if len(queries) == 1 else queries, documents, strict=True))
        columns = self._answer_ids() or slice(None)
        requests = [self._request(each, columns) for each in self._framed_pairs(pairs, params, meter)]
        finish = partial(
            _score, sigmoid=self.pooling.sigmoid if params.use_activation is None else params.use_activation
        )
        return PoolingCall(requests, lambda: ((finish(each.values), each.prompt_token_ids) for each in requests))

    @property
    def _uses(self) -> str:
        scoring = "/v1/rerank, /score or llm.score"
        return f"Use /v1/embeddings, llm.embed, {scoring}." if self.pooling.task == "embed" else f"Use {scoring}."

    def _similarities(
        self, queries: list[str], documents: list[str], params: PoolingParams, meter: Meter | None
    ) -> PoolingCall:
        """Cosines, with the checkpoint's prompts for each side. One that the caller gives is for the queries."""
        own, default = self.pooling.prompts, self.pooling.default_prompt
        is_given = params.prompt_name is not None or params.instruction is not None
        for_queries = self._prompt(params) if is_given else own.get("query", default)
        for_documents = next((own[name] for name in _DOCUMENT_PROMPTS if name in own), default)
        firsts = self._embedded(queries, params, for_queries, meter, "Query")
        seconds = self._embedded(documents, params, for_documents, meter, "Document")

        def results() -> Iterable[tuple[float, list[int]]]:
            for index, second in enumerate(seconds):
                first = firsts[index % len(firsts)]
                cosine = float(_normalized(first.values) @ _normalized(second.values))
                yield cosine, first.prompt_token_ids + second.prompt_token_ids

        return PoolingCall(firsts + seconds, results)

    def _embedded(
        self, prompts: list[Any], params: PoolingParams, prompt: str | None, meter: Meter | None, noun: str
    ) -> list[PoolingRequest]:
        """Token ids are taken as they are, with no prompt and no special tokens."""
        if (params.dimensions or 0) > self.width:
            raise RequestError(f"dimensions is {params.dimensions}, and this model's vectors have {self.width}.")
        columns, limit = slice(params.dimensions or self.pooling.dimensions), self._limit(params)
        prompts = [each["prompt"] if _is_text_in_object(each) else each for each in prompts]
        texts = _prompted(prompt, {index: each for index, each in enumerate(prompts) if isinstance(each, str)}, meter)
        if len(texts) < len(prompts) and (params.prompt_name or params.instruction):
            raise RequestError("A prompt goes before a text, and not before token ids. Leave it out.")
        tokens = dict(zip(texts, self._tokenize(list(texts.values()), limit, meter), strict=True))
        bare = Frame([Framed([], [])] * 2, [0])
        frame = special_token_frame(self._vocabulary.require_tokenizer(), 1) if texts else bare
        skipped = 0
        if texts and prompt and not self.pooling.pools_prompt:
            skipped = len(frame.around[0].token_ids) + len(self._tokenize([prompt], limit, meter)[0].ids)
        requests = []
        for index, each in enumerate(prompts):
            if index not in texts:
                tokens[index] = Tokens(PromptReader(self._vocabulary.require_tokenizer).prepare(each).token_ids)
            framed = self._fit(frame if index in texts else bare, [tokens.pop(index)], params, f"{noun} {index}")
            if meter:
                meter.keep(len(framed.token_ids))
            requests.append(self._request(framed, columns, skipped if index in texts else 0))
        return requests

    def _framed_pairs(self, pairs: list[tuple[str, str]], params: PoolingParams, meter: Meter | None) -> list[Framed]:
        tokenizer, limit, prompt = self._vocabulary.require_tokenizer(), self._limit(params), self._prompt(params)
        is_judge = self.pooling.task == "generate"
        fallback = QWEN3_RERANK_TEMPLATE if is_judge and self._config.model_type == "qwen3" else None
        if (frame := template_frame(tokenizer, prompt, fallback)) is None:
            frame = special_token_frame(tokenizer, 2)
            if is_judge or (self._config.is_encoder and not frame.length):
                raise RequestError(
                    f"Nothing in {self._name} says how a query and a document are joined. Give a --chat-template "
                    "with the roles query and document."
                )
        else:
            prompt = None
        firsts = _prompted(prompt, {query: query for query, _ in pairs}, meter)
        queries = dict(zip(firsts, self._tokenize(list(firsts.values()), limit, meter), strict=True))
        framed = []
        for index, ((query, document), tokens) in enumerate(
            zip(pairs, self._tokenize([document for _, document in pairs], limit, meter), strict=True)
        ):
            parts, whole = [queries[query], tokens], None
            if frame.spelled and all(part.is_whole for part in parts):
                whole = self._tokenize([frame.spell([query, document])], limit, meter)[0].ids
            fits = whole is not None and len(whole) <= limit
            framed.append(
                Framed(whole, [0] * len(whole)) if whole and fits else self._fit(frame, parts, params, f"Pair {index}")
            )
            if meter:
                meter.keep(len(framed[-1].token_ids))
        return framed

    def _tokenize(self, texts: list[str], limit: int, meter: Meter | None) -> list[Tokens]:
        texts = [text.lower() for text in texts] if self.pooling.lowercase else texts
        return tokenize(self._vocabulary.require_tokenizer(), texts, limit, meter) if texts else []

    def _limit(self, params: PoolingParams) -> int:
        asked = params.truncate_prompt_tokens or -1
        if asked > self._max_model_len:
            raise RequestError(f"truncate_prompt_tokens is {asked}, and the context holds {self._max_model_len}.")
        return self._max_model_len if asked < 0 else int(asked)

    def _fit(self, frame: Frame, texts: list[Tokens], params: PoolingParams, subject: str) -> Framed:
        limit, length = self._limit(params), frame.length + sum(len(text.ids) for text in texts)
        if length > limit and params.truncate_prompt_tokens is None:
            count = length if all(text.is_whole for text in texts) else f"over {length}"
            most = self._config.max_position_embeddings
            longer = f", or load the model with --max-model-len {most}" * (limit < most)
            raise RequestError(
                f"{subject} has {count} tokens, and this model's maximum context length is {limit} tokens. "
                f"Shorten it, or set truncate_prompt_tokens to -1 to drop its end{longer}."
            )
        if not length:
            raise RequestError(f"{subject} is empty. Give at least one token.")
        framed = frame.fill([text.ids for text in texts], limit)
        self._vocabulary.check_ids(framed.token_ids, subject)
        return framed

    def _prompt(self, params: PoolingParams) -> str | None:
        own = self.pooling.prompts
        if params.prompt_name is None:
            return self.pooling.default_prompt if params.instruction is None else params.instruction
        if params.prompt_name not in own:
            known = f"Its prompts are {', '.join(own):.200}" if own else "It has none, so give an instruction"
            raise RequestError(f"{self._name} has no prompt named {params.prompt_name!r:.80}. {known}.")
        return own[params.prompt_name]

    def _answer_ids(self) -> list[int]:
        tokenizer = self._vocabulary.require_tokenizer()
        ids: list[Any] = [
            each if isinstance(each, int) else tokenizer.backend.token_to_id(each) for each in self.pooling.answers
        ]
        if None in ids:
            raise RequestError(f"{self._name} has no tokens for yes and no, so it cannot judge a document.")
        self._vocabulary.check_ids(ids, "The model's answer")
        return ids

    def _request(self, framed: Framed, columns: slice | list[int], skipped: int = 0) -> PoolingRequest:
        first = min(skipped, len(framed.token_ids) - 1)
        pooled = {"mean": slice(first, None), "cls": slice(first, first + 1), "last": slice(-1, None)}
        common = framed.token_ids, _NO_DRAW, 1, 0, None, self._vocabulary, RequestMetrics(time.monotonic())
        return PoolingRequest(None, *common, types=framed.types, pooled=pooled[self.pooling.mode], columns=columns)


def _prompted(prompt: str | None, texts: dict[Any, str], meter: Meter | None) -> dict[Any, str]:
    if prompt and meter:
        meter.copy(len(prompt) * len(texts))
    return {key: (prompt or "") + text for key, text in texts.items()}


def _listed(prompts: Any) -> list[Any]:
    listed = [prompts] if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable) else list(prompts)
    return [listed] if listed and isinstance(listed[0], Integral) else listed


def _is_text_in_object(prompt: Any) -> bool:
    return isinstance(prompt, Mapping) and "prompt_token_ids" not in prompt and isinstance(prompt.get("prompt"), str)


def _normalized(vector: Any) -> np.ndarray:
    return vector / max(np.linalg.norm(vector), _LEAST_NORM)


def _score(logits: Any, *, sigmoid: bool) -> float:
    """From the logit for yes, less that for no if there is one."""
    logit = float(logits[0] - logits[1:].sum())
    return float(np.exp(-np.logaddexp(0, -logit))) if sigmoid else logit
