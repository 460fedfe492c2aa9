"""One layer's paged KV cache: how keys and values are stored in it, and how keys are scored."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxinfer.quant.encoding import PAGE_TOKENS, ArraySpec

CacheType = Literal["float32", "bfloat16", "float16", "int8", "fp8_e4m3", "fp8_e5m2"]

# Floats narrower than 32 bits are held as integers: XLA on the CPU copies a whole array of them to update a row.
_VALUE_AND_STORAGE: dict[CacheType, tuple[Any, Any]] = {
    "float32": (jnp.float32, np.float32),
    "bfloat16": (jnp.bfloat16, np.uint16),
    "float16": (jnp.float16, np.uint16),
    "int8": (jnp.int8, np.int8),
    "fp8_e4m3": (jnp.float8_e4m3fn, np.uint8),
    "fp8_e5m2": (jnp.float8_e5m2, np.uint8),
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KVPages:
    """`keys` and `values` are `[pages, kv_heads, PAGE_TOKENS, head_dim]`.

    An int8 cache also has float32 `key_scales` and `value_scales`, `[pages, kv_heads, PAGE_TOKENS]`.
    Slots past a sequence's end hold what another sequence left there, possibly NaN, and must not affect a result.
    A latent cache has no arrays of values: a value is the first `value_width` numbers of its key.
    """

    arrays: dict[str, Any]
    cache_type: CacheType = field(metadata={"static": True})
    value_width: int | None = field(default=None, metadata={"static": True})


class Scoring(NamedTuple):
    """The settings of `Kernels.paged_attention`, which defines them."""

    scale: float
    window: int | None = None
    soft_cap: float | None = None
    listed: bool = False

    @property
    def entry_tokens(self) -> int:
        """How many tokens one entry of the table stands for."""
        return 1 if self.listed else PAGE_TOKENS


class Sparsity(NamedTuple):
    """A token reads the `chosen` best groups of `group_tokens` neighbouring keys. A page holds whole groups."""

    group_tokens: int
    chosen: int


def page_specs(
    cache_type: CacheType, pages: int, kv_heads: int, head_dim: int, *, latent: bool = False
) -> dict[str, ArraySpec]:
    vectors = ArraySpec((pages, kv_heads, PAGE_TOKENS, head_dim), np.dtype(_VALUE_AND_STORAGE[cache_type][1]))
    specs = {"keys": vectors, "values": vectors}
    if cache_type == "int8":
        specs["key_scales"] = specs["value_scales"] = ArraySpec(vectors.shape[:-1], np.dtype(np.float32))
    return {name: spec for name, spec in specs.items() if not (latent and name.startswith("value"))}


def write_pages(
    pages: KVPages,
    keys: Float[Array, "tokens kv_heads head_dim"],
    values: Float[Array, "tokens kv_heads head_dim"] | None,
    slots: Int[Array, " tokens"],
) -> KVPages:
    """Stores each token at `page * PAGE_TOKENS + offset`. A negative slot stores nothing."""
    page_count, kv_heads = pages.arrays["keys"].shape[:2]
    # Scattering whole rows of a flat view keeps XLA from transposing the cache.
    rows = ((slots // PAGE_TOKENS)[:, None] * kv_heads + jnp.arange(kv_heads)) * PAGE_TOKENS
    row_count = page_count * kv_heads * PAGE_TOKENS
    rows = jnp.where(slots[:, None] < 0, row_count, rows + (slots % PAGE_TOKENS)[:, None]).reshape(-1)

    updates = {}
    updates["keys"], updates["key_scales"] = _encode(keys, pages.cache_type)
    if values is not None:
        updates["values"], updates["value_scales"] = _encode(values, pages.cache_type)
    written = {}
    for name, array in pages.arrays.items():
        flat = array.reshape(row_count, *array.shape[3:])
        written[name] = set_rows(flat, rows, updates[name].reshape(-1, *array.shape[3:])).reshape(array.shape)
    return replace(pages, arrays=written)


def read_keys(pages: KVPages, places: Int[Array, "..."]) -> Float[Array, "... head_dim"]:
    """In float32, from a cache of one head. A place that is out of range gives some other key."""
    stored = pages.arrays["keys"]
    keys = decode_stored(stored.reshape(-1, stored.shape[-1]).at[places].get(mode="clip"), pages.cache_type, np.float32)
    if pages.cache_type == "int8":
        keys *= pages.arrays["key_scales"].reshape(-1, 1).at[places].get(mode="clip")
    return keys


def set_rows(array: Array, rows: Int[Array, " count"], values: Array) -> Array:
    """In place. A row that is out of range stores nothing."""
    if len(rows) == 1:  # XLA would write one row in a form that it repeats for each reader, each on its own copy.
        rows, values = jnp.pad(rows, (0, 1), constant_values=-1), jnp.concatenate([values, values])
    return array.at[rows].set(values, mode="drop", wrap_negative_indices=False)


def _encode(vectors: Array, cache_type: CacheType) -> tuple[Array, Array]:
    value_type, storage_type = _VALUE_AND_STORAGE[cache_type]
    vectors = vectors.astype(jnp.float32)
    scales = jnp.max(jnp.abs(vectors), axis=-1) / 127
    if cache_type == "int8":
        return jnp.round(vectors / jnp.maximum(scales, 1e-30)[..., None]).astype(jnp.int8), scales
    largest = float(jnp.finfo(value_type).max)
    return jax.lax.bitcast_convert_type(jnp.clip(vectors, -largest, largest).astype(value_type), storage_type), scales


def decode_stored(stored: Array, cache_type: CacheType, dtype: Any) -> Array:
    """Stored keys or values as `dtype`, before any scale."""
    return jax.lax.bitcast_convert_type(stored, _VALUE_AND_STORAGE[cache_type][0]).astype(dtype)
