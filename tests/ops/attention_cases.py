"""Ragged batches over scattered pages, and their attention worked out in numpy."""

import jax
import ml_dtypes
import numpy as np

from jaxinfer.quant.encoding import PAGE_TOKENS, ceil_div
from jaxinfer.quant.kv import KVPages, page_specs

VALUE_TYPES = {
    "float32": np.float32,
    "bfloat16": ml_dtypes.bfloat16,
    "float16": np.float16,
    "fp8_e4m3": ml_dtypes.float8_e4m3fn,
    "fp8_e5m2": ml_dtypes.float8_e5m2,
}
INDEX_TYPES = [*VALUE_TYPES, "int8"]
CACHE_TYPES = [*INDEX_TYPES, "int4"]


def random_terms(tokens, heads, extent):
    """Every optional term of a score."""
    random = np.random.default_rng(1)
    sinks, bias = random.normal(2, 2, (tokens, heads)), random.normal(size=(tokens, heads, extent))
    return {"soft_cap": 1.5, "sinks": sinks.astype(np.float32), "relative_bias": bias.astype(np.float32)}


def horizons_in_runs(sequences, tokens, run):
    """Each token sees to the end of its run of positions."""
    own = [
        np.minimum(np.arange(context - rows, context) // run * run + run, context) - 1 for rows, context in sequences
    ]
    return np.pad(np.concatenate(own), (0, tokens - sum(map(len, own)))).astype(np.int32)


def attention_case(
    sequences,
    *,
    tokens,
    heads,
    kv_heads,
    head_dim,
    cache_type,
    window,
    dtype=np.float32,
    value_width=None,
    terms=None,
    horizons=None,
):
    """`sequences` are pairs of new rows and context length. Returns the arguments and the expected result.

    Every slot that no token sees holds NaN.
    """
    random = np.random.default_rng(0)
    page_counts = [ceil_div(context, PAGE_TOKENS) for _, context in sequences]
    free_pages = iter(1 + random.permutation(sum(page_counts) + 2))
    specs = page_specs(cache_type, sum(page_counts) + 3, kv_heads, head_dim, value_width)
    arrays = {
        name: np.full(spec.nbytes, 0xFF, np.uint8).view(spec.dtype).reshape(spec.shape) for name, spec in specs.items()
    }
    page_table = np.zeros((len(sequences) + 2, max(page_counts, default=0) + 1), np.int32)
    queries = random.normal(size=(tokens, heads, head_dim)).astype(dtype)
    expected = np.zeros((tokens, heads, value_width or head_dim))
    starts = np.cumsum([0] + [rows for rows, _ in sequences] + [0, 0]).astype(np.int32)

    for index, (rows, context) in enumerate(sequences):
        seen = np.arange(max(0, context - rows - (window or context) + 1), context)
        for column in np.unique(seen // PAGE_TOKENS):
            page_table[index, column] = next(free_pages)
        slots = page_table[index, seen // PAGE_TOKENS], slice(None), seen % PAGE_TOKENS
        keys = store_random(arrays, "key", slots, cache_type, random)
        if value_width and "value_scales" in arrays:
            factors = random.uniform(0.5, 2, keys.shape[:-1])
            arrays["value_scales"][slots] = arrays["key_scales"][slots] * factors
            keys[..., :value_width] *= factors[..., None]
        values = keys[..., :value_width] if value_width else store_random(arrays, "value", slots, cache_type, random)
        keys, values = (np.repeat(vectors, heads // kv_heads, axis=1) for vectors in (keys, values))
        own = slice(starts[index], starts[index + 1])
        ages = np.arange(context - rows, context)[:, None] - seen
        scores = np.einsum("rhd,khd->hrk", queries[own].astype(np.float64), keys) * head_dim**-0.5
        sink_weights = 0
        if terms:
            bias = np.pad(terms["relative_bias"][own], ((0, 0), (0, 0), (0, context))).swapaxes(0, 1)
            scores = terms["soft_cap"] * np.tanh(scores / terms["soft_cap"]) + np.take_along_axis(bias, ages[None], 2)
            sink_weights = np.exp(terms["sinks"][own].T[..., None])
        is_reached = ages >= 0 if horizons is None else seen <= horizons[own, None]
        weights = np.where(is_reached & (ages < (window or context)), np.exp(scores), 0)
        expected[own] = np.einsum("hrk,khd->rhd", weights / (weights.sum(2, keepdims=True) + sink_weights), values)

    lengths = np.array([context for _, context in sequences] + [0, 0], np.int32)
    return jax.device_put((queries, KVPages(arrays, cache_type, value_width), page_table, starts, lengths)), expected


def store_random(arrays, name, slots, cache_type, random):
    """Fills the slots, and returns what they stand for."""
    stored = arrays[f"{name}s"]
    shape = stored[slots].shape
    if cache_type == "int8":
        stored[slots] = random.integers(-127, 128, shape)
        arrays[f"{name}_scales"][slots] = random.uniform(0.005, 0.02, shape[:-1])
        return stored[slots] * arrays[f"{name}_scales"][slots][..., None].astype(np.float64)
    if cache_type == "int4":
        codes = random.integers(-8, 8, (*shape[:-1], shape[-1] // 8, 16))
        words = [sum((codes[..., 2 * nibble + word] & 15) << 4 * nibble for nibble in range(8)) for word in range(2)]
        stored[slots] = np.stack(words, axis=-1).astype("<u4").view(np.int8).reshape(shape)
        arrays[f"{name}_scales"][slots] = random.uniform(0.1, 0.3, shape[:-1]) * random.choice([-1, 1], shape[:-1])
        return codes.reshape(*shape[:-1], -1) * arrays[f"{name}_scales"][slots][..., None].astype(np.float64)
    vectors = random.normal(size=shape).astype(VALUE_TYPES[cache_type])
    stored[slots] = vectors.view(stored.dtype)
    return vectors.astype(np.float64)
