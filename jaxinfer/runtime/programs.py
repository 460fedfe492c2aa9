"""The compiled programs of a step. They are made from shapes alone: no weight is needed, nor even a real device."""

import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.stages import Compiled
from jaxtyping import Array

from jaxinfer.models.blocks import AttentionBlock, Hidden, call_shared
from jaxinfer.models.layers import bind
from jaxinfer.models.parts import CacheNeed
from jaxinfer.ops.sharded import Ops
from jaxinfer.planner.layout import Layout
from jaxinfer.quant.kv import KVPages, page_specs
from jaxinfer.runtime.batches import BatchPacking
from jaxinfer.runtime.group import DeviceGroup, Sharded
from jaxinfer.runtime.stages import Blueprint


def describe_pages(need: CacheNeed, page_count: int, layout: Layout) -> KVPages:
    specs = page_specs(layout.cache_type, page_count, need.kv_heads, need.head_dim)
    return KVPages({name: Sharded(spec, dimension=1) for name, spec in specs.items()}, layout.cache_type)


class Programs:
    """Compiles each program once, when it is first asked for, on whichever thread asks."""

    def __init__(self, packing: BatchPacking, hidden_size: int) -> None:
        self._packing, self._layout, self._hidden_size = packing, packing.layout, hidden_size
        self._compiled: dict[Hashable, Future[Compiled]] = {}
        self._lock = threading.Lock()

    def embed(self, blueprint: Blueprint, group: DeviceGroup, tokens: int) -> Compiled:
        """`(weights, token_ids) -> hidden`"""

        def lower() -> Any:
            run = partial(_embed, blueprint, group.ops, self._layout.activation_type)
            return jax.jit(run, out_shardings=group.whole).lower(_weights(blueprint, group), _indexes(group, tokens))

        return self._once(("embed", blueprint, group, tokens), group, lower)

    def blocks(self, blueprint: Blueprint, group: DeviceGroup, tokens: int) -> Compiled:
        """`(weights, hidden, pages, batches) -> (hidden, pages)`, with pages per attention block."""

        def lower() -> Any:
            layout, windows = self._layout, [self._packing.windows.index(need.window) for need in blueprint.caches]
            described = [
                describe_pages(need, layout.page_counts[window], layout)
                for need, window in zip(blueprint.caches, windows, strict=True)
            ]
            pages = jax.tree.map(group.abstract, described)
            batches = _indexes(group, self._packing.length(tokens)) if pages else None
            shardings = group.whole, jax.tree.map(lambda array: array.sharding, pages)
            run = jax.jit(
                partial(_blocks, blueprint, group.ops, self._packing), out_shardings=shardings, donate_argnums=2
            )
            return run.lower(_weights(blueprint, group), self._hidden(blueprint, group, tokens), pages, batches)

        return self._once(("blocks", blueprint, group, tokens), group, lower)

    def route(self, blueprint: Blueprint, group: DeviceGroup, tokens: int) -> Compiled:
        """`(weights, hidden) -> rows_per_expert`, for a stage that is one mixture of experts. No expert is read."""

        def lower() -> Any:
            run = jax.jit(partial(_route, blueprint, group.ops), out_shardings=group.whole)
            return run.lower(_weights(blueprint, group), self._hidden(blueprint, group, tokens))

        return self._once(("route", blueprint, group, tokens), group, lower)

    def select(self, group: DeviceGroup, tokens: int, rows: int) -> Compiled:
        """`(residual, row_indexes) -> rows`"""

        def lower() -> Any:
            return jax.jit(_select, out_shardings=group.whole).lower(self._rows(group, tokens), _indexes(group, rows))

        return self._once(("select", group, tokens, rows), group, lower)

    def head(self, blueprint: Blueprint, group: DeviceGroup, rows: int) -> Compiled:
        """`(weights, rows) -> logits`"""

        def lower() -> Any:
            run = jax.jit(partial(_head, blueprint, group.ops), out_shardings=group.whole)
            return run.lower(_weights(blueprint, group), self._rows(group, rows))

        return self._once(("head", blueprint, group, rows), group, lower)

    def _once(self, key: Hashable, group: DeviceGroup, lower: Callable[[], Any]) -> Compiled:
        with self._lock:
            is_new = key not in self._compiled
            if is_new:
                self._compiled[key] = Future()
            compiled = self._compiled[key]
        if is_new:
            try:
                with jax.default_device(group.tracing_device):  # Pallas reads the card's architecture from it.
                    compiled.set_result(lower().compile())
            except BaseException as error:
                del self._compiled[key]
                compiled.set_exception(error)
        return compiled.result()

    def _rows(self, group: DeviceGroup, count: int) -> Any:
        return jax.ShapeDtypeStruct((count, self._hidden_size), self._layout.activation_type, sharding=group.whole)

    def _hidden(self, blueprint: Blueprint, group: DeviceGroup, tokens: int) -> Hidden:
        rows = self._rows(group, tokens)
        is_mid_parallel_block = blueprint.modules[0].norm is None
        return Hidden(rows, rows if is_mid_parallel_block else None)


def workspace_bytes(program: Compiled) -> int:
    """What a run allocates on each device: its temporaries, and the results that replace no argument."""
    memory = program.memory_analysis()
    assert memory is not None
    return memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes


def _weights(blueprint: Blueprint, group: DeviceGroup) -> list[jax.ShapeDtypeStruct]:
    return [group.abstract(array) for array in blueprint.arrays]


def _indexes(group: DeviceGroup, count: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((count,), jnp.int32, sharding=group.whole)


def _modules(blueprint: Blueprint, ops: Ops, weights: Sequence[Array]) -> tuple[Any, ...]:
    modules = blueprint.structure.unflatten(weights)
    for module in modules:
        bind(module, ops)
    return modules


def _embed(blueprint: Blueprint, ops: Ops, dtype: str, weights: Sequence[Array], token_ids: Array) -> Hidden:
    return Hidden(_modules(blueprint, ops, weights)[0](token_ids).astype(dtype))


def _blocks(
    blueprint: Blueprint,
    ops: Ops,
    packing: BatchPacking,
    weights: Sequence[Array],
    hidden: Hidden,
    pages: Sequence[KVPages],
    packed_batches: Array,
) -> tuple[Hidden, list[KVPages]]:
    written: list[KVPages] = []
    for block in _modules(blueprint, ops, weights):
        if isinstance(block, AttentionBlock):
            batch = packing.unpack(packed_batches, len(hidden.residual), block.attention)
            hidden, layer_pages = call_shared(block, hidden, pages[len(written)], batch)
            written.append(layer_pages)
        else:
            hidden = call_shared(block, hidden)
    return hidden, written


def _route(blueprint: Blueprint, ops: Ops, weights: Sequence[Array], hidden: Hidden) -> Array:
    block = _modules(blueprint, ops, weights)[0]
    return block.feed_forward.route(block.input(hidden)).rows_per_expert


def _select(residual: Array, rows: Array) -> Array:
    return jnp.where(rows[:, None] < 0, 0, jnp.take(residual, rows, axis=0, mode="clip"))


def _head(blueprint: Blueprint, ops: Ops, weights: Sequence[Array], rows: Array) -> Array:
    return _modules(blueprint, ops, weights)[0](rows)
