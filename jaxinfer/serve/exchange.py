"""One request's hold on the server. Whatever ends the request, leaving the block stops its work and frees its share."""

import asyncio
import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from jaxinfer.engine.outputs import RequestOutput, merged
from jaxinfer.engine.sampling_params import MAX_LOGPROBS, SamplingParams
from jaxinfer.errors import RequestError
from jaxinfer.serve import limits
from jaxinfer.serve.service import Quota, Service
from jaxinfer.text.prompt import PreparedPrompt

if TYPE_CHECKING:
    from jaxinfer.engine.streams import AsyncStream

T = TypeVar("T")


@dataclass
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    seconds_to_first_token: float | None = None


class Exchange(contextlib.ExitStack):
    def __init__(self, service: Service) -> None:
        super().__init__()
        self.service = service
        self.usage = Usage()
        self._started = time.monotonic()
        self._streams: list[AsyncStream] = []
        self._lengths: defaultdict[int, Counter[int]] = defaultdict(Counter)  # by prompt, then by choice
        self._wants_logprobs = False
        self._body_bytes = 0
        self._threads = service.small_work
        self.callback(lambda: service.large_bodies.give_back(self._body_bytes))

    def reserve_body(self, size: int) -> None:
        """Held to the end, since the parsed request is."""
        if size > limits.LARGE_BODY_BYTES:
            self.service.large_bodies.take(size - self._body_bytes)
            self._body_bytes, self._threads = size, self.service.large_work

    def hold_bytes(self, nbytes: int) -> None:
        """Takes this much more of the pool until the request ends, or refuses the request."""
        self.service.memory.take(nbytes)
        self.callback(self.service.memory.requests.give_back, nbytes)

    async def in_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)

    def admit(self, sequences: int) -> None:
        """Comes before any work on the prompts, so that a full queue is a quick answer."""
        self._hold(self.service.sequences, sequences)

    async def submit(self, prompts: Sequence[PreparedPrompt], params: SamplingParams) -> None:
        self.usage.prompt_tokens = sum(len(prompt.token_ids) for prompt in prompts)
        if params.prompt_logprobs is not None:
            count = self.usage.prompt_tokens * params.n * (params.prompt_logprobs + 1)
            if count > (limit := self._max_logprobs):
                raise RequestError(f"The request asks for {count} log-probabilities of prompts; the limit is {limit}.")
        self._wants_logprobs = params.logprobs is not None
        self._hold_token_rules(len(prompts), params)
        self._hold(self.service.prompt_tokens, self.usage.prompt_tokens)
        for prompt in prompts:
            stream = await self.service.llm.submit(prompt, params, caller=self)
            self.callback(stream.abort)
            self._streams.append(stream)

    async def outputs(self) -> AsyncGenerator[tuple[int, RequestOutput], None]:
        """What is new for any prompt, with that prompt's index."""
        if len(self._streams) == 1:
            async for output in self._streams[0]:
                yield 0, self._counted(0, output)
            return
        reading = {self._read(index): index for index in range(len(self._streams))}
        try:
            while reading:
                done, _ = await asyncio.wait(reading, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    index, output = reading.pop(task), task.result()
                    if not output.finished:
                        reading[self._read(index)] = index
                    yield index, self._counted(index, output)
        finally:
            for task in reading:
                if not task.cancel():
                    task.exception()

    async def results(self) -> list[RequestOutput]:
        """Each prompt's whole output."""
        if self._wants_logprobs:
            return await self._results_with_logprobs()
        outputs = await asyncio.gather(*(stream.result() for stream in self._streams))
        return [self._counted(index, output) for index, output in enumerate(outputs)]

    def _read(self, index: int) -> "asyncio.Future[RequestOutput]":
        return asyncio.ensure_future(anext(self._streams[index]))

    def _counted(self, index: int, output: RequestOutput) -> RequestOutput:
        lengths = self._lengths[index]
        for choice in output.outputs:
            lengths[choice.index] += len(choice.token_ids)
            self.usage.completion_tokens += len(choice.token_ids)
        if self.usage.seconds_to_first_token is None and (first := output.metrics.first_token_time) is not None:
            self.usage.seconds_to_first_token = first - self._started
            self.service.metrics.time_to_first_token.observe(self.usage.seconds_to_first_token)
        if output.finished:
            self.usage.cached_tokens += output.num_cached_tokens
            self.service.metrics.observe_decoding(output.metrics, max(lengths.values(), default=0))
        return output

    @property
    def _max_logprobs(self) -> int:
        return max(limits.MAX_REPLY_LOGPROBS, (MAX_LOGPROBS + 1) * self.service.llm.max_model_len)

    async def _results_with_logprobs(self) -> list[RequestOutput]:
        """Counted as they come: few outputs are as long as `max_tokens` allows."""
        results: dict[int, RequestOutput] = {}
        count = 0
        async with contextlib.aclosing(self.outputs()) as outputs:
            async for index, output in outputs:
                count += sum(len(scores) for choice in output.outputs for scores in choice.logprobs or ())
                if count > self._max_logprobs:
                    raise RequestError(
                        f"The reply has grown past the limit of {self._max_logprobs} log-probabilities. "
                        "Stream it, or ask for fewer choices or tokens."
                    )
                results[index] = merged(results[index], output) if index in results else output
        return [results[index] for index in sorted(results)]

    def _hold_token_rules(self, prompts: int, params: SamplingParams) -> None:
        """The engine builds a table of these for each choice, while every other request waits."""
        entries = len(params.logit_bias or ()) + len(params.stop_token_ids or ())
        self._hold(self.service.token_rules, prompts * params.n * entries)

    def _hold(self, quota: Quota, amount: int) -> None:
        quota.take(amount)
        self.callback(quota.give_back, amount)
