"""The Python API: `LLM`, for code that may block, and the loading and closing that it shares with `AsyncLLM`."""

import contextlib
import logging
import os
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from numbers import Integral
from typing import Any, Self, TypeVar

from tqdm import tqdm

from jaxinfer.engine.adapters import AdapterQueue, find_adapter
from jaxinfer.engine.image_feed import ImageFeed
from jaxinfer.engine.lora_request import LoRARequest
from jaxinfer.engine.outputs import CompletionOutput, EngineStats, RequestOutput
from jaxinfer.engine.pooling import PoolingIntake
from jaxinfer.engine.pooling_params import EmbeddingRequestOutput, PoolingParams, ScoringRequestOutput, params_of
from jaxinfer.engine.request import Intake, Request
from jaxinfer.engine.sampling_params import SamplingParams, checkpoint_defaults
from jaxinfer.engine.speculation.draft_model import ModelDrafter, check_same_vocabulary
from jaxinfer.engine.speculation.mtp import MtpDrafter
from jaxinfer.engine.speculation.ngram import NgramDrafter
from jaxinfer.engine.speculation.speculator import Drafter, Speculator
from jaxinfer.engine.step_loop import StepLoop
from jaxinfer.engine.streams import AsyncStream, Stream
from jaxinfer.engine.thread import GRACE_SECONDS, Engine, refuse_if_forked, step_timeout_seconds
from jaxinfer.engine.vocabulary import Vocabulary
from jaxinfer.errors import EngineError, RequestError, UsageError
from jaxinfer.models.description import ModelDescription
from jaxinfer.options import EngineOptions
from jaxinfer.planner.api import prepare
from jaxinfer.planner.plan import Plan
from jaxinfer.planner.vision import held_image_tokens, most_images, why_no_tower
from jaxinfer.runtime.loading import load, open_prompt_files
from jaxinfer.runtime.runner import Runner
from jaxinfer.text.grammar import GrammarCompiler
from jaxinfer.text.image_prompts import ImageReader
from jaxinfer.text.prompt import Messages, PreparedPrompt, Prompt, PromptReader, conversation_of
from jaxinfer.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

Prompts = Prompt | Iterable[Prompt]
Texts = str | Iterable[str]
Params = SamplingParams | Sequence[SamplingParams] | None
LoRAs = LoRARequest | list[LoRARequest | None] | tuple[LoRARequest | None, ...] | None
AnyStream = TypeVar("AnyStream", Stream, AsyncStream)


class BaseLLM:
    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        """Plans, loads and compiles. The options are the command line's, with underscores."""
        parsed = EngineOptions.parse(**options)
        self._load(*prepare(model, parsed), parsed, warm_up=True)

    @classmethod
    def from_plan(
        cls, description: ModelDescription, plan: Plan, options: EngineOptions, *, warm_up: bool = True
    ) -> Self:
        """Loads what `planner.api.prepare` returned. Without `warm_up`, each program is compiled at its first use."""
        llm = cls.__new__(cls)
        llm._load(description, plan, options, warm_up=warm_up)
        return llm

    @property
    def tokenizer(self) -> Tokenizer:
        return self._intake.vocabulary.require_tokenizer()

    @property
    def grammars(self) -> GrammarCompiler:
        return self._intake.vocabulary.grammars

    @property
    def prompt_reader(self) -> PromptReader:
        return self._intake.prompts

    @property
    def failure(self) -> EngineError | None:
        """Why the engine has stopped; None while it takes requests."""
        return self._engine.failure

    def stats(self) -> EngineStats:
        return self._engine.stats()

    def encode_chat(self, messages: Messages, **template_options: Any) -> list[int]:
        """A conversation as a prompt, for `stream` and `submit`. It takes the keywords of `chat`."""
        prompt = self.prepare_chat(messages, **template_options)
        if prompt.tiles:
            raise RequestError("Token ids cannot carry images. Use prepare_chat, whose result is a prompt too.")
        return prompt.token_ids

    def prepare_chat(self, messages: Messages, **template_options: Any) -> PreparedPrompt:
        """As `encode_chat`, but the prompt has its images with it, and its ids as `token_ids`."""
        return self._intake.prompts.encode(conversation_of(messages, **template_options))

    def close(self) -> None:
        """Fails unfinished requests and frees the model's memory."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        is_interrupted = kind is not None and not issubclass(kind, Exception)
        self._engine.close(GRACE_SECONDS if is_interrupted else None)

    def _load(self, description: ModelDescription, plan: Plan, options: EngineOptions, *, warm_up: bool) -> None:
        refuse_if_forked()
        if options.node_rank:
            raise UsageError(
                "Only rank 0 takes requests. On the other hosts, run `jaxinfer serve` with the same options."
            )
        checkpoint = description.checkpoint
        timeout_seconds = step_timeout_seconds(plan.layout)
        vocabulary = _vocabulary_of(description)
        if (draft := plan.draft) and not options.wants_mtp:
            draft_name = draft.description.checkpoint.name
            check_same_vocabulary(checkpoint.name, vocabulary, draft_name, _vocabulary_of(draft.description))
        sampleable = vocabulary.tokenizer.vocab_size if vocabulary.tokenizer else None
        runners = load(replace(plan.layout, model=description), options, sampleable_tokens=sampleable, warm_up=warm_up)

        self.plan = plan.as_loaded(runners[0].layout)
        self.model_name = checkpoint.name
        self.max_model_len = runners[0].layout.max_model_len
        self.adapter_names = tuple(dict(options.lora_modules))
        self.vocab_rows = vocabulary.rows
        if defaults := checkpoint_defaults(checkpoint.generation_config):
            logger.info(
                "Sampling defaults, from the checkpoint: %s.", ", ".join(f"{k} {v}" for k, v in defaults.items())
            )
        self.pooling = PoolingIntake(description, vocabulary, self.max_model_len)
        layout, self._download_dir = runners[0].layout, options.download_dir
        reader = feed = adapters = None
        if layout.tower and runners[0].tower:
            form = layout.tower.tower.format
            reader = ImageReader(form, most_images(layout), options.allowed_media_domains, vocabulary.rows)
            feed = ImageFeed(runners[0].tower, form, layout.token_buckets[-1], held_image_tokens(layout))
        if description.adapters:
            adapters = AdapterQueue(description.adapters, runners[0].reload_adapters)
        self._intake = Intake(
            vocabulary, self.max_model_len, defaults, options.seed, images=reader, why_no_images=why_no_tower(layout)
        )
        speculator, cluster = _speculator(options, runners[1:]), runners[0].cluster
        files = open_prompt_files(runners, options.prompt_cache_disk) if options.prompt_cache_disk else None
        step_loop = StepLoop(
            runners[0],
            prefix_caching=options.enable_prefix_caching,
            speculator=speculator,
            prompt_files=files,
            images=feed,
            adapters=adapters,
        )
        self._engine = Engine(step_loop, timeout_seconds, cluster.lost if cluster else Future())
        weakref.finalize(self, self._engine.abandon)

    def _prepare_one(self, prompt: Prompt, params: SamplingParams | None, lora: LoRARequest | None) -> Request:
        return self._intake.prepare(prompt, params, find_adapter(self.plan.description, lora, self._download_dir))

    def _prepare_batch(self, prompts: Prompts, params: Params, loras: LoRAs = None) -> list[Request]:
        """If one prompt is refused, none is run."""
        self.pooling.require_generation()
        listed: list[Any] = (
            [prompts] if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable) else list(prompts)
        )
        if listed and isinstance(listed[0], Integral):
            listed = [listed]
        each_params = params if isinstance(params, Sequence) else [params] * len(listed)
        if len(each_params) != len(listed):
            raise RequestError(f"There are {len(listed)} prompts and {len(each_params)} SamplingParams.")
        each_lora = loras if isinstance(loras, list | tuple) else [loras] * len(listed)
        if len(each_lora) != len(listed):
            raise RequestError(f"There are {len(listed)} prompts and {len(each_lora)} entries of lora_request.")
        requests, adapters = [], {}
        for index, (prompt, own_params, lora) in enumerate(zip(listed, each_params, each_lora, strict=True)):
            try:
                if (key := repr(lora)) not in adapters:
                    adapters[key] = find_adapter(self.plan.description, lora, self._download_dir)
                requests.append(self._intake.prepare(prompt, own_params, adapters[key]))
            except RequestError as error:
                if len(listed) > 1:
                    error.args = (f"Prompt {index}: {error}",)
                raise
        return requests

    def _prepare_chats(self, messages: Any, params: Params, loras: LoRAs, **template_options: Any) -> list[Request]:
        is_batch = isinstance(messages, list | tuple) and bool(messages) and isinstance(messages[0], list | tuple)
        conversations = [conversation_of(each, **template_options) for each in (messages if is_batch else [messages])]
        return self._prepare_batch(map(self._intake.prompts.encode, conversations), params, loras)

    def _start(
        self, requests: Sequence[Request], kind: type[AnyStream], *, whole: bool = False, caller: object = None
    ) -> list[AnyStream]:
        if not isinstance(caller, Hashable):
            raise RequestError(f"A caller must be hashable, as a name is; got a {type(caller).__name__}.")
        for request in requests:
            request.caller = requests[0].caller if caller is None else caller
            request.mailbox.holds_until_finished = whole
            request.is_paced = not whole or len(requests) == 1
        streams = [kind(request.request_id, request.mailbox, self._abort) for request in requests]
        self._engine.submit(requests)
        return streams

    def _abort(self, request_id: str) -> None:
        """Streams hold this method, and so keep the model loaded."""
        self._engine.abort(request_id)


def _vocabulary_of(description: ModelDescription) -> Vocabulary:
    return Vocabulary.of(description.checkpoint, description.config.vocab_size)


def _speculator(options: EngineOptions, draft_runners: Sequence[Runner]) -> Speculator | None:
    if (config := options.speculative_config) is None:
        return None
    lookup = (config.prompt_lookup_min, config.prompt_lookup_max)
    kind = MtpDrafter if config.method == "mtp" else ModelDrafter
    drafter: Drafter = kind(draft_runners[0]) if draft_runners else NgramDrafter(*lookup)
    return Speculator(drafter, config.num_speculative_tokens)


class LLM(BaseLLM):
    """A loaded model. Calls from several threads share its batches."""

    def generate(
        self, prompts: Prompts, sampling_params: Params = None, *, use_tqdm: bool = False, lora_request: LoRAs = None
    ) -> list[RequestOutput]:
        """One output per prompt, in order. Settings and adapters are one for all, or a list with one for each."""
        return self._results(self._prepare_batch(prompts, sampling_params, lora_request), use_tqdm)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = False,
        lora_request: LoRAs = None,
        **template_options: Any,
    ) -> list[RequestOutput]:
        """As `generate`, for one conversation or a list of them.

        The keywords are `tools`, `chat_template_kwargs`, `add_generation_prompt` and `continue_final_message`.
        """
        return self._results(self._prepare_chats(messages, sampling_params, lora_request, **template_options), use_tqdm)

    def stream(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None, *, lora_request: LoRARequest | None = None
    ) -> Iterator[CompletionOutput]:
        """The completion in pieces. Leaving the loop early stops the request."""
        return _pieces(self.submit(prompt, sampling_params, lora_request=lora_request))

    def submit(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        caller: object = None,
        lora_request: LoRARequest | None = None,
    ) -> Stream:
        """Checks and queues one request, and returns at once. Those of one `caller` get one share of the batch."""
        self.pooling.require_generation()
        return self._start([self._prepare_one(prompt, sampling_params, lora_request)], Stream, caller=caller)[0]

    def embed(
        self, prompts: Prompts, pooling_params: PoolingParams | None = None, *, use_tqdm: bool = False, **settings: Any
    ) -> list[EmbeddingRequestOutput]:
        """One vector per prompt, in order. The further keywords are the fields of `PoolingParams`."""
        call = self.pooling.embed(prompts, params_of(pooling_params, **settings))
        self._results(call.requests, use_tqdm, "Embedding")
        return call.embeddings()

    def score(
        self,
        queries: Texts,
        documents: Texts,
        pooling_params: PoolingParams | None = None,
        *,
        use_tqdm: bool = False,
        **settings: Any,
    ) -> list[ScoringRequestOutput]:
        """How well each document suits the one query, or its own. An embedding model gives their cosine."""
        call = self.pooling.score(queries, documents, params_of(pooling_params, **settings))
        self._results(call.requests, use_tqdm, "Scoring")
        return call.scores()

    def _results(
        self, requests: Sequence[Request], shows_progress: bool, activity: str = "Generating"
    ) -> list[RequestOutput]:
        with contextlib.ExitStack() as running:
            streams = [running.enter_context(stream) for stream in self._start(requests, Stream, whole=True)]
            return [stream.result() for stream in (tqdm(streams, activity) if shows_progress else streams)]


def _pieces(stream: Stream) -> Iterator[CompletionOutput]:
    with stream:
        for output in stream:
            yield from output.outputs
