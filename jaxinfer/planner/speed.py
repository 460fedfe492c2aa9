"""Estimates one stream's tokens per second from the bytes that a token reads, and how fast each tier gives them."""

from jaxinfer.planner.problem import Problem, Setup

# gpt-fast reaches 42% to 69% of a GPU's bandwidth, from 4 to 16 bits.
_GPU_EFFICIENCY = 0.5
_ALL_REDUCE_SECONDS = 50e-6
_RAM_BYTES_PER_SECOND_PER_CORE = 10e9
_RAM_BYTES_PER_SECOND = 45e9
_DISK_BYTES_PER_SECOND = 1.5e9
_STEP_SECONDS = 2e-3


def estimate_tokens_per_second(problem: Problem, setup: Setup) -> float | None:
    """None where bandwidth is unknown, or is not what limits the kernels."""
    gpus = [device.gpu for group in setup.groups for device in group if device.gpu]
    fast_kernels = "pallas" if gpus else "native"
    if problem.backend.name != fast_kernels or not all(gpu.memory_bytes_per_second for gpu in gpus):
        return None

    shards = setup.tensor_parallel_size
    ram_rate = min(problem.hardware.host.cores * _RAM_BYTES_PER_SECOND_PER_CORE, _RAM_BYTES_PER_SECOND)
    seconds = _STEP_SECONDS
    for part, placement in zip(problem.parts(shards), setup.placements, strict=True):
        group = [device.gpu for device in setup.groups[placement.group] if device.gpu]
        if placement.tier == "disk":
            seconds += shards * part.active_bytes / _DISK_BYTES_PER_SECOND
        elif group and placement.tier == "device":
            seconds += part.active_bytes / (_GPU_EFFICIENCY * min(gpu.memory_bytes_per_second or 0 for gpu in group))
            seconds += _ALL_REDUCE_SECONDS * (shards > 1)
        elif group and part.kind != "embedding" and (part.kind == "attention" or not setup.step.host_compute_tokens):
            seconds += part.active_bytes / min(gpu.link_bytes_per_second for gpu in group)
        else:
            seconds += shards * part.active_bytes / ram_rate
    return 1 / seconds
