"""Grouped-query attention over the paged cache."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxinfer.models.batch import Batch
from jaxinfer.models.block import Block
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.layers import Contract, Expand, Norm, parameter
from jaxinfer.models.rope import Rope
from jaxinfer.models.sharding import divide
from jaxinfer.models.state import PagedState
from jaxinfer.models.weights import Axis, Heads, Matrix, Vector, matrix
from jaxinfer.ops.workspace import AttentionShape, Need
from jaxinfer.quant.kv import KVPages


def heads_of(config: ModelConfig) -> Heads:
    return Heads(config.heads, config.kv_heads, config.head_dim)


def qkv_axes(config: ModelConfig) -> list[Axis]:
    heads = heads_of(config)
    return [heads.queries(), heads.keys(), heads.keys()]


class Attention(Block):
    """With `reads`, it has no keys or values of its own, and attends to the cache of that earlier layer.

    With no `rope`, it knows no positions. If it is `gated`, the projection gives each head's query and then as many
    values again, whose sigmoid scales that head's result. `sinks` holds a logit for each head, along
    `heads.queries(1)`, that takes a share of the softmax and adds no value.
    """

    def __init__(
        self,
        config: ModelConfig,
        scope: str,
        rope: Rope | None,
        *,
        heads: Heads | None = None,
        qkv: Sequence[Matrix] | None = None,
        output: Matrix | None = None,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norms: Sequence[Norm] | None = None,
        scale: float | None = None,
        window: int | None = None,
        reads: "Attention | None" = None,
        gated: bool = False,
        soft_cap: float | None = None,
        sinks: Vector | None = None,
        query_scale: Callable[[Array], Array] | None = None,
        sees_whole_images: bool = False,
    ) -> None:
        hidden, heads = Axis("hidden", config.hidden_size), heads or heads_of(config)
        queries = heads.queries(2 * heads.size if gated else heads.size)
        axes = {"q": queries} | ({} if reads else {"k": heads.keys(), "v": heads.keys()})
        qkv = qkv or [
            matrix(f"{scope}.{name}_proj", axis, hidden, "ordinary" if name == "q" else "key_value")
            for name, axis in axes.items()
        ]
        self.qkv = Expand(qkv, bias=qkv_bias)
        self.output = Contract(output or matrix(f"{scope}.o_proj", hidden, heads.queries()), bias=output_bias)
        self.qk_norms = nnx.List(qk_norms or ())
        self.state = reads.state if reads else PagedState(scope, heads.keys(), window)
        self.ropes, self.heads, self.scale = (rope,) if rope else (), heads, scale or heads.size**-0.5
        self.gated, self.soft_cap, self.sinks = gated, soft_cap, parameter(sinks)
        self.sees_whole_images = sees_whole_images
        self.query_scale = query_scale
        """From positions, a factor for each token's queries. It is a frozen dataclass, so that layers stay equal."""

    def __call__(
        self, x: Float[Array, "tokens hidden"], pages: KVPages, batch: Batch
    ) -> tuple[Float[Array, "tokens hidden"], KVPages]:
        vectors = [y.reshape(len(x), -1, self.heads.size) for y in self.qkv(x, batch.live_rows)]
        if self.gated:
            vectors[0], gates = jnp.unstack(vectors[0].reshape(len(x), -1, 2, self.heads.size), axis=2)
        for index, norm in enumerate(self.qk_norms):
            vectors[index] = norm(vectors[index])
        for rope in self.ropes:
            vectors[:2] = (rope(y, batch.rotations(rope)) for y in vectors[:2])
        if self.query_scale:
            vectors[0] = (vectors[0] * self.query_scale(batch.positions)[:, None, None]).astype(x.dtype)
        attended, pages = self.attend(x, vectors[0], vectors[1:], pages, batch)
        if self.gated:
            attended = (attended * jax.nn.sigmoid(gates.astype(jnp.float32))).astype(attended.dtype)
        return self.output(attended.reshape(len(x), -1), batch.live_rows), pages

    def attend(self, x: Array, queries: Array, new: Sequence[Array], state: Any, batch: Batch) -> tuple[Array, Any]:
        """Stores the `new` keys and values, and reads the cache. A subclass may choose from `x` what to read."""
        paging, window = batch.paging(self.state), self.state.window
        if (sinks := self.sinks.get_value()) is not None:
            sinks = jnp.broadcast_to(sinks, queries.shape[:2])
        horizons = batch.horizons if self.sees_whole_images and batch.format.has_horizons else None
        return self.ops.attend(
            queries, new, state, paging, self.scale, window, soft_cap=self.soft_cap, sinks=sinks, horizons=horizons
        )

    def heads_held(self, devices: int) -> tuple[int, int]:
        """The query heads and the key heads of one device."""
        return divide(self.heads.queries(1), devices).width, divide(self.heads.keys(1), devices).width

    def needs(self, devices: int) -> tuple[Need, ...]:
        shape = AttentionShape(*self.heads_held(devices), self.heads.size, self.state.window)
        return (replace(shape, soft_cap=self.soft_cap, has_sinks=self.sinks.get_value() is not None),)
