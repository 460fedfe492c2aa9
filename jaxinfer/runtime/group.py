"""Devices that work as one, and the ways in which arrays reach them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxinfer.ops.contract import Kernels
from jaxinfer.ops.sharded import Ops
from jaxinfer.quant.encoding import ArraySpec
from jaxinfer.runtime.probe import NO_PEER_TO_PEER

MODEL_AXIS = "model"


@dataclass(frozen=True)
class Sharded:
    """An array as its devices see it: each one's piece, and the dimension along which they join, if they differ."""

    piece: ArraySpec
    dimension: int | None = None


class _Holder(NamedTuple):
    device: jax.Device
    share: int


@dataclass(frozen=True)
class DeviceGroup:
    ops: Ops

    @classmethod
    def of(cls, devices: Sequence[jax.Device], kernels: Kernels) -> "DeviceGroup":
        return cls(Ops(kernels, Mesh(np.array(devices), (MODEL_AXIS,)), MODEL_AXIS))

    @property
    def size(self) -> int:
        return self.ops.devices

    @property
    def tracing_device(self) -> jax.Device:
        return (self.ops.mesh.local_devices or self.ops.mesh.devices.flat)[0]

    @cached_property
    def local_shares(self) -> list[int]:
        """The positions in the group that this process fills."""
        return sorted({holder.share for holder in self._holders})

    @cached_property
    def whole(self) -> NamedSharding:
        return NamedSharding(self.ops.mesh, self.ops.partition(0, None))

    def abstract(self, array: Sharded) -> jax.ShapeDtypeStruct:
        shape = list(array.piece.shape)
        if array.dimension is not None:
            shape[array.dimension] *= self.size
        sharding = NamedSharding(self.ops.mesh, self.ops.partition(len(shape), array.dimension))
        return jax.ShapeDtypeStruct(tuple(shape), array.piece.dtype, sharding=sharding)

    def put(self, array: Sharded, pieces: dict[int, Any]) -> jax.Array:
        """Gives each device the piece for its share. A CPU device uses an aligned numpy piece in place."""
        abstract = self.abstract(array)
        held = [jax.device_put(pieces[share], device) for device, share in self._holders]
        return jax.make_array_from_single_device_arrays(abstract.shape, abstract.sharding, held)

    def put_on_each(self, like: Sequence[Sharded], pieces: Sequence[np.ndarray]) -> list[jax.Array]:
        """Arrays that are divided as those are, with the same piece for every share."""
        return [
            self.put(
                Sharded(ArraySpec(piece.shape, piece.dtype), array.dimension), dict.fromkeys(self.local_shares, piece)
            )
            for array, piece in zip(like, pieces, strict=True)
        ]

    def pieces(self, array: jax.Array) -> dict[int, jax.Array]:
        by_device = {shard.device: shard.data for shard in array.addressable_shards}
        return {share: by_device[device] for device, share in self._holders}

    def replicate(self, tree: Any) -> Any:
        """Numpy arrays, or arrays that another group holds whole, on every device."""

        def to_all(array: Any) -> jax.Array:
            if isinstance(array, jax.Array):
                if array.sharding == self.whole:
                    return array
                array = array.addressable_data(0)
                if os.environ.get(NO_PEER_TO_PEER) == "1":
                    array = np.asarray(array)
            if self.whole.is_fully_addressable and (self.size == 1 or isinstance(array, np.ndarray)):
                return jax.device_put(array, self.whole)  # The same, in fewer calls.
            return self.put(Sharded(ArraySpec(array.shape, array.dtype)), dict.fromkeys(self.local_shares, array))

        return jax.tree.map(to_all, tree)

    @cached_property
    def _holders(self) -> list[_Holder]:
        mesh = self.ops.mesh
        axis = mesh.axis_names.index(self.ops.axis)
        local = set(mesh.local_devices)
        return [_Holder(device, place[axis]) for place, device in np.ndenumerate(mesh.devices) if device in local]
