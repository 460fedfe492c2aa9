"""Flags that would make a plan fit, or win back what it gave up. Each has been planned and found to fit."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from jaxinfer.errors import JaxinferError
from jaxinfer.options import EngineOptions, flag
from jaxinfer.planner.search import wanted_context
from jaxinfer.planner.solver import MILDEST_FIRST, Solution, Solver
from jaxinfer.units import GIB, MIB

Change = dict[str, str]

_WORTHWHILE = 1.1


@dataclass(frozen=True)
class Suggestion:
    flags: tuple[str, ...]
    max_model_len: int
    offloaded_bytes: int
    slow_bytes: int

    def __str__(self) -> str:
        return " ".join(self.flags)


def _offload_gb(solution: Solution) -> str:
    per_device_bytes = solution.usage.offloaded_bytes / len(solution.usage.devices)
    return f"{max(math.floor(100 * per_device_bytes / GIB) / 100, 0.01 if per_device_bytes else 0):g}"


def _mebibytes(count: int) -> str:
    return f"{math.ceil(count / MIB)}MiB"


# The options that can stand in a plan's way, and how to say what the planner chose once one was lifted.
_CHOSEN: dict[str, Callable[[Solution], object]] = {
    "max_model_len": lambda solution: solution.setup.context_tokens,
    "cpu_offload_gb": _offload_gb,
    "swap_space": lambda solution: 0,
    "max_num_batched_tokens": lambda solution: solution.setup.step.tokens,
    "max_num_seqs": lambda solution: solution.setup.step.sequences,
    "tensor_parallel_size": lambda solution: solution.setup.tensor_parallel_size,
    "pipeline_parallel_size": lambda solution: len(solution.setup.groups),
    "host_memory": lambda solution: _mebibytes(solution.usage.host.total_bytes),
}


def remedies(solver: Solver, options: EngineOptions, refused: Solution) -> list[Suggestion]:
    """For a plan that does not fit: single changes if any will do, and else several together."""
    stated = [name for name in _CHOSEN if getattr(options, name) is not None]
    savings = list(_savings(solver, refused))
    singles = [_lifted(solver, options, [name]) for name in stated] + savings + [_larger_devices(refused)]
    everything: Change = {name: value for saving in savings for name, value in saving.items()}
    together = [_lifted(solver, options, stated), everything, _lifted(solver, options, stated, everything)]
    together += [_lifted(solver, options, stated, _larger_devices(refused))]
    if refused.problem.target.platform == "cuda" and not options.gpus:
        together.append({"device": "cpu"})
    for changes in (singles, together):
        if found := [suggestion for change in changes if (suggestion := _checked(solver, options, change))]:
            return list(dict.fromkeys(found))
    return []


def improvements(solver: Solver, options: EngineOptions, solution: Solution) -> list[Suggestion]:
    """For a plan that fits: changes that lengthen its context or offload less, and cost neither."""
    tokens, slow_bytes = solution.setup.context_tokens, solution.slow_bytes
    wanted_tokens = wanted_context(solution.problem)
    if tokens == wanted_tokens and (not slow_bytes or (options.cpu_offload_gb and not solution.usage.disk_bytes)):
        return []
    found = []
    for change in _savings(solver, solution):
        better = _checked(solver, options, change)
        if better and better.max_model_len >= tokens and better.slow_bytes <= slow_bytes:
            longer = better.max_model_len >= min(_WORTHWHILE * tokens, max(wanted_tokens, tokens + 1))
            if longer or _WORTHWHILE * better.slow_bytes < slow_bytes:
                found.append(better)
    if tokens < wanted_tokens and all(better.max_model_len < wanted_tokens for better in found[:1]):
        whole = _checked(solver, options, {"max_model_len": str(wanted_tokens)})
        found += [whole] if whole else []
    return found


def _savings(solver: Solver, solution: Solution) -> Iterator[Change]:
    """Mildest first."""
    options, target = solution.problem.options, solution.problem.target
    if target.platform == "cuda" and options.gpu_memory_utilization < 1 and not options.device_memory:
        yield {"gpu_memory_utilization": "1.0"}
    if options.kv_cache_dtype == "auto":
        yield {"kv_cache_dtype": "int8"}
    elif options.kv_cache_dtype == "int8":
        yield {"kv_cache_dtype": "fp8"}
    if solver.stored.checkpoint.quantization is None and options.quantization in MILDEST_FIRST:
        for quantization in MILDEST_FIRST[MILDEST_FIRST.index(options.quantization) + 1 :]:
            yield {"quantization": str(quantization)}


def _larger_devices(refused: Solution) -> Change:
    devices = sorted(refused.usage.devices, key=lambda usage: usage.device.index)
    if not refused.problem.options.device_memory or all(usage.spare_bytes >= 0 for usage in devices):
        return {}
    sizes = [_mebibytes(max(usage.total_bytes, usage.device.budget_bytes)) for usage in devices]
    return {"device_memory": ",".join(sizes[: len(sizes) // refused.problem.options.nnodes])}


def _lifted(solver: Solver, options: EngineOptions, names: list[str], besides: Change | None = None) -> Change:
    """What the planner would choose for these options if they were left to it."""
    besides = besides or {}
    unset: dict[str, Any] = dict.fromkeys(names)
    solution = _solved(solver, replace(options.updated(**besides), **unset)) if names else None
    return besides | {name: str(_CHOSEN[name](solution)) for name in names} if solution else {}


def _checked(solver: Solver, options: EngineOptions, change: Change) -> Suggestion | None:
    solution = _solved(solver, options.updated(**change)) if change else None
    if solution is None:
        return None
    flags = tuple(word for name, value in change.items() for word in (flag(name), value))
    return Suggestion(flags, solution.setup.context_tokens, solution.usage.offloaded_bytes, solution.slow_bytes)


def _solved(solver: Solver, options: EngineOptions) -> Solution | None:
    if options.device == "cpu":
        solver = replace(solver, hardware=replace(solver.hardware, gpus=())) if solver.hardware.gpus else solver
    try:
        solution = solver.solve(options)
    except JaxinferError:  # The change conflicts with another option.
        return None
    return solution if solution.usage.fits else None
