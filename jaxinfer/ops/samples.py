"""Random operands on which kernels are compared and timed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from jaxinfer.ops.contract import Runs
from jaxinfer.ops.workspace import AttentionShape, IndexShape, RecurrenceShape
from jaxinfer.quant.codebooks import LATTICES
from jaxinfer.quant.encoding import BLOCK_INPUTS, BYTE_FLOATS, PAGE_TOKENS, Encoding, ceil_div
from jaxinfer.quant.kv import CacheType, KVPages, page_specs
from jaxinfer.quant.pack import SCALE_DTYPES
from jaxinfer.quant.small_floats import MXFP4, MXFP8, NVFP4, fp8
from jaxinfer.quant.tensor import QuantizedTensor

ENCODINGS = {
    "float32": Encoding("dense", "float32"),
    "float16": Encoding("dense", "float16"),
    "bfloat16": Encoding("dense", "bfloat16"),
    "int4": Encoding("affine", bits=4, group_size=32, zero_point=8),
    "int8": Encoding("affine", bits=8, group_size=32, zero_point=128),
    "int8_per_channel": Encoding("affine", "float32", bits=8, group_size=4096, zero_point=128),
    "int4_group_48": Encoding("affine", "bfloat16", bits=4, group_size=48, zero_point=8),
    "gptq2": Encoding("affine", bits=2, group_size=16, has_zeros=True),
    "gptq3": Encoding("affine", bits=3, group_size=128, has_zeros=True),
    "gptq4": Encoding("affine", bits=4, group_size=128, has_zeros=True),
    "gptq8": Encoding("affine", bits=8, group_size=64, has_zeros=True),
    "q1_0": Encoding("affine", bits=1, group_size=128, zero_point=1),
    "q4_1": Encoding("affine", bits=4, group_size=32, has_offsets=True),
    "q5_0": Encoding("affine", bits=5, group_size=32, zero_point=16),
    "q5_1": Encoding("affine", bits=5, group_size=32, has_offsets=True),
    "q2_k": Encoding("affine", bits=2, group_size=256, subgroup_size=16, has_offsets=True),
    "q3_k": Encoding("affine", bits=3, group_size=256, subgroup_size=16, zero_point=4),
    "q4_k": Encoding("affine", bits=4, group_size=256, subgroup_size=32, has_offsets=True),
    "q5_k": Encoding("affine", bits=5, group_size=256, subgroup_size=32, has_offsets=True),
    "q6_k": Encoding("affine", bits=6, group_size=256, subgroup_size=16, zero_point=32),
    "nf4": Encoding("table", "float32", bits=4, group_size=64, codebook="nf4"),
    "fp4": Encoding("table", "float32", bits=4, group_size=64, codebook="fp4"),
    "iq4_nl": Encoding("table", bits=4, group_size=32, codebook="iq4"),
    "iq4_xs": Encoding("table", bits=4, group_size=256, subgroup_size=32, codebook="iq4"),
    "mxfp4": MXFP4,
    "mxfp4_of_version_1": Encoding("table", "bfloat16", bits=4, group_size=32, codebook="mxfp4"),
    "fp8": fp8(128),
    "fp8_group_48": fp8(48, "bfloat16"),
    "nvfp4": NVFP4,
    "mxfp8": MXFP8,
    **{name: Encoding("lattice", group_size=256, codebook=name) for name in LATTICES},
    "exl2": Encoding("mixed"),
}
"""One of each sort of encoding that a reader can make."""

_FLOAT8_TYPES = {"fp8_e4m3": ml_dtypes.float8_e4m3fn, "fp8_e5m2": ml_dtypes.float8_e5m2}
_SCALE = 1 / 256
_MIXED_WIDTHS = (8, 3, 5, 2, 6, 4)


@dataclass(frozen=True, kw_only=True)
class AttentionUse(AttentionShape):
    """How a model calls `paged_attention` on one device."""

    cache_type: CacheType
    has_horizons: bool = False


@dataclass(frozen=True, kw_only=True)
class IndexUse(IndexShape):
    """How a model calls `choose_groups`."""

    cache_type: CacheType


def random_floats(shape: tuple[int, ...], dtype: str, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def random_weight(encoding: Encoding, outputs: int, inputs: int, experts: int | None = None) -> QuantizedTensor:
    """Every scale and code differs from its neighbours, so that a wrong index shows."""
    random, stack = np.random.default_rng(1), () if experts is None else (experts,)
    widths = np.resize(_MIXED_WIDTHS, ceil_div(inputs, BLOCK_INPUTS))
    if encoding.kind == "mixed":
        encoding = replace(encoding, mixed_rows=int(widths.sum()))
    per_block = {"block_bits": widths, "block_starts": np.cumsum(widths) - widths, "block_scales": _SCALE / widths}

    def fill(name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        if name in per_block:
            return np.broadcast_to(per_block[name], shape).astype(dtype)
        if name in ("scales", "offsets") or encoding.kind == "dense":
            values = (random.random(shape, np.float32) - 0.5) * np.float32(_SCALE)
            if encoding.float_type in BYTE_FLOATS:  # They have no sign, and E4M3 ends not far below `_SCALE`.
                values = (np.abs(values) + np.float32(_SCALE / 16)) * (16 if "e4m3" in encoding.float_type else 1)
            return values.astype(SCALE_DTYPES[encoding.float_type]).view(dtype)
        if name == "output_scales":
            return ((random.random(shape, np.float32) + 0.5) * np.float32(_SCALE)).view(dtype)
        if name == "zeros":
            return random.integers(1 << encoding.bits, size=shape, dtype=dtype)
        if name == "codes" and encoding.codebook == "fp8_e4m3":  # No weight is NaN.
            codes = random.integers(256, size=(*shape, 4), dtype=np.uint8)
            return (codes - (codes & 0x7F == 0x7F)).view(dtype)[..., 0]
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)

    specs = encoding.array_specs(outputs, inputs)
    arrays = {name: fill(name, stack + shape, dtype) for name, (shape, dtype) in specs.items()}
    return QuantizedTensor(arrays, encoding, outputs, inputs)


def random_batch(use: AttentionUse, sequences: Sequence[tuple[int, int]], tokens: int, dtype: str) -> tuple:
    """The arguments of `paged_attention`, over scattered pages. A sequence is its new rows and its context length."""
    random = np.random.default_rng(2)
    rows, contexts = np.array(sequences, np.int32).T
    page_counts = -(-contexts // PAGE_TOKENS)
    page_table = np.zeros((len(sequences), page_counts.max()), np.int32)
    page_table[np.arange(page_counts.max()) < page_counts[:, None]] = random.permutation(page_counts.sum())

    def fill(shape: tuple[int, ...], stored: np.dtype) -> np.ndarray:
        if use.cache_type not in ("int8", "int4"):
            return (
                random.standard_normal(shape, np.float32)
                .astype(_FLOAT8_TYPES.get(use.cache_type, use.cache_type))
                .view(stored)
            )
        if stored == np.int8:
            return random.integers(-127, 128, shape, stored)
        return (random.uniform(0.005, 0.02, shape) * (16 if use.cache_type == "int4" else 1)).astype(stored)

    specs = page_specs(use.cache_type, int(page_counts.sum()), use.kv_heads, use.head_dim, use.value_width)
    pages = KVPages({name: fill(*spec) for name, spec in specs.items()}, use.cache_type, use.value_width)
    starts = np.cumsum([0, *rows], dtype=np.int32)
    if use.listed:
        places = page_table[:, :, None] * PAGE_TOKENS + random.permutation(PAGE_TOKENS).astype(np.int32)
        page_table = places.reshape(len(sequences), -1)
    return random_floats((tokens, use.heads, use.head_dim), dtype), pages, page_table, starts, contexts


def random_index(use: IndexUse, tokens: int, dtype: str) -> tuple:
    """The arrays of `choose_groups`. Rows take turns between two sequences, and the first has nothing to choose."""
    group_tokens, chosen = use.sparsity
    most_groups = 3 * chosen + 5
    keys = AttentionUse(use.heads, 1, use.head_dim, None, value_width=use.head_dim, cache_type=use.cache_type)
    queries, pages, page_table, *_ = random_batch(keys, [(1, most_groups * group_tokens)] * 2, tokens, dtype)
    counts = np.linspace(chosen, most_groups, tokens).astype(np.int32)
    return queries, pages, page_table, np.arange(tokens, dtype=np.int32) % 2, counts


def random_recurrence(shape: RecurrenceShape, runs: Runs, tokens: int) -> tuple:
    """The arguments of `recurrence`. Decays range from slight to strong, and padding holds NaN."""
    random = np.random.default_rng(3)
    queries, keys = random.standard_normal((2, tokens, shape.key_heads, shape.key_dim), np.float32)
    queries, keys = (each / np.linalg.norm(each, axis=-1, keepdims=True) for each in (queries, keys))
    values = random_floats((tokens, shape.heads, shape.value_dim), "float32")
    log_decays = -np.exp(random.uniform(-12, 1, (tokens, shape.heads))).astype(np.float32)
    rows = queries, keys, values, log_decays, random.random((tokens, shape.heads), np.float32)
    for array in rows:
        array[runs.query_starts[-1] :] = np.nan
    slots = 1 + int(max(*runs.sources, *runs.slots))
    return *rows, random.standard_normal((slots, shape.heads, shape.key_dim, shape.value_dim), np.float32), runs
