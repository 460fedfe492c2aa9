"""The devices that a layout names, each group with its kernels, and the ways in which arrays reach them."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxinfer.models.sharding import Sharded
from jaxinfer.models.stored_weights import weights_of
from jaxinfer.models.weights import Matrix
from jaxinfer.ops.backends import make_kernels
from jaxinfer.ops.contract import Kernels
from jaxinfer.ops.samples import AttentionUse, IndexUse
from jaxinfer.ops.sharded import Ops
from jaxinfer.ops.startup_check import checked_kernels
from jaxinfer.ops.workspace import AttentionShape, IndexShape, RecurrenceShape
from jaxinfer.planner.layout import Layout
from jaxinfer.planner.memory import Place
from jaxinfer.quant.encoding import ArraySpec
from jaxinfer.quant.kv import index_type
from jaxinfer.runtime.jax_setup import host_devices
from jaxinfer.runtime.probe import NO_PEER_TO_PEER

MODEL_AXIS = "model"
_INSERTED_BYTES = 8 * 2**20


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
        sharding = NamedSharding(self.ops.mesh, self.ops.partition(len(array.piece.shape), array.dimension))
        return jax.ShapeDtypeStruct(*array.whole(self.size), sharding=sharding)

    def put(self, array: Sharded, pieces: dict[int, Any]) -> jax.Array:
        """Gives each device the piece for its share. A CPU device uses an aligned numpy piece in place."""
        abstract = self.abstract(array)
        held = [jax.device_put(pieces[share], device) for device, share in self._holders]
        return jax.make_array_from_single_device_arrays(abstract.shape, abstract.sharding, held)

    def zeros(self, array: Sharded) -> jax.Array:
        return _zeros_program(self.abstract(array))()

    def insert(self, stack: jax.Array, index: int, pieces: dict[int, np.ndarray]) -> jax.Array:
        """Fills one index of a stack, which is used up. A few rows go at a time, so they need little room."""
        held, like = self.pieces(stack), next(iter(pieces.values()))
        count = min(len(like), max(1, _INSERTED_BYTES * len(like) // like.nbytes))
        for start in (*range(0, len(like) - count, count), len(like) - count):
            for device, share in self._holders:
                held[share] = _insert(
                    held[share], jax.device_put(pieces[share][start : start + count], device), index, start
                )
            jax.block_until_ready(held)
        return jax.make_array_from_single_device_arrays(stack.shape, stack.sharding, list(held.values()))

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


@dataclass(frozen=True)
class Devices:
    """They may be ones that can only be compiled for."""

    layout: Layout
    groups: tuple[DeviceGroup, ...]

    @classmethod
    def on(cls, devices: Sequence[Sequence[jax.Device]], layout: Layout) -> "Devices":
        def group(members: Sequence[jax.Device]) -> DeviceGroup:
            capability = min(map(capability_of, members)) if layout.platform == "cuda" else None
            kernels = make_kernels(layout.kernels, platform=layout.platform, exact=layout.exact, capability=capability)
            return DeviceGroup.of(members, kernels)

        return cls(layout, tuple(map(group, devices)))

    def at(self, place: Place) -> DeviceGroup:
        return self.groups[place] if isinstance(place, int) else self._host

    def checked(self, *, explicit: bool) -> "Devices":
        """With the Pallas kernels that the layout needs tried once on each kind of card."""
        layout = self.layout
        if (layout.platform, layout.kernels) != ("cuda", "pallas"):
            return self
        encodings = [
            (weight, each.model.checkpoint.tensors[weight.sources[0]].encoding)
            for each in layout.with_draft
            for weight in weights_of(each.model.decoder)
            if isinstance(weight, Matrix)
        ]
        needs = [need for each in layout.with_draft for part in each.parts for need in part.needs]
        tower_rows: list[int] = []
        tower_uses: list[AttentionUse] = []
        if (tower := layout.tower) and layout.tower_place != "host":
            tensors = tower.checkpoint.tensors
            encodings += [
                (each, tensors[each.sources[0]].encoding) for each in tower.weights if isinstance(each, Matrix)
            ]
            tower_rows = [tokens * share for tokens in tower.token_buckets for share in (1, tower.tower.merge**2)]
            if shape := tower.attention(layout.tensor_parallel_size):
                tower_uses = [AttentionUse(**vars(shape), cache_type=layout.activation_type)]
        slot_counts = {n for slots in layout.cached_parts.values() for n in (slots.device, slots.ram_slots) if n}
        check = partial(
            checked_kernels,
            explicit=explicit,
            dtype=layout.activation_type,
            encodings=[encoding for weight, encoding in encodings if not weight.stacked],
            expert_encodings=[encoding for weight, encoding in encodings if weight.stacked or weight.per_head],
            matmul_rows=(*layout.token_buckets, *layout.logit_buckets, *tower_rows),
            rows_per_expert={
                tokens * weight.chosen / experts
                for weight, _ in encodings
                if weight.stacked or weight.per_head
                for experts in {len(weight.sources), *(slot_counts if weight.stacked else ())}
                for tokens in layout.token_buckets
            },
            attention=tower_uses
            + [
                AttentionUse(**vars(need), cache_type=layout.cache_type, has_horizons=has_horizons)
                for need in needs
                if isinstance(need, AttentionShape)
                for has_horizons in {False, layout.batch_format.has_horizons}
            ],
            indexes=[
                IndexUse(**vars(need), cache_type=index_type(layout.cache_type))
                for need in needs
                if isinstance(need, IndexShape)
            ],
            recurrences=[need for need in needs if isinstance(need, RecurrenceShape)],
        )
        cards = {group.ops.kernels: group.tracing_device for group in self.groups}
        checked = {kernels: check(kernels, card) for kernels, card in cards.items()}
        groups = (DeviceGroup(replace(group.ops, kernels=checked[group.ops.kernels])) for group in self.groups)
        return Devices(layout, tuple(groups))

    @cached_property
    def _host(self) -> DeviceGroup:
        kernels = make_kernels(self.layout.problem.host_kernels, platform="cpu", exact=self.layout.exact)
        return DeviceGroup.of(host_devices(self.layout), kernels)


@cache
def _zeros_program(like: jax.ShapeDtypeStruct) -> Callable[[], jax.Array]:
    """`jnp.zeros(device=...)` would make each piece on the default device, and copy it from there."""
    return jax.jit(partial(jnp.zeros, like.shape, like.dtype), out_shardings=like.sharding)


@jax.jit(donate_argnums=0)
def _insert(stack: jax.Array, rows: jax.Array, index: int, start: int) -> jax.Array:
    return jax.lax.dynamic_update_slice(stack, rows[None], (index, start, *[0] * (rows.ndim - 1)))


def capability_of(card: jax.Device) -> tuple[int, int]:
    major, minor = str(card.compute_capability).split(".")
    return int(major), int(minor.rstrip("af"))
