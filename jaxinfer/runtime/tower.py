"""Runs a vision tower on one tile, a block at a time."""

from collections.abc import Generator, Hashable
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jax.stages import Compiled

from jaxinfer.models.layers import bind
from jaxinfer.models.sharding import Sharded
from jaxinfer.models.vision.tower import Patches, cut_into_patches
from jaxinfer.ops.sharded import Ops
from jaxinfer.options import EngineOptions
from jaxinfer.planner.layout import Layout
from jaxinfer.quant.encoding import ArraySpec
from jaxinfer.runtime.devices import Devices
from jaxinfer.runtime.ledger import Ledger, workspace_bytes
from jaxinfer.runtime.programs import COMPILER_OPTIONS
from jaxinfer.runtime.weights.reader import reading_weights


class TowerRunner:
    """Its programs are made from shapes alone, and equal blocks share one."""

    def __init__(self, layout: Layout, devices: Devices, ledger: Ledger) -> None:
        assert layout.tower and layout.tower_place is not None
        self._description, self._tower, self._ledger = layout.tower, layout.tower.tower, ledger
        self._group = devices.at(layout.tower_place)
        self._dtype = "float32" if layout.tower_place == "host" else layout.activation_type
        self._weights: list[list[jax.Array]] = []
        self._compiled: dict[Hashable, Compiled] = {}
        self._programs: dict[int, list[Compiled]] = {}

    def load(self, options: EngineOptions) -> None:
        with reading_weights(self._description, self._group, options) as reader:
            place = cache(lambda weight: reader.place(weight, self._group))
            self._weights = [jax.tree.leaves(jax.tree.map(place, block)) for block in self._tower.blocks]
        self._ledger.track(self._group, self._weights)

    def close(self) -> None:
        self._weights = []

    def programs(self, tokens: int) -> list[Compiled]:
        """`(weights, patches) -> patches` for each block, for tiles that are padded to this size."""
        if tokens not in self._programs:
            side = self._tower.format.token_side
            patches: Any = self._patches(np.zeros((side, side, 3), np.uint8), tokens)
            programs = []
            for block in self._tower.blocks:
                programs.append(self._compile(block, patches))
                patches = programs[-1].out_info
            self._programs[tokens] = programs
        return self._programs[tokens]

    def warm_up(self) -> None:
        for tokens in self._description.token_buckets:
            self.programs(tokens)

    def encode(self, pixels: np.ndarray) -> Generator[None, None, np.ndarray]:
        """Pauses after each block, and returns a float32 vector for each token."""
        tokens = pixels.shape[0] * pixels.shape[1] // self._tower.format.token_side**2
        bucket = next(size for size in self._description.token_buckets if size >= tokens)
        patches = self._group.replicate(self._patches(pixels, bucket))
        for program, weights in zip(self.programs(bucket), self._weights, strict=True):
            with self._ledger.holding(self._group, partial(workspace_bytes, program)):
                patches = jax.block_until_ready(program(weights, patches))
            yield
        return np.asarray(patches.values.addressable_data(0))[:tokens].copy()

    def _patches(self, pixels: np.ndarray, tokens: int) -> Patches:
        return cut_into_patches(pixels, self._tower.format.token_side // self._tower.merge, self._tower.merge, tokens)

    def _compile(self, block: Any, patches: Any) -> Compiled:
        group, described = self._group, partial(self._description.arrays, devices=self._group.size)
        arrays, structure = jax.tree.flatten(jax.tree.map(described, block))
        given = jax.tree.map(lambda array: Sharded(ArraySpec(array.shape, array.dtype)), patches)
        if (key := (structure, tuple(arrays), given)) not in self._compiled:
            run = jax.jit(partial(_run, structure, group.ops, self._dtype), out_shardings=group.whole)
            with jax.default_device(group.tracing_device):
                lowered = run.lower(*jax.tree.map(group.abstract, (arrays, given)))
                self._compiled[key] = lowered.compile(COMPILER_OPTIONS.get(group.tracing_device.platform))
        return self._compiled[key]


def _run(structure: Any, ops: Ops, dtype: str, weights: list[jax.Array], patches: Patches) -> Patches:
    block = structure.unflatten(weights)
    bind(block, ops)
    return block(patches, dtype)
