"""What all requests share: the engine, the threads that prepare prompts, and the count of what is open."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING

import tokenizers

from jaxinfer.engine.sampling_params import SamplingParams, needs_room
from jaxinfer.errors import EngineError, PromptTooLongError, RequestError
from jaxinfer.options import ServerOptions
from jaxinfer.serve import limits
from jaxinfer.serve.errors import HttpError
from jaxinfer.serve.memory import MemoryPool
from jaxinfer.serve.metrics import Metrics
from jaxinfer.text.prompt import PreparedPrompt, Prompt, PromptReader
from jaxinfer.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jaxinfer.engine.async_llm import AsyncLLM


class Quota:
    """Used from the event loop alone."""

    def __init__(self, limit: int, unit: str) -> None:
        self.used = 0
        self._limit = limit
        self._unit = unit

    def take(self, amount: int) -> None:
        if amount > self._limit:
            raise HttpError(400, f"The request has {amount} {self._unit}; the limit is {self._limit}.")
        if self.used + amount > self._limit:
            message = (
                f"The queue is full: it holds {self.used} of at most {self._limit} {self._unit}. Try again shortly."
            )
            raise HttpError(429, message, code="rate_limit_exceeded")
        self.used += amount

    def give_back(self, amount: int) -> None:
        self.used -= amount


class Service:
    def __init__(self, llm: "AsyncLLM", options: ServerOptions) -> None:
        self.llm = llm
        self.options = options
        self.model_names = options.served_model_name or (llm.model_name,)
        self.started_at = int(time.time())
        self.metrics = Metrics(llm)

        self.memory = MemoryPool(128 << 20)
        self.sequences = Quota(limits.MAX_OPEN_SEQUENCES, "sequences")
        self.prompt_tokens = Quota(max(limits.MAX_OPEN_PROMPT_TOKENS, 4 * llm.max_model_len), "prompt tokens")
        self.token_rules = Quota(limits.MAX_OPEN_TOKEN_RULES, "entries of logit_bias and stop_token_ids in all choices")
        self.large_bodies = Quota(limits.MAX_LARGE_BODIES_BYTES, "bytes of large requests")
        self.small_work = ThreadPoolExecutor(2, "jaxinfer-request")
        self.large_work = ThreadPoolExecutor(1, "jaxinfer-large-request")

        self.is_draining = False
        self.stopping = asyncio.Event()
        """Once set, open requests fail."""

    @property
    def unavailable(self) -> EngineError | None:
        return self.llm.failure or (EngineError("The server is shutting down.") if self.is_draining else None)

    @property
    def prompts(self) -> PromptReader:
        llm, options = self.llm, self.options
        return PromptReader(
            lambda: llm.tokenizer, llm.max_model_len, options.tool_call_parser, options.reasoning_parser
        )

    @cached_property
    def tokenizer_or_blank(self) -> Tokenizer:
        """A dummy load may have no tokenizer. It still completes token ids, with no text."""
        try:
            return self.llm.tokenizer
        except RequestError:
            return Tokenizer(tokenizers.Tokenizer(tokenizers.models.BPE()))

    def close(self) -> None:
        for threads in (self.small_work, self.large_work):
            threads.shutdown(wait=False, cancel_futures=True)

    def prepare_prompt(self, prompt: Prompt, params: SamplingParams, *, add_special_tokens: bool) -> PreparedPrompt:
        """Blocks. One that is too long is refused in the words that clients look for."""
        try:
            return self.prompts.prepare(prompt, needs_room=needs_room(params), add_special_tokens=add_special_tokens)
        except PromptTooLongError as error:
            raise self._too_long(error) from None

    def _too_long(self, error: PromptTooLongError) -> HttpError:
        tokens, context = error.tokens, error.max_model_len
        wanted = (tokens // 1024 + 2) * 1024  # with room for an answer
        flags = " ".join(self.llm.plan.context_flags(wanted) or ["--max-model-len", str(wanted)])
        # Coding agents look for the first or the second phrase, and then shorten their history.
        message = (
            f"prompt is too long: {tokens} tokens {'>' if tokens > context else '='} {context} maximum"
            f"{' (estimated from its beginning)' if error.is_estimate else ''}. "
            f"This model's maximum context length is {context} tokens, the reply included. "
            f"Shorten the prompt, or restart the server with {flags}."
        )
        return HttpError(400, message, code="context_length_exceeded")
