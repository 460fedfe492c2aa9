"""Turns a request's news, which the engine's thread keeps bare, into text and outputs on its reader's thread."""

from collections import defaultdict
from dataclasses import dataclass

from jaxinfer.engine.outputs import (
    CompletionOutput,
    FinishReason,
    Logprob,
    RequestMetrics,
    RequestOutput,
    TokenLogprobs,
)
from jaxinfer.engine.sampling_params import SamplingParams
from jaxinfer.engine.vocabulary import Vocabulary
from jaxinfer.runtime.step import TokenResult
from jaxinfer.text.incremental import Detokenizer


@dataclass(slots=True)
class ChoiceNews:
    token_ids: list[int]
    scores: list[TokenResult]
    """One per token, if log-probabilities were asked for."""
    text: str
    """Only a request with stop strings has it, since the engine must decode such text to know when to stop."""
    finish_reason: FinishReason | None
    stop_reason: str | int | None


@dataclass(slots=True)
class News:
    choices: dict[int, ChoiceNews]
    prompt_scores: list[TokenResult] | None
    finished: bool
    cached_tokens: int

    def extend(self, later: "News") -> None:
        self.finished = later.finished
        for index, new in later.choices.items():
            if (own := self.choices.setdefault(index, new)) is not new:
                own.token_ids += new.token_ids
                own.scores += new.scores
                own.text += new.text
                own.finish_reason, own.stop_reason = new.finish_reason, new.stop_reason


class Reply:
    """It must be given a request's news in order, by one thread at a time."""

    def __init__(
        self,
        request_id: str,
        prompt: str | None,
        prompt_token_ids: list[int],
        params: SamplingParams,
        vocabulary: Vocabulary,
        metrics: RequestMetrics,
        end_of_turn_ids: frozenset[int],
    ) -> None:
        self._request_id, self._prompt, self._prompt_token_ids = request_id, prompt, prompt_token_ids
        self.params, self._vocabulary, self._metrics = params, vocabulary, metrics
        own = frozenset(params.stop_token_ids or ())
        self.stop_token_ids = own if params.ignore_eos else own | vocabulary.eos_token_ids | end_of_turn_ids
        self.silent_token_ids = self.stop_token_ids - own if params.include_stop_str_in_output else self.stop_token_ids
        """Those that end a choice without adding to its text."""
        self._detokenizers: dict[int, Detokenizer] = {}
        self._cumulative_logprobs: defaultdict[int, float] = defaultdict(float)

    def new_detokenizer(self) -> Detokenizer:
        tokenizer, skip = self._vocabulary.require_tokenizer(), self.params.skip_special_tokens
        return Detokenizer(tokenizer, self._prompt_token_ids, skip_special_tokens=skip)

    def output_of(self, news: News) -> RequestOutput:
        return RequestOutput(
            self._request_id,
            self._prompt,
            self._prompt_token_ids,
            None if news.prompt_scores is None else [None, *map(self._logprobs_of, news.prompt_scores)],
            [self._completion_of(index, news.choices[index]) for index in sorted(news.choices)],
            news.finished,
            news.cached_tokens,
            self._metrics,
        )

    def _completion_of(self, index: int, news: ChoiceNews) -> CompletionOutput:
        text = news.text if self.params.stop or not self._vocabulary.tokenizer else self._decode(index, news.token_ids)
        output = CompletionOutput(index, text, news.token_ids, None, None, news.finish_reason, news.stop_reason)
        if self.params.logprobs is not None:
            self._cumulative_logprobs[index] += sum(result.logprob for result in news.scores)
            output.logprobs = [self._logprobs_of(result) for result in news.scores]
            output.cumulative_logprob = self._cumulative_logprobs[index]
        return output

    def _decode(self, index: int, token_ids: list[int]) -> str:
        if index not in self._detokenizers:
            self._detokenizers[index] = self.new_detokenizer()
        push, silent = self._detokenizers[index].push, self.silent_token_ids
        return "".join([push(token_id) for token_id in token_ids if token_id not in silent])

    def _logprobs_of(self, result: TokenResult) -> TokenLogprobs:
        spell = self._vocabulary.spell
        scores = {result.token_id: Logprob(result.logprob, result.rank, spell(result.token_id))}
        for rank, (token_id, logprob) in enumerate(zip(result.top_token_ids, result.top_logprobs, strict=True), 1):
            scores.setdefault(token_id, Logprob(logprob, rank, spell(token_id)))
        return scores
