"""One request's hold on the server. Whatever ends the request, leaving the block stops its work and frees its share."""

import asyncio
import contextlib
import contextvars
import time
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from jaxinfer.engine.lora_request import LoRARequest
from jaxinfer.engine.outputs import RequestOutput
from jaxinfer.engine.sampling_params import SamplingParams
from jaxinfer.errors import RequestError
from jaxinfer.serve import costs, limits
from jaxinfer.serve.errors import HttpError
from jaxinfer.serve.memory import Hold
from jaxinfer.serve.service import Service, current_hold
from jaxinfer.text.conversation import Conversation
from jaxinfer.text.prompt import PreparedPrompt

if TYPE_CHECKING:
    from jaxinfer.engine.streams import AsyncStream

T = TypeVar("T")

# Few outputs are as long as `max_tokens` allows, so memory is taken for them as they come, a little ahead.
_TOKENS_AHEAD = 32
_WATCH_SECONDS = 0.25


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
        self.model_name = service.model_names[0]
        self._lora: LoRARequest | None = None
        self._started = time.monotonic()
        self._streams: list[AsyncStream] = []
        self._lengths: defaultdict[int, Counter[int]] = defaultdict(Counter)  # by prompt, then by choice
        self._threads = service.small_work
        self._scored_token_bytes = 0
        self._entries_per_token = 1
        self._output_bytes = 0
        self._grammar_bytes = 0
        self._bare_score_bytes: list[int] = []  # by prompt
        self.hold = Hold(service.memory)
        self.callback(self.hold.release)
        current_hold.set(self.hold)

    def hold_bytes(self, nbytes: int, purpose: str = "what it refers to") -> None:
        """Takes this much more of the pool until the request ends, or refuses the request."""
        self.hold.take(nbytes, purpose)

    def choose_model(self, name: object) -> None:
        if adapter := self.service.adapter_named(name):
            self.model_name, self._lora = adapter, LoRARequest(adapter)

    async def with_images(self, conversation: Conversation) -> Conversation:
        """Takes its images out, and downloads those that it only points to. No thread waits for the network."""
        if (reader := self.service.prompts.reader.images) is None:
            return conversation
        conversation = await self.in_thread(reader.attach, conversation)
        if conversation.images:  # A few kilobytes may take a second to decode.
            self._threads = self.service.large_work
        return replace(conversation, images=await reader.fetch(conversation.images))

    def expect_body(self, size: int) -> None:
        if size > limits.LARGE_BODY_BYTES:
            self._threads = self.service.large_work

    async def in_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        def work() -> T:
            with self.hold.kept():
                return function(*arguments)

        return await asyncio.get_running_loop().run_in_executor(self._threads, contextvars.copy_context().run, work)

    def admit(self, sequences: int) -> None:
        """Comes before any work on the prompts, so that a full queue is a quick answer."""
        service, limit = self.service, limits.MAX_OPEN_SEQUENCES
        if sequences > limit:
            raise RequestError(f"The request has {sequences} sequences; the limit is {limit}.")
        if service.open_sequences + sequences > limit:
            message = f"The queue is full: it holds {service.open_sequences} of {limit} sequences. Try again shortly."
            raise HttpError(429, message, code="rate_limit_exceeded")
        self._add_sequences(sequences)
        self.callback(self._add_sequences, -sequences)

    async def submit(
        self,
        prompts: Sequence[PreparedPrompt],
        params: SamplingParams,
        *,
        echoes: bool = False,
        logprobs_as_lists: bool = False,
        in_turn: bool = False,
    ) -> None:
        """The keywords say what the reply will hold, in which shape, and whether it is read by `encoded_results`."""
        self.usage.prompt_tokens = sum(len(prompt.token_ids) for prompt in prompts)
        self._hold_for_choices(prompts, params)
        if echoes:
            self.hold_bytes(params.n * sum(map(costs.echo_bytes, prompts)), "its echoed prompts")
        token_bytes = costs.scored_token_bytes(params.prompt_logprobs, as_lists=logprobs_as_lists)
        lengths = [params.n * len(prompt.token_ids) for prompt in prompts]
        needed_bytes = sum(lengths) * token_bytes
        if in_turn and len(prompts) > 1:
            self._bare_score_bytes = [length * costs.bare_score_bytes(params.prompt_logprobs) for length in lengths]
            needed_bytes = max(lengths) * token_bytes + sum(self._bare_score_bytes)
        self.hold_bytes(needed_bytes, "the log-probabilities of its prompts")

        self._scored_token_bytes = costs.scored_token_bytes(params.logprobs, as_lists=logprobs_as_lists)
        self._entries_per_token = 1 if params.logprobs is None else 1 + max(1, params.logprobs)
        most_tokens = _TOKENS_AHEAD if params.max_tokens is None else min(_TOKENS_AHEAD, params.max_tokens)
        self._hold_for_outputs(len(prompts) * params.n * most_tokens, is_running=False)
        for prompt in prompts:
            stream = await self.service.llm.submit(prompt, params, caller=self, lora_request=self._lora)
            self.callback(stream.abort)
            self._streams.append(stream)

    async def watch_outputs(self) -> NoReturn:
        """Takes memory for what the engine has made and nobody has read, and for grammars as they grow."""
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            self._hold_for_outputs(sum(stream.unread_entries for stream in self._streams) // self._entries_per_token)
            if (grown_bytes := sum(stream.grammar_bytes for stream in self._streams)) > self._grammar_bytes:
                self.hold.take(grown_bytes - self._grammar_bytes, "its grammar", is_running=True)
                self._grammar_bytes = grown_bytes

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
        outputs = await asyncio.gather(*(stream.result() for stream in self._streams))
        results = [self._counted(index, output) for index, output in enumerate(outputs)]
        self._hold_for_outputs(self.usage.completion_tokens)
        return results

    async def encoded_results(self, encode: Callable[[int, RequestOutput], list[bytes]]) -> list[bytes]:
        """Each prompt's whole output is encoded in turn, so that only one at a time is held as objects."""
        for stream in self._streams:
            stream.ask_for_whole()
        parts: list[bytes] = []
        for index, stream in enumerate(self._streams):
            own = await self.in_thread(encode, index, self._counted(index, await stream.result()))
            if self._bare_score_bytes:  # The text takes their place.
                more_bytes = max(0, sum(map(len, own)) - self._bare_score_bytes[index])
                self.hold.take(more_bytes, "its reply", is_running=True)
            parts += own
        return parts

    def _read(self, index: int) -> "asyncio.Future[RequestOutput]":
        return asyncio.ensure_future(anext(self._streams[index]))

    def _counted(self, index: int, output: RequestOutput) -> RequestOutput:
        lengths = self._lengths[index]
        for choice in output.outputs:
            lengths[choice.index] += len(choice.token_ids)
            self.usage.completion_tokens += len(choice.token_ids)
        self._hold_for_outputs(sum(len(choice.token_ids) for choice in output.outputs))
        if self.usage.seconds_to_first_token is None and (first := output.metrics.first_token_time) is not None:
            self.usage.seconds_to_first_token = first - self._started
            self.service.metrics.time_to_first_token.observe(self.usage.seconds_to_first_token)
        if output.finished:
            self.usage.cached_tokens += output.num_cached_tokens
            self.service.metrics.observe_decoding(output.metrics, max(lengths.values(), default=0))
        return output

    def _add_sequences(self, count: int) -> None:
        self.service.open_sequences += count

    def _hold_for_choices(self, prompts: Sequence[PreparedPrompt], params: SamplingParams) -> None:
        # The engine builds a table of these for each choice, while every other request waits.
        if (rules := len(prompts) * params.n * costs.token_rules(params)) > limits.MAX_TOKEN_RULES:
            raise RequestError(
                f"The request has {rules} entries of logit_bias and stop_token_ids in all choices; "
                f"the limit is {limits.MAX_TOKEN_RULES}."
            )
        self.hold_bytes(sum(costs.sequences_bytes(prompt, params) for prompt in prompts), "its choices")
        self.hold_bytes(len(prompts) * costs.grammar_bytes(params), "its grammar")

    def _hold_for_outputs(self, unsent_tokens: int, *, is_running: bool = True) -> None:
        """The text of sent tokens may be kept to the end, for a whole call or a stored reply, but not their scores."""
        tokens = self.usage.completion_tokens + unsent_tokens
        needed_bytes = tokens * costs.OUTPUT_TOKEN_BYTES + unsent_tokens * self._scored_token_bytes
        if needed_bytes > self._output_bytes:
            purpose = "the log-probabilities of its reply" if self._scored_token_bytes else "its reply"
            self.hold.take(needed_bytes - self._output_bytes, purpose, is_running=is_running)
            self._output_bytes = needed_bytes
