"""Flags that would make a plan fit, or win back what it gave up. Each has been planned and found to fit."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from jaxinfer.errors import JaxinferError
from jaxinfer.options import EngineOptions, flag
from jaxinfer.planner.adapters import check_adapters
from jaxinfer.planner.expert_cache import as_size, cache_bytes
from jaxinfer.planner.layout import Layout
from jaxinfer.planner.problem import Problem
from jaxinfer.planner.search import MILDEST_FIRST, solve, wanted_context
from jaxinfer.units import GIB, MIB

Change = dict[str, str]

_WORTHWHILE = 1.1
_SHORT_TEXT_TOKENS = 512


@dataclass(frozen=True)
class Suggestion:
    flags: tuple[str, ...]
    max_model_len: int
    offloaded_bytes: int
    slow_bytes: int

    def __str__(self) -> str:
        return " ".join(self.flags)


def _offload_gb(layout: Layout) -> str:
    per_device_bytes = layout.usage.offloaded_bytes / len(layout.usage.devices)
    return f"{max(math.floor(100 * per_device_bytes / GIB) / 100, 0.01 if per_device_bytes else 0):g}"


def _mebibytes(count: int) -> str:
    return f"{math.ceil(count / MIB)}MiB"


# The options that can stand in a plan's way, and how to say what the planner chose once one was lifted.
_CHOSEN: dict[str, Callable[[Layout], object]] = {
    "max_model_len": lambda layout: layout.max_model_len,
    "cpu_offload_gb": _offload_gb,
    "expert_cache": lambda layout: as_size(size) if (size := cache_bytes(layout)) else 0,
    "swap_space": lambda layout: 0,
    "request_memory": lambda layout: _mebibytes(layout.request_bytes),
    "max_num_batched_tokens": lambda layout: layout.token_buckets[-1],
    "max_num_seqs": lambda layout: layout.max_num_seqs,
    "tensor_parallel_size": lambda layout: layout.tensor_parallel_size,
    "pipeline_parallel_size": lambda layout: len(layout.groups),
    "host_memory": lambda layout: _mebibytes(layout.usage.host.total_bytes),
}


def remedies(problem: Problem, refused: Layout) -> list[Suggestion]:
    """For a plan that does not fit: single changes if any will do, and else several together."""
    stated = [name for name in _CHOSEN if getattr(problem.options, name) is not None]
    savings = list(_savings(refused))
    singles = [_lifted(problem, [name]) for name in stated] + savings + [_larger_devices(refused)]
    everything: Change = {name: value for saving in savings for name, value in saving.items()}
    together = [_lifted(problem, stated), everything, _lifted(problem, stated, everything)]
    together += [_lifted(problem, stated, _larger_devices(refused))]
    if refused.problem.platform == "cuda" and not problem.options.gpus:
        together.append({"device": "cpu"})
    for changes in (singles, together):
        if found := [suggestion for change in changes if (suggestion := _checked(problem, change))]:
            return list(dict.fromkeys(found))
    return []


def improvements(problem: Problem, layout: Layout) -> list[Suggestion]:
    """For a plan that fits: changes that lengthen its context or offload less, and cost neither."""
    tokens, slow_bytes = layout.max_model_len, layout.slow_bytes
    wanted_tokens = wanted_context(layout.problem)
    if tokens == wanted_tokens and (not slow_bytes or (problem.options.cpu_offload_gb and not layout.usage.disk_bytes)):
        return []
    found = []
    for change in _savings(layout):
        better = _checked(problem, change)
        if better and better.max_model_len >= tokens and better.slow_bytes <= slow_bytes:
            longer = better.max_model_len >= min(_WORTHWHILE * tokens, max(wanted_tokens, tokens + 1))
            if longer or _WORTHWHILE * better.slow_bytes < slow_bytes:
                found.append(better)
    if tokens < wanted_tokens and all(better.max_model_len < wanted_tokens for better in found[:1]):
        whole = _checked(problem, {"max_model_len": str(wanted_tokens)})
        found += [whole] if whole else []
    return found


def _savings(layout: Layout) -> Iterator[Change]:
    """Mildest first."""
    options = layout.problem.options
    if layout.platform == "cuda" and options.gpu_memory_utilization < 1 and not options.device_memory:
        yield {"gpu_memory_utilization": "1.0"}
    if layout.model.config.is_encoder and layout.max_model_len > _SHORT_TEXT_TOKENS:
        yield {"max_model_len": str(_SHORT_TEXT_TOKENS)}
    if options.kv_cache_dtype == "auto":
        yield {"kv_cache_dtype": "int8"}
    elif options.kv_cache_dtype == "int8":
        yield {"kv_cache_dtype": "fp8"}
    if options.kv_cache_dtype != "int4" and not layout.problem.widths_unfit_for_int4:
        yield {"kv_cache_dtype": "int4"}
    if layout.problem.stored.checkpoint.quantization is None and options.quantization in MILDEST_FIRST:
        for quantization in MILDEST_FIRST[MILDEST_FIRST.index(options.quantization) + 1 :]:
            yield {"quantization": str(quantization)}


def _larger_devices(refused: Layout) -> Change:
    devices = sorted(refused.usage.devices, key=lambda usage: usage.device.index)
    if not refused.problem.options.device_memory or all(usage.spare_bytes >= 0 for usage in devices):
        return {}
    sizes = [_mebibytes(max(usage.total_bytes, usage.device.budget_bytes)) for usage in devices]
    return {"device_memory": ",".join(sizes[: len(sizes) // refused.problem.options.nnodes])}


def _lifted(problem: Problem, names: list[str], besides: Change | None = None) -> Change:
    """What the planner would choose for these options if they were left to it."""
    besides = besides or {}
    unset: dict[str, Any] = dict.fromkeys(names)
    layout = _solved(problem, replace(problem.options.updated(**besides), **unset)) if names else None
    return besides | {name: str(_CHOSEN[name](layout)) for name in names} if layout else {}


def _checked(problem: Problem, change: Change) -> Suggestion | None:
    layout = _solved(problem, problem.options.updated(**change)) if change else None
    if layout is None:
        return None
    flags = tuple(word for name, value in change.items() for word in (flag(name), value))
    return Suggestion(flags, layout.max_model_len, layout.usage.offloaded_bytes, layout.slow_bytes)


def _solved(problem: Problem, options: EngineOptions) -> Layout | None:
    hardware = replace(problem.hardware, gpus=()) if options.device == "cpu" else problem.hardware
    try:
        layout = solve(replace(problem, hardware=hardware, options=options))
        check_adapters(layout)
    except JaxinferError:  # The change conflicts with another option.
        return None
    return layout if layout.usage.fits else None
