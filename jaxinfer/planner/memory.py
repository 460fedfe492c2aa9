"""The memory model: everything that a layout allocates, and what that adds up to in each place."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from jaxinfer.models.state import entry_bytes
from jaxinfer.models.tables import SLICE_BYTES
from jaxinfer.planner import estimates
from jaxinfer.planner.adapters import kept_adapter_bytes
from jaxinfer.planner.devices import Device
from jaxinfer.planner.vision import held_image_tokens, tower_workspace_bytes
from jaxinfer.units import FLOAT32_BYTES, MIB

if TYPE_CHECKING:
    from jaxinfer.planner.layout import Layout

Purpose = Literal[
    "weights",
    "experts",
    "tables",
    "tower",
    "cache",
    "state",
    "swap",
    "workspace",
    "logits",
    "staging",
    "requests",
    "templates",
    "overhead",
]
Place = int | Literal["host", "disk", "checkpoint"]
"""A number is a group of devices. Weights in the `checkpoint` are read where they lie, and take no room."""

# One is in use while the next is filled.
_STAGING_BUFFERS = 2
# A step's rows of a table: as they are read, read ahead for this step and for the next, and in two steps' batches.
_ROW_BUFFERS = 5
# What repacking one slice of them takes.
_ROW_SLICE_COPIES = 8
# The experts that may be on their way into the cache at once, and so in one step. A link carries this in 2 or 3 ms.
_SWAPPED_BYTES, _MOST_SWAPS = 32 * MIB, 16


class Allocation(NamedTuple):
    purpose: Purpose
    place: Place
    nbytes: int
    """In a group, on each of its devices."""
    subject: int | None = None
    """The number of the part or the state that it is for. It is None in a model's list for what is its draft's."""
    entries: int = 0
    """How many pages or slots of that state."""


@dataclass(frozen=True)
class DeviceUsage:
    device: Device
    weights_bytes: int
    expert_cache_bytes: int
    tower_bytes: int
    """These two count in `weights_bytes` too."""
    kv_cache_bytes: int
    state_bytes: int
    workspace_bytes: int
    staging_bytes: int
    overhead_bytes: int
    total_bytes: int

    @property
    def spare_bytes(self) -> int:
        return self.device.budget_bytes - self.total_bytes


@dataclass(frozen=True)
class HostUsage:
    budget_bytes: int
    weights_bytes: int
    """Offloaded ones, and a vision tower's."""
    expert_cache_bytes: int
    """Those of them that are a cache of experts on disk."""
    tower_bytes: int
    devices_bytes: int
    """All that is held by devices that share the host's memory."""
    swap_bytes: int
    workspace_bytes: int
    staging_bytes: int
    request_bytes: int
    """The pool for a server's connections, open requests and stored responses."""
    template_bytes: int
    """The child processes that render chat templates."""
    overhead_bytes: int
    total_bytes: int

    @property
    def spare_bytes(self) -> int:
        return self.budget_bytes - self.total_bytes

    @property
    def offloaded_bytes(self) -> int:
        return self.weights_bytes - self.tower_bytes


@dataclass(frozen=True)
class Usage:
    groups: tuple[tuple[DeviceUsage, ...], ...]
    host: HostUsage
    disk_bytes: int
    checkpoint_bytes: int
    table_bytes: int
    """They stay in the checkpoint whatever the room, so they do not count as offloaded."""
    disk_budget_bytes: float

    @property
    def devices(self) -> list[DeviceUsage]:
        return [device for group in self.groups for device in group]

    @property
    def fits(self) -> bool:
        within_memory = self.host.spare_bytes >= 0 and all(device.spare_bytes >= 0 for device in self.devices)
        return within_memory and self.disk_bytes <= self.disk_budget_bytes

    @property
    def offloaded_bytes(self) -> int:
        return self.host.offloaded_bytes + self.disk_bytes + self.checkpoint_bytes


def list_allocations(layout: "Layout") -> list[Allocation]:
    """A draft model's layout lists no workspace, since it works in the model's."""
    own = [*_weights(layout), *_tables(layout), *_states(layout), *_staging(layout), *_swaps(layout)]
    if layout.is_draft:
        return own
    drafts = [each._replace(subject=None) for each in layout.draft.allocations] if layout.draft else []
    process = Allocation("overhead", "host", estimates.process_bytes(layout))
    return [*own, *drafts, *_tower(layout), *_workspace(layout), *_requests(layout), process]


def add_up(layout: "Layout") -> Usage:
    problem = layout.problem
    sums: defaultdict[Place, Counter[Purpose]] = defaultdict(Counter)
    for allocation in layout.allocations:
        sums[allocation.place][allocation.purpose] += allocation.nbytes

    def weights_in(held: Counter[Purpose]) -> tuple[int, int, int]:
        return held["weights"] + held["experts"] + held["tower"], held["experts"], held["tower"]

    def on_device(device: Device, held: Counter[Purpose]) -> DeviceUsage:
        overhead_bytes = device.overhead_bytes(layout.tensor_parallel_size)
        sizes = held["cache"], held["state"], held["workspace"] + held["logits"], held["staging"]
        return DeviceUsage(device, *weights_in(held), *sizes, overhead_bytes, held.total() + overhead_bytes)

    groups = tuple(tuple(on_device(device, sums[at]) for device in group) for at, group in enumerate(layout.groups))
    in_ram = sum(each.total_bytes for group in groups for each in group if each.device.shares_host_memory)
    in_ram, held = in_ram // problem.options.nnodes, sums["host"]
    sizes = *weights_in(held), in_ram, held["swap"], held["workspace"] + held["logits"], held["staging"]
    process_sizes = held["requests"], held["templates"], held["overhead"]
    # Nothing is known of the disk of a machine that is not here.
    disk_budget_bytes = math.inf if problem.options.other_machine_flags else problem.hardware.host.disk_free_bytes
    host = HostUsage(problem.host_budget_bytes, *sizes, *process_sizes, held.total() + in_ram)
    in_checkpoint = sums["checkpoint"]["weights"], sums["checkpoint"]["tables"]
    return Usage(groups, host, sums["disk"].total(), *in_checkpoint, disk_budget_bytes)


def _weights(layout: "Layout") -> Iterator[Allocation]:
    """A weight that several parts share, as a tied head or a looped layer does, is held once in each place."""
    shards = layout.tensor_parallel_size
    places: list[Place] = [
        group if tier == "device" else "checkpoint" if (tier, part.kind) == ("disk", "embedding") else tier
        for part, (group, tier) in zip(layout.parts, layout.placements, strict=True)
    ]
    for index, (part, place, (_, tier)) in enumerate(zip(layout.parts, places, layout.placements, strict=True)):
        if index in layout.cached_parts:
            yield from () if part.repeated_by else _cached_experts(layout, index)
            continue
        held_bytes = part.weight_bytes
        for later, size in part.shared:
            held_bytes -= size * (places[later] in (place, tier))
        if place == "disk":
            held_bytes = part.packed_bytes if layout.packed_with(index) == index else 0
        elif layout.is_mtp and index in (0, len(places) - 1):  # These are the model's own.
            held_bytes = 0
        yield Allocation("weights", place, held_bytes * (1 if isinstance(place, int) else shards), index)


def _cached_experts(layout: "Layout", index: int) -> Iterator[Allocation]:
    part, slots, shards = layout.parts[index], layout.cached_parts[index], layout.tensor_parallel_size
    group, ram = layout.placements[index].group, layout.home(index)
    yield Allocation("weights", group, part.weight_bytes - part.experts * part.expert_bytes, index)
    yield Allocation("experts", group, slots.device * part.expert_bytes, index)
    ram_bytes = slots.ram_slots * part.expert_bytes * (shards if ram == "host" else 1)
    yield Allocation("experts" if slots.disk else "weights", ram, ram_bytes, index)
    if slots.disk:
        yield Allocation("weights", "disk", shards * part.packed_bytes, index)


def most_swaps(layout: "Layout") -> int:
    largest_bytes = max(layout.parts[index].expert_bytes for index in layout.cached_parts)
    return max(1, min(_SWAPPED_BYTES // largest_bytes, _MOST_SWAPS, len(layout.cached_parts)))


def _swaps(layout: "Layout") -> Iterator[Allocation]:
    """Experts wait on their device for the end of a step. One at a time leaves it, or is read from the disk."""
    if cached := layout.cached_parts:
        largest_bytes = max(layout.parts[index].expert_bytes for index in cached)
        yield Allocation("staging", "host", layout.tensor_parallel_size * largest_bytes)
        for group in {layout.placements[index].group for index, slots in cached.items() if slots.device}:
            # As many again may have arrived, and be waiting for their device to put them into their slots.
            yield Allocation("staging", group, (2 * most_swaps(layout) + 1) * largest_bytes)


def _tables(layout: "Layout") -> Iterator[Allocation]:
    if tables := layout.model.tables:
        step_bytes = 4 * layout.token_buckets[-1] * sum(form.token_words for form in tables)
        yield Allocation("tables", "checkpoint", layout.model.table_bytes)
        yield Allocation(
            "staging", "host", _ROW_BUFFERS * step_bytes + _ROW_SLICE_COPIES * min(step_bytes, SLICE_BYTES)
        )


def _tower(layout: "Layout") -> Iterator[Allocation]:
    if (tower := layout.tower) is None or (place := layout.tower_place) is None:
        return
    shards, vector_bytes = layout.tensor_parallel_size, FLOAT32_BYTES * layout.model.config.hidden_size
    copies, step_bytes = shards if place == "host" else 1, vector_bytes * layout.token_buckets[-1]
    yield Allocation("tower", place, copies * tower.weight_bytes(shards))
    yield Allocation("workspace", place, copies * tower_workspace_bytes(layout, tower))
    # On a device, a step's vectors take the workspace that its first block will need.
    step_copies = 1 + shards * (layout.home(0) == "host")
    yield Allocation("staging", "host", vector_bytes * held_image_tokens(layout) + step_copies * step_bytes)


def _states(layout: "Layout") -> Iterator[Allocation]:
    """State stays with its group of devices, wherever the weights of its block are."""
    model, shards, cache_type = layout.model, layout.tensor_parallel_size, layout.cache_type
    counts = {pool: (layout.entries(pool), layout.swap_entries(pool)) for pool in model.pools}
    groups = {
        number: at.group for part, at in zip(layout.parts, layout.placements, strict=True) for number in part.states
    }
    for number, state in enumerate(model.states):
        pool = state.pool
        size, (entries, swapped) = entry_bytes(state, cache_type, shards), counts[pool]
        yield Allocation("state" if pool.per_sequence else "cache", groups[number], entries * size, number, entries)
        if swapped:
            yield Allocation("swap", "host", shards * swapped * size, number, swapped)


def _staging(layout: "Layout") -> Iterator[Allocation]:
    """The buffers that offloaded weights pass through. An embedding is read a few rows at a time, and needs none."""
    if kept_bytes := kept_adapter_bytes(layout):
        yield Allocation("staging", "host", kept_bytes)
    largest: dict[Place, tuple[int, int]] = {}
    for index, (part, (group, tier)) in enumerate(zip(layout.parts, layout.placements, strict=True)):
        if tier == "disk" and part.kind != "embedding":
            largest["host"] = max(largest.get("host", (0, 0)), (layout.tensor_parallel_size * part.packed_bytes, index))
        if tier != "device" and layout.is_streamed(index):
            slots = layout.cached_parts.get(index)
            size = part.weight_bytes if slots is None or slots.disk else slots.ram_slots * part.expert_bytes
            largest[group] = max(largest.get(group, (0, 0)), (size, index))
    for place, (size, index) in largest.items():
        yield from [Allocation("staging", place, size, index)] * _STAGING_BUFFERS


def _requests(layout: "Layout") -> Iterator[Allocation]:
    """A job's own prompts are no requests, and are rendered one at a time."""
    if layout.problem.job is None:
        yield Allocation("requests", "host", layout.request_bytes)
    yield Allocation("templates", "host", layout.template_workers * estimates.TEMPLATE_WORKER_BYTES)


def _workspace(layout: "Layout") -> Iterator[Allocation]:
    shards, head_homes = layout.tensor_parallel_size, [each.home(-1) for each in layout.with_draft]
    blocks_bytes, logits_bytes = estimates.blocks_bytes(layout), estimates.logits_bytes(layout)
    for group in range(len(layout.groups)):
        own_logits_bytes = logits_bytes * (group in head_homes)
        compiled_bytes = layout.compiled_bytes[group] if layout.compiled_bytes else 0
        yield Allocation("workspace", group, max(blocks_bytes, compiled_bytes - own_logits_bytes))
        yield Allocation("logits", group, own_logits_bytes)
    yield Allocation("workspace", "host", shards * estimates.blocks_bytes(layout, on_host=True))
    if "host" in head_homes:
        yield Allocation("logits", "host", shards * estimates.logits_bytes(layout, on_host=True))
