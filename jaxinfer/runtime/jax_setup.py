"""Starts JAX for a layout, at first use: it fixes its devices and its GPU allocator once per process."""

import logging
import os
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import jax

from jaxinfer.errors import UsageError
from jaxinfer.hardware.detection import jax_is_running
from jaxinfer.hardware.host import cache_folder, is_wsl
from jaxinfer.planner.layout import Layout
from jaxinfer.runtime import probe
from jaxinfer.runtime.backend import start_cuda
from jaxinfer.runtime.compilation_cache import keep_programs_in

LEAST_CPU_DEVICES = 8
_SHARE_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")

logger = logging.getLogger(__name__)
_compilations = 0


def compilation_count() -> int:
    """Programs that this process has compiled or taken from the compilation cache."""
    return _compilations


def configure_jax(layout: Layout, hosts: int = 1) -> None:
    """If JAX is running already, the plan was made within what it has."""
    _prepare_compilation()
    if jax_is_running():
        return
    indexes = _local_indexes(layout, hosts)
    if hosts > 1 and layout.platform == "cpu":
        cpu_devices = len(indexes)
    else:  # Offloaded weights take as many CPU devices again as a group has.
        cpu_devices = max(LEAST_CPU_DEVICES, max(indexes) + 1 + layout.tensor_parallel_size)
    jax.config.update("jax_num_cpu_devices", max(cpu_devices, jax.config.jax_num_cpu_devices))  # type: ignore[attr-defined]
    if layout.platform == "cpu":
        jax.config.update("jax_platforms", "cpu")
        # The kernels use every core, so dispatching from one thread while another computes only takes a core from them.
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        return
    jax.config.update("jax_platforms", "cuda,cpu")
    jax.config.update("jax_cuda_visible_devices", ",".join(map(str, sorted(indexes))))
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # As NVML, and so the plan, numbers them.

    from jaxinfer.hardware.nvml import find_cards

    cards = find_cards().gpus
    budget_bytes = (layout.device_budget_bytes or ())[: len(indexes)]
    totals_bytes = [cards[index].total_bytes for index in indexes]
    # One arena would take all of a shared budget from the host. WSL2 refuses JAX's arenas of 4 GiB and more.
    allows_arena = not (is_wsl() or any(cards[index].shares_host_memory for index in indexes))
    options = allocator_options(budget_bytes, totals_bytes, layout.tensor_parallel_size // hosts, allows_arena)
    if is_wsl():  # XLA stages copies in pinned memory and has no fallback, and WSL2 may allow under 1 GiB of it.
        options["should_stage_host_to_device_transfers"] = False
    jax.config.update("jax_pjrt_client_create_options", options | _users_client_options())
    for name in _SHARE_VARIABLES:
        if os.environ.get(name):
            logger.warning("%s has no effect, since the plan sets that limit. Use --gpu-memory-utilization.", name)
    os.environ.pop(_SHARE_VARIABLES[1], None)  # JAX refuses to start if both spellings are set.
    if hosts > 1:  # Hosts would wait for each other to autotune a program that only some of them find in their cache.
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_shard_autotuning=false".strip()


def allocator_options(
    budget_bytes: Sequence[int], totals_bytes: Sequence[int], group_size: int, allows_arena: bool
) -> dict[str, Any]:
    """JAX takes one share of total memory for every card.

    If one share gives each card what it needs and no more than its budget, each takes an arena at once. Otherwise
    CUDA's own pool is used: it grows only by what is asked for, where JAX's arenas would double past the budget.
    The user's choice of an allocator, or of preallocation, stands.
    """
    groups = [budget_bytes[start : start + group_size] for start in range(0, len(budget_bytes), group_size)]
    needed_bytes = [min(group) for group in groups for _ in group]  # A group's cards hold equal pieces.
    share = max(needed / total for needed, total in zip(needed_bytes, totals_bytes, strict=True))
    suits_all = all(share * total <= budget + 1 for budget, total in zip(budget_bytes, totals_bytes, strict=True))
    preallocates = suits_all and allows_arena
    if asked := os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE"):
        preallocates = asked not in ("false", "False", "0")
    allocator = os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR", "").lower()
    allocator = allocator or ("bfc" if preallocates and allows_arena else "cuda_async")
    return {"memory_fraction": share, "preallocate": preallocates, "allocator": allocator}


def _users_client_options() -> dict[str, Any]:
    given = jax.config.jax_pjrt_client_create_options or {}  # type: ignore[attr-defined]
    if isinstance(given, str):
        return {name: value for item in given.split(";") for name, _, value in [item.partition(":")]}
    return given


def start_devices(layout: Layout, hosts: int = 1) -> list[list[jax.Device]]:
    """Starts JAX if need be, and makes sure that the devices of each group can reach each other."""
    indexes = _local_indexes(layout, hosts)
    if layout.platform == "cuda" and len(indexes) > 1 and hosts == 1 and not jax_is_running():
        probe.choose_transport(layout.platform, indexes)
    if layout.platform == "cuda":
        start_cuda()
    groups = _device_groups(layout, hosts)
    for group in groups:
        if len(group) > 1:
            probe.check_in_time(partial(probe.exchange_among, group))
    return groups


def _device_groups(layout: Layout, hosts: int) -> list[list[jax.Device]]:
    if hosts > 1:
        per_host = layout.tensor_parallel_size // hosts
        return [[device for rank in range(hosts) for device in jax.local_devices(rank, layout.platform)[:per_host]]]
    local = jax.local_devices(backend=layout.platform)
    by_index = dict(enumerate(local)) if layout.platform == "cpu" else {card.local_hardware_id: card for card in local}
    if not by_index.keys() >= set(indexes := _local_indexes(layout, hosts)):
        raise UsageError(
            f"The plan needs the devices {indexes}, and JAX was started with {sorted(by_index)}. Use a new process."
        )
    return [[by_index[index] for index in group] for group in layout.device_groups]


def host_devices(layout: Layout) -> list[jax.Device]:
    """CPU devices for offloaded weights. They are apart from any virtual devices, so that transfers really copy."""
    cpus, count = jax.local_devices(backend="cpu"), layout.tensor_parallel_size
    if len(cpus) < count:
        raise UsageError(
            f"Offloading with -tp {count} needs {count} CPU devices, and JAX was started with {len(cpus)}. "
            f"Set JAX_NUM_CPU_DEVICES={LEAST_CPU_DEVICES} before it starts."
        )
    return cpus[-count:]


def _local_indexes(layout: Layout, hosts: int) -> list[int]:
    indexes = [index for group in layout.device_groups for index in group]
    return indexes[: len(indexes) // hosts]


@cache
def _prepare_compilation() -> None:
    jax.monitoring.register_event_duration_secs_listener(_count_compilation)
    if not jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        keep_programs_in(cache_folder() / "compiled")


def _count_compilation(event: str, duration_secs: float, **_: Any) -> None:
    global _compilations
    _compilations += event == "/jax/core/compile/backend_compile_duration"
