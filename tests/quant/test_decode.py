import jax
import numpy as np
import pytest

from jaxinfer.quant.decode import dequantize, take_rows
from tests.random_tensors import ENCODINGS, random_tensor


@pytest.mark.parametrize("name", ENCODINGS)
def test_a_tensor_and_chosen_rows_decode_to_the_matrix_that_was_packed(name):
    tensor, matrix = random_tensor(ENCODINGS[name], outputs=70, inputs=340)
    ids = np.array([69, 0, 64, 0, 63])

    whole, rows = jax.jit(lambda tensor, ids: (dequantize(tensor), take_rows(tensor, ids)))(tensor, ids)

    np.testing.assert_allclose(whole, matrix, rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(rows, matrix[ids], rtol=1e-6, atol=1e-6)
