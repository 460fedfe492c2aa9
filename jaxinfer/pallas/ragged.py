"""Shares ragged runs of rows, such as sequences or experts' tokens, among a kernel's blocks."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxinfer.pallas import triton
from jaxinfer.pallas.tiles import power_of_two_above


class Share(NamedTuple):
    """A block's rows, counted within its run. A spare block has a run of no rows."""

    run: Array
    run_start: Array
    run_rows: Array
    first_row: Array


def most_blocks(rows: int, runs: int, block_rows: int) -> int:
    runs = min(runs, rows)
    return runs + (rows - runs) // block_rows


def find_share(block: Array, counts: triton.Ref, block_rows: int, rows_per_count: int = 1) -> Share:
    """Each block works this out for itself, which is cheaper than one more launch."""
    runs = triton.count(power_of_two_above(counts.shape[0]))
    run_rows = rows_per_count * triton.load(counts, runs, mask=runs < counts.shape[0])
    block_counts = lax.div(run_rows + (block_rows - 1), block_rows)
    block_ends = jnp.cumsum(block_counts)
    is_before = block_ends <= block
    is_own = ~is_before & (block_ends - block_counts <= block)
    return Share(
        run=jnp.sum(is_before.astype(jnp.int32)),
        run_start=jnp.sum(jnp.where(is_before, run_rows, 0)),
        run_rows=jnp.sum(jnp.where(is_own, run_rows, 0)),
        first_row=(block - jnp.sum(jnp.where(is_before, block_counts, 0))) * block_rows,
    )
