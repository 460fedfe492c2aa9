"""The compiled programs of a step. They are made from shapes alone: no weight is needed, nor even a real device."""

import logging
import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Compiled
from jaxtyping import Array

from jaxinfer.models.batch import BatchFormat
from jaxinfer.models.detached_experts import Answered
from jaxinfer.models.sharding import Sharded
from jaxinfer.models.weights import Matrix
from jaxinfer.ops.sharded import Ops
from jaxinfer.planner.layout import Layout
from jaxinfer.quant.encoding import ArraySpec
from jaxinfer.runtime.devices import DeviceGroup, Devices
from jaxinfer.runtime.ledger import workspace_bytes
from jaxinfer.runtime.sampler import Sampler
from jaxinfer.runtime.stages import Blueprint, Stage, cut_into_stages
from jaxinfer.runtime.vectors import VectorReader
from jaxinfer.runtime.whole_step import WholeStep, select_rows
from jaxinfer.units import format_bytes

# XLA's default order leaves many small operations ready at once. It then wakes threads, which crowd the kernels'.
COMPILER_OPTIONS: dict[str, Any] = {"cpu": {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}}

logger = logging.getLogger(__name__)


class Mix(NamedTuple):
    """Computes those of a layer's experts that one tier holds."""

    stage: Stage
    group: DeviceGroup
    program: Compiled
    """`(weights, rows, table) -> sum`"""
    reads_picked: bool
    """As `Call.route`."""


class Call(NamedTuple):
    stage: Stage
    group: DeviceGroup
    program: Compiled
    """`(weights, hidden, states, packed_batch, indexes) -> (hidden, states)`"""
    route: Compiled | None
    """For experts on disk, in a step so small that reading only the chosen ones beats reading ahead."""
    mixes: tuple[Mix, ...] = ()
    """What answers a stage that pauses for cached experts."""

    @property
    def result(self) -> Any:
        """The shapes of what the next stage takes."""
        hidden = self.program.out_info[0]
        return Answered(hidden.hidden, tuple(mix.program.out_info for mix in self.mixes)) if self.mixes else hidden


class Programs:
    """Compiles each program once, when it is first asked for, on whichever thread asks."""

    def __init__(self, layout: Layout, devices: Devices, sampleable_tokens: int | None = None) -> None:
        decoder = layout.model.build(layout.max_model_len)
        self.layout, self.devices = layout, devices
        self.stages = cut_into_stages(layout, decoder.parts)
        paused_for = {stage.paused_for for stage in self.stages if stage.paused_for}
        self.cached_layers = sorted(paused_for, key=lambda layer: layer.number)
        self.batch_format = replace(layout.batch_format, ropes=decoder.ropes)
        self.head_group = devices.at(layout.home(-1))
        width = decoder.head.vocab_size
        self.sampler = (Sampler if layout.draws else VectorReader)(width, min(sampleable_tokens or width, width))
        resident = [stage for stage in self.stages if stage.tier == "device"]
        settings = self.sampler.sampleable_tokens, layout.platform, layout.model.mtp is not None
        self.whole_step = WholeStep(resident, devices.groups[0].ops, self.batch_format, *settings)
        self.room_bytes: float = math.inf
        """The most that the one program may allocate on a device."""
        self._whole_fits: dict[int, bool] = {}
        self._wholes: dict[int, tuple[list[Call], Compiled]] = {}
        self._calls: dict[int, list[Call]] = {}
        self._read_outs: dict[tuple[int, int], tuple[Compiled, Compiled]] = {}
        self._compiled: dict[Hashable, Future[Compiled]] = {}
        self._lock = threading.Lock()

    def body(self, tokens: int) -> list[Call]:
        """From the embedding to the last layer. What each stage gives says what the next one takes."""
        if tokens not in self._calls:
            calls: list[Call] = []
            for stage in self.stages[:-1]:
                calls.append(self._call(stage, tokens, calls[-1].result if calls else None))
            self._calls[tokens] = calls
        return self._calls[tokens]

    def read_out(self, tokens: int, rows: int) -> tuple[Compiled, Compiled]:
        """`(hidden, row_numbers) -> selected`, where the body ends, and then `(weights, selected) -> logits`."""
        if (tokens, rows) not in self._read_outs:
            last, head, group = self.body(tokens)[-1], self.stages[-1].blueprint, self.head_group
            select = self._once(select_rows, (), last.group, last.program.out_info[0], _indexes(rows))
            self._read_outs[tokens, rows] = (
                select,
                self._once(_head, (head, group.ops), group, head.arrays, select.out_info),
            )
        return self._read_outs[tokens, rows]

    def insert_images(self, tokens: int) -> Compiled:
        """`(hidden, vectors, is_image) -> hidden`, where the embedding ends."""
        first, width = self.body(tokens)[0], self.layout.model.config.hidden_size
        vectors = Sharded(ArraySpec((tokens, width), np.dtype(np.float32)))
        return self._once(_insert_images, (), first.group, first.result, vectors, _indexes(tokens))

    def is_whole(self, tokens: int) -> bool:
        """Whether a step of this size is one program. Otherwise it takes the stages, which were checked at start-up.

        The one program is checked only when it is compiled, since it takes far too long for the weights to wait.
        """
        if tokens not in self.layout.whole_step_buckets:
            return False
        if tokens not in self._whole_fits:
            needed_bytes = workspace_bytes(self.whole(tokens)[1])
            self._whole_fits[tokens] = needed_bytes <= self.room_bytes
            if not self._whole_fits[tokens]:
                message = "As one program, a step of %d tokens needs %s, and the plan leaves %s. It runs in stages."
                logger.warning(message, tokens, format_bytes(needed_bytes), format_bytes(int(self.room_bytes)))
        return self._whole_fits[tokens]

    def whole(self, tokens: int) -> tuple[list[Call], Compiled]:
        """The call of an embedding that is offloaded, if it is, and then `WholeStep.run`."""
        if tokens not in self._wholes:
            step, layout = self.whole_step, self.layout
            calls = [self._call(stage, tokens, None) for stage in self.stages[:1] if stage.tier != "device"]
            states = {
                number: own
                for stage in step.stages
                for number, own in zip(stage.states, self.states(stage.blueprint), strict=True)
            }
            drawn = _indexes(self.drawn_length) if layout.runs_ahead else None
            arguments = (
                step.arrays,
                calls[0].program.out_info[0] if calls else None,
                states,
                _indexes(step.length(tokens)),
                drawn,
            )
            self._wholes[tokens] = (
                calls,
                self._once(WholeStep.run, (step, tokens), self.devices.groups[0], *arguments, states=states),
            )
        return self._wholes[tokens]

    @property
    def drawn_length(self) -> int:
        """Room for a token from each readout of a step, and for the padding of the last few."""
        return self.layout.token_buckets[-1] + self.layout.logit_buckets[-1]

    def compile_each(self, token_buckets: Sequence[int], logit_buckets: Sequence[int]) -> Iterator[None]:
        """Pauses after each piece of work, so that the caller can stop."""
        for tokens in token_buckets:
            has_images = tokens in self.layout.image_buckets
            if is_staged := not self.is_whole(tokens) or has_images:
                self.body(tokens)
            if has_images:
                self.insert_images(tokens)
            yield
            for rows in logit_buckets if is_staged else ():
                self.read_out(tokens, rows)
                yield

    def workspace_bytes(self, group: DeviceGroup) -> int:
        """The most that a stage of the largest step allocates on one device of the group."""
        tokens, rows = self.layout.token_buckets[-1], self.layout.logit_buckets[-1]
        programs = [call.program for call in self.body(tokens) if call.group is group]
        programs += [mix.program for call in self.body(tokens) for mix in call.mixes if mix.group is group]
        programs += [self.read_out(tokens, rows)[1]] if group is self.head_group else []
        return max(map(workspace_bytes, programs), default=0)

    def states(self, blueprint: Blueprint) -> list[Any]:
        """The arrays of each of its stacks of states."""
        layout = self.layout
        return [
            state.arrays(length * layout.entries(state.pool), layout.cache_type, layout.tensor_parallel_size)
            for state, length in blueprint.states
        ]

    def _call(self, stage: Stage, tokens: int, hidden: Any) -> Call:
        form, group = self.batch_format, self._group_for(stage, tokens)
        blueprint = stage.blueprint.excerpt(tokens) if stage.reads_checkpoint else stage.blueprint
        states, settings = self.states(blueprint), (blueprint, group.ops, form, tokens)
        batch, indexes, route = _indexes(form.length(tokens)), _indexes(len(stage.indexes)), None
        if self._reads_picked(stage, tokens):
            route = self._once(_route, settings, group, blueprint.arrays, hidden, batch)
        program = self._once(_blocks, settings, group, blueprint.arrays, hidden, states, batch, indexes, states=states)
        tiers = stage.paused_for.stages.values() if stage.paused_for else ()
        return Call(stage, group, program, route, tuple(self._mix(each, tokens, program.out_info[0]) for each in tiers))

    def _mix(self, stage: Stage, tokens: int, asked: Any) -> Mix:
        group, blueprint = self._group_for(stage, tokens), stage.blueprint
        settings, table = (blueprint, group.ops, self.layout.activation_type), _indexes(len(asked.picks_per_expert) + 1)
        program = self._once(_mix, settings, group, blueprint.arrays, asked.rows, table)
        return Mix(stage, group, program, self._reads_picked(stage, tokens))

    def _group_for(self, stage: Stage, tokens: int) -> DeviceGroup:
        return self.devices.at(stage.home if stage.tier == "device" else self.layout.runs_on(stage.first_part, tokens))

    def _reads_picked(self, stage: Stage, tokens: int) -> bool:
        if stage.tier != "disk" or self.layout.runs_on(stage.first_part, tokens) != stage.home:
            return False
        stacks = [weight for weight in stage.weights if isinstance(weight, Matrix) and weight.stacked]
        return bool(stacks) and tokens * stacks[0].chosen <= 2 * len(stacks[0].sources)

    def _once(
        self, function: Callable[..., Any], settings: tuple, group: DeviceGroup, *arguments: Any, states: Any = None
    ) -> Compiled:
        """`function(*settings, *arguments)`. Given `states`, it updates that argument in place."""
        structure: Any
        leaves, structure = jax.tree.flatten(arguments)
        key = function, settings, group, structure, tuple(map(_without_placement, leaves))
        with self._lock:
            is_new = key not in self._compiled
            if is_new:
                self._compiled[key] = Future()
            compiled = self._compiled[key]
        if is_new:
            try:
                results: Any = group.whole
                if states is not None:
                    results = group.whole, jax.tree.map(lambda array: group.abstract(array).sharding, states)
                run = jax.jit(partial(function, *settings), out_shardings=results, donate_argnums=2 if states else ())
                with jax.default_device(group.tracing_device):  # Pallas reads the card's architecture from it.
                    lowered = run.lower(*structure.unflatten(map(group.abstract, key[-1])))
                    compiled.set_result(lowered.compile(COMPILER_OPTIONS.get(group.tracing_device.platform)))
            except BaseException as error:
                del self._compiled[key]
                compiled.set_exception(error)
        return compiled.result()


def _without_placement(array: Any) -> Sharded:
    """What one program gave, the next takes whole on each of its own devices."""
    return array if isinstance(array, Sharded) else Sharded(ArraySpec(array.shape, array.dtype))


def _indexes(count: int) -> Sharded:
    return Sharded(ArraySpec((count,), np.dtype(np.int32)))


def _blocks(
    blueprint: Blueprint,
    ops: Ops,
    form: BatchFormat,
    tokens: int,
    weights: Any,
    hidden: Any,
    states: Any,
    packed: Array,
    indexes: Array,
) -> tuple[Any, list[Any]]:
    return blueprint.run(ops, weights, indexes, hidden, states, form.unpack(packed, tokens))


def _insert_images(hidden: Any, vectors: Array, is_image: Array) -> Any:
    return hidden._replace(
        residual=jnp.where(is_image[:, None], vectors.astype(hidden.residual.dtype), hidden.residual)
    )


def _route(
    blueprint: Blueprint, ops: Ops, form: BatchFormat, tokens: int, weights: Any, hidden: Any, packed: Array
) -> Array:
    return blueprint.build(ops, weights)[0].rows_per_expert(hidden, form.unpack(packed, tokens))


def _mix(blueprint: Blueprint, ops: Ops, dtype: str, weights: Any, rows: Array, table: Array) -> Array:
    return blueprint.build(ops, weights)[0](rows, table, dtype)


def _head(blueprint: Blueprint, ops: Ops, weights: Sequence[Array], selected: tuple[Any, Any]) -> Array:
    return blueprint.build(ops, weights)[0](*selected)
