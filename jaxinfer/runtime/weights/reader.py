"""Reads a weight from the checkpoint, a slice at a time, into one piece per device."""

import logging
import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxinfer.errors import CheckpointError
from jaxinfer.formats.checkpoint import StoredTensor
from jaxinfer.models.sharding import Division, MatrixShards, Sharded, divide
from jaxinfer.models.stored_weights import StoredWeights
from jaxinfer.models.weights import Matrix, Vector, Weight
from jaxinfer.native.threads import thread_count
from jaxinfer.options import LOAD_TIME_QUANTIZATIONS, EngineOptions
from jaxinfer.planner.estimates import MOST_LOADING_THREADS
from jaxinfer.progress import loading_progress
from jaxinfer.quant.encoding import TILE_OUTPUTS, UNTILED_ARRAYS, ceil_div, round_up
from jaxinfer.quant.pack import assemble
from jaxinfer.quant.slicing import slice_inputs
from jaxinfer.quant.tensor import QuantizedTensor
from jaxinfer.runtime import host_memory
from jaxinfer.runtime.devices import DeviceGroup
from jaxinfer.runtime.stacks import WeightStack

SLICE_BYTES = 8 * 2**20
"""Of the file, for each thread at a time."""
_WORTH_CONVERTING_SECONDS = 60

logger = logging.getLogger(__name__)

Pieces = dict[int, np.ndarray]
"""An array, by each device's position in its group."""


def fetch_checkpoint(description: StoredWeights) -> None:
    if description.checkpoint.missing_weights:
        raise CheckpointError(description.checkpoint.missing_weights)
    description.checkpoint.fetch()


@contextmanager
def reading_weights(description: StoredWeights, group: DeviceGroup, options: EngineOptions) -> Iterator["WeightReader"]:
    total_bytes = description.weight_bytes(group.size)
    started_at = time.monotonic()
    pool = ThreadPoolExecutor(_thread_count(), "jaxinfer-load")
    try:
        with loading_progress(total_bytes) as advance:
            yield WeightReader(description, group, pool, advance)
    finally:
        pool.shutdown(cancel_futures=True)
        host_memory.return_freed_memory()
    seconds = time.monotonic() - started_at
    if (
        options.quantization in LOAD_TIME_QUANTIZATIONS
        and options.load_format != "dummy"
        and seconds > _WORTH_CONVERTING_SECONDS
    ):
        command = shlex.join(["jaxinfer", "convert", description.checkpoint.name, "OUT", "-q", options.quantization])
        logger.warning("Quantizing took %d s. To do it only once, run `%s` and load OUT.", seconds, command)


@contextmanager
def reading_quietly(description: StoredWeights, group: DeviceGroup) -> Iterator["WeightReader"]:
    with ThreadPoolExecutor(_thread_count(), "jaxinfer-load") as pool:
        yield WeightReader(description, group, pool, lambda read_bytes: None)


def _thread_count() -> int:
    return min(thread_count(), MOST_LOADING_THREADS)


class WeightReader:
    """Reads only the shares of a group that this process holds."""

    def __init__(
        self,
        description: StoredWeights,
        group: DeviceGroup,
        pool: ThreadPoolExecutor,
        advance: Callable[[int], None],
    ) -> None:
        self._description, self._pool, self._advance = description, pool, advance
        self._devices, self._shares, self._threads = group.size, group.local_shares, _thread_count()

    def place(self, weight: Weight, group: DeviceGroup, arrays: list[Pieces] | None = None) -> Any:
        """What the placeholder stands for, on the group's devices."""
        described, structure = jax.tree.flatten(self._description.arrays(weight, self._devices))
        placed = [group.put(*array) for array in zip(described, arrays or self.read(weight), strict=True)]
        # Waiting keeps the host from holding more than one tensor that is on its way to a GPU.
        return jax.tree.unflatten(structure, jax.block_until_ready(placed))

    def place_stack(self, stack: WeightStack, group: DeviceGroup, *, in_host_memory: bool) -> list[jax.Array]:
        """A CPU device's stack is filled where it lies. A GPU's is filled there, so the host holds one weight of it."""
        if in_host_memory:
            stacks = [self.zeros(array) for array in stack.arrays]
            for index, weight in enumerate(stack.weights):
                self.read(weight, [{share: piece[index] for share, piece in pieces.items()} for pieces in stacks])
            return [group.put(*array) for array in zip(stack.arrays, stacks, strict=True)]
        held = [group.zeros(array) for array in stack.arrays]
        for index, weight in enumerate(stack.weights):
            held = [group.insert(array, index, pieces) for array, pieces in zip(held, self.read(weight), strict=True)]
        return held

    def read(self, weight: Weight, into: list[Pieces] | None = None) -> list[Pieces]:
        """The weight's arrays, in the order of `jax.tree.leaves`. Any that are given to read `into` must hold zeros."""
        arrays = into or list(map(self.zeros, jax.tree.leaves(self._description.arrays(weight, self._devices))))
        if isinstance(weight, Vector):
            self._read_vector(weight, arrays[0])
        else:
            self._read_matrix(weight, arrays)
        return arrays

    def zeros(self, array: Sharded) -> Pieces:
        if array.dimension is None:
            return dict.fromkeys(self._shares, host_memory.zeros(array.piece))
        return {share: host_memory.zeros(array.piece) for share in self._shares}

    def _read_vector(self, weight: Vector, pieces: Pieces) -> None:
        values = self._description.checkpoint.tensors[weight.source].read_values()
        entries = values.reshape(*weight.stack, -1, weight.per_entry)[..., weight.first :, :]
        for share, piece in pieces.items():
            held = divide(weight.axis, self._devices).ranges[share]
            own = entries[..., held.start : held.stop, :].reshape(*weight.stack, len(held) * weight.per_entry)
            piece[..., : own.shape[-1]] = own
        self._advance(piece.nbytes)

    def _read_matrix(self, weight: Matrix, arrays: list[Pieces]) -> None:
        shards = self._description.shards(weight, self._devices)
        by_name = dict(zip(sorted(shards.array_specs), arrays, strict=True))
        shares = self._shares if shards.split else self._shares[:1]
        targets = {share: {name: pieces[share] for name, pieces in by_name.items()} for share in shares}
        for _ in self._pool.map(lambda fill: fill(), self._fills(weight, shards, targets)):
            pass
        self._advance(shards.nbytes)

    def _fills(
        self, weight: Matrix, shards: MatrixShards, arrays: dict[int, dict[str, np.ndarray]]
    ) -> Iterator[Callable[[], None]]:
        """A job for each slice of rows. Devices that divide the inputs all take from the same slices."""
        takers = [list(arrays)] if shards.split == "input" else [[share] for share in arrays]
        rows_each = ceil_div(shards.outputs.width * len(weight.sources) * len(takers), self._threads)
        for expert, source in enumerate(weight.sources):
            stored = self._description.checkpoint.tensors[source]
            most_rows = ceil_div(SLICE_BYTES * stored.shape[0], max(stored.stored_bytes, 1))
            slice_rows = round_up(min(most_rows, rows_each), TILE_OUTPUTS)
            for shares in takers:
                targets = {
                    share: {name: array[expert] if weight.stacked else array for name, array in arrays[share].items()}
                    for share in shares
                }
                held = shards.outputs.ranges[shares[0]]
                for done in range(0, len(held), slice_rows):
                    start = weight.first_row + held.start + done
                    rows = range(start, start + min(slice_rows, len(held) - done))
                    yield partial(_fill, stored, rows, shards, targets, done // TILE_OUTPUTS)


def _fill(
    stored: StoredTensor, rows: range, shards: MatrixShards, targets: dict[int, dict[str, np.ndarray]], first_tile: int
) -> None:
    tensor = stored.read_rows(rows.start, rows.stop)
    if shards.gathered_inputs is not None:
        tensor = _taking_gathered_inputs(tensor, shards.gathered_inputs, shards.array_specs["permutation"].shape[-1])
    divides_inputs = shards.split == "input" and len(shards.inputs.ranges) > 1
    for share, target in targets.items():
        piece = slice_inputs(tensor, shards.inputs.ranges[share], shards.encoding) if divides_inputs else tensor
        for name, array in piece.arrays.items():
            if name in UNTILED_ARRAYS:
                target[name][:] = array
            else:
                target[name][first_tile : first_tile + len(array), : array.shape[1]] = array


def _taking_gathered_inputs(tensor: QuantizedTensor, inputs: Division, padded_inputs: int) -> QuantizedTensor:
    """Points the permutation at where each activation is once the devices' padded shares are side by side."""
    places = np.concatenate([share * inputs.width + np.arange(len(held)) for share, held in enumerate(inputs.ranges)])
    order = tensor.arrays.get("permutation", np.arange(padded_inputs))
    permutation = np.where((order >= 0) & (order < len(places)), places.take(order, mode="clip"), -1)
    return replace(tensor, arrays=tensor.arrays | {"permutation": permutation})


def read_rows(stored: StoredTensor, rows: Sequence[int]) -> QuantizedTensor:
    """A small matrix made of these rows of a large one."""
    distinct, places = np.unique(rows, return_inverse=True)
    gathered = stored.gather_rows(distinct)
    arrays = {name: array if name in UNTILED_ARRAYS else array[places] for name, array in gathered.items()}
    return assemble(stored.encoding, stored.stored_inputs or stored.shape[1], **arrays)
