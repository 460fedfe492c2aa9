"""Takes a step through the stages, from token ids to sampled tokens."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate
from typing import Any, TypeVar

import jax
import numpy as np
from jax.stages import Compiled

from jaxinfer.formats.peft import Adapter
from jaxinfer.models.adapters import with_factors
from jaxinfer.models.batch import PADDING
from jaxinfer.models.chunk import Chunk, pending_token
from jaxinfer.models.detached_experts import Answered, Asked
from jaxinfer.models.stored_weights import StoredWeights
from jaxinfer.runtime import host_memory
from jaxinfer.runtime.devices import DeviceGroup
from jaxinfer.runtime.ledger import Ledger, workspace_bytes
from jaxinfer.runtime.multihost.cluster import Cluster
from jaxinfer.runtime.programs import Call, Programs
from jaxinfer.runtime.sampler import PendingTokens
from jaxinfer.runtime.state import StateStore, padded
from jaxinfer.runtime.step import Readout, Step, TokenResult
from jaxinfer.runtime.tower import TowerRunner
from jaxinfer.runtime.weights.expert_cache import ExpertCache
from jaxinfer.runtime.weights.reader import reading_quietly
from jaxinfer.runtime.weights.store import Fetch, WeightStore
from jaxinfer.runtime.whole_step import store_drawn, with_drawn_tokens

T = TypeVar("T")


@dataclass(frozen=True)
class Pending:
    """A step that the devices may still be working on."""

    result: Callable[[], list[TokenResult]]
    final_states: Callable[[], np.ndarray]
    """Each row's last hidden state, from a model that was built to give them."""


@dataclass(eq=False)
class Runner:
    """Steps run in the order in which they are submitted, from one thread. After one fails, all state is lost."""

    programs: Programs
    weights: WeightStore
    experts: ExpertCache | None
    states: StateStore
    ledger: Ledger
    cluster: Cluster | None
    opened: ExitStack
    """What `close` lets go of."""
    tower: TowerRunner | None = None
    _has_failed: bool = False

    def __post_init__(self) -> None:
        self.layout, self.sampler = self.programs.layout, self.programs.sampler
        self._whole_weights = self._weights_of_whole_step()
        self.opened.callback(self._whole_weights.clear)
        self._drawn = self._nothing_drawn()
        """The last step's tokens by readout, on the devices, for a step that is submitted before they are known."""

    @property
    def runs_ahead(self) -> bool:
        return self.layout.runs_ahead

    @property
    def totals(self) -> dict[str, int]:
        """By field of `EngineStats`."""
        if self.experts is None:
            return {}
        return {"expert_cache_hits_total": self.experts.hits, "expert_cache_misses_total": self.experts.misses}

    def warm_up(self) -> None:
        """Compiles all that any step can need."""
        for _ in self.programs.compile_each(self.layout.token_buckets[::-1], self.layout.logit_buckets):
            pass
        for rows in self.layout.logit_buckets:
            logits = self.programs.head_group.replicate(np.zeros((rows, self.sampler.vocab_rows), np.float32))
            self.sampler.warm_up(logits.addressable_data(0))
            self._note_drawn(self.sampler.submit(logits.addressable_data(0), []), 0)
        for tokens in self.layout.token_buckets if self.runs_ahead else ():
            self._with_known_ids(np.full(self.programs.batch_format.length(tokens), pending_token(0), np.int32), tokens)
        self.states.warm_up()
        if self.experts:
            self.experts.warm_up()
        if self.tower:
            self.tower.warm_up()
        host_memory.return_freed_memory()

    def submit(self, step: Step) -> Pending:
        if self.cluster:
            self.cluster.share(step)
        finish, hidden = self._noting_failure(partial(self._dispatch, step))
        final_states = cache(lambda: np.asarray(hidden.normed.addressable_data(0) if step.chunks else []))
        return Pending(partial(self._noting_failure, finish), final_states)

    def reload_adapters(self, held: Mapping[int, Adapter]) -> None:
        """Puts these adapters in their slots. No step may be in flight."""
        model = self.layout.model
        assert model.adapters
        refilled = with_factors(model.checkpoint, model.decoder, replace(model.adapters, held=held))
        self._whole_weights.clear()
        with reading_quietly(StoredWeights(refilled), self.programs.devices.groups[0]) as reader:
            self.weights.reload_adapters(reader)
        self._whole_weights += self._weights_of_whole_step()

    def close(self) -> None:
        self.opened.close()
        host_memory.return_freed_memory()

    def _weights_of_whole_step(self) -> list[jax.Array]:
        return [self.weights.take(stage)[at] for stage, at in self.programs.whole_step.arguments.values()]

    def _dispatch(self, step: Step) -> tuple[Callable[[], list[TokenResult]], Any]:
        """Starts the step, and gives a function that waits for its results, and what its last block gives."""
        if self._has_failed:  # The failed step took the donated arrays with it.
            self.states.clear()
            self.weights.release(None)
            if self.experts:
                self.experts.forget_step()
            self._drawn, self._has_failed = self._nothing_drawn(), False
        self.states.swap(step.swap_out, step.swap_in)
        if not step.chunks:
            return list, None

        has_images = self.tower is not None and any(chunk.images for chunk in step.chunks)
        buckets = self.layout.image_buckets if has_images else self.layout.token_buckets
        tokens = _bucket_for(sum(len(chunk.token_ids) for chunk in step.chunks), buckets)
        packed = self.programs.batch_format.pack(step.chunks, tokens)
        if self.weights.tables:
            batch: Any = self.programs.batch_format.unpack(self._with_known_ids(packed, tokens), tokens)
            for feed, words in zip(self.weights.tables, batch.table_words, strict=True):
                feed.fill(words, batch.token_ids, step.chunks)
        if not has_images and self.programs.is_whole(tokens):
            drawing, hidden = self._run_whole(packed, tokens, step.readouts)
            return drawing.result, hidden

        calls = self.programs.body(tokens)
        if self.experts:
            self.experts.begin()
        fetches = [fetch for call in calls for fetch in self._fetches(call)]
        if step.readouts:
            fetches.append(Fetch(self.programs.stages[-1], self.programs.head_group))
        self.weights.begin(fetches)
        ends = set(accumulate(len(chunk.token_ids) for chunk in step.chunks))
        only_ends = all(readout.row + 1 in ends for readout in step.readouts)
        hidden = self._run_body(
            calls, self._with_known_ids(packed, tokens), tokens, only_ends, step.chunks if has_images else ()
        )
        if self.experts:
            self.experts.end(hidden)
        passes = self._read_out(hidden, calls[-1].group, tokens, step.readouts)

        def finish() -> list[TokenResult]:
            jax.block_until_ready(hidden)
            if self.experts:
                self.experts.count_picks()
            return [result for each in passes for result in each.result()]

        return finish, hidden

    def _fetches(self, call: Call) -> Iterator[Fetch]:
        yield Fetch(call.stage, call.group, None if call.route is None else ())
        for stage, group, _, reads_picked in call.mixes:
            assert self.experts and call.stage.paused_for
            is_read_ahead = stage.tier == "disk" and not reads_picked
            yield Fetch(stage, group, self.experts.on_disk(call.stage.paused_for) if is_read_ahead else ())

    def _run_whole(self, packed: np.ndarray, tokens: int, readouts: Sequence[Readout]) -> tuple[PendingTokens, Any]:
        (calls, program), group, hidden = self.programs.whole(tokens), self.programs.head_group, None
        if calls:
            hidden = group.replicate(self._run_body(calls, self._with_known_ids(packed, tokens), tokens))
        arguments = hidden, self.states.arrays, self.programs.whole_step.pack(packed, readouts, tokens), self._drawn
        results, self.states.arrays = self._run(program, group, self._whole_weights, *arguments)
        self._drawn = results.drawn
        if all(
            each.edits
            is each.allowed
            is each.narrowing
            is each.top_logprobs
            is each.given_token
            is each.columns
            is None
            for each in readouts
        ):
            return PendingTokens(readouts, results.token_ids, None), results.hidden
        return self._sample(results.logits, readouts, 0), results.hidden

    def _with_known_ids(self, packed: np.ndarray, tokens: int) -> Any:
        """Only a table, or an embedding that is not on the devices, has to wait for the last step's tokens."""
        if self._drawn is None or (pending := packed[:tokens] < PADDING).sum() == 0:
            return packed
        if self.layout.placements[0].tier == "device" and not self.weights.tables:
            return with_drawn_tokens(packed, self._drawn, tokens)
        packed[:tokens][pending] = np.asarray(self._drawn)[pending_token(packed[:tokens][pending])]
        return packed

    def _run_body(
        self,
        calls: Sequence[Call],
        packed: Any,
        tokens: int,
        only_ends: bool = False,
        with_images: Sequence[Chunk] = (),
    ) -> Any:
        batch_on = cache(partial(DeviceGroup.replicate, tree=packed))
        hidden, previous, states = None, calls[0].group, self.states.arrays
        for call in calls:
            stage, group, program, route, _ = call
            if group is not previous:
                hidden, previous = group.replicate(hidden), group
            if stage.reads_checkpoint:  # Each token's id becomes its place among the rows that were read.
                renumbered = packed.copy()
                token_ids: Any = self.programs.batch_format.unpack(renumbered, tokens).token_ids
                weights = self.weights.read_rows(stage, np.maximum(token_ids, 0).tolist())
                token_ids[:] = np.where(token_ids == PADDING, PADDING, np.arange(tokens))
                batch = group.replicate(renumbered)
            else:
                weights, batch = self.weights.take(stage), batch_on(group)
            if route is not None:
                weights = self.weights.add_experts(stage, np.flatnonzero(route(weights, hidden, batch)).tolist())
            own = [states[number] for number in stage.states]
            indexes = stage.indexes_for_ends if only_ends and call is calls[-1] else stage.indexes
            hidden, own = self._run(program, group, weights, hidden, own, batch, indexes)
            del weights  # A streamed stage's room is needed for the fetch that the next `take` starts.
            states.update(zip(stage.states, own, strict=True))
            if stage.tier != "device":
                self.weights.release(hidden)
            if call.mixes:
                hidden = self._answer(call, hidden)
            if with_images and call is calls[0]:
                hidden = self._insert_images(hidden, group, with_images)
        return hidden

    def _insert_images(self, hidden: Any, group: DeviceGroup, chunks: Sequence[Chunk]) -> Any:
        vectors, is_image = np.zeros(hidden.residual.shape, np.float32), np.zeros(len(hidden.residual), np.int32)
        for chunk, first_row in zip(
            chunks, accumulate((len(each.token_ids) for each in chunks), initial=0), strict=False
        ):
            for offset, run in chunk.images.vectors if chunk.images else ():
                rows = slice(first_row + offset, first_row + offset + len(run))
                vectors[rows], is_image[rows] = run, True
        return self._run(
            self.programs.insert_images(len(vectors)), group, hidden, *group.replicate((vectors, is_image))
        )

    def _answer(self, call: Call, asked: Asked) -> Answered:
        """The device starts on its hits before the host waits for anything, and the disk is read beside both."""
        experts, layer, slowest = self.experts, call.stage.paused_for, call.mixes[-1]
        assert experts and layer
        if slowest.group is not call.group:
            asked.rows.copy_to_host_async()
        experts.note(layer, asked.picks_per_expert)
        if slowest.reads_picked:
            self.weights.add_experts_meanwhile(slowest.stage, partial(experts.on_disk, layer, asked.picks_per_expert))
        sums = []
        for stage, group, program, _ in call.mixes:
            rows = asked.rows if group is call.group else np.asarray(asked.rows)
            sums.append(self._run(program, group, self.weights.take(stage), rows, experts.table(layer, stage)))
            if stage.tier != "device":
                self.weights.release(sums[-1])
        # A program takes a numpy argument much sooner than `device_put` moves an array.
        own = (
            each if mix.group is call.group else np.asarray(each) for mix, each in zip(call.mixes, sums, strict=True)
        )
        return Answered(asked.hidden, tuple(own))

    def _read_out(
        self, hidden: Any, group: DeviceGroup, tokens: int, readouts: Sequence[Readout]
    ) -> list[PendingTokens]:
        """Logits are made a few rows at a time, and reduced before the next are made."""
        passes: list[PendingTokens] = []
        head_group, buckets = self.programs.head_group, self.layout.logit_buckets
        weights = self.weights.take(self.programs.stages[-1]) if readouts else ()
        for start in range(0, len(readouts), buckets[-1]):
            if passes and self.layout.platform == "cpu":  # Only a GPU reuses memory in the order of its queue.
                jax.block_until_ready(passes[-1].token_ids)
            some = readouts[start : start + buckets[-1]]
            rows = _bucket_for(len(some), buckets)
            select, head = self.programs.read_out(tokens, rows)
            selected = hidden, None
            if max(tokens, rows) > 1:
                selected = select(hidden, group.replicate(padded([readout.row for readout in some], rows)))
            if head_group is not group:
                selected = head_group.replicate(selected)
            passes.append(self._sample(self._run(head, head_group, weights, selected), some, start))
            if self.programs.stages[-1].tier == "disk":
                self.weights.release(passes[-1].token_ids)
        return passes

    def _sample(self, logits: jax.Array, readouts: Sequence[Readout], first_readout: int) -> PendingTokens:
        group, rows = self.programs.head_group, self.layout.logit_buckets[-1]
        with self.ledger.holding(group, partial(self.sampler.workspace_bytes, rows, group.tracing_device)):
            pending = self.sampler.submit(logits.addressable_data(0), readouts)
        self._note_drawn(pending, first_readout)
        return pending

    def _note_drawn(self, pending: PendingTokens, first_readout: int) -> None:
        if self._drawn is not None:
            self._drawn = store_drawn(self._drawn, self.programs.head_group.replicate(pending.token_ids), first_readout)

    def _nothing_drawn(self) -> jax.Array | None:
        return (
            self.programs.head_group.replicate(np.zeros(self.programs.drawn_length, np.int32))
            if self.runs_ahead
            else None
        )

    def _run(self, program: Compiled, group: DeviceGroup, *arguments: Any) -> Any:
        with self.ledger.holding(group, partial(workspace_bytes, program)):
            return program(*arguments)

    def _noting_failure(self, work: Callable[[], T]) -> T:
        try:
            return work()
        except BaseException as error:
            self._has_failed = True
            if self.cluster:
                self.cluster.give_up(error)
            raise


def _bucket_for(count: int, buckets: Sequence[int]) -> int:
    return next(bucket for bucket in buckets if bucket >= count)
