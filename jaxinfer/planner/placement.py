"""Decides which parts stay on their device, which go to the host, and which to the disk."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from jaxinfer.models.parts import PartKind
from jaxinfer.planner.layout import Placement, Tier
from jaxinfer.planner.memory import Usage, measure
from jaxinfer.planner.problem import Problem, Setup
from jaxinfer.units import GIB

OFFLOAD_ORDER: tuple[PartKind, ...] = ("embedding", "experts", "mlp", "head", "attention")
# The head goes last, as the largest part sets the size of the buffers that the disk is read into.
_DISK_ORDER: tuple[PartKind, ...] = ("embedding", "experts", "mlp", "attention", "head")


@dataclass(frozen=True)
class Attempt:
    setup: Setup
    usage: Usage


@dataclass(frozen=True, eq=False)
class _Movable:
    """A part, or a head together with the embedding that is tied to it."""

    indexes: tuple[int, ...]
    kind: PartKind
    group: int
    weight_bytes: int


def place(
    problem: Problem, setup: Setup, groups: Sequence[int], to_host: Collection[PartKind], *, to_disk: bool
) -> Attempt:
    """Moves as few weights of the allowed kinds as will make the setup fit; all of them if nothing does."""
    movables = _movables(problem, setup, groups)
    demanded = _demanded(problem, setup, movables)
    tiers: dict[_Movable, Tier] = {movable: "host" if movable in demanded else "device" for movable in movables}
    shards = setup.tensor_parallel_size

    # A move may call for staging buffers, and so for more moves.
    while True:
        attempt = _attempt(problem, setup, tiers)
        moves: dict[_Movable, Tier] = {}
        for group, devices in enumerate(attempt.usage.groups):
            resident = (m for m in movables if m.group == group and m.kind in to_host and tiers[m] == "device")
            moves |= dict.fromkeys(_enough_of(resident, -min(device.spare_bytes for device in devices)), "host")
        if not moves and to_disk:
            in_ram = _disk_candidates(problem, tiers)
            moves = dict.fromkeys(_enough_of(in_ram, -attempt.usage.host.spare_bytes / shards), "disk")
        if not moves:
            return _refilled(problem, attempt, tiers, demanded) if attempt.usage.fits else attempt
        tiers |= moves


def _movables(problem: Problem, setup: Setup, groups: Sequence[int]) -> list[_Movable]:
    """In the order in which they leave their device."""
    parts = problem.parts(setup.tensor_parallel_size)
    movables = [_Movable((index,), part.kind, groups[index], part.weight_bytes) for index, part in enumerate(parts)]
    if problem.model.tied and groups[0] == groups[-1]:
        movables = [*movables[1:-1], replace(movables[-1], indexes=(0, len(parts) - 1))]
    return sorted(movables, key=lambda movable: (OFFLOAD_ORDER.index(movable.kind), -movable.indexes[-1]))


def _demanded(problem: Problem, setup: Setup, movables: list[_Movable]) -> set[_Movable]:
    """What `--cpu-offload-gb` sends to the host, needed or not."""
    least_bytes = (problem.options.cpu_offload_gb or 0) * GIB
    return {
        movable
        for group in range(len(setup.groups))
        for movable in _enough_of((each for each in movables if each.group == group), least_bytes)
    }


def _disk_candidates(problem: Problem, tiers: dict[_Movable, Tier]) -> list[_Movable]:
    ram_tiers = ("host", "device") if problem.target.platform == "cpu" else ("host",)
    # Past this size, the head would add more to the two buffers than it frees.
    largest_head = 2 * max(movable.weight_bytes for movable in tiers if movable.kind not in ("embedding", "head"))
    candidates = [
        movable
        for movable, tier in tiers.items()
        if tier in ram_tiers and (movable.kind != "head" or movable.weight_bytes < largest_head)
    ]
    return sorted(candidates, key=lambda movable: (ram_tiers.index(tiers[movable]), _DISK_ORDER.index(movable.kind)))


def _enough_of(movables: Iterable[_Movable], wanted_bytes: float) -> list[_Movable]:
    taken = []
    for movable in movables:
        if wanted_bytes <= 0:
            break
        taken.append(movable)
        wanted_bytes -= movable.weight_bytes
    return taken


def _refilled(problem: Problem, attempt: Attempt, tiers: dict[_Movable, Tier], demanded: set[_Movable]) -> Attempt:
    """Moving a large part last may leave room for smaller ones that went before it."""
    spare = [min(device.spare_bytes for device in group) for group in attempt.usage.groups]
    returns: dict[_Movable, Tier] = {}
    for movable in reversed(tiers):
        may_return = movable.kind not in ("embedding", "head") and tiers[movable] == "host" and movable not in demanded
        if may_return and movable.weight_bytes <= spare[movable.group]:
            spare[movable.group] -= movable.weight_bytes
            returns[movable] = "device"
    return _attempt(problem, attempt.setup, tiers | returns) if returns else attempt


def _attempt(problem: Problem, setup: Setup, tiers: dict[_Movable, Tier]) -> Attempt:
    placed = {index: Placement(movable.group, tier) for movable, tier in tiers.items() for index in movable.indexes}
    setup = replace(setup, placements=tuple(placed[index] for index in range(len(placed))))
    return Attempt(setup, measure(problem, setup))
