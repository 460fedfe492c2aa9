"""Stacks the equal arrays of different layers, because a program's cost on the host grows with its arguments.

A kernel takes a whole stack of weights and an index, and a block takes a whole stack of states and a batch whose pages
and slots are shifted. So nothing is sliced out of a stack, which would copy it.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

from jaxinfer.formats.checkpoint import Role
from jaxinfer.models.sharding import Sharded
from jaxinfer.models.weights import Weight
from jaxinfer.planner.layout import Layout
from jaxinfer.quant.encoding import ArraySpec, ceil_div
from jaxinfer.quant.tensor import QuantizedTensor, StackIndex
from jaxinfer.units import GIB

# Below this, Pallas addresses an array of any type with 32-bit offsets.
_MOST_ELEMENTS = 2**31 - 1
_MOST_BYTES = 4 * GIB - 1


@dataclass(frozen=True, eq=False)
class WeightStack:
    weights: tuple[Weight, ...]
    arrays: tuple[Sharded, ...]
    """As a weight's own, with one more axis in front."""

    @property
    def role(self) -> Role:
        """Adapters' factors, which may be replaced, share a stack with no other weight."""
        return self.weights[0].role


def stack_weights(
    layout: Layout, weights: Sequence[Sequence[Weight]]
) -> dict[tuple[int, Weight], tuple[WeightStack, int]]:
    """The stack and the index of each weight, by its group. Only blocks that stay on their devices are stacked."""
    alike: defaultdict[Hashable, dict[Weight, None]] = defaultdict(dict)
    for index, (own, part, (group, tier)) in enumerate(zip(weights, layout.parts, layout.placements, strict=True)):
        stays = tier == "device" or index in layout.cached_parts
        for weight in own if stays and part.kind not in ("embedding", "head") else ():
            arrays, structure = jax.tree.flatten(layout.model.arrays(weight, layout.tensor_parallel_size))
            alike[group, structure, tuple(arrays), weight.role == "adapter"][weight] = None

    places: dict[tuple[int, Weight], tuple[WeightStack, int]] = {}
    for (group, _, arrays, _), members in alike.items():  # type: ignore[misc]
        length = _stack_length(len(members), arrays)
        for start in range(0, len(members), length):
            some = tuple(members)[start : start + length]
            stack = WeightStack(some, tuple(_stacked(array, len(some)) for array in arrays))
            places |= {(group, weight): (stack, index) for index, weight in enumerate(some)}
    return places


def take_from_stack(stack: Any, index: StackIndex) -> Any:
    if isinstance(stack, QuantizedTensor):
        return replace(stack, layer=index)
    # A vector is small enough to slice.
    return jax.lax.dynamic_index_in_dim(stack, index.value, keepdims=False, allow_negative_indices=False)


def stack_states(layout: Layout) -> dict[int, tuple[int, ...]]:
    """For each state's number, those of its stack, in order. All of one block's states have the same index."""
    users = Counter(number for part in layout.parts for number in part.states)
    stacks: defaultdict[Hashable, list[int]] = defaultdict(list)
    for part, placement in zip(layout.parts, layout.placements, strict=True):
        is_shared = any(users[number] > 1 for number in part.states)
        declared = tuple(layout.model.states[number] for number in part.states)
        for position, number in enumerate(part.states):
            if is_shared:
                stacks[number] = [number]
            else:
                stacks[placement.group, declared, position].append(number)
    return {number: tuple(stack) for stack in stacks.values() for number in stack}


def _stack_length(count: int, arrays: Sequence[Sharded]) -> int:
    """Stacks of one length let their stages share programs, so a divisor is worth a few more stacks."""
    limits = (min(_MOST_BYTES, _MOST_ELEMENTS * each.piece.dtype.itemsize) // each.piece.nbytes for each in arrays)
    fewest = ceil_div(count, max(1, min(limits)))
    return ceil_div(count, next((stacks for stacks in range(fewest, fewest + 3) if count % stacks == 0), fewest))


def _stacked(array: Sharded, length: int) -> Sharded:
    dimension = None if array.dimension is None else array.dimension % len(array.piece.shape) + 1
    return Sharded(ArraySpec((length, *array.piece.shape), array.piece.dtype), dimension)
