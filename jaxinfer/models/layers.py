"""The layers that hold weights: projections and norms."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxinfer.models.sharding import divide, split_of
from jaxinfer.models.weights import Axis, Matrix, Vector, bias_of
from jaxinfer.ops.routing import experts_of_rows
from jaxinfer.ops.sharded import Ops, Routing, Rows
from jaxinfer.ops.workspace import Scratch
from jaxinfer.quant.encoding import TILE_OUTPUTS, round_up
from jaxinfer.units import FLOAT32_BYTES


def parameter(placeholders: Any) -> "nnx.Param[Any]":
    """Loading replaces each `Matrix` in it with a `QuantizedTensor`, and each `Vector` with an array."""
    return nnx.Param(placeholders)


class UsesOps(nnx.Module):
    """A module that calls kernels. `bind` says which, and on what devices."""

    ops: Ops


def bind(module: nnx.Module, ops: Ops) -> None:
    for _, inner in nnx.iter_modules(module):
        if isinstance(inner, UsesOps):
            inner.ops = ops


class LowRank(UsesOps):
    """What LoRA adapters add to projections of one input. `owners` has, by matrix, the adapter's slot for each rank."""

    row_slots: Int[Array, " rows"]
    """`choose_adapters` sets it for each step."""

    def __init__(self, weights: Sequence[Matrix], owners: Mapping[str, tuple[int, ...]]) -> None:
        starts = dict(zip(owners, accumulate(map(len, owners.values()), initial=0), strict=False))
        self.owners = tuple(slot for own in owners.values() for slot in own)
        ranks = Axis("whole", len(self.owners))
        self.down = parameter(Matrix((f"{next(iter(owners))}.lora_A",), ranks, weights[0].inputs, role="adapter"))
        self.is_input_divided = split_of(weights[0]) == "input"
        ups, targets = [], []
        for index, weight in enumerate(weights):
            if own := owners.get(name := weight.sources[0]):
                ups.append(replace(weight, sources=(f"{name}.lora_B",), inputs=Axis("whole", len(own)), role="adapter"))
                targets.append((index, starts[name], starts[name] + len(own), split_of(ups[-1])))
        self.ups, self.targets = parameter(tuple(ups)), tuple(targets)

    def __call__(self, x: Float[Array, "rows inputs"], results: Sequence[Array], rows: Rows) -> list[Array]:
        down, results = self.down.get_value(), list(results)
        if self.is_input_divided:
            ranks = self.ops.contract(x, down, rows)[:, : len(self.owners)]
        else:
            [ranks] = self.ops.expand(x, [down], None, x.dtype, rows)
        ranks = jnp.where(self.row_slots[:, None] == np.array(self.owners, np.int32), ranks, 0)
        for (index, start, stop, split), up in zip(self.targets, self.ups.get_value(), strict=True):
            [update] = self.ops.expand(ranks[:, start:stop], [up], split, jnp.float32, rows)
            results[index] = (results[index] + update).astype(results[index].dtype)
        return results


def choose_adapters(module: nnx.Module, row_slots: Int[Array, " rows"]) -> None:
    for inner in [inner for _, inner in nnx.iter_modules(module) if isinstance(inner, LowRank)]:
        inner.row_slots = nnx.data(row_slots)


class Expand(UsesOps):
    """Projections of one input, out of the hidden state."""

    low_rank: LowRank | None = None

    def __init__(self, weights: Sequence[Matrix], *, bias: bool = False) -> None:
        self.split = split_of(weights[0])
        self.weights = parameter(tuple(weights))
        self.biases = parameter(tuple(map(bias_of, weights)) if bias else ())

    def __call__(self, x: Float[Array, "rows hidden"], rows: Rows, out_dtype: DTypeLike | None = None) -> list[Array]:
        results = self.ops.expand(x, self.weights.get_value(), self.split, out_dtype or x.dtype, rows)
        if self.low_rank is not None:
            results = self.low_rank(x, results, rows)
        if biases := self.biases.get_value():
            if isinstance(rows, Routing):
                experts = experts_of_rows(rows.rows_per_expert, jnp.arange(len(x)))
                biases = [bias[experts] for bias in biases]
            return [(y + bias).astype(y.dtype) for y, bias in zip(results, biases, strict=True)]
        return results


class Contract(UsesOps):
    """A projection back into the hidden state."""

    low_rank: LowRank | None = None

    def __init__(self, weight: Matrix, *, bias: bool = False) -> None:
        self.outputs = weight.outputs.size
        self.weight = parameter(weight)
        self.bias = parameter(bias_of(weight) if bias else None)

    def __call__(self, x: Float[Array, "rows inputs"], rows: Rows) -> Float[Array, "tokens hidden"]:
        y = self.ops.contract(x, self.weight.get_value(), rows)[:, : self.outputs]
        if self.low_rank is not None:
            [y] = self.low_rank(x, [y], rows)
        bias = self.bias.get_value()
        if bias is not None and isinstance(rows, Routing):
            picks = experts_of_rows(rows.rows_per_expert, rows.rows)
            # A pick of no expert counts as the last one's, whose memory may hold anything.
            terms = zip(picks.T, rows.shares.T, rows.rows_per_expert.sum() > rows.rows.T, strict=True)
            bias = sum(jnp.where(is_real[:, None], bias[pick] * shares[:, None], 0) for pick, shares, is_real in terms)
        return y if bias is None else (y + bias).astype(y.dtype)


class PerHead(UsesOps):
    """A projection for each head, of that head's own input. They are one matrix, whose outputs are an axis of heads."""

    def __init__(self, weight: Matrix) -> None:
        self.outputs, self.inputs = weight.outputs, weight.inputs.size
        self.weight = parameter(replace(weight, per_head=True))

    def __call__(
        self, x: Float[Array, "tokens heads inputs"], live_rows: Array | None
    ) -> Float[Array, "tokens heads outputs"]:
        return self.ops.per_head(x, self.weight.get_value(), live_rows)

    def scratch(self, devices: int) -> Scratch:
        """Its input and its result in float32, each by token and by head."""
        outputs, width = divide(self.outputs, devices).width, self.outputs.head_size
        computed = round_up(outputs, TILE_OUTPUTS) if width % TILE_OUTPUTS else width
        return Scratch(FLOAT32_BYTES * (outputs // width) * (2 * self.inputs + computed + width))


def unit_rms(x: Float[Array, "... width"], epsilon: float) -> Float[Array, "... width"]:
    """RMSNorm with no weights. The result is float32."""
    wide = x.astype(jnp.float32)
    return wide * jax.lax.rsqrt(jnp.square(wide).mean(axis=-1, keepdims=True) + epsilon)


class Norm(nnx.Module):
    """RMSNorm over the last axis, or LayerNorm without a bias if `centered`."""

    def __init__(self, scale: Vector, epsilon: float, *, centered: bool = False, scale_offset: float = 0.0) -> None:
        self.scale = parameter(scale)
        self.epsilon, self.centered, self.scale_offset = epsilon, centered, scale_offset

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        wide = x.astype(jnp.float32)
        if self.centered:
            wide -= wide.mean(axis=-1, keepdims=True)
        wide = unit_rms(wide, self.epsilon)
        scale = self.scale.get_value().reshape(-1, x.shape[-1])  # One row, or one per head.
        return (wide * (scale + self.scale_offset if self.scale_offset else scale)).astype(x.dtype)


class LayerNorm(nnx.Module):
    def __init__(self, scope: str, width: int, epsilon: float) -> None:
        self.scaled = Norm(norm_scale(scope, width), epsilon, centered=True)
        self.bias = parameter(Vector(f"{scope}.bias", Axis("whole", width), role="bias"))

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        return (self.scaled(x.astype(jnp.float32)) + self.bias.get_value()).astype(x.dtype)


def norm_scale(scope: str, width: int) -> Vector:
    return Vector(f"{scope}.weight", Axis("whole", width))
