"""Cuts a model's layers into pipeline stages, in proportion to what each group of devices can hold."""

from collections.abc import Collection, Sequence
from itertools import pairwise

from jaxinfer.models.parts import PartKind
from jaxinfer.planner.memory import device_workspace_bytes, draft_bytes
from jaxinfer.planner.pages import pool_bytes
from jaxinfer.planner.problem import Problem, Setup

_BISECTIONS = 30


def assign_groups(problem: Problem, setup: Setup, weightless: Collection[PartKind] = ()) -> tuple[int, ...]:
    """Each part's group. The weights of the `weightless` kinds are taken to be elsewhere."""
    parts = problem.parts(setup.tensor_parallel_size)
    if len(setup.groups) == 1:
        return (0,) * len(parts)

    costs = [
        cache_bytes + (0 if part.kind in weightless else part.weight_bytes)
        for part, cache_bytes in zip(parts, pool_bytes(setup, problem.cache_type, parts), strict=True)
    ]
    layer_starts = [index for index, part in enumerate(parts) if part.kind == "attention"]
    layers = list(pairwise([0, *layer_starts[1:], len(parts)]))
    workspace_bytes = device_workspace_bytes(problem, setup)
    rooms = [
        min(device.budget_bytes - device.overhead_bytes(len(group)) for device in group) - workspace_bytes
        for group in setup.groups
    ]
    rooms[0] -= sum(draft_bytes(problem, setup))
    groups = _balance([sum(costs[start:stop]) for start, stop in layers], [max(room, 1) for room in rooms])
    return tuple(group for group, (start, stop) in zip(groups, layers, strict=True) for _ in range(start, stop))


def _balance(costs: Sequence[int], rooms: Sequence[int]) -> list[int]:
    """The runs of layers that leave the fullest group as empty as can be."""
    too_tight, enough = 0.0, sum(costs) / rooms[-1]
    if _fill(costs, rooms, 1.0)[1]:  # Tried exactly, so that rounding never spoils a fit.
        enough = 1.0
    for _ in range(_BISECTIONS):
        share = (too_tight + enough) / 2
        if _fill(costs, rooms, share)[1]:
            enough = share
        else:
            too_tight = share
    return _fill(costs, rooms, enough)[0]


def _fill(costs: Sequence[int], rooms: Sequence[int], share: float) -> tuple[list[int], bool]:
    """Fills each group to a share of its room, with a layer at least. Says whether the last could take the rest."""
    groups, group, load = [], 0, 0
    for layer, cost in enumerate(costs):
        later_groups = len(rooms) - 1 - group
        if layer and later_groups and (load + cost > share * rooms[group] or len(costs) - layer == later_groups):
            group, load = group + 1, 0
        load += cost
        groups.append(group)
    return groups, load <= share * rooms[-1]
