import numpy as np
import pytest

from jaxinfer.formats.checkpoint import StoredTensor
from jaxinfer.formats.gguf.tensor_types import TENSOR_TYPES
from jaxinfer.formats.reordering import reorder_inputs, take_inputs, take_outputs
from jaxinfer.quant.slicing import slice_outputs
from tests.formats.folders import UP, fixture, matrix, opened
from tests.formats.schemes.test_fixtures import ALL, ONE_OF_EACH
from tests.marks import slow_but
from tests.random_tensors import random_tensor

ENCODINGS = {kind.name: kind.encoding for kind in TENSOR_TYPES.values()}


@pytest.mark.parametrize("name", slow_but(ALL, *ONE_OF_EACH))
def test_taking_outputs_changes_no_weight_in_any_scheme(name):
    tensors = opened(fixture(name)).tensors
    tensor = tensors.get(f"{UP}.weight") or tensors["model.layers.0.self_attn.q_proj.weight"]
    rows = np.r_[70:100, 3:9, 1, 16:64]
    np.testing.assert_array_equal(matrix(take_outputs(tensor, rows), 5, 80), matrix(tensor)[rows[5:80]])


@pytest.mark.parametrize("name", slow_but(ENCODINGS, "F16", "Q4_K", "Q6_K", "IQ3_S"))
@pytest.mark.parametrize("length", [128, 16])
def test_reordering_inputs_changes_no_weight_and_moves_whole_blocks_once(name, length):
    packed, _ = random_tensor(ENCODINGS[name], 70, 768)
    tensor = StoredTensor((70, 768), packed.encoding, "file", 0, lambda *rows: slice_outputs(packed, *rows), None)
    order = np.random.default_rng(0).permutation(768 // length)

    reordered = reorder_inputs(tensor, order)

    np.testing.assert_array_equal(matrix(reordered), matrix(tensor).reshape(70, -1, length)[:, order].reshape(70, -1))
    assert reordered.encoding.permuted == (length == 16)


@pytest.mark.parametrize("name", slow_but(ENCODINGS, "Q4_K"))
def test_taking_inputs_changes_no_weight(name):
    packed, _ = random_tensor(ENCODINGS[name], 70, 768)
    tensor = StoredTensor((70, 768), packed.encoding, "file", 0, lambda *rows: slice_outputs(packed, *rows), None)
    np.testing.assert_array_equal(matrix(take_inputs(tensor, range(384, 768))), matrix(tensor)[:, 384:])
