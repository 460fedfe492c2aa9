"""Stacks of experts whose gate and up projections take turns along the outputs, as gpt-oss has them."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from jaxinfer.errors import CheckpointError
from jaxinfer.formats.checkpoint import StoredTensor
from jaxinfer.formats.safetensors.dense import describe_dense
from jaxinfer.formats.safetensors.header import FLOAT_TYPES, FileArray
from jaxinfer.formats.safetensors.names import MAX_TENSORS
from jaxinfer.quant.pack import pack_dense

_PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def stacks_in(arrays: dict[str, FileArray], suffix: str) -> Iterator[tuple[str, tuple[str, ...], str]]:
    """For each stack whose name has this suffix: its scope, the projections that take turns in it, and its module."""
    pattern = re.compile(rf"(.*\.experts)\.({'|'.join(_PROJECTIONS)}){suffix}")
    found = [match for name in arrays if (match := pattern.fullmatch(name))]
    if sum(count for match in found for count in arrays[match[0]].shape[:1]) > MAX_TENSORS:
        raise CheckpointError(f"{arrays[found[0][0]]} and its like hold over {MAX_TENSORS:,} experts.")
    return ((match[1], _PROJECTIONS[match[2]], f"{match[1]}.{match[2]}") for match in found)


def outputs_of_each(array: FileArray, axis: int, projections: int) -> int:
    outputs, spare = divmod(array.shape[axis], projections)
    if spare:
        raise CheckpointError(f"{array} has the shape {list(array.shape)}, which is not that of a stack of experts.")
    return outputs


def take_interleaved_experts(arrays: dict[str, FileArray]) -> dict[str, StoredTensor]:
    """Removes the weights `[experts, inputs, outputs]` that are not quantized, and the biases `[experts, outputs]`."""
    tensors = {}
    for scope, projections, module in stacks_in(arrays, ""):
        stack = arrays.pop(module).expect(FLOAT_TYPES, None, None, None)
        for expert in range(stack.shape[0]):
            own = stack.rows(expert, expert + 1).reshaped(*stack.shape[1:])
            for turn, name in enumerate(projections):
                tensors[f"{scope}.{expert}.{name}.weight"] = _matrix(own, turn, len(projections))
    for scope, projections, module in stacks_in(arrays, "_bias"):
        biases = arrays.pop(f"{module}_bias").expect(FLOAT_TYPES, None, None)
        for turn, name in enumerate(projections):
            tensors[f"{scope}.{name}.bias"] = _biases(biases, turn, len(projections))
    return tensors


def _matrix(array: FileArray, turn: int, turns: int) -> StoredTensor:
    outputs = outputs_of_each(array, 1, turns)

    def read(start: int, stop: int) -> np.ndarray:
        return np.ascontiguousarray(array.read_columns(start * turns, stop * turns)[:, turn::turns].T)

    return replace(
        describe_dense(array),
        shape=(outputs, array.shape[0]),
        stored_bytes=array.nbytes // turns,
        read_rows=lambda start, stop: pack_dense(read(start, stop)),
        read_values=lambda: read(0, outputs).astype(np.float32),
    )


def _biases(array: FileArray, turn: int, turns: int) -> StoredTensor:
    return replace(
        describe_dense(array),
        shape=(array.shape[0], outputs_of_each(array, 1, turns)),
        stored_bytes=array.nbytes // turns,
        read_rows=lambda start, stop: pack_dense(array.rows(start, stop).read()[:, turn::turns].copy()),
        read_values=lambda: array.read()[:, turn::turns].astype(np.float32),
    )
