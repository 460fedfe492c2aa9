"""Paged attention over a ragged batch: online softmax, with long contexts split among blocks.

A block's rows are pairs of a token and a query head, all of one sequence and one KV head, so they share each page read.
"""

import math
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Float, Int

from jaxinfer.pallas import triton
from jaxinfer.pallas.pairs import BOTH_HALVES, INTEGER_UNIT, Pairs
from jaxinfer.pallas.ptx import Ptx
from jaxinfer.pallas.ragged import find_share
from jaxinfer.pallas.tiles import (
    DECODE_TOKENS,
    LEAST_SPLIT_KEYS,
    AttentionTile,
    Card,
    attention_tile,
    context_splits,
    power_of_two_above,
)
from jaxinfer.quant.encoding import PAGE_TOKENS, ceil_div
from jaxinfer.quant.kv import NIBBLE_RUN, KVPages, Scoring, decode_stored

# Finite, so that a row which has seen no key yet computes no NaN.
_NO_SCORE = -1e30
# A dot sums over at least this many values.
LEAST_DOT_LENGTH = 16
_LOG2_E = math.log2(math.e)
_EXPONENT_BITS = {"fp8_e4m3": 4, "fp8_e5m2": 5}
# The sign bits among 16, the fields of a byte, and the code of zero once the signs are flipped.
_INTEGERS = {"int8": (0x8080, [0xFF], 128.0), "int4": (0x8888, [0x0F, 0xF0], 8.0)}


class Queries(NamedTuple):
    """What each pair of a token and a head brings."""

    vectors: Float[Array, "tokens heads head_dim"]
    sinks: Float[Array, "tokens heads"] | None
    relative_bias: Float[Array, "tokens heads extent"] | None
    horizons: Int[Array, " tokens"] | None


class Operands(NamedTuple):
    """Arrays outside the kernel, references inside it."""

    queries: Queries
    pages: KVPages
    page_table: Int[Array, "sequences max_pages"]
    context_lengths: Int[Array, " sequences"]
    first_rows: Int[Array, " sequences"]
    row_counts: Int[Array, " sequences"]


def paged_attention(
    queries: Queries,
    pages: KVPages,
    page_table: Int[Array, "sequences max_pages"],
    query_starts: Int[Array, " sequences_plus_1"],
    context_lengths: Int[Array, " sequences"],
    scoring: Scoring,
    card: Card,
    interpret: bool,
) -> Float[Array, "tokens heads value_dim"]:
    tokens = len(queries.vectors)
    first_rows, row_counts = query_starts[:-1], jnp.diff(query_starts)
    operands = Operands(queries, in_16_bits(pages), page_table, context_lengths, first_rows, row_counts)
    launch = partial(_launch, scoring=scoring, card=card, interpret=interpret)
    if tokens <= DECODE_TOKENS or scoring.listed or queries.vectors.dtype == jnp.float32:
        out = launch(operands, "decode")
    else:
        # A decode would leave a prompt's tile nearly empty, so decodes get a launch of their own, a row to a sequence.
        is_decode = row_counts == 1
        out = launch(operands._replace(row_counts=jnp.where(is_decode, 0, row_counts)), "prompt")
        decodes = operands._replace(
            queries=jax.tree.map(lambda array: array.at[first_rows].get(mode="clip"), queries),
            first_rows=jnp.arange(len(row_counts), dtype=jnp.int32),
            row_counts=is_decode.astype(jnp.int32),
        )
        out = out.at[jnp.where(is_decode, first_rows, tokens)].set(launch(decodes, "decode"), mode="drop")
    return jnp.where(jnp.arange(tokens)[:, None, None] < query_starts[-1], out, 0)


def in_16_bits(pages: KVPages) -> KVPages:
    """Views a cache of bytes as uint16, each two or four dimensions. XLA copies nothing for it.

    A card transposes 16-bit values as it loads them, but not bytes. Also, Pallas's signed 32-bit offsets cannot reach
    past 2 GiB of bytes, and it widens them only for arrays of over 4 GiB.
    """

    def view(array: Array) -> Array:
        return lax.bitcast_convert_type(array.reshape(*array.shape[:-1], -1, 2), jnp.uint16)

    return jax.tree.map(lambda array: view(array) if array.dtype.itemsize == 1 else array, pages)


def _launch(
    operands: Operands, purpose: str, *, scoring: Scoring, card: Card, interpret: bool
) -> Float[Array, "tokens heads value_dim"]:
    """Rows that belong to no sequence are left undefined."""
    queries, window = operands.queries.vectors, scoring.window
    tokens, heads, head_dim = queries.shape
    value_dim = operands.pages.value_width or head_dim
    kv_heads = operands.pages.arrays["keys"].shape[1]
    sequences, max_pages = operands.page_table.shape
    group = heads // kv_heads
    value_bytes = max(queries.dtype.itemsize, operands.pages.arrays["keys"].dtype.itemsize)
    in_bytes = operands.pages.arrays["keys"].shape[-1] < head_dim
    tile = attention_tile(card, purpose, group, max(value_dim, head_dim - value_dim), value_bytes, in_bytes)
    full_blocks = ceil_div(tokens * group, tile.rows)
    most_keys = max_pages * scoring.entry_tokens
    longest_context = most_keys if window is None else min(most_keys, window + tokens)
    splits = context_splits(card, tile, full_blocks * kv_heads, longest_context)

    means, log_totals = triton.launch(
        partial(_kernel, tile=tile, scoring=scoring, ptx=Ptx(card.capability, interpret)),
        (operands,),
        (
            jax.ShapeDtypeStruct((splits, tokens, heads, value_dim), queries.dtype if splits == 1 else jnp.float32),
            jax.ShapeDtypeStruct((splits, tokens, heads), jnp.float32),
        ),
        name=f"{purpose}_attention",
        grid=(min(full_blocks + min(sequences, tokens) - 1, tokens * ceil_div(group, tile.rows)), kv_heads, splits),
        warps=tile.warps,
        stages=tile.stages,
        interpret=interpret,
    )
    return means[0] if splits == 1 else _join_splits(means, log_totals[..., None]).astype(queries.dtype)


def _join_splits(means: Float[Array, "splits tokens heads head_dim"], log_totals: Array) -> Array:
    shares = jnp.exp2(log_totals - jnp.max(log_totals, axis=0))
    return jnp.sum(jnp.where(shares > 0, shares * means, 0), axis=0) / jnp.sum(shares, axis=0)


def _kernel(
    operands: Operands, results: tuple[jax.Ref, jax.Ref], *, tile: AttentionTile, scoring: Scoring, ptx: Ptx
) -> None:
    block, kv_head, split = (pl.program_id(axis) for axis in range(3))
    means, log_totals = results
    splits, _, heads, _ = means.shape
    group, window = heads // operands.pages.arrays["keys"].shape[1], scoring.window
    share = find_share(block, operands.row_counts, tile.rows, rows_per_count=group)

    @pl.when(share.run_rows > 0)
    def attend_share() -> None:
        numbers = share.first_row + triton.count(tile.rows)
        is_live = numbers < share.run_rows
        tokens = triton.load(operands.first_rows, share.run) + lax.div(numbers, group)
        query_heads = kv_head * group + lax.rem(numbers, group)

        earlier = triton.load(operands.context_lengths, share.run) - lax.div(share.run_rows, group)
        end = earlier + lax.div(jnp.minimum(share.first_row + tile.rows, share.run_rows) - 1, group) + 1
        horizons = operands.queries.horizons
        if horizons is not None:
            horizons = jnp.where(is_live, triton.load(horizons, tokens, mask=is_live), 0)
            end = jnp.max(horizons) + 1
        start = 0 if window is None else jnp.maximum(earlier + lax.div(share.first_row, group) - window + 1, 0)
        keys = _Keys(operands, share.run, kv_head, start, end, ptx)
        steps = _split_steps(keys, tile.keys, split, splits)

        rows = _Rows(tokens, query_heads, earlier + lax.div(numbers, group), is_live, horizons)
        mean, log_total = _attend(rows, keys, steps, tile.keys, scoring, is_first_split=split == 0)
        for (place, mask), part in zip(_places(operands, rows, _spans(operands)[0]), mean, strict=True):
            triton.store(means, split, *place, values=part, mask=mask & (steps[0] < steps[1]))
        triton.store(log_totals, split, tokens, query_heads, values=log_total, mask=is_live)


class _Rows(NamedTuple):
    tokens: Int[Array, " rows"]
    heads: Int[Array, " rows"]
    positions: Int[Array, " rows"]
    is_live: Bool[Array, " rows"]
    horizons: Int[Array, " rows"] | None


class _Keys(NamedTuple):
    """The positions that some row of a block sees. No other slot is ever read."""

    operands: Operands
    sequence: Array
    kv_head: Array
    start: Array | int
    end: Array
    ptx: Ptx


def _split_steps(keys: _Keys, step_keys: int, split: Array, splits: int) -> tuple[Array, Array]:
    """Splits share the real context evenly; a short one leaves the later splits with nothing to do."""
    first, last = lax.div(jnp.int32(keys.start), step_keys), lax.div(keys.end + step_keys - 1, step_keys)
    each = jnp.maximum(lax.div(last - first + splits - 1, splits), LEAST_SPLIT_KEYS // step_keys)
    return first + split * each, jnp.minimum(first + (split + 1) * each, last)


def _attend(
    rows: _Rows, keys: _Keys, steps: tuple[Array, Array], step_keys: int, scoring: Scoring, *, is_first_split: Array
) -> tuple[list[Float[Array, "rows columns"]], Float[Array, " rows"]]:
    """The softmax-weighted mean of the values, and the base-2 logarithm of the weights' total."""
    operands, spans = keys.operands, _spans(keys.operands)
    pages, (vectors, sinks, *_) = operands.pages, operands.queries
    is_scaled, is_latent, dtype = pages.is_scaled, pages.value_width is not None, vectors.dtype
    places = [place for span in spans for place in _places(operands, rows, span)]
    queries = [triton.load(vectors, *place, mask=mask) for place, mask in places]
    value_parts = len(places) // len(spans)

    def add_step(step: Array, state: tuple[Array, Array, list[Array]]) -> tuple[Array, Array, list[Array]]:
        largest, total, weighted = state
        positions = step * step_keys + triton.count(step_keys)
        is_seen = (positions >= keys.start) & (positions < keys.end)
        if scoring.listed:
            listed = triton.load(operands.page_table, keys.sequence, positions, mask=is_seen)
            slots = lax.div(listed, PAGE_TOKENS), keys.kv_head, lax.rem(listed, PAGE_TOKENS)
        else:
            page_ids = triton.load(operands.page_table, keys.sequence, lax.div(positions, PAGE_TOKENS), mask=is_seen)
            slots = page_ids, keys.kv_head, lax.rem(triton.count(step_keys), PAGE_TOKENS)

        def read(name: str, span: range) -> list[Array]:
            return read_vectors(pages, keys.ptx, name, span, slots, is_seen, dtype)

        def unit(name: str) -> Array:
            return 1 / INTEGER_UNIT * triton.load(pages.arrays[name], *slots, mask=is_seen)[None]

        key_parts = [part for span in spans for part in read("keys", span)]
        dots = [triton.dot(*pair, 1, 1) for pair in zip(queries, key_parts, strict=True)]
        key_unit: Array | float
        value_unit: Array | float
        if is_scaled and len(spans) > 1:
            value_unit, key_unit = unit("value_scales"), 1.0
            products = reduce(jnp.add, dots[:value_parts]) * value_unit
            products += reduce(jnp.add, dots[value_parts:]) * unit("key_scales")
        else:
            products = reduce(jnp.add, dots)
            value_unit = key_unit = unit("key_scales") if is_scaled else 1.0
        scores = _scores(products, key_unit, rows, positions, operands.queries, scoring)

        new_largest = jnp.maximum(largest, jnp.max(scores, axis=1))
        weights, decay = jnp.exp2(scores - new_largest[:, None]), jnp.exp2(largest - new_largest)
        total = total * decay + jnp.sum(weights, axis=1)
        if is_scaled:  # Dividing by the unit here also keeps small weights out of float16's subnormal range.
            weights *= value_unit if is_latent else unit("value_scales")
        values = key_parts[:value_parts] if is_latent else read("values", spans[0])
        parts = zip(weighted, values, strict=True)
        weighted = [part * decay[:, None] + triton.dot(weights.astype(dtype), value, 1, 0) for part, value in parts]
        return new_largest, total, weighted

    largest, total = jnp.full(len(rows.tokens), _NO_SCORE, jnp.float32), jnp.zeros(len(rows.tokens), jnp.float32)
    if sinks is not None:  # The first split's softmax starts from the sink.
        own = _LOG2_E * triton.load(sinks, rows.tokens, rows.heads, mask=rows.is_live)
        largest, total = jnp.where(is_first_split, own, largest), jnp.where(is_first_split, 1.0, total)
    zeros = [jnp.zeros(part.shape, jnp.float32) for part in queries[:value_parts]]
    largest, total, weighted = lax.fori_loop(*steps, add_step, (largest, total, zeros))
    total = jnp.maximum(total, 1)  # The largest weight is one, if there was any.
    return [part * (1 / total)[:, None] for part in weighted], largest + jnp.log2(total)


def _scores(
    products: Float[Array, "rows keys"],
    unit: Array | float,
    rows: _Rows,
    key_positions: Int[Array, " keys"],
    queries: Queries,
    scoring: Scoring,
) -> Float[Array, "rows keys"]:
    """In powers of two, and minus infinity for a key that the row does not see."""
    scale, window, soft_cap, _ = scoring
    if soft_cap is None:
        scores = products * (scale * _LOG2_E * unit)
    else:
        scores = jnp.tanh(products * (scale / soft_cap * unit)) * (soft_cap * _LOG2_E)
    ages = rows.positions[:, None] - key_positions[None]
    if (bias := queries.relative_bias) is not None:
        is_near = rows.is_live[:, None] & (ages >= 0) & (ages < bias.shape[-1])
        scores += _LOG2_E * triton.load(bias, rows.tokens[:, None], rows.heads[:, None], ages, mask=is_near)
    is_seen = ages >= 0 if rows.horizons is None else key_positions[None] <= rows.horizons[:, None]
    return jnp.where(is_seen if window is None else is_seen & (ages < window), scores, -jnp.inf)


def _spans(operands: Operands) -> list[range]:
    """The stored columns of a value, and then any more that a key has. Each is padded to a power of two by itself."""
    stored, head_dim = operands.pages.arrays["keys"].shape[-1], operands.queries.vectors.shape[-1]
    cut = (operands.pages.value_width or head_dim) * stored // head_dim
    return [span for span in (range(cut), range(cut, stored)) if span]


def columns_of(span: range) -> Int[Array, "1 columns"]:
    return span.start + triton.count(max(LEAST_DOT_LENGTH, power_of_two_above(len(span))))[None]


def _places(operands: Operands, rows: _Rows, span: range) -> list[tuple[tuple[Array, ...], Array]]:
    """Indexes and a mask for a span of queries or results. Each number in a stored column makes a part."""
    parts, columns = operands.queries.vectors.shape[-1] // operands.pages.arrays["keys"].shape[-1], columns_of(span)
    mask = rows.is_live[:, None] & (columns < span.stop)
    firsts, step = parts * columns, 1
    if operands.pages.cache_type == "int4":  # Four columns are a run: the halves of its even word, then of its odd.
        firsts, step = (columns >> 2) * NIBBLE_RUN + (columns & 1) * (NIBBLE_RUN // 2) + (columns >> 1 & 1), 2
    return [((rows.tokens[:, None], rows.heads[:, None], firsts + step * part), mask) for part in range(parts)]


def read_vectors(
    pages: KVPages,
    ptx: Ptx,
    name: str,
    span: range,
    slots: tuple[Array, ...],
    is_seen: Bool[Array, " keys"],
    dtype: jnp.dtype,
) -> list[Float[Array, "keys columns"]]:
    """A cache with scales gives multiples of `INTEGER_UNIT`."""
    (page_ids, kv_head, offsets), columns = slots, columns_of(span)
    mask = is_seen[:, None] & (columns < span.stop)
    stored = triton.load(pages.arrays[name], page_ids[:, None], kv_head, offsets[:, None], columns, mask=mask)
    if not pages.is_scaled and pages.cache_type not in _EXPONENT_BITS:
        return [decode_stored(stored, pages.cache_type, dtype)]
    # Float16 holds every 8-bit value exactly, so float32 loses nothing by way of it.
    pairs = Pairs(ptx, jnp.dtype(jnp.float16) if dtype == jnp.float32 else dtype)

    def floats(byte: int) -> Array:
        pair, shortfall = pairs.floats(stored, byte, byte + 2, _EXPONENT_BITS[pages.cache_type])
        return pair if shortfall == 1 else pairs.multiply(pair, pairs.both(shortfall))

    if pages.is_scaled:
        signs, fields, zero = _INTEGERS[pages.cache_type]
        unsigned = ptx.logic(lambda a, b, _: a ^ b, stored, signs * BOTH_HALVES, 0)
        parts = [pairs.integers(unsigned, byte, field, zero) for byte in range(2) for field in fields]
    else:
        parts = [floats(byte) for byte in range(2)]
    return [lax.bitcast_convert_type(part, pairs.dtype).astype(dtype) for part in parts]
