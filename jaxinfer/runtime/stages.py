"""Cuts a model into stages: runs of parts that share a placement, and that one program computes."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any

import jax

from jaxinfer.models.description import ModelDescription, weights_of
from jaxinfer.models.parts import CacheNeed, Part, PartKind
from jaxinfer.models.weights import Weight
from jaxinfer.planner.layout import Layout, Placement
from jaxinfer.quant.tensor import QuantizedTensor
from jaxinfer.runtime.group import Sharded
from jaxinfer.runtime.loading import describe_arrays

_MOST_HALF_BLOCKS = 16
# How much one more dispatch in every step is worth, in half-blocks that must be compiled once.
_DISPATCH_COST = 0.6


@dataclass(frozen=True)
class Blueprint:
    """All that a stage's program depends on. Equal stages have equal blueprints, and so share it."""

    structure: Any
    """Rebuilds the stage's modules, as a tuple, from its arrays."""
    arrays: tuple[Sharded, ...]
    caches: tuple[CacheNeed, ...]

    @cached_property
    def modules(self) -> tuple[Any, ...]:
        """With descriptions in place of their arrays."""
        return self.structure.unflatten(self.arrays)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.structure, self.arrays, self.caches))


@dataclass(frozen=True, eq=False)
class Stage:
    kind: PartKind
    """Of its first part. The embedding, the head and each offloaded part are stages of their own."""
    placement: Placement
    weights: tuple[Weight, ...]
    blueprint: Blueprint


def cut_into_stages(description: ModelDescription, layout: Layout) -> list[Stage]:
    devices = layout.tensor_parallel_size
    abstract, parts = description.build(layout.max_model_len).parts, description.parts(devices)
    shaped = [jax.tree.map(lambda weight: describe_arrays(description, weight, devices), part) for part in abstract]
    blueprints: dict[Blueprint, Blueprint] = {}

    def stage(indexes: Sequence[int]) -> Stage:
        blueprint = _blueprint([shaped[index] for index in indexes], [parts[index] for index in indexes])
        weights = tuple(weight for index in indexes for weight in weights_of(abstract[index]))
        first = indexes[0]
        return Stage(parts[first].kind, layout.placements[first], weights, blueprints.setdefault(blueprint, blueprint))

    def run_of(index: int) -> Hashable:
        stands_alone = parts[index].kind in ("embedding", "head") or layout.placements[index].tier != "device"
        return index if stands_alone else layout.placements[index]

    runs = [list(run) for _, run in groupby(range(len(parts)), run_of)]
    numbers: dict[Blueprint, int] = {}
    sorts = [
        numbers.setdefault(_blueprint([module], [part]), len(numbers))
        for module, part in zip(shaped, parts, strict=True)
    ]

    def cost(cut: list[list[int]]) -> float:
        programs = {tuple(sorts[index] for index in indexes) for indexes in cut}
        return sum(map(len, programs)) + _DISPATCH_COST * len(cut)

    cuts = [
        [run[start : start + length] for run in runs for start in range(0, len(run), length)]
        for length in range(1, _MOST_HALF_BLOCKS + 1)
    ]
    return [stage(indexes) for indexes in min(cuts, key=cost)]


def _blueprint(modules: Sequence[Any], parts: Sequence[Part]) -> Blueprint:
    arrays, structure = jax.tree.flatten(tuple(modules))
    return Blueprint(structure, tuple(arrays), tuple(part.cache for part in parts if part.cache))


def excerpt_blueprint(embedding: Stage, tokens: int) -> Blueprint:
    """An embedding that holds only one step's rows."""

    def shorten(table: QuantizedTensor) -> QuantizedTensor:
        specs = table.encoding.array_specs(tokens, table.inputs)
        arrays = {name: replace(array, piece=specs[name]) for name, array in table.arrays.items()}
        return replace(table, arrays=arrays, outputs=tokens)

    modules = embedding.blueprint.modules
    return _blueprint(jax.tree.map(shorten, modules, is_leaf=lambda node: isinstance(node, QuantizedTensor)), [])
