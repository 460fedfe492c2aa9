"""Sizes the expert cache, which shares among all layers the room that whole layers of experts would take."""

from bisect import bisect_left
from collections.abc import Callable, Collection
from dataclasses import replace

from jaxinfer.errors import UsageError
from jaxinfer.planner.layout import Layout, Tier
from jaxinfer.units import KIB, MIB


def with_planned_cache(whole: Layout) -> Layout:
    """`whole` fits, and places whole layers. It is kept if the room is too little for one token's experts."""
    problem, parts = whole.problem, whole.parts
    left = [at for part, at in zip(parts, whole.placements, strict=True) if part.experts and at.tier != "device"]
    if not left or problem.options.expert_cache == 0 or not whole.usage.fits:
        return whole
    tier: Tier = "disk" if any(at.tier == "disk" for at in left) else "host"
    experts, chosen = _counts(whole)
    layout = whole
    if not whole.device_experts:
        groups = {at.group for at in left}
        layout = replace(_spread(whole, groups, tier), device_experts=(0,) * len(whole.groups), ram_experts=1)
        for group in () if problem.has_one_budget else groups:
            layout = _with_device_slots(layout, group, _most_device_slots(whole, group))
    elif problem.has_one_budget:
        return whole
    if tier == "disk":
        layout = _spread(layout, {at.group for at in left}, tier)
        slots = _most(experts - max(layout.device_experts) - 1, lambda n: replace(layout, ram_experts=n).usage.fits)
        layout = replace(layout, ram_experts=max(slots, 1))
    is_useful = all(layout.device_experts[at.group] for at in left) or (tier == "disk" and layout.ram_experts >= chosen)
    return layout if is_useful and layout.usage.fits else whole


def with_asked_cache(unplaced: Layout, groups: Collection[int]) -> Layout:
    """The slots that `--expert-cache` pays for, given each part's group, within what any layer can use."""
    experts, chosen = _counts(unplaced)
    slots = tuple(
        min(max((unplaced.problem.options.expert_cache or 0) // max(size, 1), chosen), experts - 1)
        for size in _slot_bytes(unplaced, groups)
    )
    if unplaced.problem.has_one_budget:
        return replace(unplaced, device_experts=(0,) * len(slots), ram_experts=min(slots))
    return replace(unplaced, device_experts=slots, ram_experts=1)


def refuse_unusable_size(layout: Layout, fits: Callable[[int], bool]) -> None:
    """`fits` plans with another size."""
    size = layout.problem.options.expert_cache or 0
    experts, chosen = _counts(layout)
    slot_bytes = max(_slot_bytes(layout, [at.group for at in layout.placements]))
    if chosen * slot_bytes <= size < experts * slot_bytes:
        return
    fault = "cannot hold the experts that one token uses" if size < chosen * slot_bytes else "would hold every expert"
    most = _most(experts - 1, lambda slots: fits(max(slots, chosen) * slot_bytes))
    sizes = f"a size from {as_size(chosen * slot_bytes)} to {as_size(most * slot_bytes)}, or " * (most >= chosen)
    raise UsageError(f"--expert-cache {as_size(size)} {fault}. Leave it out, or give {sizes}0 for whole layers.")


def cache_bytes(layout: Layout) -> int:
    """As `--expert-cache` would give it."""
    if layout.problem.has_one_budget and not layout.problem.devices_are_host:
        return layout.usage.host.expert_cache_bytes // layout.tensor_parallel_size
    return max(device.expert_cache_bytes for device in layout.usage.devices)


def as_size(count: int) -> str:
    """Rounded up, which buys no further slot."""
    return f"{-(-count // MIB)}MiB" if count >= 256 * MIB or count % MIB == 0 else f"{-(-count // KIB)}KiB"


def _counts(layout: Layout) -> tuple[int, int]:
    """How many experts a layer has, and how many a token uses."""
    mixtures = [part for part in layout.parts if part.experts]
    return min(part.experts for part in mixtures), max(each.chosen for part in mixtures for each in part.products)


def _slot_bytes(layout: Layout, groups: Collection[int]) -> list[int]:
    """For each group, what a device needs for one more expert of each of its layers."""
    sizes = [0] * len(layout.groups)
    for part, group in zip(layout.parts, groups, strict=True):
        sizes[group] += 0 if part.repeated_by else part.expert_bytes
    return sizes


def _spread(layout: Layout, groups: Collection[int], tier: Tier) -> Layout:
    placed = zip(layout.parts, layout.placements, strict=True)
    moved = (at._replace(tier=tier) if part.experts and at.group in groups else at for part, at in placed)
    return replace(layout, placements=tuple(moved))


def _most_device_slots(whole: Layout, group: int) -> int:
    """What `--cpu-offload-gb` has sent to the host stays there."""
    placed = zip(whole.parts, whole.placements, strict=True)
    stayed = [at.tier == "device" for part, at in placed if part.experts and at.group == group]
    experts = _counts(whole)[0]
    return experts * sum(stayed) // len(stayed) if whole.problem.options.cpu_offload_gb else experts - 1


def _with_device_slots(layout: Layout, group: int, most: int) -> Layout:
    def with_slots(slots: int) -> Layout:
        counts = layout.device_experts
        return replace(layout, device_experts=(*counts[:group], slots, *counts[group + 1 :]))

    slots = _most(most, lambda n: all(device.spare_bytes >= 0 for device in with_slots(n).usage.groups[group]))
    return with_slots(slots if slots >= _counts(layout)[1] else 0)


def _most(limit: int, fits: Callable[[int], bool]) -> int:
    """The largest count up to `limit` that fits, or else 0."""
    return bisect_left(range(1, limit + 1), True, key=lambda count: not fits(count))
