"""One turn of the engine: schedule, submit, collect, deliver. It runs on one thread and takes no lock."""

import copy
import gc
import logging
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from jaxinfer.engine.adapters import AdapterQueue
from jaxinfer.engine.costs import StepCosts
from jaxinfer.engine.disk_tier import DiskTier
from jaxinfer.engine.image_feed import ImageFeed
from jaxinfer.engine.masks import MaskMaker
from jaxinfer.engine.outputs import EngineStats
from jaxinfer.engine.pools import PagePool
from jaxinfer.engine.replies import News
from jaxinfer.engine.request import Choice, Request
from jaxinfer.engine.scheduler import Scheduler, Span
from jaxinfer.engine.slots import SlotPool
from jaxinfer.engine.speculation.speculator import Speculator
from jaxinfer.engine.text_scheduler import TextScheduler
from jaxinfer.errors import EngineError, JaxinferError, RequestError
from jaxinfer.runtime.jax_setup import compilation_count
from jaxinfer.runtime.prompt_files import PromptFiles
from jaxinfer.runtime.runner import Pending, Runner
from jaxinfer.runtime.step import Chunk, Readout, Step, TokenResult

logger = logging.getLogger(__name__)

_BLOCKING_SHARE = 0.5
# A draw whose token is needed on the host sits out a step that starts early. Beyond this share, waiting costs less.
_MOST_WAITING_SHARE = 0.25
# Readers share the interpreter with this thread. With more tokens than this, each output holds several.
_DELIVERIES_PER_SECOND = 2500
_LEAST_DELIVERIES_PER_TURN = 8
# A step waits this long for quick grammars. With nothing to run, the loop waits longer, and then reads its inbox.
_MASK_WAIT_SHARE = 0.1
_LEAST_MASK_WAIT_SECONDS = 0.002
_IDLE_MASK_WAIT_SECONDS = 0.02
_DISK_WAIT_SECONDS = 0.005
# Between steps, the vision tower runs for as long as the last step took.
_LEAST_TOWER_SECONDS = 0.02
_OBJECTS_PER_STREAM = 32
_MAX_FAILURES_IN_A_ROW = 3
_OUT_OF_MEMORY = (
    "A step ran out of memory. Free what another program has taken, or start again with a lower "
    "--gpu-memory-utilization or --host-memory"
)


@dataclass(frozen=True)
class _Flight:
    step: Step
    spans: list[Span[Choice]]
    readout_counts: list[int]
    tokens: int
    may_be_followed: bool
    """Whether the next step should start before this one's tokens have arrived."""
    pending: Pending
    submit_time: float
    submit_seconds: float
    interruptions: int


class StepLoop:
    def __init__(
        self,
        runner: Runner,
        *,
        prefix_caching: bool,
        speculator: Speculator | None = None,
        prompt_files: PromptFiles | None = None,
        images: ImageFeed | None = None,
        adapters: AdapterQueue | None = None,
    ) -> None:
        layout = runner.layout
        swap_sizes = zip(layout.model.pools, layout.swap_page_counts, strict=True)
        transit = [range(count - layout.transit_entries(pool), count) for pool, count in swap_sizes]
        sizes = list(zip(layout.model.pools, layout.page_counts, [pages.start for pages in transit], strict=True))
        pools = [PagePool(count, swapped, pool.window) for pool, count, swapped in sizes if not pool.per_sequence]
        slot_pool = None
        if len(pools) < len(sizes):
            slot_pool = SlotPool(*sizes[-1][1:], keeps_snapshots=sizes[-1][1] > layout.max_num_seqs)
        self._disk = (
            DiskTier[Choice](prompt_files, [*pools, slot_pool] if slot_pool else pools, transit)
            if prompt_files
            else None
        )
        self._is_mid_turn = False
        self._runs_ahead = runner.runs_ahead
        self._depth = 2 if runner.runs_ahead else layout.pipeline_parallel_size
        kind = Scheduler[Choice] if layout.model.pools else TextScheduler[Choice]
        limits = layout.max_num_seqs, layout.token_buckets[-1], layout.pipeline_parallel_size
        self._scheduler = kind(pools, slot_pool, *limits, self._disk, images.reach if images else None)
        self._images, self._adapters = images, adapters
        self._tower_seconds = _LEAST_TOWER_SECONDS
        self._runner, self._speculator, self._prefix_caching = runner, speculator, prefix_caching
        self._costs = StepCosts()
        self._masks = MaskMaker()
        self._mask_wait_seconds = _LEAST_MASK_WAIT_SECONDS
        self._requests: dict[str, Request] = {}
        self._flights: deque[_Flight] = deque()
        self._urgent: dict[Request, JaxinferError | None] = {}
        """The requests with a first token, an end or an error to deliver."""
        self._undelivered: dict[Request, None] = {}
        """Those with any other news, the oldest first."""
        self._last_delivery_time = 0.0
        self._totals: defaultdict[str, Any] = defaultdict(int)
        self._last_finish_time = 0.0
        self._failures_in_a_row = 0
        self._submit_blocks = True
        _spare_steps_from_collection(layout.max_num_seqs)

    @property
    def is_idle(self) -> bool:
        return not (self._requests or self._flights or self._masks.is_busy or (self._disk and self._disk.is_busy))

    def add(self, request: Request) -> None:
        self._requests[request.request_id] = request
        salt = b"" if self._prefix_caching else request.request_id.encode()
        request.choices = request.new_choices(salt)
        if self._adapters is None or self._adapters.admit(request):
            self._schedule(request)

    def abort(self, request_id: str, error: JaxinferError | None = None) -> None:
        if request := self._requests.get(request_id):
            self._urgent[request] = self._urgent.get(request) or error
            for choice in request.choices:
                if not choice.finish_reason:
                    choice.finish("abort")
                    self._scheduler.remove(choice)

    def turn(self, report: Callable[[EngineStats, list[str]], None]) -> None:
        """`report` is told the state, and which requests have ended, before any reader hears of it."""
        self._is_mid_turn = True
        # Outputs are built and read while the device runs the next step, unless they would have to wait for all of it.
        if self._submit_blocks:
            self._deliver(report)
        if self._masks.is_busy:
            self._resume(self._mask_wait_seconds, needs_one=False)
        if self._adapters and self._adapters.can_advance and not self._flights:
            for request, error in self._adapters.advance():
                if error:
                    self._fail(request, error)
                else:
                    self._schedule(request)
        if self._images and (failed := self._images.work(self._scheduler.running, self._tower_seconds)):
            self._fail(failed[0].request, failed[1])
        while self._may_submit() and self._submit():
            pass
        self._deliver(report)
        if self._flights:
            self._collect()
        elif self._disk and self._disk.is_busy:
            self._disk.wait(_DISK_WAIT_SECONDS)
        elif self._masks.is_busy:
            self._resume(_IDLE_MASK_WAIT_SECONDS, needs_one=True)
        self._is_mid_turn = False

    def close(self) -> None:
        if self._disk:
            # After a turn that broke off, a page may have its key and not its contents.
            if not self._is_mid_turn:
                self._finish_writing(self._disk)
            self._disk.close()
        self._flights.clear()
        self._masks.close()
        if self._speculator:
            self._speculator.close()
        self._runner.close()

    def _schedule(self, request: Request) -> None:
        for choice in request.choices:
            choice.caller = request.caller
            if choice.finish_reason:
                self._urgent.setdefault(request)
                continue
            self._scheduler.add(choice)
            if self._images:
                self._images.add(choice)

    def _finish_writing(self, disk: DiskTier[Choice]) -> None:
        for request_id in self._requests:
            self.abort(request_id)
        disk.begin_closing()
        with suppress(EngineError):
            while self._flights or disk.is_busy:
                if self._flights:
                    self._collect()
                elif not self._submit():
                    disk.wait(_DISK_WAIT_SECONDS)

    def _resume(self, seconds: float, *, needs_one: bool) -> None:
        """Lets the choices go on whose grammars have caught up."""
        for choice, error in self._masks.take(seconds, needs_one=needs_one):
            if choice.finish_reason:
                continue
            if error:
                self._fail(choice.request, error)
                continue
            choice.resume()
            if choice.finish_reason:
                self._urgent.setdefault(choice.request)
                self._scheduler.remove(choice)

    def _may_submit(self) -> bool:
        if self._flights and self._adapters and self._adapters.can_advance:
            return False
        return not self._flights or (len(self._flights) < self._depth and self._flights[-1].may_be_followed)

    def _paced_budget(self, decodes: list[Span[Choice]]) -> int:
        if not any(span.sequence.request.is_paced for span in decodes):
            return self._scheduler.token_budget
        return self._costs.curve().paced_tokens(sum(span.tokens for span in decodes), self._runner.layout.token_buckets)

    def _submit(self) -> bool:
        """Starts the next step, if there is one."""
        spans = self._scheduler.schedule(self._paced_budget)
        if spans and self._speculator:
            self._speculator.add_guesses(spans, self._scheduler, self._costs)
        chunks, readouts, counts, waiting = self._fill(spans)
        tokens = sum([len(chunk.token_ids) for chunk in chunks])
        may_be_followed = not self._runs_ahead or waiting <= _MOST_WAITING_SHARE * len(spans)
        started, interruptions = time.perf_counter(), self._interruptions()
        step = Step(chunks, readouts, *self._scheduler.take_moves())
        if not (chunks or step.swap_out or step.swap_in):
            return False
        try:
            pending = self._runner.submit(step)
        except Exception as error:
            self._recover(error, spans)
            return False
        seconds = time.perf_counter() - started
        self._flights.append(
            _Flight(step, spans, counts, tokens, may_be_followed, pending, started, seconds, interruptions)
        )
        return True

    def _interruptions(self) -> int:
        """It grows with all that spoils the timing of a step."""
        return compilation_count() + (self._images.blocks_run if self._images else 0)

    def _fill(self, spans: list[Span[Choice]]) -> tuple[list[Chunk], list[Readout], list[int], int]:
        """The chunks, their readouts, how many each has, and how many sequences must wait for what they draw."""
        scheduler, may_expect = self._scheduler, self._runs_ahead and not (self._speculator and self._speculator.is_on)
        chunks: list[Chunk] = []
        readouts: list[Readout] = []
        counts, row, waiting = [], 0, 0
        for span in spans:
            choice = span.sequence
            chunk, request = scheduler.chunk_for(span), choice.request
            if request.adapter_slot:
                chunk = chunk._replace(adapter_slot=request.adapter_slot)
            if request.tiles and self._images:
                chunk = self._images.completed(choice, chunk)
            chunks.append(chunk)
            try:
                own = choice.readouts(span, row)
            except Exception as error:
                # Its chunk runs all the same, since others may share the pages that it fills.
                own = []
                self._fail(choice.request, error)
            readouts += own
            counts.append(len(own))
            row += len(chunk.token_ids)
            # It draws a token, and not the last that it may have.
            if own and span.stop == choice.length < choice.max_length - 1:
                if may_expect and not choice.needs_last_token:
                    scheduler.expect(span, len(readouts) - 1)
                else:
                    waiting += 1
        return chunks, readouts, counts, waiting

    def _collect(self) -> None:
        """Waits for the oldest step."""
        started = time.perf_counter()
        try:
            results = self._flights[0].pending.result()
        except Exception as error:
            self._recover(error)
            return
        flight, now = self._flights.popleft(), time.perf_counter()
        seconds = now - max(flight.submit_time, self._last_finish_time)
        self._last_finish_time, self._failures_in_a_row = now, 0
        self._submit_blocks = flight.submit_seconds > _BLOCKING_SHARE * seconds
        self._mask_wait_seconds = max(_LEAST_MASK_WAIT_SECONDS, _MASK_WAIT_SHARE * seconds)
        self._totals["steps_total"] += 1
        self._totals["dispatch_seconds_total"] += flight.submit_seconds
        self._totals["wait_seconds_total"] += now - started
        if flight.spans and self._interruptions() == flight.interruptions:
            self._costs.record(flight.tokens, seconds)
            self._tower_seconds = max(_LEAST_TOWER_SECONDS, seconds)
        self._accept(flight, results)
        if self._speculator:
            self._speculator.observe(flight.step, flight.spans, flight.pending)
        if self._disk:
            self._disk.end_step(flight.step)

    def _accept(self, flight: _Flight, results: list[TokenResult]) -> None:
        """A choice that ended while the step ran takes nothing from it."""
        first = generated = guessed = guessed_right = 0
        for span, count in zip(flight.spans, flight.readout_counts, strict=True):
            choice, request, gained = span.sequence, span.sequence.request, 0
            if count and not choice.finish_reason:
                try:
                    gained = choice.accept(results[first : first + count], span.guesses)
                except Exception as error:
                    self._fail(request, error)
                if choice.finish_reason or request.metrics.first_token_time is None:
                    self._urgent.setdefault(request)
                elif not request.mailbox.holds_until_finished:
                    self._undelivered[request] = None
            if choice.finish_reason:
                self._scheduler.remove(choice)
            elif gained and choice.is_held:
                self._masks.start(choice)
            right_guesses = gained - 1 if gained else 0
            self._scheduler.complete(span, right_guesses)
            first += count
            generated += gained
            guessed += len(span.guesses)
            guessed_right += right_guesses
        self._totals["generation_tokens_total"] += generated
        self._totals["draft_tokens_total"] += guessed
        self._totals["accepted_draft_tokens_total"] += guessed_right

    def _deliver(self, report: Callable[[EngineStats, list[str]], None]) -> None:
        urgent, self._urgent = self._urgent, {}
        due = self._longest_undelivered() | urgent
        for request in due:
            self._undelivered.pop(request, None)
        all_news = {request: error or self._take_news(request) for request, error in due.items()}
        ended = [request for request in urgent if all(choice.finish_reason for choice in request.choices)]
        for request in ended:
            del self._requests[request.request_id]
            request.choices = []
            if self._adapters:
                self._adapters.release(request)
        report(self._stats(), [request.request_id for request in ended])
        for request, news in all_news.items():
            try:
                if isinstance(news, JaxinferError):
                    request.mailbox.fail(news)
                elif news:
                    request.mailbox.put(news)
            except RequestError as error:
                request.mailbox.fail(error)
                self._fail(request, error)

    def _longest_undelivered(self) -> dict[Request, JaxinferError | None]:
        before, self._last_delivery_time = self._last_delivery_time, time.perf_counter()
        count = max(_LEAST_DELIVERIES_PER_TURN, int((self._last_delivery_time - before) * _DELIVERIES_PER_SECOND))
        return dict.fromkeys(islice(self._undelivered, count))

    def _take_news(self, request: Request) -> News | None:
        is_first = request.metrics.first_token_time is None
        news = request.take_news()
        if news and is_first and request.choices[0].cached_tokens is not None:
            self._totals["prompt_tokens_total"] += len(request.prompt_token_ids)
            self._totals["cached_prompt_tokens_total"] += news.cached_tokens
        return news

    def _stats(self) -> EngineStats:
        scheduler = self._scheduler
        return EngineStats(
            requests_running=len({choice.request for choice in scheduler.running}),
            kv_cache_usage_ratio=max((1 - pool.free_pages / pool.page_count for pool in scheduler.pools), default=0.0),
            preemptions_total=scheduler.preemptions,
            **self._totals,
            **self._runner.totals,
            **(self._disk.totals if self._disk else {}),
        )

    def _fail(self, request: Request, error: Exception) -> None:
        self.abort(request.request_id, _as_ours(error, "The request failed"))

    def _recover(self, error: Exception, unsubmitted: Sequence[Span[Choice]] = ()) -> None:
        """Fails the requests of every step under way. The others start again, from an empty cache."""
        is_memory = isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)
        failure = _as_ours(error, _OUT_OF_MEMORY if is_memory else "A step failed")
        self._failures_in_a_row += 1
        if self._failures_in_a_row == _MAX_FAILURES_IN_A_ROW:
            raise EngineError(f"The engine stopped after {_MAX_FAILURES_IN_A_ROW} failed steps in a row. {failure}")
        logger.error("%s", failure)
        for span in (*unsubmitted, *(span for flight in self._flights for span in flight.spans)):
            self.abort(span.sequence.request.request_id, failure)
            self._scheduler.complete(span)
        self._flights.clear()
        self._scheduler.forget_cache()


def _spare_steps_from_collection(streams: int) -> None:
    """Python would take the objects of steps in flight for growth, and scan the whole heap several times a second."""
    threshold, *others = gc.get_threshold()
    if threshold:
        gc.set_threshold(max(threshold, _OBJECTS_PER_STREAM * streams), *others)


def _as_ours(error: Exception, summary: str) -> JaxinferError:
    """With no traceback, which would keep the failed step's arrays alive."""
    if isinstance(error, JaxinferError):
        return copy.copy(error)
    logger.debug("%s", summary, exc_info=error)
    return EngineError(f"{summary}. The cause was {type(error).__name__}: {str(error)[:1000]}")
