"""The memory model: what a setup holds on each device, on the host and on the disk."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from jaxinfer.models.parts import Part
from jaxinfer.planner.layout import Placement
from jaxinfer.planner.pages import pool_bytes, token_bytes
from jaxinfer.planner.problem import Problem, Setup
from jaxinfer.planner.process import process_bytes
from jaxinfer.planner.target import Device
from jaxinfer.planner.workspace import block_workspace_bytes, logits_workspace_bytes

FEED_FORWARDS = ("mlp", "experts")
# One is in use while the next is filled.
_SLOTS = 2


@dataclass(frozen=True)
class DeviceUsage:
    device: Device
    weights_bytes: int
    kv_cache_bytes: int
    workspace_bytes: int
    staging_bytes: int
    overhead_bytes: int

    @property
    def total_bytes(self) -> int:
        return (
            self.weights_bytes + self.kv_cache_bytes + self.workspace_bytes + self.staging_bytes + self.overhead_bytes
        )

    @property
    def spare_bytes(self) -> int:
        return self.device.budget_bytes - self.total_bytes


@dataclass(frozen=True)
class HostUsage:
    budget_bytes: int
    weights_bytes: int
    """Offloaded ones only."""
    devices_bytes: int
    """All that CPU devices hold."""
    swap_bytes: int
    workspace_bytes: int
    staging_bytes: int
    overhead_bytes: int

    @property
    def total_bytes(self) -> int:
        arrays_bytes = self.weights_bytes + self.devices_bytes + self.swap_bytes + self.staging_bytes
        return arrays_bytes + self.workspace_bytes + self.overhead_bytes

    @property
    def spare_bytes(self) -> int:
        return self.budget_bytes - self.total_bytes


@dataclass(frozen=True)
class Usage:
    groups: tuple[tuple[DeviceUsage, ...], ...]
    host: HostUsage
    disk_bytes: int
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
        return self.host.weights_bytes + self.disk_bytes


def measure(problem: Problem, setup: Setup) -> Usage:
    shards = setup.tensor_parallel_size
    parts = problem.parts(shards)
    weights = _held_once(problem, parts, setup.placements)
    groups = _device_usage(problem, setup, weights)
    on_host, on_disk = (
        shards * sum(size for size, placement in zip(weights, setup.placements, strict=True) if placement.tier == tier)
        for tier in ("host", "disk")
    )
    # An embedding on disk is read a few tiles at a time, and needs no buffer.
    buffered = [part.weight_bytes for part in _parts_in(parts, setup, "disk") if part.kind != "embedding"]
    cpu_devices = [usage.total_bytes for group in groups for usage in group if usage.device.gpu is None]
    host = HostUsage(
        budget_bytes=problem.target.host_budget_bytes,
        weights_bytes=on_host,
        devices_bytes=sum(cpu_devices) // problem.options.nnodes,
        swap_bytes=shards * setup.swap_tokens * token_bytes(problem.cache_type, parts),
        workspace_bytes=_host_workspace_bytes(problem, setup),
        staging_bytes=_SLOTS * shards * max(buffered, default=0),
        overhead_bytes=process_bytes(problem, setup),
    )
    # Nothing is known of the disk of a machine that is not here.
    return Usage(groups, host, on_disk, math.inf if problem.options.gpus else problem.hardware.host.disk_free_bytes)


def device_workspace_bytes(problem: Problem, setup: Setup, *, makes_logits: bool = True) -> int:
    shards = setup.tensor_parallel_size
    parts = problem.parts(shards) + problem.draft_parts(shards)
    logits_bytes = logits_workspace_bytes(problem, setup, on_host=False) if makes_logits or problem.draft else 0
    return block_workspace_bytes(problem, setup, parts, setup.step.tokens, on_host=False) + logits_bytes


def draft_bytes(problem: Problem, setup: Setup) -> tuple[int, int]:
    """The weights and the cache of the draft model, which lives whole on each device of the first group."""
    parts = problem.draft_parts(setup.tensor_parallel_size)
    distinct = parts[1:] if problem.draft and problem.draft.tied else parts
    return sum(part.weight_bytes for part in distinct), sum(pool_bytes(setup, problem.cache_type, parts))


def is_streamed(problem: Problem, setup: Setup, part: Part) -> bool:
    """Whether some step copies the part to its device, if it is offloaded."""
    if problem.target.devices_are_host:
        return False
    return part.kind == "attention" or (
        part.kind in FEED_FORWARDS and setup.step.host_compute_tokens < setup.step.tokens
    )


def _device_usage(problem: Problem, setup: Setup, weights: list[int]) -> tuple[tuple[DeviceUsage, ...], ...]:
    parts = problem.parts(setup.tensor_parallel_size)
    resident, cache, slot = ([0] * len(setup.groups) for _ in range(3))
    resident[0], cache[0] = draft_bytes(problem, setup)
    pools = pool_bytes(setup, problem.cache_type, parts)
    for part, placement, weight_bytes, cache_bytes in zip(parts, setup.placements, weights, pools, strict=True):
        group = placement.group
        cache[group] += cache_bytes
        if placement.tier == "device":
            resident[group] += weight_bytes
        elif is_streamed(problem, setup, part):
            slot[group] = max(slot[group], weight_bytes)

    makes_logits = setup.placements[-1].tier == "device" or problem.target.devices_are_host
    workspace = [device_workspace_bytes(problem, setup, makes_logits=False)] * len(setup.groups)
    workspace[-1] = device_workspace_bytes(problem, setup, makes_logits=makes_logits)
    return tuple(
        tuple(
            DeviceUsage(
                device, resident[at], cache[at], workspace[at], _SLOTS * slot[at], device.overhead_bytes(len(group))
            )
            for device in group
        )
        for at, group in enumerate(setup.groups)
    )


def _host_workspace_bytes(problem: Problem, setup: Setup) -> int:
    if problem.target.devices_are_host:
        return 0
    shards = setup.tensor_parallel_size
    parts = problem.parts(shards)
    computed = [part for part in _parts_in(parts, setup, "host", "disk") if part.kind in FEED_FORWARDS]
    blocks_bytes = block_workspace_bytes(problem, setup, computed, setup.step.host_compute_tokens, on_host=True)
    logits_bytes = logits_workspace_bytes(problem, setup, on_host=True) if setup.placements[-1].tier != "device" else 0
    return shards * (blocks_bytes + logits_bytes)


def _held_once(problem: Problem, parts: Sequence[Part], placements: Sequence[Placement]) -> list[int]:
    """Each part's bytes, with a tied embedding that lies beside its head counted as none."""
    weights = [part.weight_bytes for part in parts]
    if problem.model.tied and placements[0] == placements[-1]:
        weights[0] = 0
    return weights


def _parts_in(parts: Sequence[Part], setup: Setup, *tiers: str) -> list[Part]:
    return [part for part, placement in zip(parts, setup.placements, strict=True) if placement.tier in tiers]
