"""The arrays of every state that the model's blocks declare, and their swap space on the host."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxinfer.models.batch import PADDING
from jaxinfer.models.state import Pool
from jaxinfer.planner.layout import Layout
from jaxinfer.runtime import host_memory
from jaxinfer.runtime.devices import DeviceGroup
from jaxinfer.runtime.ledger import Ledger
from jaxinfer.runtime.stacks import stack_states
from jaxinfer.runtime.step import PAGES_PER_MOVE, PageMove


class StateStore:
    """It makes the layout's allocations for state, and no others."""

    def __init__(self, layout: Layout, groups: Sequence[DeviceGroup], ledger: Ledger) -> None:
        self.arrays: dict[int, Any] = {}
        """Each stack, by the number of its first state. A step replaces those that it updates."""
        self._makers: dict[int, Callable[[], Any]] = {}
        self._swapped: dict[int, Any] = {}
        self._stacks, self._layout = stack_states(layout), layout
        shards = layout.tensor_parallel_size
        for purpose, place, nbytes, number, entries in layout.allocations:
            if number is None or purpose not in ("cache", "state", "swap"):
                continue
            state, stack = layout.model.states[number], self._stacks[number]
            if isinstance(place, int):
                described = state.arrays(len(stack) * entries, layout.cache_type, shards)
                self._makers[stack[0]] = partial(jax.tree.map, groups[place].zeros, described)
                ledger.hold(groups[place], nbytes)
            else:
                described = state.arrays(entries, layout.cache_type, shards)
                self._swapped[number] = jax.tree.map(lambda array: host_memory.zeros(array.whole(shards)), described)
        self.clear()

    def clear(self) -> None:
        self.arrays.clear()  # There is no room for both the old and the new.
        self.arrays.update({number: make() for number, make in self._makers.items()})

    def swap(self, outward: Sequence[PageMove], inward: Sequence[PageMove]) -> None:
        for number in self._swapped if outward or inward else ():
            pool = self._layout.model.pools.index(self._layout.model.states[number].pool)
            for copy, moves in ((self._swap_out, outward), (self._swap_in, inward)):
                self._move(copy, number, [move for move in moves if move.pool == pool])

    def swap_arrays(self, pool: Pool) -> list[np.ndarray]:
        """Their first axis counts swap pages."""
        states = self._layout.model.states
        return jax.tree.leaves([arrays for number, arrays in self._swapped.items() if states[number].pool == pool])

    def warm_up(self) -> None:
        for number in self._swapped:
            for copy in (self._swap_out, self._swap_in):
                copy(number, padded([], self._per_move(number)), [])

    def close(self) -> None:
        self.arrays.clear()
        self._swapped.clear()

    def _per_move(self, number: int) -> int:
        return 1 if self._layout.model.states[number].pool.per_sequence else PAGES_PER_MOVE

    def _move(self, copy: Callable[[int, np.ndarray, list[int]], None], number: int, moves: list[PageMove]) -> None:
        first = self._stacks[number].index(number) * self._layout.entries(self._layout.model.states[number].pool)
        for start in range(0, len(moves), count := self._per_move(number)):
            some = moves[start : start + count]
            copy(number, padded([first + move.page for move in some], count), [move.swap_page for move in some])

    def _swap_out(self, number: int, pages: np.ndarray, swap_pages: list[int]) -> None:
        taken = jax.tree.leaves(_take(self.arrays[self._stacks[number][0]], pages))
        for swapped, array in zip(jax.tree.leaves(self._swapped[number]), taken, strict=True):
            swapped[swap_pages] = np.asarray(array)[: len(swap_pages)]

    def _swap_in(self, number: int, pages: np.ndarray, swap_pages: list[int]) -> None:
        def put(array: Array, swapped: np.ndarray) -> Array:
            return _put(array, pages, jax.device_put(swapped[padded(swap_pages, len(pages))], array.sharding))

        first = self._stacks[number][0]
        self.arrays[first] = jax.tree.map(put, self.arrays[first], self._swapped[number])


def padded(values: Sequence[int], length: int) -> np.ndarray:
    array = np.full(length, PADDING, np.int32)
    array[: len(values)] = values
    return array


@jax.jit
def _take(arrays: Any, pages: Array) -> Any:
    return jax.tree.map(lambda array: jnp.take(array, pages, axis=0, mode="clip"), arrays)


@jax.jit(donate_argnums=0)
def _put(array: Array, pages: Array, contents: Array) -> Array:
    return array.at[pages].set(contents, mode="drop", wrap_negative_indices=False)
