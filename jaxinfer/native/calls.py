"""Describes a kernel call to the C++ side. The records and the order of operands are those of src/calls.h."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxinfer.native.byte_codes import WIDE_ZERO, activation_rounding, byte_codes
from jaxinfer.quant.codebooks import LATTICES, table_values
from jaxinfer.quant.encoding import BLOCK_INPUTS, PAGE_TOKENS, TILE_OUTPUTS, Encoding, ceil_div
from jaxinfer.quant.kv import NIBBLE_RUN, KVPages, Scoring, Sparsity
from jaxinfer.quant.tensor import QuantizedTensor

RECORD_VERSION = 9
MOST_RANK_BYTES = 16 * 2**20
"""Groups are chosen for as many rows at a time as this holds the scores of."""

_KINDS = ("dense", "affine", "table", "lattice", "mixed")
_STORAGES = ("float32", "bfloat16", "float16", "int8", "fp8_e4m3", "fp8_e5m2", "e8m0", "int4")
_SCALE_STORAGES = {"float8_e4m3fn": "fp8_e4m3", "float8_e8m0fnu": "e8m0"}
_ARRAYS = (
    *("codes", "scales", "zeros", "offsets", "subscales", "suboffsets", "nibbles", "index_highs", "output_scales"),
    *("block_bits", "block_starts", "block_scales", "codebook_floats", "codebook_bytes"),
)
_STACKED = 1 << len(_ARRAYS)
_CACHE_ARRAYS = ("keys", "values", "key_scales", "value_scales")
_NO_WINDOW = 2**30
_ALIGNMENT_BYTES = 64
_RANK_BYTES, _WIDEST_VECTOR = 8, 16


class _Run(NamedTuple):
    """A piece of one row of packed activations: IntegerRun or FloatRun in src/tasks.h."""

    inputs: int
    nbytes: int


_INTEGER_RUN = _Run(inputs=256, nbytes=384)
_FLOAT_RUN = _Run(inputs=64, nbytes=256)


class Call(NamedTuple):
    target: str
    record: bytes
    operands: list[Any]
    result_shape: tuple[int, ...]
    """Results are float32."""
    scratch_bytes: int
    updated: int | None = None
    """The index of an operand that is changed in place."""


def matmul_call(x: Any, weights: Sequence[QuantizedTensor], row_counts: Any | None, *, exact: bool) -> Call:
    """`row_counts` has the rows of each expert, or is a scalar: the live rows of weights that are not stacked."""
    rows, inputs = x.shape
    stack = () if row_counts is None else row_counts.shape
    record = struct.pack("4i", rows, inputs, 0 if row_counts is None else row_counts.size, len(weights))
    operands = [x] if row_counts is None else [x, row_counts]
    for weight in weights:
        layers = () if weight.layer is None else weight.arrays["codes"].shape[:1]
        _check_shapes(weight, inputs, layers + stack)
        weight_record, arrays = _describe_weight(weight, exact)
        record += weight_record
        if weight.layer:
            record += struct.pack("2i", *layers, weight.layer.at)
            operands.append(weight.layer.indexes)
        operands += arrays
    outputs = sum(weight.padded_outputs for weight in weights)
    scratch_bytes = matmul_scratch_bytes(rows, inputs, [weight.encoding for weight in weights], exact=exact)
    return Call("jaxinfer_matmul", record, operands, (rows, outputs), scratch_bytes)


def matmul_scratch_bytes(rows: int, inputs: int, encodings: Sequence[Encoding], *, exact: bool) -> int:
    """The packed copies of `x` that one matmul makes, in a buffer that XLA owns."""
    packings = {activation_rounding(encoding) if _in_integers(encoding, exact) else None for encoding in encodings}
    runs = [_INTEGER_RUN if limits else _FLOAT_RUN for limits in packings]
    return _ALIGNMENT_BYTES + sum(rows * ceil_div(inputs, run.inputs) * run.nbytes for run in runs)


def attention_call(
    queries: Any,
    pages: KVPages,
    page_table: Any,
    query_starts: Any,
    context_lengths: Any,
    scoring: Scoring,
    sinks: Any | None = None,
    relative_bias: Any | None = None,
    horizons: Any | None = None,
) -> Call:
    tokens, heads, head_dim = queries.shape
    pool_pages, kv_heads = pages.arrays["keys"].shape[:2]
    sequences, max_pages = page_table.shape
    lengths_fit = query_starts.shape == (sequences + 1,) and context_lengths.shape == (sequences,)
    if heads % kv_heads or pages.head_dim != head_dim or not lengths_fit:
        raise ValueError(
            f"Queries {queries.shape}, keys {pages.arrays['keys'].shape}, page table {page_table.shape}, "
            f"query starts {query_starts.shape} and context lengths {context_lengths.shape} do not fit together."
        )
    terms = [array for array in (sinks, relative_bias) if array is not None]
    value_dim = pages.value_width or head_dim
    if value_dim > head_dim or any(array.shape[:2] != (tokens, heads) or array.dtype != np.float32 for array in terms):
        raise ValueError(f"Queries {queries.shape} do not fit values of {value_dim}, or the float32 sinks and bias.")
    if horizons is not None and (horizons.shape != (tokens,) or horizons.dtype != np.int32):
        raise ValueError(f"Queries {queries.shape} need an int32 horizon each; got {horizons.shape}.")
    if pages.cache_type == "int4" and (head_dim % NIBBLE_RUN or value_dim % NIBBLE_RUN):
        raise ValueError(f"An int4 cache cannot have keys of {head_dim} and values of {value_dim}.")
    sizes = tokens, heads, kv_heads, head_dim, value_dim, sequences, max_pages, pool_pages
    options = pages.value_width is not None, sinks is not None, 0 if relative_bias is None else relative_bias.shape[2]
    window, storage = min(scoring.window or _NO_WINDOW, _NO_WINDOW), _STORAGES.index(pages.cache_type)
    numbers = *sizes, window, scoring.listed, *options, horizons is not None, storage
    record = struct.pack("15i2f", *numbers, scoring.scale, scoring.soft_cap or 0)
    cache = [pages.arrays[name] for name in _CACHE_ARRAYS if name in pages.arrays]
    operands = [queries, page_table, query_starts, context_lengths, *cache, *terms] + [horizons] * (
        horizons is not None
    )
    return Call("jaxinfer_paged_attention", record, operands, (tokens, heads, value_dim), scratch_bytes=0)


def choosing_call(
    queries: Any, pages: KVPages, page_table: Any, sequences: Any, group_counts: Any, sparsity: Sparsity
) -> Call:
    (tokens, _, head_dim), keys = queries.shape, pages.arrays["keys"]
    rows_fit = sequences.shape == group_counts.shape == (tokens,)
    if (
        keys.shape[1:] != (1, PAGE_TOKENS, head_dim)
        or pages.cache_type == "int4"
        or head_dim % _WIDEST_VECTOR
        or not rows_fit
    ):
        raise ValueError(
            f"Queries {queries.shape}, keys {keys.shape}, sequences {sequences.shape} and group counts "
            f"{group_counts.shape} do not fit together."
        )
    storage = _STORAGES.index(pages.cache_type)
    record = struct.pack("9i", *queries.shape, *page_table.shape, len(keys), *sparsity, storage)
    cache = [pages.arrays[name] for name in ("keys", "key_scales") if name in pages.arrays]
    row_bytes = _RANK_BYTES * page_table.shape[1] * PAGE_TOKENS // sparsity.group_tokens
    scratch_bytes = row_bytes * max(1, min(tokens, MOST_RANK_BYTES // row_bytes))
    operands = [queries, page_table, sequences, group_counts, *cache]
    return Call("jaxinfer_choose_groups", record, operands, (tokens, sparsity.chosen), scratch_bytes)


def recurrence_call(rows: Sequence[Any], state: Any, runs: Sequence[Any], *, delta: bool) -> Call:
    """`rows` are the first five operands of `Kernels.recurrence`."""
    tokens, key_heads, _ = rows[0].shape
    slots, heads, key_dim, value_dim = state.shape
    sequences = len(runs[0]) - 1
    operands = [*rows, state, *runs]
    shapes = [operand.shape for operand in operands]
    keys, values, gates = (tokens, key_heads, key_dim), (tokens, heads, value_dim), (tokens, heads)
    fitting = [keys, keys, values, gates, gates, state.shape, (sequences + 1,), *[(sequences,)] * 3]
    if heads % key_heads or shapes != fitting or state.dtype != np.float32:
        raise ValueError(
            f"Rows {shapes[:5]}, a {state.dtype} state {state.shape} and runs {shapes[6:]} do not fit together."
        )
    record = struct.pack("8i", tokens, heads, key_heads, key_dim, value_dim, sequences, slots, delta)
    return Call("jaxinfer_recurrence", record, operands, values, scratch_bytes=0, updated=len(rows))


def _in_integers(encoding: Encoding, exact: bool) -> bool:
    """Dense weights and FP8 have too wide a range for bytes."""
    return not (exact or encoding.kind == "dense" or (encoding.kind == "table" and encoding.bits == 8))


def _check_shapes(weight: QuantizedTensor, inputs: int, stack: tuple[int, ...]) -> None:
    """The C++ side sees only addresses, and would read past an array of the wrong shape."""
    if inputs % BLOCK_INPUTS:
        raise ValueError(f"x has {inputs} inputs, which is not a whole number of blocks.")
    for name, spec in weight.encoding.array_specs(weight.padded_outputs, inputs).items():
        if name == "permutation":
            continue
        array = weight.arrays[name]
        if array.shape != stack + spec.shape or array.dtype != spec.dtype:
            raise ValueError(
                f"For {inputs} inputs, {name} should be {spec.dtype} {stack + spec.shape}, "
                f"not {array.dtype} {array.shape}."
            )


def _describe_weight(weight: QuantizedTensor, exact: bool) -> tuple[bytes, list[Any]]:
    encoding = weight.encoding
    in_integers = _in_integers(encoding, exact)
    arrays = dict(weight.arrays)
    bits, point_inputs, has_signs, byte_step = encoding.bits, 0, False, 1.0
    zero_point = encoding.zero_point if encoding.kind == "affine" else WIDE_ZERO
    if encoding.kind == "lattice":
        lattice = LATTICES[encoding.codebook]
        bits, point_inputs, has_signs = lattice.index_bits, lattice.point_inputs, lattice.signed
    if encoding.kind == "lattice" or (encoding.kind == "table" and in_integers):
        arrays["codebook_bytes"], byte_step, zero_point = byte_codes(encoding.codebook)
    elif encoding.kind == "table" and bits == 4:
        arrays["codebook_floats"] = table_values(encoding.codebook)
    elif encoding.kind == "table" and encoding.codebook != "fp8_e4m3":
        raise ValueError(f"The native kernels cannot decode the 8-bit table {encoding.codebook!r}.")
    present = [name for name in _ARRAYS if name in arrays]
    record = struct.pack(
        "11i4fI",
        _KINDS.index(encoding.kind),
        _STORAGES.index(_SCALE_STORAGES.get(encoding.float_type, encoding.float_type)),
        weight.padded_outputs // TILE_OUTPUTS,
        bits,
        encoding.group_size,
        encoding.subgroup_size,
        zero_point,
        point_inputs,
        has_signs,
        sum(1 << _ARRAYS.index(name) for name in present) | _STACKED * (weight.layer is not None),
        in_integers,
        byte_step,
        *(activation_rounding(encoding) if in_integers else (0, 0, 0, 0)),
    )
    return record, [arrays[name] for name in present]
