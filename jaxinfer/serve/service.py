"""What all requests share: the engine, the threads that prepare prompts, and the pool of memory."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import tokenizers

from jaxinfer.engine.sampling_params import SamplingParams, needs_room
from jaxinfer.errors import EngineError, PromptTooLongError, RequestError
from jaxinfer.options import ServerOptions
from jaxinfer.serve.errors import HttpError, unknown_model
from jaxinfer.serve.fields import RequestFields
from jaxinfer.serve.memory import Hold, MemoryPool
from jaxinfer.serve.metrics import Metrics
from jaxinfer.serve.prompts import MeteredPrompts
from jaxinfer.text.prompt import PreparedPrompt, Prompt
from jaxinfer.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jaxinfer.engine.async_llm import AsyncLLM

current_hold: ContextVar[Hold] = ContextVar("current_hold")
"""That of the request which a task or a thread is working for."""

_UNCOUNTED_SHARE = 1 / 8


class Service:
    def __init__(self, llm: "AsyncLLM", options: ServerOptions) -> None:
        self.llm = llm
        self.options = options
        self.fields = RequestFields(options)
        self.model_names = options.served_model_name or (llm.model_name,)
        self.adapter_names = llm.adapter_names
        self.takes_images = llm.prompt_reader.images is not None
        self.started_at = int(time.time())
        layout = llm.plan.layout
        self.memory = MemoryPool(layout.request_bytes)
        self.metrics = Metrics(llm, self.memory)
        self.open_sequences = 0

        # Each thread may keep a template's process, and a tight plan has room for only one.
        self.large_work = ThreadPoolExecutor(1, "jaxinfer-large-request")
        others = layout.template_workers - 1
        self.small_work = ThreadPoolExecutor(others, "jaxinfer-request") if others else self.large_work

        self.is_draining = False
        self.stopping = asyncio.Event()
        """Once set, open requests fail."""

    @property
    def unavailable(self) -> EngineError | None:
        return self.llm.failure or (EngineError("The server is shutting down.") if self.is_draining else None)

    @property
    def prompts(self) -> MeteredPrompts:
        """Those of the current request."""
        reader, options, hold = self.llm.prompt_reader, self.options, current_hold.get()
        reader = replace(
            reader,
            tool_call_parser=options.tool_call_parser,
            reasoning_parser=options.reasoning_parser,
            images=reader.images and replace(reader.images, meter=hold),
        )
        return MeteredPrompts(reader, hold, int(_UNCOUNTED_SHARE * self.memory.nbytes))

    @cached_property
    def tokenizer_or_blank(self) -> Tokenizer:
        """A dummy load may have no tokenizer. It still completes token ids, with no text."""
        try:
            return self.llm.tokenizer
        except RequestError:
            return Tokenizer(tokenizers.Tokenizer(tokenizers.models.BPE()))

    def adapter_named(self, name: object) -> str | None:
        """None for the model itself. Beside adapters, a name that is mistyped must not get the base in silence."""
        if not self.adapter_names or not name or name in self.model_names:
            return None
        if name not in self.adapter_names:
            raise unknown_model(name, (*self.model_names, *self.adapter_names))
        return str(name)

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
