"""Paged attention in plain XLA, a block of queries and a run of pages at a time, over real lengths only."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxinfer.ops.loops import zeros_after
from jaxinfer.quant.encoding import PAGE_TOKENS
from jaxinfer.quant.kv import KVPages, Scoring, decode_stored

_MASKED = -1e30


class Blocking(NamedTuple):
    lanes: int
    """Blocks of queries worked on together."""
    rows: int
    pages: int


# Sequences with few rows, such as decodes, go a row to a lane; prompts go in blocks that share their keys.
SHORT_ROWS = 8
SHORT_BLOCKING = {"cpu": Blocking(lanes=1, rows=1, pages=8), "cuda": Blocking(lanes=16, rows=1, pages=64)}
LONG_BLOCKING = {"cpu": Blocking(lanes=1, rows=64, pages=8), "cuda": Blocking(lanes=1, rows=256, pages=64)}


@dataclass(frozen=True)
class Operands:
    queries: Float[Array, "tokens heads head_dim"]
    pages: KVPages
    page_table: Int[Array, "sequences max_pages"]
    query_starts: Int[Array, " sequences_plus_1"]
    context_lengths: Int[Array, " sequences"]
    scoring: Scoring
    sinks: Float[Array, "tokens heads"] | None
    relative_bias: Float[Array, "tokens heads extent"] | None
    horizons: Int[Array, " tokens"] | None


def attend(batch: Operands, platform: str) -> Float[Array, "tokens heads value_dim"]:
    row_counts = jnp.diff(batch.query_starts)
    is_short = row_counts <= SHORT_ROWS
    tokens, heads, head_dim = batch.queries.shape
    out = zeros_after(batch.queries, (tokens, heads, batch.pages.value_width or head_dim), batch.queries.dtype)
    out = _attend_sequences(batch, jnp.where(is_short, row_counts, 0), SHORT_BLOCKING[platform], out)
    if len(out) > SHORT_ROWS:
        out = _attend_sequences(batch, jnp.where(is_short, 0, row_counts), LONG_BLOCKING[platform], out)
    return out


def _attend_sequences(batch: Operands, row_counts: Array, blocking: Blocking, out: Array) -> Array:
    tokens = len(out)
    lanes, block_rows = min(blocking.lanes, tokens), min(blocking.rows, tokens)
    block_counts = -(-row_counts // block_rows)
    block_ends = jnp.cumsum(block_counts)

    def write_blocks(index: Array, out: Array) -> Array:
        blocks = index * lanes + jnp.arange(lanes)
        sequences = jnp.minimum(jnp.sum(block_ends <= blocks[:, None], axis=1), len(row_counts) - 1)
        offsets = ((blocks - (block_ends - block_counts)[sequences]) * block_rows)[:, None] + jnp.arange(block_rows)
        live = offsets < row_counts[sequences, None]
        rows = jnp.where(live, batch.query_starts[sequences, None] + offsets, tokens)
        positions = jnp.where(live, (batch.context_lengths - row_counts)[sequences, None] + offsets, -1)
        return out.at[rows].set(_attend_blocks(batch, rows, sequences, positions, blocking.pages), mode="drop")

    return lax.fori_loop(0, -(-block_ends[-1] // lanes), write_blocks, out)


def _attend_blocks(
    batch: Operands,
    batch_rows: Int[Array, "lanes rows"],
    sequences: Int[Array, " lanes"],
    positions: Int[Array, "lanes rows"],
    run_pages: int,
) -> Float[Array, "lanes rows heads value_dim"]:
    """Online softmax. A row whose position is negative sees nothing."""
    queries, (scale, window, soft_cap, _) = batch.queries.at[batch_rows].get(mode="clip"), batch.scoring
    lanes, rows, heads, head_dim = queries.shape
    value_dim = batch.pages.value_width or head_dim
    kv_heads = batch.pages.arrays["keys"].shape[1]
    entry_tokens = batch.scoring.entry_tokens
    run_pages = min(run_pages * PAGE_TOKENS // entry_tokens, batch.page_table.shape[1])
    grouped = queries.reshape(lanes, rows, kv_heads, heads // kv_heads, head_dim)
    precision = lax.Precision.HIGHEST if queries.dtype == jnp.float32 else lax.Precision.DEFAULT
    oldest = jnp.zeros_like(positions) if window is None else jnp.maximum(positions - window + 1, 0)
    first_pages = oldest[:, 0] // entry_tokens
    newest = positions if batch.horizons is None else batch.horizons.at[batch_rows].get(mode="fill", fill_value=-1)
    page_counts = jnp.max(newest, axis=1) // entry_tokens + 1 - first_pages
    head_numbers = jnp.arange(heads).reshape(kv_heads, 1, -1)

    def add_run(run: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        largest, total, weighted = state
        table_columns = first_pages[:, None] + run * run_pages + jnp.arange(run_pages)
        page_ids = batch.page_table.at[sequences[:, None], table_columns].get(mode="clip")
        key_positions = table_columns[:, :1, None] * entry_tokens + jnp.arange(run_pages * entry_tokens)
        visible = (key_positions <= newest[..., None]) & (key_positions >= oldest[..., None])
        keys = _read_pages(batch, "key", page_ids, queries.dtype)
        is_latent = batch.pages.value_width is not None
        values = keys[..., :value_dim] if is_latent else _read_pages(batch, "value", page_ids, queries.dtype)
        # A weight of zero would not silence a NaN that another sequence left behind.
        values = jnp.where(jnp.any(visible, axis=1)[:, None, :, None], values, 0)

        scores = jnp.einsum("lrhgd,lhkd->lhrgk", grouped, keys, precision=precision, preferred_element_type=jnp.float32)
        scores = scores * scale if soft_cap is None else jnp.tanh(scores * (scale / soft_cap)) * soft_cap
        if batch.relative_bias is not None:
            distances = (positions[..., None] - key_positions)[:, None, :, None]
            biases = batch.relative_bias.at[batch_rows[:, None, :, None, None], head_numbers[..., None], distances]
            scores += biases.get(mode="fill", fill_value=0, wrap_negative_indices=False)
        scores = jnp.where(visible[:, None, :, None], scores, -jnp.inf)
        new_largest = jnp.maximum(largest, jnp.max(scores, axis=-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_largest), jnp.exp(largest - new_largest)
        update = jnp.einsum(
            "lhrgk,lhkd->lhrgd",
            weights.astype(values.dtype),
            values,
            precision=precision,
            preferred_element_type=jnp.float32,
        )
        return new_largest, total * decay + jnp.sum(weights, axis=-1, keepdims=True), weighted * decay + update

    shape = (lanes, kv_heads, rows, heads // kv_heads)
    state = jnp.full((*shape, 1), _MASKED), jnp.zeros((*shape, 1)), jnp.zeros((*shape, value_dim))
    if batch.sinks is not None:  # The softmax starts from the sink.
        sinks = batch.sinks.at[batch_rows[:, None, :, None], head_numbers].get(mode="clip")
        state = sinks[..., None], jnp.ones((*shape, 1)), state[2]
    _, total, weighted = lax.fori_loop(0, -(-jnp.max(page_counts) // run_pages), add_run, state)
    return (weighted / total).swapaxes(1, 2).reshape(lanes, rows, heads, value_dim).astype(queries.dtype)


def _read_pages(
    batch: Operands, name: str, page_ids: Int[Array, "lanes pages"], dtype: jnp.dtype
) -> Float[Array, "lanes kv_heads keys head_dim"]:
    pages, entry_tokens = batch.pages, batch.scoring.entry_tokens
    page_count, kv_heads = pages.arrays["keys"].shape[:2]
    # Gathering from a flat view gives the order that the products need, so XLA has no reason to transpose the cache.
    per_page = PAGE_TOKENS // entry_tokens
    slabs = (page_ids[:, None] // per_page * kv_heads + jnp.arange(kv_heads)[:, None]) * per_page
    slabs += page_ids[:, None] % per_page

    def gather(array: Array) -> Array:
        return array.reshape(page_count * kv_heads * per_page, entry_tokens, -1).at[slabs].get(mode="clip")

    vectors = decode_stored(gather(pages.arrays[f"{name}s"]), pages.cache_type, dtype)
    if pages.is_scaled:
        parts = pages.key_parts if name == "key" else {"value_scales": range(pages.head_dim)}
        scaled = [vectors[..., part.start : part.stop] * gather(pages.arrays[scales]) for scales, part in parts.items()]
        vectors = jnp.concatenate(scaled, axis=-1).astype(dtype)
    return vectors.reshape(len(page_ids), kv_heads, -1, pages.head_dim)
