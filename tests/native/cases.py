"""Kernel calls that between them reach every inner loop, with results worked out in numpy."""

from dataclasses import replace
from functools import cache
from itertools import product
from typing import NamedTuple

import jax
import numpy as np

from jaxinfer.native.calls import Call, attention_call, choosing_call, matmul_call, recurrence_call
from jaxinfer.ops.workspace import RecurrenceShape
from jaxinfer.quant.decode import dequantize
from jaxinfer.quant.kv import Scoring, Sparsity
from jaxinfer.quant.pack import assemble, pack_planes
from tests.ops.attention_cases import CACHE_TYPES, INDEX_TYPES, attention_case, horizons_in_runs, random_terms
from tests.ops.recurrence_cases import MIXED, recurrence_case
from tests.ops.sparse_cases import choosing_case
from tests.random_tensors import ENCODINGS, random_experts, random_tensor

EXACT_ERROR = 1e-5
FAST_ERROR = 0.02


class Case(NamedTuple):
    name: str
    call: Call
    expected: np.ndarray
    allowed_error: float
    """Root mean square, as a share of the expected result's."""
    updated: np.ndarray | None = None
    """What becomes of the operand that is changed in place."""

    def check(self, result, updated=None):
        """Row by row and tile by tile, so that one wrong corner is not averaged away."""
        pieces = len(self.expected), -1, min(64, self.expected.shape[-1]) if self.expected.ndim == 2 else 1
        errors = np.sqrt(np.mean(np.square(np.asarray(result) - self.expected).reshape(pieces), axis=-1))
        assert errors.max() <= self.allowed_error * np.sqrt(np.mean(np.square(self.expected))), self.name
        if self.updated is not None:
            np.testing.assert_allclose(updated, self.updated, rtol=0, atol=self.allowed_error, err_msg=self.name)


@cache
def every_case():
    matmuls = *_encoding_cases(), *_extreme_cases(), _nan_case(), *_regular_cases(), *_expert_cases()
    return [*matmuls, *_attention_cases(), *_choosing_cases(), *_recurrence_cases()]


def _encoding_cases():
    """All encodings side by side. 7 rows decode in registers and 19 through a panel, in groups of every size."""
    tensors, matrices = zip(*(random_tensor(encoding, 128, 352) for encoding in ENCODINGS.values()), strict=True)
    for rows in (7, 19):
        x = np.random.default_rng(rows).normal(size=(rows, 352)).astype(np.float32)
        expected = x.astype(np.float64) @ np.concatenate(matrices).T
        yield Case(f"{rows} exact rows", matmul_call(x, tensors, None, exact=True), expected, EXACT_ERROR)
        yield Case(f"{rows} fast rows", matmul_call(x, tensors, None, exact=False), expected, FAST_ERROR)


def _extreme_cases():
    """The largest and smallest codes times the largest activations, which would overflow a sum in 16 bits."""
    for bits, group_size in product((4, 5, 6, 8), (16, 32)):
        encoding = replace(ENCODINGS["int4"], bits=bits, group_size=group_size, zero_point=2 ** (bits - 1))
        codes = np.repeat(np.resize(np.array([2**encoding.bits - 1, 0], np.uint8), (64, 1)), 64, axis=1)
        scales = np.ones((64, 64 // group_size), np.float16)
        tensor = assemble(encoding, 64, codes=pack_planes(codes, bits), scales=scales)
        for rows in (2, 16):
            x = np.repeat(np.resize(np.array([1, -1], np.float32), (rows, 1)), 64, axis=1)
            expected = x @ (codes.astype(np.float64) - encoding.zero_point).T
            yield Case(f"extreme {encoding}", matmul_call(x, [tensor], None, exact=False), expected, EXACT_ERROR)
    for name in ("iq2_s", "iq3_xxs", "mxfp4", "nvfp4", "iq4_nl", "exl2"):
        tensor, matrix = random_tensor(ENCODINGS[name], 64, 64)
        x = np.sign(matrix[:16])
        yield Case(f"aligned {name}", matmul_call(x, [tensor], None, exact=False), x @ matrix.T, FAST_ERROR)


def _nan_case():
    """FP8's two NaNs count as zero. Converted checkpoints may hold them."""
    codes = np.resize(np.array([0x7F, 0xFF, 0x38], np.uint8), (64, 32))
    tensor = assemble(ENCODINGS["fp8"], 32, codes=pack_planes(codes, 8), scales=np.ones((64, 1), np.float32))
    x = np.ones((1, 32), np.float32)
    return Case("NaN", matmul_call(x, [tensor], None, exact=True), x @ (codes == 0x38).T, EXACT_ERROR)


def _regular_cases():
    """Panels that take a shorter path: one scale for both halves of a lattice's block, and one width of mixed codes."""
    lattice, _ = random_tensor(ENCODINGS["iq3_s"], 64, 512)
    lattice.arrays["nibbles"][:, :8] = lattice.arrays["nibbles"][:, :8] % 16 * 0x11
    mixed, _ = random_tensor(ENCODINGS["exl2"], 64, 512)
    mixed.arrays["block_bits"][:] = widths = np.repeat([6, 3], 8)
    mixed.arrays["block_starts"][:] = np.cumsum(widths) - widths
    matrix = np.concatenate([dequantize(tensor) for tensor in (lattice, mixed)])
    for rows, exact in product((1, 19), (False, True)):
        x = np.random.default_rng(rows).normal(size=(rows, 512)).astype(np.float32)
        call = matmul_call(x, [lattice, mixed], None, exact=exact)
        yield Case(f"{rows} regular rows", call, x @ matrix.T, EXACT_ERROR if exact else FAST_ERROR)


def _expert_cases():
    rows_per_expert = np.array([3, 0, 137, 1], np.int32)
    stacks = [random_experts(ENCODINGS[name], 4, 64, 96) for name in ("q4_k", "bfloat16", "exl2", "iq4_nl")]
    matrices = np.concatenate([matrix for _, matrix in stacks], axis=1)
    x = np.random.default_rng(0).normal(size=(144, 96)).astype(np.float32)
    expected = np.zeros((144, 256))
    expected[:141] = np.einsum("ri,roi->ro", x[:141], matrices[np.repeat(np.arange(4), rows_per_expert)])
    call = matmul_call(x, [tensor for tensor, _ in stacks], rows_per_expert, exact=False)
    yield Case("experts", call, expected, FAST_ERROR)


def _attention_cases():
    short = [(1, 70), (37, 90), (2, 2), (4, 130)]
    shapes = [(short, 6, 2, 48, cache_type, None) for cache_type in CACHE_TYPES]
    shapes += [(short, 2, 2, 208, "int4", 21)]
    shapes += [(short, 2, 2, 80, "int8", 21), (short, 7, 1, 10, "float16", 5), (short, 1, 1, 256, "float32", None)]
    shapes += [([(1, 1100), (9, 700)], 2, 1, 16, "float16", window) for window in (None, 600)]  # Split by keys.
    for sequences, heads, kv_heads, head_dim, cache_type, window in shapes:
        sizes = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "cache_type": cache_type, "window": window}
        arguments, expected = attention_case(sequences, tokens=48, **sizes)
        call = attention_call(*jax.device_get(arguments), Scoring(head_dim**-0.5, window))
        yield Case(f"attention {sizes}", call, expected, 10 * EXACT_ERROR)
    horizons, sizes = horizons_in_runs(short, 48, run=13), {"heads": 4, "kv_heads": 2, "head_dim": 32, "window": 9}
    arguments, expected = attention_case(short, tokens=48, cache_type="float16", horizons=horizons, **sizes)
    call = attention_call(*jax.device_get(arguments), Scoring(32**-0.5, 9), horizons=horizons)
    yield Case("attention with horizons", call, expected, 10 * EXACT_ERROR)
    terms, sizes = random_terms(48, 6, extent=30), {"heads": 6, "kv_heads": 1, "head_dim": 48, "value_width": 32}
    for cache_type in ("int8", "int4"):
        arguments, expected = attention_case(short, tokens=48, cache_type=cache_type, window=None, terms=terms, **sizes)
        scoring = Scoring(48**-0.5, soft_cap=terms["soft_cap"])
        call = attention_call(*jax.device_get(arguments), scoring, terms["sinks"], terms["relative_bias"])
        yield Case(f"latent {cache_type} attention with every term", call, expected, 10 * EXACT_ERROR)


def _choosing_cases():
    for cache_type in INDEX_TYPES:
        sparsity = Sparsity(4, 7)
        arguments, expected = choosing_case(cache_type, rows=3, context=1100, sparsity=sparsity, index_heads=5)
        yield Case(f"choosing from {cache_type}", choosing_call(*arguments, sparsity), expected, 0)


def _recurrence_cases():
    """Every instruction set cuts 127 columns into strips of every width."""
    for delta in (True, False):
        shape = RecurrenceShape(4, 2, 12, 127, delta)
        (*rows, state, runs), (expected, updated) = recurrence_case(MIXED, shape, tokens=140)
        yield Case(str(shape), recurrence_call(rows, state, runs, delta=delta), expected, EXACT_ERROR, updated)
