"""The Python API, for asyncio. The event loop never waits on the model, a tokenizer, a template or a grammar."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any, Self, TypeVar

from jaxinfer.engine.llm import BaseLLM, LoRAs, Params, Prompts, Texts
from jaxinfer.engine.lora_request import LoRARequest
from jaxinfer.engine.outputs import CompletionOutput, RequestOutput
from jaxinfer.engine.pooling import PoolingCall
from jaxinfer.engine.pooling_params import EmbeddingRequestOutput, PoolingParams, ScoringRequestOutput, params_of
from jaxinfer.engine.request import Request
from jaxinfer.engine.sampling_params import SamplingParams
from jaxinfer.engine.streams import AsyncStream
from jaxinfer.errors import EngineError
from jaxinfer.text.prompt import Messages, Prompt

T = TypeVar("T")


class AsyncLLM(BaseLLM):
    """As `LLM`, with coroutines. Making one blocks while the model loads. Cancelling a call aborts its requests."""

    async def generate(
        self, prompts: Prompts, sampling_params: Params = None, *, lora_request: LoRAs = None
    ) -> list[RequestOutput]:
        return await self._results(await self._in_thread(self._prepare_batch, prompts, sampling_params, lora_request))

    async def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        *,
        lora_request: LoRAs = None,
        **template_options: Any,
    ) -> list[RequestOutput]:
        prepare = partial(self._prepare_chats, **template_options)
        return await self._results(await self._in_thread(prepare, messages, sampling_params, lora_request))

    async def stream(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None, *, lora_request: LoRARequest | None = None
    ) -> AsyncIterator[CompletionOutput]:
        with await self.submit(prompt, sampling_params, lora_request=lora_request) as stream:
            async for output in stream:
                for piece in output.outputs:
                    yield piece

    async def submit(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        caller: object = None,
        lora_request: LoRARequest | None = None,
    ) -> AsyncStream:
        """Checks and queues one request, so that a bad one is refused before anything streams."""
        self.pooling.require_generation()
        request = await self._in_thread(self._prepare_one, prompt, sampling_params, lora_request)
        return self._start([request], AsyncStream, caller=caller)[0]

    async def embed(
        self, prompts: Prompts, pooling_params: PoolingParams | None = None, **settings: Any
    ) -> list[EmbeddingRequestOutput]:
        call = await asyncio.to_thread(self.pooling.embed, prompts, params_of(pooling_params, **settings))
        await self.run_pooling(call)
        return await asyncio.to_thread(call.embeddings)

    async def score(
        self, queries: Texts, documents: Texts, pooling_params: PoolingParams | None = None, **settings: Any
    ) -> list[ScoringRequestOutput]:
        call = await asyncio.to_thread(self.pooling.score, queries, documents, params_of(pooling_params, **settings))
        await self.run_pooling(call)
        return await asyncio.to_thread(call.scores)

    async def run_pooling(self, call: PoolingCall) -> list[RequestOutput]:
        """Runs what `self.pooling` has prepared. The call then holds its results."""
        return await self._results(call.requests)

    async def wait_for_failure(self) -> EngineError:
        """Returns when the engine dies or is closed."""
        return await asyncio.wrap_future(self._engine.stopped)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        await asyncio.to_thread(self.__exit__, kind, *exception)

    @cached_property
    def _text_threads(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(4, "jaxinfer-text")

    @cached_property
    def _grammar_threads(self) -> ThreadPoolExecutor:
        """Apart from the others, so that slow grammars hold up no plain request."""
        return ThreadPoolExecutor(2, "jaxinfer-grammar")

    async def _in_thread(self, prepare: Callable[[Any, Any, Any], T], prompts: Any, params: Params, loras: LoRAs) -> T:
        listed = params if isinstance(params, Sequence) else [params]
        has_grammar = any(isinstance(each, SamplingParams) and each.structured_outputs for each in listed)
        threads = self._grammar_threads if has_grammar else self._text_threads
        return await asyncio.get_running_loop().run_in_executor(threads, prepare, prompts, params, loras)

    async def _results(self, requests: Sequence[Request]) -> list[RequestOutput]:
        with contextlib.ExitStack() as running:
            streams = [running.enter_context(stream) for stream in self._start(requests, AsyncStream, whole=True)]
            return [await stream.result() for stream in streams]
