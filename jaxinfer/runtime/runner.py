"""Loads a model as a layout says, and runs steps on it."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jax.stages import Compiled

from jaxinfer.errors import EngineError, UsageError
from jaxinfer.models.blocks import EMBEDDING, Hidden
from jaxinfer.models.description import ModelDescription
from jaxinfer.options import EngineOptions
from jaxinfer.planner.layout import Layout
from jaxinfer.runtime import buffers
from jaxinfer.runtime.batches import PADDING, bucket_for, padded
from jaxinfer.runtime.caches import Caches
from jaxinfer.runtime.compilation import Call, StepPrograms
from jaxinfer.runtime.distributed import Cluster
from jaxinfer.runtime.group import DeviceGroup
from jaxinfer.runtime.ledger import Ledger
from jaxinfer.runtime.loading import fetch_checkpoint, read_rows, reading_weights
from jaxinfer.runtime.programs import workspace_bytes
from jaxinfer.runtime.rig import Rig
from jaxinfer.runtime.sampler import PendingTokens, Sampler
from jaxinfer.runtime.startup import configure_jax
from jaxinfer.runtime.step import Chunk, Readout, Step, TokenResult
from jaxinfer.runtime.tiers import Fetch, WeightStore


@dataclass(frozen=True)
class Pending:
    """A step that the devices may still be working on."""

    result: Callable[[], list[TokenResult]]


class Runner:
    """Steps run in the order in which they are submitted, from one thread. After one fails, the cache is empty."""

    def __init__(
        self,
        description: ModelDescription,
        layout: Layout,
        options: EngineOptions,
        *,
        draft: bool = False,
        sampleable_tokens: int | None = None,
        compile_all: bool = False,
    ) -> None:
        """With `compile_all`, what `warm_up` would compile is compiled while the weights load."""
        if draft and options.nnodes > 1:
            raise UsageError('A draft model runs on one host only. With --nnodes, use {"method": "ngram"}.')
        fetch_checkpoint(description)
        self.lost: Future[EngineError] = Future()
        """Set when another host is gone, and no step can run again."""
        configure_jax(layout, options.nnodes)
        self.cluster = Cluster(description, layout, options, self.lost) if options.nnodes > 1 else None
        self._description, self._is_closed, self._has_failed = description, False, False
        vocab_rows = description.config.vocab_size
        self._sampler = Sampler(vocab_rows, sampleable_tokens or vocab_rows)
        self._load(self.cluster.layout if self.cluster else layout, options, compile_all)
        if self.cluster:
            self.cluster.wait_until_all_loaded()

    def _load(self, layout: Layout, options: EngineOptions, compile_all: bool) -> None:
        description = self._description
        rig = Rig.start(layout, description, options)
        self._programs = StepPrograms(description, layout, rig)
        has_budgets = layout.device_budget_bytes is not None
        if has_budgets and (confirmed := self._programs.confirmed_layout(may_shrink=not self.cluster)) != layout:
            self._programs = StepPrograms(description, confirmed, rig)
        self.layout = layout = self._programs.layout
        self.ledger = Ledger(
            rig.groups if has_budgets and layout.platform == "cpu" else (), layout.device_budget_bytes or ()
        )

        count = None if compile_all else 1
        buckets = layout.token_buckets[:count], layout.logit_buckets[:count]
        self._compiler = threading.Thread(target=self._compile_ahead, args=buckets, name="jaxinfer-compile")
        self._compiler.start()
        self._weights = WeightStore(description, rig, self.ledger)
        try:
            with reading_weights(description, rig.groups[0], options) as reader:
                self._weights.load(self._programs.stages, reader)
            self._caches = Caches(self._programs.stages, rig, layout, description.cache_windows)
            for layer in self._caches.layers:
                self.ledger.hold(layer.group, sum(array.piece.nbytes for array in layer.described.arrays.values()))
        except BaseException:
            self.close()
            raise
        buffers.stop_hoarding()

    def _compile_ahead(self, token_buckets: Sequence[int], logit_buckets: Sequence[int]) -> None:
        with suppress(Exception):  # The step that needs the program meets the same error, and reports it.
            for _ in self._programs.compile_each(token_buckets, logit_buckets):
                if self._is_closed or not threading.main_thread().is_alive():
                    return

    def warm_up(self) -> None:
        """Compiles all that any step can need."""
        layout = self.layout
        for _ in self._programs.compile_each(layout.token_buckets[::-1], layout.logit_buckets):
            pass
        for rows in layout.logit_buckets:
            logits = np.zeros((rows, self._description.config.vocab_size), np.float32)
            self._sampler.warm_up(self._programs.head_group.replicate(logits).addressable_data(0))
        self._caches.warm_up()
        buffers.return_freed_memory()

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        self._compiler.join()
        self._weights.close()
        if self.cluster:
            self.cluster.close()
        for name in ("_caches", "_programs"):
            self.__dict__.pop(name, None)
        buffers.return_freed_memory()

    def submit(self, step: Step) -> Pending:
        if self.cluster:
            self.cluster.share(step)
        finish = self._noting_failure(lambda: self._dispatch(step))
        return Pending(lambda: self._noting_failure(finish))

    def _noting_failure(self, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except BaseException as error:
            self._has_failed = True
            if self.cluster:
                self.cluster.give_up(error)
            raise

    def _dispatch(self, step: Step) -> Callable[[], list[TokenResult]]:
        if self._has_failed:  # The failed step took the donated arrays with it.
            for layer in self._caches.layers:
                layer.clear()
            self._weights.release(None)
            self._has_failed = False
        self._caches.swap(step.swap_out, step.swap_in)
        if not step.chunks:
            return list

        token_ids = [token_id for chunk in step.chunks for token_id in chunk.token_ids]
        tokens = bucket_for(len(token_ids), self.layout.token_buckets)
        embed, *blocks = self._programs.body(tokens)
        fetches = [Fetch(call.stage, call.group, call.route is not None) for call in blocks]
        if step.readouts:
            fetches.append(Fetch(self._programs.stages[-1], self._programs.head_group, False))
        self._weights.begin([fetch for fetch in fetches if self._weights.needs_fetching(fetch.stage, fetch.group)])

        hidden = self._run_blocks(blocks, self._embed(embed, padded(token_ids, tokens)), embed.group, step.chunks)
        done, last = self._read_out(hidden.residual, blocks[-1].group, step.readouts)

        def finish() -> list[TokenResult]:
            hidden.residual.block_until_ready()
            return done + last.result() if last else done

        return finish

    def _embed(self, call: Call, token_ids: np.ndarray) -> Hidden:
        if call.stage.placement.tier != "disk":
            return self._run(call.program, call.group, self._weights.take(call.stage), call.group.replicate(token_ids))
        stored = self._description.checkpoint.tensors[f"{EMBEDDING}.weight"]
        rows = read_rows(stored, np.maximum(token_ids, 0).tolist())
        table = call.group.put_on_each(call.stage.blueprint.arrays, jax.tree.leaves(rows))
        places = np.where(token_ids == PADDING, PADDING, np.arange(len(token_ids), dtype=np.int32))
        return self._run(call.program, call.group, table, call.group.replicate(places))

    def _run_blocks(
        self, calls: Sequence[Call], hidden: Hidden, previous: DeviceGroup, chunks: Sequence[Chunk]
    ) -> Hidden:
        batches_on = cache(
            partial(DeviceGroup.replicate, tree=self._programs.packing.pack(chunks, len(hidden.residual)))
        )
        for stage, group, program, route in calls:
            if group is not previous:
                hidden, previous = group.replicate(hidden), group
            layers = self._caches.by_stage[stage]
            batches = batches_on(group) if layers else None
            weights = self._weights.take(stage)
            if route is not None:
                weights = self._weights.add_experts(stage, np.flatnonzero(route(weights, hidden)).tolist())
            hidden, written = self._run(program, group, weights, hidden, [layer.pages for layer in layers], batches)
            del weights  # A streamed stage's room is needed for the fetch that the next `take` starts.
            for layer, pages in zip(layers, written, strict=True):
                layer.pages = pages
            if stage.placement.tier != "device":
                self._weights.release(hidden)
        return hidden

    def _read_out(
        self, residual: jax.Array, group: DeviceGroup, readouts: Sequence[Readout]
    ) -> tuple[list[TokenResult], PendingTokens | None]:
        """Logits are made a few rows at a time, and reduced before the next are made."""
        done: list[TokenResult] = []
        last = None
        head, head_group, buckets = self._programs.stages[-1], self._programs.head_group, self.layout.logit_buckets
        weights = self._weights.take(head) if readouts else []
        for start in range(0, len(readouts), buckets[-1]):
            done += last.result() if last else []
            some = readouts[start : start + buckets[-1]]
            row_numbers, rows = [readout.row for readout in some], bucket_for(len(some), buckets)
            selected = residual
            if rows != len(residual) or row_numbers != list(range(len(some))):
                selected = self._programs.select(len(residual), rows)(
                    residual, group.replicate(padded(row_numbers, rows))
                )
            logits = self._run(self._programs.head(rows), head_group, weights, head_group.replicate(selected))
            last = self._sampler.submit(logits.addressable_data(0), some)
            del logits
            if head.placement.tier == "disk":
                self._weights.release(last.token_ids)
        return done, last

    def _run(self, program: Compiled, group: DeviceGroup, *arguments: Any) -> Any:
        if not self.ledger.counts(group):
            return program(*arguments)
        needed_bytes = workspace_bytes(program)
        try:
            self.ledger.hold(group, needed_bytes)
            return program(*arguments)
        finally:
            self.ledger.hold(group, -needed_bytes)
