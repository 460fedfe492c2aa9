"""Checks and tokenizes what a caller sends, before it reaches the engine's thread."""

import operator
import random
import time
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, NoReturn

from jaxinfer.engine.outputs import RequestMetrics
from jaxinfer.engine.request import Request
from jaxinfer.engine.sampling_params import SamplingParams, StructuredOutputsParams, needs_room
from jaxinfer.engine.vocabulary import Vocabulary
from jaxinfer.errors import RequestError
from jaxinfer.text.grammar import Grammar
from jaxinfer.text.turn import chat_prompt

Prompt = str | Mapping[str, Any] | Sequence[int]
Prompts = Prompt | Iterable[Prompt]
Params = SamplingParams | Sequence[SamplingParams] | None
Messages = Sequence[Mapping[str, Any]]


class Intake:
    """Safe to use from several threads."""

    def __init__(
        self, vocabulary: Vocabulary, max_model_len: int, defaults: Mapping[str, Any], seed: int | None
    ) -> None:
        self.vocabulary = vocabulary
        self._max_model_len = max_model_len
        self._defaults = defaults
        self._seeds = random.Random(seed)

    def prepare(self, prompt: Prompt, params: SamplingParams | None) -> Request:
        metrics = RequestMetrics(time.monotonic())
        if not isinstance(params, SamplingParams | None):
            raise RequestError(f"Sampling settings must be a jaxinfer.SamplingParams; got a {type(params).__name__}.")
        params = (params or SamplingParams()).with_defaults(self._defaults)
        text, token_ids = self._read_prompt(prompt)
        room = self._max_model_len - len(token_ids)
        if room < needs_room(params):
            self._refuse_length(len(token_ids))
        self.vocabulary.check_ids(token_ids, "The prompt")
        self.vocabulary.check_ids(params.logit_bias or (), "logit_bias")
        self.vocabulary.check_ids(params.stop_token_ids or (), "stop_token_ids")
        if params.stop:
            self.vocabulary.require_tokenizer()
        if (
            params.min_tokens
            and len({*(params.stop_token_ids or ()), *self.vocabulary.eos_token_ids}) == self.vocabulary.rows
        ):
            raise RequestError("Every token is a stop token, so min_tokens cannot be reached.")

        max_tokens = room if params.max_tokens is None else min(params.max_tokens, room)
        seed = self._seeds.getrandbits(64) if params.seed is None or params.seed == -1 else int(params.seed)
        grammar = self._compile(params.structured_outputs) if params.structured_outputs else None
        return Request(text, token_ids, params, max_tokens, seed, grammar, self.vocabulary, metrics)

    def prepare_batch(self, prompts: Prompts, params: Params) -> list[Request]:
        """If one prompt is refused, none is run."""
        listed: list[Any] = (
            [prompts] if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable) else list(prompts)
        )
        if listed and isinstance(listed[0], Integral):
            listed = [listed]
        each_params = params if isinstance(params, Sequence) else [params] * len(listed)
        if len(each_params) != len(listed):
            raise RequestError(f"There are {len(listed)} prompts and {len(each_params)} SamplingParams.")
        requests = []
        for index, (prompt, own_params) in enumerate(zip(listed, each_params, strict=True)):
            try:
                requests.append(self.prepare(prompt, own_params))
            except RequestError as error:
                raise RequestError(f"Prompt {index}: {error}" if len(listed) > 1 else str(error)) from None
        return requests

    def render_chat(self, messages: Messages, **template_options: Any) -> dict[str, Any]:
        text = chat_prompt(self.vocabulary.require_tokenizer(), messages, **template_options)
        # The template writes the BOS, if the model wants one.
        return {"prompt": text, "prompt_token_ids": self._encode(text, add_special_tokens=False)}

    def prepare_chats(self, messages: Any, params: Params, **template_options: Any) -> list[Request]:
        is_batch = isinstance(messages, list | tuple) and bool(messages) and isinstance(messages[0], list | tuple)
        prompts = [self.render_chat(each, **template_options) for each in (messages if is_batch else [messages])]
        return self.prepare_batch(prompts, params)

    def _read_prompt(self, prompt: Any) -> tuple[str | None, list[int]]:
        text, listed = (prompt, None) if isinstance(prompt, str) else (None, prompt)
        if isinstance(prompt, Mapping):
            text, listed = prompt.get("prompt"), prompt.get("prompt_token_ids")
        if listed is None and isinstance(text, str):
            listed = self._encode(text, add_special_tokens=True)
        try:
            token_ids = list(map(operator.index, None if isinstance(listed, bytes) else listed))  # type: ignore[arg-type]
        except TypeError:
            raise RequestError(
                'A prompt must be a string, a list of token ids or {"prompt_token_ids": [...]}.'
            ) from None
        if not token_ids:
            raise RequestError("The prompt is empty. Give at least one token.")
        return text, token_ids

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        tokenizer = self.vocabulary.require_tokenizer()
        if estimate := tokenizer.estimate_if_far_over(text, self._max_model_len):
            self._refuse_length(estimate, "about ")
        return tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def _refuse_length(self, tokens: int, qualifier: str = "") -> NoReturn:
        raise RequestError(
            f"The prompt has {qualifier}{tokens} tokens, and the context holds {self._max_model_len}, output included. "
            f"Shorten the prompt, or load the model with --max-model-len {tokens + 1} or more."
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
