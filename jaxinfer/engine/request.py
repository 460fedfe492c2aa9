"""A request in the engine's hands: how it is checked, what its choices ask of a step, and what it makes of results."""

import os
import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jaxinfer.engine.outputs import FinishReason, RequestMetrics
from jaxinfer.engine.repeats import uses_dry
from jaxinfer.engine.replies import ChoiceNews, News, Reply
from jaxinfer.engine.rules import Rules, allows, has_penalties, only
from jaxinfer.engine.sampling_params import SamplingParams, StructuredOutputsParams, needs_room
from jaxinfer.engine.scheduler import Span, TokenSequence
from jaxinfer.engine.streams import Mailbox
from jaxinfer.engine.vocabulary import Vocabulary
from jaxinfer.engine.watchers import StopSearch, Thought, ThoughtRules
from jaxinfer.errors import EngineError, RequestError
from jaxinfer.formats.peft import Adapter
from jaxinfer.images.tiles import Tile
from jaxinfer.quant.encoding import PAGE_TOKENS
from jaxinfer.runtime.step import NO_TOKEN, Readout, TokenResult
from jaxinfer.text.grammar import Grammar
from jaxinfer.text.prompt import Prompt, PromptReader
from jaxinfer.text.turn import Turn

# A forced token needs those before it, and two steps may be under way.
_TOKENS_AHEAD = 3


@dataclass(eq=False)
class Request:
    """Already checked. Once submitted it belongs to the engine's thread, all but its mailbox."""

    prompt: str | None
    prompt_token_ids: list[int]
    params: SamplingParams
    max_tokens: int
    seed: int
    grammar: Grammar | None
    vocabulary: Vocabulary
    metrics: RequestMetrics
    thought: ThoughtRules | None = None
    end_of_turn_ids: frozenset[int] = frozenset()
    request_id: str = field(default_factory=lambda: os.urandom(16).hex())
    is_paced: bool = True
    """Whether someone waits on its next token, and not just on the end of a whole batch."""
    caller: object = field(default_factory=object)
    """Requests with the same one have one share of the batch between them."""
    choices: list["Choice"] = field(default_factory=list)
    prompt_scores: list[TokenResult] = field(default_factory=list)
    tiles: tuple[Tile, ...] = ()
    adapter: Adapter | None = None
    adapter_slot: int = 0

    def __post_init__(self) -> None:
        self.reply = Reply(
            self.request_id,
            self.prompt,
            self.prompt_token_ids,
            self.params,
            self.vocabulary,
            self.metrics,
            self.end_of_turn_ids,
        )
        self.stop_token_ids = self.reply.stop_token_ids
        self.mailbox = Mailbox(self.reply, self.grammar)

    @property
    def is_scoring_prompt(self) -> bool:
        wanted = self.params.prompt_logprobs is not None
        return wanted and len(self.prompt_scores) < len(self.prompt_token_ids) - 1

    def page_marks(self) -> dict[int, bytes]:
        marks = {0: self.adapter.identity} if self.adapter else {}
        for tile in self.tiles:
            page, offset = divmod(tile.start, PAGE_TOKENS)
            marks[page] = marks.get(page, b"") + bytes([offset]) + tile.digest
        return marks

    def new_choices(self, cache_salt: bytes) -> list["Choice"]:
        return [Choice(self, index, cache_salt) for index in range(self.params.n)]

    def take_news(self) -> News | None:
        """What is new since the last call, if anything is ready."""
        finished = all(choice.finish_reason for choice in self.choices)
        if self.is_scoring_prompt and not finished:
            return None
        choices = {choice.index: news for choice in self.choices if (news := choice.take_news())}
        if not choices:
            return None
        prompt_scores = None
        if self.metrics.first_token_time is None:
            self.metrics.first_token_time = time.monotonic()
            prompt_scores = None if self.params.prompt_logprobs is None else self.prompt_scores
        if finished:
            self.metrics.finished_time = time.monotonic()
        return News(choices, prompt_scores, finished, self.choices[0].cached_tokens or 0)


class Intake:
    """Checks a prompt and its settings against the model, off the engine's thread. Any thread may use it."""

    def __init__(
        self, vocabulary: Vocabulary, max_model_len: int, defaults: Mapping[str, Any], seed: int | None, **reading: Any
    ) -> None:
        """The further keywords are for the `PromptReader`."""
        self.vocabulary = vocabulary
        self.prompts = PromptReader(vocabulary.require_tokenizer, max_model_len, **reading)
        self._max_model_len = max_model_len
        self._defaults = defaults
        self._seeds = random.Random(seed)

    def prepare(self, prompt: Prompt, params: SamplingParams | None, adapter: Adapter | None = None) -> Request:
        metrics, rows = RequestMetrics(time.monotonic()), self.vocabulary.rows
        if not isinstance(params, SamplingParams | None):
            raise RequestError(f"Sampling settings must be a jaxinfer.SamplingParams; got a {type(params).__name__}.")
        params = (params or SamplingParams()).with_defaults(self._defaults)
        if self.vocabulary.stop_strings and not (params.stop or params.ignore_eos):
            params = replace(params, stop=self.vocabulary.stop_strings)
        prompt = self.prompts.prepare(prompt, needs_room=needs_room(params))
        if prompt.tiles and adapter and adapter.changes_tower:
            raise RequestError(
                f"The adapter {adapter.name} also changes the vision tower, which jaxinfer does not adapt. "
                "Send it text alone, or merge it into its base."
            )
        self.vocabulary.check_ids(prompt.token_ids, "The prompt")
        self.vocabulary.check_ids(params.logit_bias or (), "logit_bias")
        self.vocabulary.check_ids(params.stop_token_ids or (), "stop_token_ids")
        if params.stop:
            self.vocabulary.require_tokenizer()
        if params.thinking_token_budget is not None and prompt.turn is None:
            raise RequestError("thinking_token_budget needs a conversation, whose template says how reasoning ends.")
        turn_ends = (
            frozenset(each for each in prompt.turn.stop_token_ids if each < rows) if prompt.turn else frozenset()
        )
        if (
            params.min_tokens
            and len({*(params.stop_token_ids or ()), *self.vocabulary.eos_token_ids, *turn_ends}) == rows
        ):
            raise RequestError("Every token is a stop token, so min_tokens cannot be reached.")

        room = self._max_model_len - len(prompt.token_ids)
        max_tokens = room if params.max_tokens is None else min(params.max_tokens, room)
        seed = self._seeds.getrandbits(64) if params.seed is None or params.seed == -1 else int(params.seed)
        grammar = self._compile(params.structured_outputs) if params.structured_outputs else None
        thought = self._thought_rules(prompt.turn, params)
        return Request(
            prompt.text,
            prompt.token_ids,
            params,
            max_tokens,
            seed,
            grammar,
            self.vocabulary,
            metrics,
            thought,
            turn_ends,
            tiles=prompt.tiles,
            adapter=adapter,
        )

    def _thought_rules(self, turn: Turn | None, params: SamplingParams) -> ThoughtRules | None:
        """None if nothing depends on where the reasoning ends."""
        budget = params.thinking_token_budget
        if not (turn and turn.reasoning and (params.stop or budget is not None)):
            return None
        opener, closer = turn.reasoning.opener, turn.reasoning.closer
        closer_ids, markup_ids = (
            self.vocabulary.require_tokenizer().encode(text, add_special_tokens=False)
            for text in (closer, turn.before_answer)
        )
        return ThoughtRules(
            opener,
            closer,
            turn.starts_in_reasoning,
            budget,
            closer_ids,
            turn.before_answer,
            turn.next_thought,
            closer_ids + markup_ids,
        )

    def _compile(self, form: StructuredOutputsParams) -> Grammar:
        compile_grammar = self.vocabulary.grammars.compile
        if form.json_object:
            return compile_grammar("json", {"type": "object"})
        if form.json is not None:
            return compile_grammar("json", form.json)
        if form.regex is not None:
            return compile_grammar("regex", form.regex)
        if form.choice is not None:
            return compile_grammar("choice", form.choice)
        return compile_grammar("grammar", form.grammar)


class Choice(TokenSequence):
    """One of a request's `n` sequences. The first also scores the prompt; the others find it in the prefix cache."""

    def __init__(self, request: Request, index: int, cache_salt: bytes) -> None:
        super().__init__(request.prompt_token_ids, len(request.prompt_token_ids) + request.max_tokens, cache_salt)
        self.request, self.index, self.page_marks = request, index, request.page_marks()
        self.finish_reason: FinishReason | None = None
        self._scores_prompt = index == 0 and request.params.prompt_logprobs is not None
        self._scored_positions = 0
        self._stop_reason: str | int | None = None
        self._thought = Thought(request.thought, request.vocabulary.require_tokenizer()) if request.thought else None
        self._stop_search = _stop_search(request) if request.params.stop else None
        self._has_rules = request.grammar is not None or has_penalties(request.params) or uses_dry(request.params)
        self.needs_last_token = self._has_rules or self._is_near_budget()
        """If it does not, its next readout can be made while that token is pending."""
        self._followed_tokens = self.prompt_tokens
        self._rules: Rules | None = None
        self._has_news = False
        self._reported_tokens = self.prompt_tokens
        self._new_scores: list[TokenResult] = []
        self._new_text = ""
        if request.max_tokens == 0 and not (self._scores_prompt and request.is_scoring_prompt):
            self.finish("length")

    @property
    def reusable_tokens(self) -> int:
        if self._scores_prompt and self.request.is_scoring_prompt:
            return self._scored_positions
        return super().reusable_tokens

    @property
    def opening_tokens(self) -> int:
        """A chat's first message, which is usually its system prompt, ends with the token that ends a turn."""
        ends = self.request.vocabulary.eos_token_ids | self.request.end_of_turn_ids
        return next((index for index, token_id in enumerate(self.token_ids) if index and token_id in ends), 0)

    @property
    def rules(self) -> Rules:
        """They are made at first use. A `cached_property` would slow the reading of every other attribute."""
        if self._rules:
            return self._rules
        request = self.request
        self._rules = Rules(
            request.params,
            request.prompt_token_ids,
            seed=request.seed,
            choice_index=self.index,
            stop_token_ids=request.stop_token_ids,
            banned_token_ids=request.vocabulary.banned_token_ids,
            grammar=request.grammar,
            spell=request.vocabulary.token_bytes,
        )
        return self._rules

    @property
    def has_slow_grammar(self) -> bool:
        return self.request.grammar is not None and self.request.grammar.is_slow

    @property
    def most_guesses(self) -> int:
        """Masks for guesses are made on the engine's thread, and a forced token cannot follow a guess."""
        most = self.max_length - len(self.token_ids) - 1
        if self._thought and (left := self._thought.tokens_left) is not None:
            most = min(most, left - 1)
        return 0 if self.has_slow_grammar else most

    def admissible(self, guesses: list[int]) -> list[int]:
        """Up to the first that would end the choice, or that its grammar rules out."""
        stops = self.request.stop_token_ids | self.request.vocabulary.eos_token_ids
        guesses = guesses[: next((index for index, guess in enumerate(guesses) if guess in stops), None)]
        if not (guesses and self.rules.grammar):
            return guesses
        ahead = self.rules.grammar.copy()
        guesses = guesses[: ahead.count_accepted(guesses)]
        for guess in guesses:
            ahead.advance(guess)
        return guesses[:-1] if ahead.is_finished else guesses

    def readouts(self, span: Span["Choice"], first_row: int) -> list[Readout]:
        """Scores for the prompt's tokens, if asked for; then a draw for the next token, and one after each guess."""
        row_offset = first_row + span.replayed - span.start
        readouts = []
        if self._scores_prompt:
            prompt = self.request.prompt_token_ids
            positions = range(self._scored_positions, min(span.stop, len(prompt) - 1))
            top = self.request.params.prompt_logprobs
            readouts = [Readout(row_offset + position, top, given_token=prompt[position + 1]) for position in positions]
            self._scored_positions += len(positions)
        if span.stop == self.length < self.max_length:
            readout = self.rules.readout(row_offset + span.stop - 1, span.stop)
            forced = self._thought.forced_token_id if self._thought else None
            if forced is not None and (readout.allowed is None or allows(readout.allowed, forced)):
                readout = replace(readout, allowed=only(forced, self.request.vocabulary.rows))
            readouts.append(readout)
        if span.guesses:
            rules = self.rules.fork()
            for position, guess in enumerate(span.guesses, span.stop):
                rules.advance(guess)
                readouts.append(rules.readout(row_offset + position, position + 1))
        return readouts

    def accept(self, results: Sequence[TokenResult], guesses: Sequence[int]) -> int:
        """Takes the results of its readouts, and says how many tokens it gained.

        A draw depends on nothing but the logits and the position, so the draw after a right guess is the very one that
        the next step would have made. Guessing changes how soon tokens come, and never which.
        """
        request, gained = self.request, 0
        for result in results:
            if result.token_id == NO_TOKEN:
                raise EngineError(
                    "The model's logits are not numbers. Its weights may be damaged, or overflow their type: "
                    "try --dtype float32, and no --kv-cache-dtype."
                )
            if self._scores_prompt and request.is_scoring_prompt:
                request.prompt_scores.append(result)
                if request.max_tokens == 0 and not request.is_scoring_prompt:
                    self.finish("length")
                continue
            self._append(result)
            gained += 1
            if gained > len(guesses) or self.finish_reason or result.token_id != guesses[gained - 1]:
                break
            # A later thought may open among the guesses, and its closer was not forced in the draws that follow.
            if self._thought and self._thought.forced_token_id is not None:
                break
        return gained

    def follow_grammar(self) -> None:
        """For a choice that is held. It runs on another thread, and touches only the grammar."""
        grammar = self.rules.grammar
        assert grammar
        for token_id in self.token_ids[self._followed_tokens :]:
            grammar.advance(token_id)
        self._followed_tokens = len(self.token_ids)
        grammar.allowed()

    def resume(self) -> None:
        """After `follow_grammar`."""
        self.is_held = False
        if self.rules.grammar and self.rules.grammar.is_finished:
            self.finish("stop")
        elif len(self.token_ids) == self.max_length:
            self.finish("length")

    def finish(self, reason: FinishReason, stop_reason: str | int | None = None) -> None:
        if self._stop_search:
            self._new_text += self._stop_search.flush()
        self.finish_reason, self._stop_reason, self._has_news = reason, stop_reason, True

    def take_news(self) -> ChoiceNews | None:
        if not self._has_news:
            return None
        token_ids = self.token_ids[self._reported_tokens :].tolist()
        news = ChoiceNews(token_ids, self._new_scores, self._new_text, self.finish_reason, self._stop_reason)
        self._has_news, self._reported_tokens, self._new_scores, self._new_text = False, len(self.token_ids), [], ""
        return news

    def _append(self, result: TokenResult) -> None:
        request, token_id = self.request, result.token_id
        self.token_ids.append(token_id)
        self._has_news = True
        if request.params.logprobs is not None:
            self._new_scores.append(result)

        answer_characters, matched = 0, None
        if (thought := self._thought) and not thought.is_over:
            answer_characters = thought.push(token_id)
            self.needs_last_token = self._has_rules or self._is_near_budget()
        if (search := self._stop_search) and token_id not in request.reply.silent_token_ids:
            may_stop = len(self.token_ids) - self.prompt_tokens > request.params.min_tokens
            self._new_text += search.push(token_id, thought, answer_characters, may_stop=may_stop)
            matched = search.matched
        if matched or token_id in request.stop_token_ids:
            self.finish("stop", token_id if token_id in (request.params.stop_token_ids or ()) else matched)
            return
        if self._has_rules:
            self.rules.penalize(token_id)
        if request.grammar:
            self.is_held = True
        elif len(self.token_ids) == self.max_length:
            self.finish("length")

    def _is_near_budget(self) -> bool:
        left = self._thought.tokens_left if self._thought else None
        return left is not None and left <= _TOKENS_AHEAD


def _stop_search(request: Request) -> StopSearch:
    params, closer = request.params, request.thought.closer if request.thought else None
    detokenizer = request.reply.new_detokenizer()
    return StopSearch(tuple(params.stop or ()), detokenizer, closer, include_stop=params.include_stop_str_in_output)
