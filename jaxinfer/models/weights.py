"""Placeholders that say which checkpoint tensor a weight is. A model is built from these, then loaded."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from jaxinfer.formats.checkpoint import Role


class Axis(NamedTuple):
    """A logical axis; `sharding.py` says how each is divided among devices."""

    name: Literal["hidden", "heads", "kv_heads", "inner", "vocab", "whole"]
    size: int
    head_size: int = 1
    kv_heads: int = 1
    """With `head_size`, for the axes that `Heads` makes."""


@dataclass(frozen=True)
class Heads:
    """One layer's heads. Each key and value head serves a run of query heads, and shares a device with them."""

    count: int
    kv_count: int
    size: int

    def queries(self, width: int | None = None) -> Axis:
        """An axis with `width` values for each query head; by default, the head's size."""
        return Axis("heads", self.count * (width or self.size), width or self.size, self.kv_count)

    def keys(self, width: int | None = None) -> Axis:
        return Axis("kv_heads", self.kv_count * (width or self.size), width or self.size, self.kv_count)


@dataclass(frozen=True)
class Matrix:
    sources: tuple[str, ...]
    """One tensor's name, or one per expert."""
    outputs: Axis
    inputs: Axis
    stacked: bool = False
    chosen: int = 1
    """How many of a stack's experts each token uses."""
    first_row: int = 0
    source_rows: int | None = None
    """With `first_row`, for a matrix that is only some rows of a fused tensor."""
    role: Role = "ordinary"
    per_head: bool = False
    """Kernels take it as a stack of experts, one for each head."""

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(self.sources, (self.source_rows or self.outputs.size, self.inputs.size))


@dataclass(frozen=True)
class Vector:
    """A norm's scale, a bias or another small tensor. It loads flat, in float32, or with a row for each expert."""

    source: str
    axis: Axis
    stored_shape: tuple[int, ...] | None = None
    role: Role = "scale"
    first: int = 0
    """Where the axis starts along the first dimension of a fused tensor, whose whole shape is `stored_shape`."""
    per_entry: int = 1
    """How many neighbouring values belong to each entry of the axis."""
    experts: int | None = None
    """Set where one tensor holds such a vector for each of this many experts."""

    @property
    def stack(self) -> tuple[int, ...]:
        return () if self.experts is None else (self.experts,)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {self.source: self.stored_shape or (*self.stack, self.axis.size)}


Weight = Matrix | Vector


def matrix(scope: str, outputs: Axis, inputs: Axis, role: Role = "ordinary") -> Matrix:
    return Matrix((f"{scope}.weight",), outputs, inputs, role=role)


def fused_matrices(scope: str, outputs: list[Axis], inputs: Axis) -> list[Matrix]:
    """The matrices that one tensor holds, one after another."""
    sizes = [axis.size for axis in outputs]
    return [
        Matrix((f"{scope}.weight",), axis, inputs, first_row=sum(sizes[:index]), source_rows=sum(sizes))
        for index, axis in enumerate(outputs)
    ]


def bias_of(weight: Matrix) -> Vector:
    """The biases of `experts.N.up_proj.weight` are the rows of one tensor, `experts.up_proj.bias`."""
    name = weight.sources[0].removesuffix("weight") + "bias"
    if weight.stacked:
        return Vector(
            name.replace(".experts.0.", ".experts."), weight.outputs, role="bias", experts=len(weight.sources)
        )
    fused_shape = (weight.source_rows,) if weight.source_rows else None
    return Vector(name, weight.outputs, fused_shape, "bias", weight.first_row)
