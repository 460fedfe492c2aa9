"""How many KV pages a setup has, and what they weigh."""

from collections.abc import Iterable
from functools import cache

from jaxinfer.models.parts import CacheNeed, Part
from jaxinfer.planner.problem import Setup
from jaxinfer.quant.encoding import ceil_div
from jaxinfer.quant.kv import PAGE_TOKENS, CacheType, page_specs

# Beside one long sequence, a windowed pool has room for short ones that add up to this share of the context.
_SHORT_SEQUENCES_SHARE = 8


@cache
def page_bytes(cache_type: CacheType, need: CacheNeed) -> int:
    return sum(spec.nbytes for spec in page_specs(cache_type, 1, need.kv_heads, need.head_dim).values())


def token_bytes(cache_type: CacheType, parts: Iterable[Part]) -> int:
    """On one device of a group."""
    return sum(page_bytes(cache_type, part.cache) for part in parts if part.cache) // PAGE_TOKENS


def pool_pages(setup: Setup, window: int | None) -> int:
    full_pages = ceil_div(setup.pool_tokens, PAGE_TOKENS)
    if window is None:
        return full_pages
    window_pages, step_pages = ceil_div(window, PAGE_TOKENS) + 1, ceil_div(setup.step.tokens, PAGE_TOKENS)
    context_pages = ceil_div(setup.context_tokens, PAGE_TOKENS)
    least_pages = max(window_pages + step_pages, context_pages // _SHORT_SEQUENCES_SHARE)
    return min(full_pages, least_pages + full_pages - context_pages, setup.step.sequences * window_pages + step_pages)


def pool_bytes(setup: Setup, cache_type: CacheType, parts: Iterable[Part]) -> list[int]:
    """Each part's share of the pool, on one device of its group."""
    needs = [part.cache for part in parts]
    sizes = {need: pool_pages(setup, need.window) * page_bytes(cache_type, need) for need in set(needs) if need}
    return [sizes[need] if need else 0 for need in needs]
