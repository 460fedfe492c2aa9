"""Checkpoints made of arrays, for the converter to write."""

from functools import partial

import numpy as np

from jaxinfer.errors import NoTokenizerError
from jaxinfer.formats.checkpoint import Checkpoint, StoredTensor
from jaxinfer.quant.encoding import Encoding
from jaxinfer.quant.slicing import slice_outputs


def stored_matrix(tensor):
    shape = tensor.outputs, tensor.inputs
    return StoredTensor(shape, tensor.encoding, "memory", tensor.nbytes, partial(slice_outputs, tensor), None)


def stored_values(values):
    return StoredTensor(values.shape, Encoding("dense", "float32"), "memory", values.nbytes, None, lambda: values)


def checkpoint_of(tensors):
    def no_tokenizer():
        raise NoTokenizerError("It has no tokenizer.")

    return Checkpoint("memory", {"model_type": "llama"}, {}, tensors, no_tokenizer)


def assert_same_arrays(first, second):
    assert (first.encoding, first.outputs, first.inputs) == (second.encoding, second.outputs, second.inputs)
    assert first.arrays.keys() == second.arrays.keys()
    for name, array in first.arrays.items():
        np.testing.assert_array_equal(array, second.arrays[name], err_msg=name, strict=True)
