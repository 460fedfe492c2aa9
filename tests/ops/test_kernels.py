"""Every kernel on every back end, the reference included, against numbers worked out in numpy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxinfer.ops import reference
from jaxinfer.ops.backends import make_kernels
from jaxinfer.pallas import triton
from jaxinfer.quant.encoding import BLOCK_INPUTS, TILE_OUTPUTS
from tests.marks import slow_but
from tests.ops.attention_cases import CACHE_TYPES, attention_case, horizons_in_runs, random_terms
from tests.random_tensors import ENCODINGS, random_experts, random_tensor

slow = pytest.mark.slow
# Of the worst row, as a share of the result's root mean square.
ROUNDING = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1.5e-2}
INT8_ACTIVATIONS = 2e-2
ONE_OF_EACH_DECODE = ("bfloat16", "int4", "gptq3", "q5_k", "nf4", "fp8", "iq2_s", "exl2")


def assert_close(actual, expected, backend, dtype="float32"):
    assert actual.shape == expected.shape
    errors = (np.asarray(actual).astype(np.float64) - expected).reshape(len(expected), -1)
    worst = np.sqrt(np.mean(errors**2, axis=1).max() / np.mean(expected[expected != 0] ** 2))
    assert worst < (INT8_ACTIVATIONS if backend == "native_fast" else ROUNDING[dtype])
    assert not np.any(errors[(expected == 0).reshape(errors.shape)]), "padding must be exactly zero"


def activations(rows, inputs, dtype="float32", padding_rows=0):
    values = np.random.default_rng(1).normal(size=(rows, inputs))
    return np.pad(values, ((0, padding_rows), (0, -inputs % BLOCK_INPUTS))).astype(dtype)


def product(x, matrix):
    values = x[:, : matrix.shape[1]].astype(np.float64) @ matrix.T
    return np.pad(values, ((0, 0), (0, -len(matrix) % TILE_OUTPUTS)))


def check_matmul(kernels, backend, names, x, inputs, outputs):
    weights, matrices = zip(*map(random_tensor, map(ENCODINGS.get, names), outputs, [inputs] * len(names)), strict=True)
    actual = kernels.matmul(x, list(weights), x.dtype)
    assert actual.dtype == x.dtype
    assert_close(actual, np.hstack([product(x, matrix) for matrix in matrices]), backend, x.dtype.name)


def check_experts(kernels, backend, name, counts, rows, dtype, inputs=96):
    stack, matrices = random_experts(ENCODINGS[name], len(counts), 70, inputs)
    for array_name in ("scales", "block_scales", "codes"):  # All ones are NaN in every float type.
        if array_name in stack.arrays:
            stack.arrays[array_name].view(np.uint8)[np.equal(counts, 0)] = 0xFF
    x, ends = activations(rows, inputs, dtype), np.cumsum(counts)
    expected = np.zeros((rows, stack.padded_outputs))
    for matrix, count, end in zip(matrices, counts, ends, strict=True):
        expected[end - count : end] = product(x[end - count : end], matrix)
    actual = kernels.expert_matmul(x, [stack, stack], np.array(counts, np.int32), x.dtype)
    assert_close(actual, np.hstack([expected, expected]), backend, dtype)


def check_attention(kernels, backend, sequences, dtype="float32", **settings):
    settings = {"heads": 6, "kv_heads": 2, "head_dim": 32, "cache_type": dtype, "window": None} | settings
    operands, expected = attention_case(sequences, dtype=jnp.dtype(dtype), **settings)
    scale, terms = settings["head_dim"] ** -0.5, settings.get("terms", {})
    actual = kernels.paged_attention(
        *operands, scale=scale, window=settings["window"], horizons=settings.get("horizons"), **terms
    )
    assert actual.dtype == dtype
    assert_close(actual, expected, backend, dtype)


@pytest.mark.parametrize("backend", ["native", "native_fast"])
@pytest.mark.parametrize("name", ENCODINGS)
def test_native_kernels_multiply_every_encoding(kernels, backend, name):
    check_matmul(kernels, backend, [name], activations(3, 340, padding_rows=1), 340, [70])


@pytest.mark.parametrize("backend", ["pallas"])
@pytest.mark.parametrize("name", slow_but(ENCODINGS, *ONE_OF_EACH_DECODE))
def test_pallas_multiplies_every_encoding(kernels, backend, name):
    check_matmul(kernels, backend, [name], activations(3, 340, "bfloat16", padding_rows=1), 340, [70])


@slow
@pytest.mark.parametrize("backend", ["reference", "pallas"])
@pytest.mark.parametrize("name", ONE_OF_EACH_DECODE)
def test_every_decode_is_exact_in_float32(kernels, backend, name):
    check_matmul(kernels, backend, [name], activations(3, 340), 340, [70])


@pytest.mark.smoke
def test_one_token_meets_inputs_long_enough_to_be_split(kernels, backend):
    check_matmul(kernels, backend, ["int4"], activations(1, 1100), 1100, [64])


def test_unlike_weights_share_a_call_whose_rows_no_tile_divides(kernels, backend):
    x = activations(130, 100, "float16", padding_rows=5)
    check_matmul(kernels, backend, ["int8", "float16"], x, 100, [130, 1])


@pytest.mark.parametrize(("rows", "inputs", "counts"), [(4, 1100, (0, 3, 4)), (70, 96, (0, 1, 32, 33, 70))])
def test_rows_past_the_live_ones_give_zeros_whatever_they_hold(kernels, backend, rows, inputs, counts):
    weight, matrix = random_tensor(ENCODINGS["int4"], 70, inputs)
    for live_rows in counts:
        x = activations(rows, inputs)
        expected = product(x, matrix)
        x[live_rows:], expected[live_rows:] = np.nan, 0
        actual = kernels.matmul(x, [weight], x.dtype, np.int32(live_rows))
        if live_rows:
            assert_close(actual, expected, backend)
        else:
            np.testing.assert_array_equal(actual, expected)


@pytest.mark.interpreted
@pytest.mark.parametrize("backend", ["pallas"])
@pytest.mark.parametrize(("rows", "blocks_run"), [(16, 1), (96, 2)])
def test_pallas_runs_only_the_row_blocks_that_have_live_rows(kernels, monkeypatch, rows, blocks_run):
    launch, store, counts, stores = triton.launch, triton.store, [], []

    def watched_launch(kernel, operands, *arguments, **settings):
        counts.append(operands[1])
        return launch(kernel, operands, *arguments, **settings)

    def watched_store(*arguments, **settings):
        jax.debug.callback(lambda: stores.append(None))
        store(*arguments, **settings)

    monkeypatch.setattr(triton, "launch", watched_launch)
    monkeypatch.setattr(triton, "store", watched_store)
    weight, _ = random_tensor(ENCODINGS["int4"], 64, 32)
    kernels.matmul(activations(rows, 32), [weight], np.float32, np.int32(rows // 2)).block_until_ready()
    jax.effects_barrier()
    assert len(stores) == blocks_run
    assert (counts[0] is None) == (rows == 16), "a lone row block takes no count"


def test_the_reference_cuts_a_weight_into_slices_that_overlap(monkeypatch):
    monkeypatch.setitem(reference.SLICE_WEIGHTS, "cpu", 3 * 64 * TILE_OUTPUTS)
    kernels = make_kernels("reference", platform="cpu", exact=True)
    check_matmul(kernels, "reference", ["q4_1"], activations(5, 64), 64, [7 * TILE_OUTPUTS - 9])


def test_experts_without_rows_are_not_read_and_spare_rows_give_zeros(kernels, backend):
    check_experts(kernels, backend, "int4", [0, 37, 1, 0, 2], rows=43, dtype="float32")


@slow
@pytest.mark.parametrize(
    ("name", "counts", "rows", "inputs"),
    [("exl2", [0, 1, 1], 2, 96), ("bfloat16", [150, 0, 3], 160, 96), ("q4_k", [0, 0, 0, 0, 1], 1, 1056)],
)
def test_experts_run_in_16_bits(kernels, backend, name, counts, rows, inputs):
    check_experts(kernels, backend, name, counts, rows, "bfloat16", inputs)


@pytest.mark.smoke
def test_prompts_and_decodes_share_a_batch_over_scattered_part_filled_pages(kernels, backend):
    check_attention(kernels, backend, [(1, 300), (50, 75), (1, 1), (3, 16)], "float16", tokens=64)


@pytest.mark.parametrize("backend", ["reference", "pallas", "native"])
@pytest.mark.parametrize(("dtype", "window"), [("bfloat16", 20), pytest.param("float32", None, marks=slow)])
def test_tokens_see_ahead_to_their_horizons_and_back_through_their_own_window(kernels, backend, dtype, window):
    sequences = [(1, 300), (70, 620), (3, 16), (1, 1)]
    horizons = horizons_in_runs(sequences, 80, run=29)
    check_attention(kernels, backend, sequences, dtype, tokens=80, window=window, horizons=horizons)


def test_one_token_sees_only_its_window_of_a_long_context(kernels, backend):
    check_attention(kernels, backend, [(1, 900)], tokens=1, window=600, head_dim=48, cache_type="int8")


@pytest.mark.parametrize("backend", ["reference", "pallas", "native"])
@pytest.mark.parametrize("cache_type", [t if "fp8" in t else pytest.param(t, marks=slow) for t in CACHE_TYPES])
def test_every_cache_type_is_read_exactly(kernels, backend, cache_type):
    check_attention(kernels, backend, [(2, 40), (1, 17)], tokens=4, cache_type=cache_type)


@slow
@pytest.mark.parametrize("backend", ["reference", "pallas", "native"])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window", "cache_type"),
    [(1, 1, 16, 1, "bfloat16"), (7, 1, 80, 20, "int8"), (2, 2, 256, None, "fp8_e4m3"), (24, 1, 64, 33, "bfloat16")],
)
def test_any_heads_and_window_attend(kernels, backend, heads, kv_heads, head_dim, window, cache_type):
    shape = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim}
    sequences = [(35, 600), (1, 64), (9, 9)]
    check_attention(kernels, backend, sequences, "bfloat16", tokens=48, window=window, cache_type=cache_type, **shape)


@pytest.mark.parametrize("backend", ["reference", "pallas", "native"])
@pytest.mark.parametrize(
    ("dtype", "cache_type", "window"), [("float32", "int8", None), pytest.param("float16", "float16", 40, marks=slow)]
)
def test_scores_are_capped_and_biased_and_share_the_softmax_with_a_sink(kernels, backend, dtype, cache_type, window):
    """The first context is long enough to be split, and only one of its parts may count the sink."""
    settings = {"terms": random_terms(48, 6, extent=30), "cache_type": cache_type, "window": window}
    check_attention(kernels, backend, [(1, 900), (40, 75), (1, 1), (3, 16)], dtype, tokens=48, **settings)


@pytest.mark.parametrize("backend", ["reference", "pallas", "native"])
@pytest.mark.parametrize(
    ("heads", "head_dim", "value_width", "cache_type"),
    [
        (4, 48, 32, "int8"),
        pytest.param(20, 576, 512, "int4", marks=slow),
        pytest.param(20, 576, 512, "float16", marks=slow),
        pytest.param(3, 28, 20, "fp8_e4m3", marks=slow),
        pytest.param(8, 512, None, "float16", marks=slow),
    ],
)
def test_latent_caches_and_the_widest_heads_attend(kernels, backend, heads, head_dim, value_width, cache_type):
    shape = {"heads": heads, "kv_heads": 1, "head_dim": head_dim, "value_width": value_width}
    check_attention(kernels, backend, [(1, 600), (33, 50)], "float16", tokens=36, cache_type=cache_type, **shape)


@slow
def test_a_batch_of_padding_alone_gives_zeros(kernels):
    shape = {"heads": 2, "kv_heads": 1, "head_dim": 16}
    operands, _ = attention_case([], tokens=40, cache_type="float16", window=None, dtype=np.float16, **shape)
    np.testing.assert_array_equal(kernels.paged_attention(*operands, scale=1.0, window=None), 0)


def test_the_suite_notices_a_read_out_of_bounds(stray_accesses):
    def kernel(values, out):
        triton.store(out, triton.count(4), values=triton.load(values, triton.count(4) + 1))

    values = jnp.zeros(4)
    triton.launch(kernel, (values,), values, name="stray", grid=(1,), warps=1, stages=1, interpret=True).tolist()
    assert stray_accesses.pop() == (4,)
