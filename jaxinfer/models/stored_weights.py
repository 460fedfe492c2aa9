"""What a model's placeholders come to, given the checkpoint that holds their tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxinfer.errors import CheckpointError
from jaxinfer.formats.checkpoint import Checkpoint
from jaxinfer.models.sharding import SHARDED_AXES, MatrixShards, Sharded, divide, shard_matrix
from jaxinfer.models.weights import Matrix, Weight
from jaxinfer.ops.sharded import sharded_dimension
from jaxinfer.quant.encoding import ArraySpec
from jaxinfer.quant.tensor import QuantizedTensor


@dataclass(frozen=True)
class StoredWeights:
    checkpoint: Checkpoint

    def weight_bytes(self, devices: int) -> int:
        """All of them, on one device."""
        raise NotImplementedError

    def shards(self, weight: Matrix, devices: int) -> MatrixShards:
        return shard_matrix(weight, self.checkpoint.tensors[weight.sources[0]], devices)

    def arrays(self, weight: Weight, devices: int) -> Any:
        """What a placeholder becomes once it is loaded, with a `Sharded` for each array."""
        if not isinstance(weight, Matrix):
            spec = ArraySpec(
                (*weight.stack, divide(weight.axis, devices).width * weight.per_entry), np.dtype(np.float32)
            )
            return Sharded(spec, len(weight.stack) if weight.axis.name in SHARDED_AXES else None)
        shards = self.shards(weight, devices)
        arrays = {
            name: Sharded(spec, sharded_dimension(name, shards.split)) for name, spec in shards.array_specs.items()
        }
        return QuantizedTensor(arrays, shards.encoding, shards.outputs.width, shards.inputs.width)

    def array_bytes(self, weight: Weight, devices: int) -> tuple[int, ...]:
        if isinstance(weight, Matrix):
            return self.shards(weight, devices).array_bytes
        return (self.arrays(weight, devices).piece.nbytes,)


def weights_of(module: nnx.Module) -> list[Weight]:
    return jax.tree.leaves(module)


def check_shapes(checkpoint: Checkpoint, shapes: Mapping[str, tuple[int, ...]], remedy: str) -> None:
    for name, shape in shapes.items():
        if (tensor := checkpoint.tensors.get(name)) is None:
            raise CheckpointError(f"{checkpoint.name} lacks the tensor {name}, which its config calls for. {remedy}")
        if tensor.shape != shape:
            raise CheckpointError(
                f"{name} in {tensor.file} has the shape {list(tensor.shape)}, and the config calls for {list(shape)}. "
                + remedy
            )
