"""Cuts a model into stages: runs of parts that share a placement, and that one program computes."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, count, groupby
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxinfer.models.batch import Batch
from jaxinfer.models.block import Block, PartKind
from jaxinfer.models.decoder import run_block
from jaxinfer.models.detached_experts import Paused, Resumed, SomeExperts, experts_of, without_experts
from jaxinfer.models.layers import bind
from jaxinfer.models.sharding import Sharded
from jaxinfer.models.state import State
from jaxinfer.models.weights import Weight
from jaxinfer.ops.sharded import Ops
from jaxinfer.planner.layout import ExpertSlots, Layout, Tier
from jaxinfer.planner.memory import Place
from jaxinfer.quant.encoding import ArraySpec
from jaxinfer.quant.tensor import QuantizedTensor, StackIndex
from jaxinfer.runtime.stacks import WeightStack, stack_states, stack_weights, take_from_stack

_MOST_BLOCKS = 16
_ONLY_ENDS = -1
"""In place of the index of a block that has no state."""
# How much one more dispatch in every step is worth, in blocks that must be compiled once.
_DISPATCH_COST = 0.6
# Where decodes are one program, only large steps go through the stages, and a card's work hides their dispatch.
_HIDDEN_DISPATCH_COST = 0.15


@dataclass(frozen=True)
class Blueprint:
    """All that a stage's program depends on. Equal stages have equal blueprints, and so share it."""

    modules: Any
    """Rebuilds the stage's modules, as a tuple, from its weights."""
    weights: Any
    """Rebuilds those weights, or their stacks, from its arrays."""
    arrays: tuple[Sharded, ...]
    is_stacked: bool
    states: tuple[tuple[State, int], ...]
    """Each stack of states, with its length."""
    state_numbers: tuple[tuple[int, ...], ...]
    """For each module, which of `states` it uses."""

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.modules, self.weights, self.arrays, self.states, self.state_numbers))

    def build(self, ops: Ops, arrays: Sequence[Array], indexes: Any = None) -> tuple[Any, ...]:
        weights = self.weights.unflatten(arrays)
        if self.is_stacked:
            counts = [module.num_leaves for module in self.modules.children()]
            per_module = jax.lax.split(indexes[: len(weights)], counts)
            places = (StackIndex(own, at) for own in per_module for at in range(len(own)))
            weights = list(map(take_from_stack, weights, places))
        modules = self.modules.unflatten(weights)
        for module in modules:
            bind(module, ops)
        return modules

    def run(
        self, ops: Ops, arrays: Sequence[Array], indexes: Any, hidden: Any, states: Any, batch: Batch
    ) -> tuple[Any, list]:
        """`indexes` are those of `Stage`."""
        states, blocks = list(states), self.build(ops, arrays, indexes)
        for at, (block, numbers) in enumerate(zip(blocks, self.state_numbers, strict=True), len(indexes) - len(blocks)):
            if at == len(indexes) - 1 and block.works_by_row and len(batch.token_ids) > len(batch.context_lengths):
                hidden = _run_maybe_on_ends(block, hidden, batch, indexes[at] == _ONLY_ENDS)
            else:
                hidden = run_block(block, hidden, states, numbers, batch.shifted(indexes[at]) if numbers else batch)
        return hidden, states

    def excerpt(self, tokens: int) -> "Blueprint":
        """An embedding whose tables hold only one step's rows."""

        def shorten(table: QuantizedTensor) -> QuantizedTensor:
            specs = table.encoding.array_specs(tokens, table.inputs)
            arrays = {name: replace(array, piece=specs[name]) for name, array in table.arrays.items()}
            return replace(table, arrays=arrays, outputs=tokens)

        arrays, weights = jax.tree.flatten(list(map(shorten, self.weights.unflatten(self.arrays))))
        return replace(self, weights=weights, arrays=tuple(arrays))


def _run_maybe_on_ends(block: Block, hidden: Any, batch: Batch, only_ends: Array) -> Any:
    """With `only_ends`, it computes just each sequence's last row. That is data, so equal stages share a program."""
    rows, starts = jnp.arange(len(batch.token_ids)), batch.query_starts
    ends = jnp.pad(starts[1:] - 1, (0, len(rows) - len(starts) + 1))
    there, back = jnp.where(only_ends, ends, rows), jnp.where(only_ends, batch.sequence_of_row, rows)
    one_each = jnp.minimum(jnp.arange(len(starts)), jnp.sum(starts[1:] > starts[:-1]))
    batch = replace(batch, query_starts=jnp.where(only_ends, one_each, starts))
    if batch.format.has_adapters:
        batch = replace(batch, adapter_slots=batch.adapter_slots[there])
    hidden = run_block(block, jax.tree.map(lambda array: array[there], hidden), [], (), batch)
    return jax.tree.map(lambda array: array[back], hidden)


@dataclass(frozen=True, eq=False)
class Stage:
    """An embedding, the head and each offloaded part are stages of their own."""

    first_part: int
    kind: PartKind
    tier: Tier
    home: Place
    weights: tuple[Weight, ...]
    sources: tuple[Weight | WeightStack, ...]
    """What holds each of those weights: itself, or a stack."""
    states: tuple[int, ...]
    """The blueprint's stacks of states, each by the number of its first."""
    indexes: np.ndarray
    """Where each stacked weight is in its stack, and then where each block's states are in theirs."""
    blueprint: Blueprint
    paused_for: "CachedLayer | None" = None
    """Set if it ends by asking for these experts, and the next stage starts with their answer."""

    @property
    def reads_checkpoint(self) -> bool:
        """An embedding on disk is not loaded at all: its rows are read from the checkpoint as they are needed."""
        return (self.kind, self.tier) == ("embedding", "disk")

    @cached_property
    def indexes_for_ends(self) -> np.ndarray:
        """For the model's last block, in a step that reads only each sequence's last row."""
        if self.blueprint.state_numbers[-1]:
            return self.indexes
        return np.append(self.indexes[:-1], np.int32(_ONLY_ENDS))


@dataclass(frozen=True, eq=False)
class CachedLayer:
    """The experts of a block that is paused for them. Each pass of a looped layer has the same."""

    number: int
    slots: ExpertSlots
    chosen: int
    stages: dict[Tier, Stage]
    """A stage of `SomeExperts` for each tier that has any, the fastest first."""


class _Piece(NamedTuple):
    """A part, or one half of a part that pauses for its experts."""

    part: int
    weights: list[Weight]
    structure: Any
    half: type[Paused | Resumed] | None = None


def cut_into_stages(layout: Layout, abstract: Sequence[Any]) -> list[Stage]:
    """`abstract` is the model's parts, with placeholders for weights."""
    model, parts, cached = layout.model, layout.parts, _cached_layers(layout, abstract)
    placements = [at._replace(tier="device") if index in cached else at for index, at in enumerate(layout.placements)]
    pieces: list[_Piece] = []
    for index, module in enumerate(abstract):
        if index in cached:
            rest = without_experts(module)
            halves = Paused(rest, parts[index].experts), Resumed(rest)
            pieces += [_Piece(index, *jax.tree.flatten(half), type(half)) for half in halves]
        else:
            pieces.append(_Piece(index, *jax.tree.flatten(module)))
    own_weights = list({piece.part: piece.weights for piece in pieces}.values())
    weight_places, state_stacks = stack_weights(layout, own_weights), stack_states(layout)
    described = {
        weight: jax.tree.flatten(model.arrays(weight, layout.tensor_parallel_size))
        for own in own_weights
        for weight in own
    }
    blueprints: dict[Blueprint, Blueprint] = {}

    def stage(indexes: Sequence[int]) -> Stage:
        own = [pieces[index] for index in indexes]
        (group, tier), kind = placements[own[0].part], parts[own[0].part].kind
        weights = tuple(weight for piece in own for weight in piece.weights)
        is_stacked = tier == "device" and kind not in ("embedding", "head")
        places = [weight_places[group, weight] for weight in weights if is_stacked]
        arrays = [stack.arrays for stack, _ in places] if is_stacked else [described[weight][0] for weight in weights]

        used = [parts[piece.part].states for piece in own]
        stacks = tuple(dict.fromkeys(state_stacks[number] for numbers in used for number in numbers))
        blueprint = Blueprint(
            jax.tree_util.treedef_tuple(piece.structure for piece in own),
            jax.tree_util.treedef_tuple(described[weight][1] for weight in weights),
            tuple(array for own in arrays for array in own),
            is_stacked,
            tuple((model.states[stack[0]], len(stack)) for stack in stacks),
            tuple(tuple(stacks.index(state_stacks[number]) for number in numbers) for numbers in used),
        )
        layers = [state_stacks[numbers[0]].index(numbers[0]) if numbers else 0 for numbers in used]
        return Stage(
            own[0].part,
            kind,
            tier,
            group if tier == "device" else layout.home(own[0].part),
            weights,
            tuple(stack for stack, _ in places) if is_stacked else weights,
            tuple(stack[0] for stack in stacks),
            np.array([index for _, index in places] + layers, np.int32),
            blueprints.setdefault(blueprint, blueprint),
            cached[own[-1].part] if own[-1].half is Paused else None,
        )

    pauses = list(accumulate(piece.half is Resumed for piece in pieces))

    def run_of(index: int) -> Hashable:
        part = pieces[index].part
        stands_alone = parts[part].kind in ("embedding", "head") or placements[part].tier != "device"
        return index if stands_alone else (placements[part], pauses[index])

    runs = [list(run) for _, run in groupby(range(len(pieces)), run_of)]
    sorts = [id(stage([index]).blueprint) for index in range(len(pieces))]
    is_hidden = layout.platform == "cuda" and layout.whole_step_buckets

    def cost(cut: list[list[int]]) -> float:
        programs = {tuple(sorts[index] for index in indexes) for indexes in cut}
        return sum(map(len, programs)) + (_HIDDEN_DISPATCH_COST if is_hidden else _DISPATCH_COST) * len(cut)

    cuts = [
        [run[start : start + length] for run in runs for start in range(0, len(run), length)]
        for length in range(1, _MOST_BLOCKS + 1)
    ]
    return [stage(indexes) for indexes in min(cuts, key=cost)]


def _cached_layers(layout: Layout, abstract: Sequence[Any]) -> dict[int, CachedLayer]:
    """By the number of their part."""
    layers: dict[int, CachedLayer] = {}
    numbers = count()
    for index, slots in reversed(layout.cached_parts.items()):
        experts = experts_of(abstract[index])
        assert experts is not None
        if later := layout.parts[index].repeated_by:
            layers[index] = layers[later]
            continue
        counts: dict[Tier, int] = {
            "device": slots.device,
            "host": slots.ram_slots,
            "disk": slots.disk and slots.experts,
        }
        chosen = experts.router.chosen
        stages = {
            tier: _some_experts(layout, index, tier, SomeExperts(experts.mlps, held, chosen))
            for tier, held in counts.items()
            if held
        }
        layers[index] = CachedLayer(next(numbers), slots, chosen, stages)
    return layers


def _some_experts(layout: Layout, index: int, tier: Tier, module: SomeExperts) -> Stage:
    weights, modules = jax.tree.flatten((module,))
    arrays, structure = jax.tree.flatten(
        tuple(layout.model.arrays(each, layout.tensor_parallel_size) for each in weights)
    )
    blueprint = Blueprint(modules, structure, tuple(with_slots(array, module.slots) for array in arrays), False, (), ())
    home = layout.placements[index].group if tier == "device" else layout.home(index)
    return Stage(index, "experts", tier, home, tuple(weights), tuple(weights), (), np.zeros(0, np.int32), blueprint)


def with_slots(array: Sharded, slots: int) -> Sharded:
    """An array of a stack of experts, for so many."""
    return replace(array, piece=ArraySpec((slots, *array.piece.shape[1:]), array.piece.dtype))
