"""`Kernels.choose_groups` in plain XLA, a few rows and a run of groups at a time, over real lengths only."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxinfer.quant.encoding import PAGE_TOKENS
from jaxinfer.quant.kv import KVPages, Sparsity, read_keys

MOST_SCORES = 2**20
"""So many are held at once, and `MOST_LANES` rows at most."""
MOST_LANES, RUN_GROUPS = 16, 512


def choose_groups(
    queries: Float[Array, "tokens heads head_dim"],
    pages: KVPages,
    page_table: Int[Array, "sequences max_pages"],
    sequences: Int[Array, " tokens"],
    group_counts: Int[Array, " tokens"],
    sparsity: Sparsity,
) -> Int[Array, "tokens chosen"]:
    (group_tokens, chosen), tokens = sparsity, len(queries)
    most_groups = max(page_table.shape[1] * PAGE_TOKENS // group_tokens, chosen)
    lanes, run = max(1, min(MOST_LANES, tokens, MOST_SCORES // most_groups)), min(RUN_GROUPS, most_groups)
    (busy_rows,) = jnp.nonzero(group_counts > chosen, size=tokens + lanes, fill_value=tokens)

    def choose_for_some(turn: Array, result: Array) -> Array:
        rows = lax.dynamic_slice_in_dim(busy_rows, turn * lanes, lanes)
        own = queries.at[rows].get(mode="clip").astype(jnp.float32)
        tables = page_table[sequences.at[rows].get(mode="clip")]
        counts = group_counts.at[rows].get(mode="fill", fill_value=0)

        def score_run(index: Array, scores: Array) -> Array:
            groups = jnp.minimum(index * run, most_groups - run) + jnp.arange(run)
            columns, offsets = jnp.divmod((groups + 1) * group_tokens - 1, PAGE_TOKENS)
            keys = read_keys(pages, tables[:, columns] * PAGE_TOKENS + offsets)
            products = jnp.einsum("lhd,lgd->lhg", own, keys, precision=lax.Precision.HIGHEST)
            sums = jnp.where(groups < counts[:, None], jnp.maximum(products, 0).sum(axis=1), -1)
            return lax.dynamic_update_slice_in_dim(scores, sums, groups[0], axis=1)

        scores = lax.fori_loop(0, -(-jnp.max(counts) // run), score_run, jnp.full((lanes, most_groups), -1.0))
        return result.at[rows].set(jnp.sort(lax.top_k(scores, chosen)[1]), mode="drop")

    firsts = jnp.broadcast_to(jnp.arange(chosen), (tokens, chosen))
    return lax.fori_loop(0, -(-jnp.sum(group_counts > chosen) // lanes), choose_for_some, firsts)
