"""Runs the kernels on each device of a mesh, with the collectives that join their results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import groupby
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxinfer.ops.contract import Kernels, Runs
from jaxinfer.ops.sparse_attention import Index, attend_sparsely
from jaxinfer.quant.decode import take_rows
from jaxinfer.quant.encoding import BLOCK_INPUTS, TILE_OUTPUTS, UNTILED_ARRAYS
from jaxinfer.quant.kv import KVPages, Sparsity, write_pages
from jaxinfer.quant.tensor import QuantizedTensor

Split = Literal["output", "input"] | None
"""Which axis of a matrix is divided among the devices."""


class Paging(NamedTuple):
    """Where a step's tokens go in a paged cache. `Kernels.paged_attention` defines the last three."""

    places: Int[Array, " tokens"]
    page_table: Int[Array, "sequences max_pages"]
    query_starts: Int[Array, " sequences_plus_1"]
    context_lengths: Int[Array, " sequences"]


class Routing(NamedTuple):
    """A row per token and chosen expert, sorted by expert."""

    rows_per_expert: Int[Array, " experts"]
    rows: Int[Array, "tokens chosen"]
    shares: Float[Array, "tokens chosen"]


Rows = Routing | Array | None
"""Which rows a product is for: those of each expert, a count of those before the padding, or all of them."""


def sharded_dimension(array_name: str, split: Split) -> int | None:
    """Which dimension of a packed array is divided, counted from the end."""
    if split is None or array_name in UNTILED_ARRAYS:
        return None
    return -3 if split == "output" else -2


@dataclass(frozen=True)
class Ops:
    """Activations are whole on every device, except along a divided axis, where they are the devices' padded shares."""

    kernels: Kernels
    mesh: Mesh
    axis: str

    @property
    def devices(self) -> int:
        return self.mesh.shape[self.axis]

    def partition(self, rank: int, dimension: int | None) -> P:
        return P() if dimension is None else P(*[None] * (dimension % rank), self.axis)

    def expand(
        self,
        x: Float[Array, "rows inputs"],
        weights: Sequence[QuantizedTensor],
        split: Split,
        out_dtype: DTypeLike,
        rows: Rows,
    ) -> list[Array]:
        """Whole activations times each weight. The results stay divided if the weights are."""

        def local(x: Array, weights: Sequence[QuantizedTensor], rows: Rows) -> list[Array]:
            return self._multiply(x, weights, out_dtype, rows)

        result = P(None, self.axis) if split else P()
        specs = [self._tensor_partition(weight, split) for weight in weights]
        return self._on_each(local, (P(), specs, P()), result)(x, list(weights), rows)

    def contract(
        self, x: Float[Array, "rows inputs"], weight: QuantizedTensor, rows: Rows
    ) -> Float[Array, "tokens padded_outputs"]:
        """Divided activations times a weight, summed over each token's experts, and whole on every device."""
        gathers = weight.encoding.permuted  # Such a weight is divided by outputs instead: see `shard_matrix`.

        def local(x: Array, weight: QuantizedTensor, rows: Rows) -> Array:
            y = self._multiply(self._gather(x) if gathers else x, [weight], x.dtype, rows)[0]
            if isinstance(rows, Routing):  # Before the collective, which then moves one row per token.
                terms = (y[own] * shares[:, None] for own, shares in zip(rows.rows.T, rows.shares.T, strict=True))
                y = reduce(jnp.add, terms).astype(x.dtype)
            return self._gather(y) if gathers else self._sum(y)

        spec = self._tensor_partition(weight, "output" if gathers else "input")
        return self._on_each(local, (P(None, self.axis), spec, P()), P())(x, weight, rows)

    def per_head(
        self, x: Float[Array, "tokens heads inputs"], weight: QuantizedTensor, live_rows: Array | None
    ) -> Float[Array, "tokens heads outputs"]:
        """Each head times its own run of the weight's outputs. Both are divided by head.

        The heads take the place of experts, so the rows are sorted by head, with all the padding last.
        """

        def local(x: Array, weight: QuantizedTensor, live_rows: Array | None) -> Array:
            tokens, heads, _ = x.shape
            width, own = weight.outputs // heads, jnp.arange(heads)
            if width % TILE_OUTPUTS:  # Heads share tiles, as only in toy models, so each row meets every head.
                count = None if live_rows is None else live_rows * heads
                (y,) = self._multiply(x.reshape(tokens * heads, -1), [weight], x.dtype, count)
                return y.reshape(tokens, heads, heads, width)[:, own, own]
            live = tokens if live_rows is None else live_rows
            head, token = jnp.divmod(jnp.arange(tokens * heads), jnp.maximum(live, 1))
            by_head = x.at[token, head].get(mode="clip") if tokens > 1 else x[0]
            stack, counts = _stack_of_heads(weight, heads), jnp.full(heads, live, jnp.int32)
            y = self.kernels.expert_matmul(_as_stored(by_head, weight, None), [stack], counts, x.dtype)
            return y.at[own * live + jnp.arange(tokens)[:, None]].get(mode="clip") if tokens > 1 else y[None]

        divided, spec = P(None, self.axis), self._tensor_partition(weight, "output")
        return self._on_each(local, (divided, spec, P()), divided)(x, weight, live_rows)

    def gather(self, x: Float[Array, "tokens divided"]) -> Float[Array, "tokens divided"]:
        return self._on_each(self._gather, P(None, self.axis), P())(x)

    def look_up(self, table: QuantizedTensor, ids: Int[Array, " tokens"]) -> Float[Array, "tokens inputs"]:
        """A negative id gives zeros."""

        def local(table: QuantizedTensor, ids: Array) -> Array:
            if self.devices > 1:
                ids -= jax.lax.axis_index(self.axis) * table.outputs
            held = (ids >= 0) & (ids < table.outputs)
            return self._sum(jnp.where(held[:, None], take_rows(table, jnp.where(held, ids, 0)), 0))

        return self._on_each(local, (self._tensor_partition(table, "output"), P()), P())(table, ids)

    def attend(
        self,
        queries: Array,
        new: Sequence[Array],
        pages: KVPages,
        paging: Paging,
        scale: float,
        window: int | None,
        *,
        soft_cap: float | None = None,
        sinks: Float[Array, "tokens heads"] | None = None,
        relative_bias: Float[Array, "tokens heads extent"] | None = None,
        horizons: Int[Array, " tokens"] | None = None,
    ) -> tuple[Float[Array, "tokens heads value_dim"], KVPages]:
        """`new` is the keys and any values to store first, or nothing where another layer has stored them."""
        attend = partial(self.kernels.paged_attention, scale=scale, window=window, soft_cap=soft_cap)

        def local(rows: Any, new: Sequence[Array], pages: KVPages, whole: Any) -> tuple[Array, KVPages]:
            (queries, sinks, relative_bias), (paging, horizons) = rows, whole
            if new:
                pages = write_pages(pages, new[0], None if pages.value_width else new[1], paging.places)
            terms = {"sinks": sinks, "relative_bias": relative_bias, "horizons": horizons}
            attended = attend(pages.rotated(queries), pages, *paging[1:], **terms)
            return pages.rotated_back(attended), pages

        heads, rows = P(None, self.axis), (queries, sinks, relative_bias)
        return self._on_each(local, (heads, heads, heads, P()), (heads, heads))(rows, new, pages, (paging, horizons))

    def attend_sparsely(
        self,
        queries: Array,
        new: Sequence[Array],
        pages: KVPages,
        index: Index,
        paging: Paging,
        scale: float,
        sparsity: Sparsity,
    ) -> tuple[Float[Array, "tokens heads head_dim"], KVPages]:
        """As `attend`. Every device has the whole index, and makes the same choice from it."""
        attend = partial(attend_sparsely, self.kernels, scale=scale, sparsity=sparsity)

        def local(queries: Array, new: Sequence[Array], pages: KVPages, index: Index, paging: Paging) -> Any:
            pages = write_pages(pages, new[0], new[1], paging.places)
            return pages.rotated_back(attend(pages.rotated(queries), pages, index, *paging[1:])), pages

        heads = P(None, self.axis)
        return self._on_each(local, (heads, heads, heads, P(), P()), (heads, heads))(queries, new, pages, index, paging)

    def recur(self, rows: Sequence[Array], state: Array, runs: Runs, *, delta: bool) -> tuple[Array, Array]:
        """`rows` are the first five operands of `Kernels.recurrence`. Like the state, they are divided by head."""
        heads, local = P(None, self.axis), partial(self.kernels.recurrence, delta=delta)
        return self._on_each(local, (heads,) * 6 + (P(),), (heads, heads))(
            *(array.astype(jnp.float32) for array in rows), state, runs
        )

    def _multiply(self, x: Array, weights: Sequence[QuantizedTensor], out_dtype: DTypeLike, rows: Rows) -> list[Array]:
        results = []
        # Neighbours share a kernel call, unless each takes its inputs in an order of its own.
        for _, run in groupby(enumerate(weights), lambda item: item[0] if item[1].encoding.permuted else None):
            together = [weight for _, weight in run]
            stored = _as_stored(x, together[0], rows)
            if isinstance(rows, Routing):
                joined = self.kernels.expert_matmul(stored, together, rows.rows_per_expert, out_dtype)
            else:
                joined = self.kernels.matmul(stored, together, out_dtype, rows)
            start = 0
            for weight in together:
                results.append(joined[:, start : start + weight.outputs])
                start += weight.padded_outputs
        return results

    def _tensor_partition(self, tensor: QuantizedTensor, split: Split) -> QuantizedTensor:
        specs = {name: self.partition(a.ndim, sharded_dimension(name, split)) for name, a in tensor.arrays.items()}
        return replace(tensor, arrays=specs, layer=tensor.layer and replace(tensor.layer, indexes=P()))

    def _on_each(self, local: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        if self.mesh.size == 1:
            return local
        return jax.shard_map(local, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)

    def _sum(self, x: Array) -> Array:
        return x if self.devices == 1 else jax.lax.psum(x, self.axis)

    def _gather(self, x: Array) -> Array:
        return x if self.devices == 1 else jax.lax.all_gather(x, self.axis, axis=1, tiled=True)


def _stack_of_heads(weight: QuantizedTensor, heads: int) -> QuantizedTensor:
    """Each head's outputs are whole tiles, so no tiled array is copied."""

    def stacked(name: str, array: Array) -> Array:
        if name in UNTILED_ARRAYS:
            return jnp.repeat(array[..., None, :], heads, axis=-2)
        return array.reshape(*array.shape[:-3], heads, -1, *array.shape[-2:])

    arrays = {name: stacked(name, array) for name, array in weight.arrays.items()}
    return replace(weight, arrays=arrays, outputs=weight.outputs // heads)


def _as_stored(x: Float[Array, "rows inputs"], weight: QuantizedTensor, rows: Rows) -> Array:
    """Activations in the order and number of a weight's stored inputs."""
    if not weight.encoding.permuted:
        return jnp.pad(x, ((0, 0), (0, -x.shape[1] % BLOCK_INPUTS)))
    order = weight.arrays["permutation"] if weight.layer is None else weight.arrays["permutation"][weight.layer.value]
    if not isinstance(rows, Routing):
        return jnp.where(order < 0, 0, jnp.take(x, order, axis=1, mode="clip"))
    order = order[jnp.repeat(jnp.arange(len(order)), rows.rows_per_expert, total_repeat_length=len(x))]
    return jnp.where(order < 0, 0, jnp.take_along_axis(x, order, axis=1, mode="clip"))
