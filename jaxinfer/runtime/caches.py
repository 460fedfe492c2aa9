"""The KV arrays of every attention layer, and their swap space on the host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxinfer.planner.layout import Layout
from jaxinfer.quant.encoding import ArraySpec
from jaxinfer.quant.kv import KVPages
from jaxinfer.runtime import buffers
from jaxinfer.runtime.batches import padded
from jaxinfer.runtime.group import DeviceGroup
from jaxinfer.runtime.programs import describe_pages
from jaxinfer.runtime.rig import Rig
from jaxinfer.runtime.stages import Stage
from jaxinfer.runtime.step import PageMove

PAGES_PER_MOVE = 16


@dataclass
class LayerCache:
    group: DeviceGroup
    window_index: int
    described: KVPages
    swap_pages: int
    pages: KVPages = field(init=False)
    swapped: dict[str, np.ndarray] = field(init=False)

    def __post_init__(self) -> None:
        self.swapped = {}
        for name, array in self.described.arrays.items():
            whole = self.group.abstract(array)
            self.swapped[name] = buffers.zeros(ArraySpec((self.swap_pages, *whole.shape[1:]), whole.dtype))
        self.clear()

    def clear(self) -> None:
        self.pages = self.described  # Lets go of the old arrays first: there is no room for both.
        self.pages = jax.tree.map(lambda array: _zeros_program(self.group.abstract(array))(), self.described)

    def swap_out(self, pages: list[int], swap_pages: list[int]) -> None:
        for name, taken in _take(self.pages.arrays, padded(pages, PAGES_PER_MOVE)).items():
            self.swapped[name][swap_pages] = np.asarray(taken)[: len(pages)]

    def swap_in(self, pages: list[int], swap_pages: list[int]) -> None:
        sources = padded(swap_pages, PAGES_PER_MOVE)
        arrays = {
            name: _put(
                array, padded(pages, PAGES_PER_MOVE), jax.device_put(self.swapped[name][sources], array.sharding)
            )
            for name, array in self.pages.arrays.items()
        }
        self.pages = KVPages(arrays, self.pages.cache_type)


class Caches:
    def __init__(self, stages: Sequence[Stage], rig: Rig, layout: Layout, windows: tuple[int | None, ...]) -> None:
        self.by_stage: dict[Stage, list[LayerCache]] = {stage: [] for stage in stages}
        for stage, layers in self.by_stage.items():
            for need in stage.blueprint.caches:
                window = windows.index(need.window)
                described = describe_pages(need, layout.page_counts[window], layout)
                layers.append(
                    LayerCache(rig.groups[stage.placement.group], window, described, layout.swap_page_counts[window])
                )
        self.layers = [layer for layers in self.by_stage.values() for layer in layers]

    def swap(self, outward: Sequence[PageMove], inward: Sequence[PageMove]) -> None:
        for layer in self.layers if outward or inward else ():
            for copy, all_moves in ((layer.swap_out, outward), (layer.swap_in, inward)):
                moves = [move for move in all_moves if move.window_index == layer.window_index]
                for start in range(0, len(moves), PAGES_PER_MOVE):
                    some = moves[start : start + PAGES_PER_MOVE]
                    copy([move.page for move in some], [move.swap_page for move in some])

    def warm_up(self) -> None:
        for layer in self.layers:
            if layer.swap_pages:
                layer.swap_out([], [])
                layer.swap_in([], [])


@cache
def _zeros_program(like: jax.ShapeDtypeStruct) -> Callable[[], Array]:
    """`jnp.zeros(device=...)` would make each piece on the default device, and copy it from there."""
    return jax.jit(partial(jnp.zeros, like.shape, like.dtype), out_shardings=like.sharding)


@jax.jit
def _take(arrays: dict[str, Array], pages: Array) -> dict[str, Array]:
    return {name: jnp.take(array, pages, axis=0, mode="clip") for name, array in arrays.items()}


@jax.jit(donate_argnums=0)
def _put(array: Array, pages: Array, contents: Array) -> Array:
    return array.at[pages].set(contents, mode="drop", wrap_negative_indices=False)
