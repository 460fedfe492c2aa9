"""Loads a model as a layout says, and runs steps on it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from jaxinfer.errors import EngineError, UsageError
from jaxinfer.models.blocks import EMBEDDING
from jaxinfer.models.description import ModelDescription
from jaxinfer.options import EngineOptions
from jaxinfer.planner.layout import Layout
from jaxinfer.runtime import buffers
from jaxinfer.runtime.caches import Caches
from jaxinfer.runtime.compilation import StepPrograms
from jaxinfer.runtime.distributed import Cluster
from jaxinfer.runtime.forward import Forward
from jaxinfer.runtime.ledger import Ledger
from jaxinfer.runtime.loading import fetch_checkpoint, reading_weights
from jaxinfer.runtime.rig import Rig
from jaxinfer.runtime.sampler import Sampler
from jaxinfer.runtime.startup import configure_jax
from jaxinfer.runtime.step import Step, TokenResult
from jaxinfer.runtime.tiers import WeightStore

T = TypeVar("T")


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
        configure_jax(layout, options.nnodes)
        self.lost: Future[EngineError] = Future()
        """Set when another host is gone, and no step can run again."""
        self.cluster = Cluster(description, layout, options, self.lost) if options.nnodes > 1 else None
        self._has_failed = False

        layout = self.cluster.layout if self.cluster else layout
        rig = Rig.start(layout, description, options)
        programs = StepPrograms(description, layout, rig)
        may_shrink = not (self.cluster or draft)  # Their page numbers are given out elsewhere.
        if layout.device_budget_bytes and (smaller := programs.confirmed_layout(may_shrink=may_shrink)) != layout:
            programs = StepPrograms(description, smaller, rig)
        self.layout, self.ledger = programs.layout, Ledger.of(rig)

        with ExitStack() as opened:
            opened.enter_context(closing(_BackgroundCompiler(programs, bucket_count=None if compile_all else 1)))
            weights = opened.enter_context(closing(WeightStore(description, rig, self.ledger)))
            with reading_weights(description, rig.groups[0], options) as reader:
                weights.load(programs.stages, reader)
            caches = Caches(programs.stages, rig, self.layout, description.cache_windows)
            for layer in caches.layers:
                self.ledger.hold(layer.group, sum(array.piece.nbytes for array in layer.described.arrays.values()))
            if self.cluster:
                self.cluster.wait_until_all_loaded()
                opened.callback(self.cluster.close)
            self._opened = opened.pop_all()

        sampler = Sampler(description.config.vocab_size, sampleable_tokens or description.config.vocab_size)
        embedding = description.checkpoint.tensors[f"{EMBEDDING}.weight"]
        self._forward = Forward(programs, weights, caches, sampler, self.ledger, embedding)
        self._opened.callback(delattr, self, "_forward")
        buffers.stop_hoarding()

    def warm_up(self) -> None:
        """Compiles all that any step can need."""
        programs, sampler = self._forward.programs, self._forward.sampler
        for _ in programs.compile_each(self.layout.token_buckets[::-1], self.layout.logit_buckets):
            pass
        for rows in self.layout.logit_buckets:
            logits = programs.head_group.replicate(np.zeros((rows, sampler.vocab_rows), np.float32))
            sampler.warm_up(logits.addressable_data(0))
        self._forward.caches.warm_up()
        buffers.return_freed_memory()

    def submit(self, step: Step) -> Pending:
        if self.cluster:
            self.cluster.share(step)
        finish = self._noting_failure(partial(self._dispatch, step))
        return Pending(partial(self._noting_failure, finish))

    def close(self) -> None:
        self._opened.close()
        buffers.return_freed_memory()

    def _dispatch(self, step: Step) -> Callable[[], list[TokenResult]]:
        if self._has_failed:  # The failed step took the donated arrays with it.
            for layer in self._forward.caches.layers:
                layer.clear()
            self._forward.weights.release(None)
            self._has_failed = False
        return self._forward.dispatch(step)

    def _noting_failure(self, work: Callable[[], T]) -> T:
        try:
            return work()
        except BaseException as error:
            self._has_failed = True
            if self.cluster:
                self.cluster.give_up(error)
            raise


class _BackgroundCompiler:
    """Compiles the programs of the smallest buckets, or of all."""

    def __init__(self, programs: StepPrograms, bucket_count: int | None) -> None:
        layout = programs.layout
        self._work = programs.compile_each(layout.token_buckets[:bucket_count], layout.logit_buckets[:bucket_count])
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="jaxinfer-compile")
        self._thread.start()

    def close(self) -> None:
        self._is_closed = True
        self._thread.join()

    def _run(self) -> None:
        with suppress(Exception):  # The step that needs the program meets the same error, and reports it.
            for _ in self._work:
                if self._is_closed or not threading.main_thread().is_alive():
                    return
