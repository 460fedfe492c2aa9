"""Spends the memory that a placement leaves over on a larger KV pool, and on swap space."""

from bisect import bisect_left
from dataclasses import replace

from jaxinfer.planner.memory import measure
from jaxinfer.planner.pages import token_bytes
from jaxinfer.planner.placement import Attempt
from jaxinfer.planner.problem import Problem, Setup
from jaxinfer.quant.kv import PAGE_TOKENS
from jaxinfer.units import GIB

_RAM_SHARE = 0.25
# A CPU computes too slowly to keep more than this busy, unless the user says otherwise.
_CPU_POOL_TOKENS = 32768
_DEFAULT_SWAP_BYTES = 2 * GIB
# Pallas reaches into an array of single bytes with 32-bit offsets.
_PALLAS_ARRAY_BYTES = 2 * GIB
# Free memory differs from run to run, and the pool's size is part of every compiled program.
_SIZES_PER_DOUBLING = 8


def grow_pools(problem: Problem, attempt: Attempt) -> Attempt:
    setup = attempt.setup
    sizes = _coarse_sizes(setup.pool_tokens, _most_pool_tokens(problem, setup))
    too_large = bisect_left(sizes, True, key=lambda size: not measure(problem, replace(setup, pool_tokens=size)).fits)
    if too_large:
        setup = replace(setup, pool_tokens=sizes[too_large - 1])

    is_serving = problem.job is None or problem.job.sequences > 1
    if (
        problem.options.swap_space is None
        and problem.target.platform == "cuda"
        and problem.options.nnodes == 1
        and is_serving
    ):
        swap_bytes = min(_DEFAULT_SWAP_BYTES, _RAM_SHARE * measure(problem, setup).host.spare_bytes)
        setup = replace(setup, swap_tokens=min(swap_tokens_in(problem, setup, swap_bytes), setup.pool_tokens))
    return Attempt(setup, measure(problem, setup))


def longest_default_context(problem: Problem) -> int:
    """On a plain CPU, what keeps the pool within its share of the RAM."""
    shards = len(problem.target.arrangements[0][0])
    growing = [part for part in problem.parts(shards) if part.cache and part.cache.window is None]
    if not problem.target.devices_are_host or not growing:
        return problem.model.config.max_position_embeddings
    ram_bytes = max(problem.hardware.host.total_bytes, problem.target.host_budget_bytes)
    tokens = int(_RAM_SHARE * ram_bytes) // (shards * token_bytes(problem.cache_type, growing))
    return tokens - tokens % 1024


def swap_tokens_in(problem: Problem, setup: Setup, size_bytes: float) -> int:
    return int(size_bytes) // (PAGE_TOKENS * _all_token_bytes(problem, setup)) * PAGE_TOKENS if size_bytes else 0


def _most_pool_tokens(problem: Problem, setup: Setup) -> int:
    tokens = setup.step.sequences * setup.context_tokens
    if problem.backend.name == "pallas" and problem.cache_type.startswith(("int8", "fp8")):
        needs = {part.cache for part in problem.parts(setup.tensor_parallel_size) if part.cache}
        tokens = min(tokens, _PALLAS_ARRAY_BYTES // max(need.kv_heads * need.head_dim for need in needs))
    if problem.target.platform == "cuda" or problem.options.device_memory:
        return tokens
    ram_bytes = min(problem.target.host_budget_bytes, problem.hardware.host.total_bytes)
    tokens = min(tokens, int(_RAM_SHARE * ram_bytes) // _all_token_bytes(problem, setup))
    return tokens if problem.options.max_num_seqs else min(tokens, _CPU_POOL_TOKENS)


def _all_token_bytes(problem: Problem, setup: Setup) -> int:
    shards = setup.tensor_parallel_size
    return shards * token_bytes(problem.cache_type, problem.parts(shards))


def _coarse_sizes(above: int, most: int) -> list[int]:
    sizes = []
    size = PAGE_TOKENS
    while size <= most:
        sizes.append(size)
        size += max(PAGE_TOKENS, (1 << size.bit_length() - 1) // _SIZES_PER_DOUBLING)
    return [size for size in sizes if size > above]
