"""Small dense tensors that no file holds as they are, and that are worked out whenever they are read."""

from collections.abc import Callable
from math import prod

import numpy as np

from jaxinfer.formats.checkpoint import StoredTensor
from jaxinfer.quant.encoding import Encoding, FloatType
from jaxinfer.quant.pack import FLOAT_DTYPES, pack_dense
from jaxinfer.quant.tensor import QuantizedTensor


def computed_tensor(
    shape: tuple[int, ...], file: str, values: Callable[[], np.ndarray], float_type: FloatType = "float32"
) -> StoredTensor:
    dtype = FLOAT_DTYPES[float_type]

    def read_values() -> np.ndarray:
        return np.ascontiguousarray(values(), np.float32).reshape(shape)

    def read_rows(start: int, stop: int) -> QuantizedTensor:
        return pack_dense(read_values()[start:stop].astype(dtype))

    nbytes = prod(shape) * dtype.itemsize
    return StoredTensor(shape, Encoding("dense", float_type), file, nbytes, read_rows, read_values)
