"""What `--prompt-cache-disk` takes of the host's memory, and what its size is good for."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from jaxinfer.models.state import Pool, entry_bytes
from jaxinfer.planner.problem import Problem
from jaxinfer.quant.encoding import PAGE_TOKENS
from jaxinfer.units import MIB, format_bytes

if TYPE_CHECKING:
    from jaxinfer.planner.layout import Layout

# A step copies at most this much each way, which bounds how long it holds up other streams.
_TRANSIT_BYTES = 16 * MIB
_LEAST_TRANSIT_PAGES, _MOST_TRANSIT_PAGES = 16, 128


def transit_entries(problem: Problem, pool: Pool) -> int:
    """The entries at the end of a pool's swap space that lead to the disk: half for writing, and half for reading."""
    if not problem.options.prompt_cache_disk:
        return 0
    if pool.per_sequence:
        return 2
    paged = (state for state in problem.stored.states if not state.pool.per_sequence)
    page_bytes = sum(entry_bytes(state, problem.cache_type, 1) for state in paged)
    pages = min(max(_TRANSIT_BYTES // page_bytes, _LEAST_TRANSIT_PAGES), _MOST_TRANSIT_PAGES)
    return 2 * (pages - pages % _LEAST_TRANSIT_PAGES)


def prompt_cache_notes(layout: "Layout") -> Iterator[str]:
    if size_bytes := layout.problem.options.prompt_cache_disk:
        page_bytes, snapshot_bytes = _entry_sizes(layout)
        costs = [f"{format_bytes(page_bytes * 1000 // PAGE_TOKENS)} per 1000 tokens"] * bool(page_bytes)
        costs += [f"{format_bytes(snapshot_bytes)} per snapshot"] * bool(snapshot_bytes)
        yield f"Prompts are kept in up to {format_bytes(size_bytes)} of disk, at {' and '.join(costs)}."
        if size_bytes > (free_bytes := layout.usage.disk_budget_bytes - layout.usage.disk_bytes):
            yield f"The disk has {format_bytes(free_bytes)} free for more prompts. Writing stops if it fills up."


def prompt_cache_warnings(layout: "Layout") -> Iterator[str]:
    if not (size_bytes := layout.problem.options.prompt_cache_disk):
        return
    if size_bytes <= (least_bytes := sum(_entry_sizes(layout))):
        yield f"--prompt-cache-disk holds no prompt, since the shortest takes {format_bytes(least_bytes)}. Raise it."


def _entry_sizes(layout: "Layout") -> tuple[int, int]:
    """A page of every pool, and a snapshot."""
    sizes, shards, mtp = [0, 0], layout.tensor_parallel_size, layout.model.mtp
    for state in (*layout.model.states, *(mtp.states if mtp else ())):
        sizes[state.pool.per_sequence] += shards * entry_bytes(state, layout.cache_type, shards)
    return sizes[0], sizes[1]
