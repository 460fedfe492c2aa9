"""One step's way through the stages, from token ids to sampled tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jax.stages import Compiled

from jaxinfer.formats.checkpoint import StoredTensor
from jaxinfer.models.blocks import Hidden
from jaxinfer.runtime.batches import PADDING, bucket_for, padded
from jaxinfer.runtime.caches import Caches
from jaxinfer.runtime.compilation import Call, StepPrograms
from jaxinfer.runtime.group import DeviceGroup
from jaxinfer.runtime.ledger import Ledger
from jaxinfer.runtime.loading import read_rows
from jaxinfer.runtime.programs import workspace_bytes
from jaxinfer.runtime.sampler import PendingTokens, Sampler
from jaxinfer.runtime.step import Chunk, Readout, Step, TokenResult
from jaxinfer.runtime.tiers import Fetch, WeightStore


@dataclass(frozen=True)
class Forward:
    programs: StepPrograms
    weights: WeightStore
    caches: Caches
    sampler: Sampler
    ledger: Ledger
    embedding: StoredTensor
    """Read a few rows at a time, if the plan left it on disk."""

    def dispatch(self, step: Step) -> Callable[[], list[TokenResult]]:
        """Starts the step, and gives a function that waits for its results."""
        self.caches.swap(step.swap_out, step.swap_in)
        if not step.chunks:
            return list

        token_ids = [token_id for chunk in step.chunks for token_id in chunk.token_ids]
        tokens = bucket_for(len(token_ids), self.programs.layout.token_buckets)
        embed, *blocks = self.programs.body(tokens)
        fetches = [Fetch(call.stage, call.group, call.route is not None) for call in blocks]
        if step.readouts:
            fetches.append(Fetch(self.programs.stages[-1], self.programs.head_group, False))
        self.weights.begin([fetch for fetch in fetches if self.weights.needs_fetching(fetch.stage, fetch.group)])

        hidden = self._run_blocks(blocks, self._embed(embed, padded(token_ids, tokens)), embed.group, step.chunks)
        done, last = self._read_out(hidden.residual, blocks[-1].group, step.readouts)

        def finish() -> list[TokenResult]:
            hidden.residual.block_until_ready()
            return done + last.result() if last else done

        return finish

    def _embed(self, call: Call, token_ids: np.ndarray) -> Hidden:
        if call.stage.placement.tier != "disk":
            return self._run(call.program, call.group, self.weights.take(call.stage), call.group.replicate(token_ids))
        rows = read_rows(self.embedding, np.maximum(token_ids, 0).tolist())
        table = call.group.put_on_each(call.stage.blueprint.arrays, jax.tree.leaves(rows))
        places = np.where(token_ids == PADDING, PADDING, np.arange(len(token_ids), dtype=np.int32))
        return self._run(call.program, call.group, table, call.group.replicate(places))

    def _run_blocks(
        self, calls: Sequence[Call], hidden: Hidden, previous: DeviceGroup, chunks: Sequence[Chunk]
    ) -> Hidden:
        batches_on = cache(
            partial(DeviceGroup.replicate, tree=self.programs.packing.pack(chunks, len(hidden.residual)))
        )
        for stage, group, program, route in calls:
            if group is not previous:
                hidden, previous = group.replicate(hidden), group
            layers = self.caches.by_stage[stage]
            batches = batches_on(group) if layers else None
            weights = self.weights.take(stage)
            if route is not None:
                weights = self.weights.add_experts(stage, np.flatnonzero(route(weights, hidden)).tolist())
            hidden, written = self._run(program, group, weights, hidden, [layer.pages for layer in layers], batches)
            del weights  # A streamed stage's room is needed for the fetch that the next `take` starts.
            for layer, pages in zip(layers, written, strict=True):
                layer.pages = pages
            if stage.placement.tier != "device":
                self.weights.release(hidden)
        return hidden

    def _read_out(
        self, residual: jax.Array, group: DeviceGroup, readouts: Sequence[Readout]
    ) -> tuple[list[TokenResult], PendingTokens | None]:
        """Logits are made a few rows at a time, and reduced before the next are made."""
        done: list[TokenResult] = []
        last = None
        head, head_group, buckets = (
            self.programs.stages[-1],
            self.programs.head_group,
            self.programs.layout.logit_buckets,
        )
        weights = self.weights.take(head) if readouts else []
        for start in range(0, len(readouts), buckets[-1]):
            done += last.result() if last else []
            some = readouts[start : start + buckets[-1]]
            row_numbers, rows = [readout.row for readout in some], bucket_for(len(some), buckets)
            selected = residual
            if rows != len(residual) or row_numbers != list(range(len(some))):
                selected = self.programs.select(len(residual), rows)(
                    residual, group.replicate(padded(row_numbers, rows))
                )
            logits = self._run(self.programs.head(rows), head_group, weights, head_group.replicate(selected))
            last = self.sampler.submit(logits.addressable_data(0), some)
            del logits
            if head.placement.tier == "disk":
                self.weights.release(last.token_ids)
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
