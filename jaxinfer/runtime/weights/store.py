"""Holds each stage's weights where the plan put them, and fetches offloaded ones one stage ahead of the compute."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import islice
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxinfer.formats.files import KeptFiles
from jaxinfer.hardware.host import cache_folder, measure_host
from jaxinfer.models.weights import Weight
from jaxinfer.planner.layout import Layout
from jaxinfer.quant.encoding import ArraySpec
from jaxinfer.quant.tensor import QuantizedTensor
from jaxinfer.runtime import host_memory
from jaxinfer.runtime.devices import DeviceGroup, Devices
from jaxinfer.runtime.ledger import Ledger
from jaxinfer.runtime.stacks import WeightStack
from jaxinfer.runtime.stages import Stage
from jaxinfer.runtime.weights.disk import NO_EXPERT, READS_AT_ONCE, PackedFile, open_or_pack
from jaxinfer.runtime.weights.packed_folder import PackedFolder
from jaxinfer.runtime.weights.reader import Pieces, WeightReader, read_rows
from jaxinfer.runtime.weights.tables import TableFeed

Weights = tuple[jax.Array, ...]
Loaded = dict[tuple[Weight | WeightStack, DeviceGroup], Weights]


class Fetch(NamedTuple):
    stage: Stage
    group: DeviceGroup
    experts: Sequence[int] | None = None
    """Of a stage on disk, the only ones to read ahead. `add_experts` reads more, once the router has picked them."""


class WeightStore:
    """For each step: `begin` with what it will fetch, then `take` and `release` for each stage in turn."""

    def __init__(self, layout: Layout, devices: Devices, ledger: Ledger) -> None:
        self._layout, self._devices, self._ledger = layout, devices, ledger
        self._homes: dict[Stage, DeviceGroup] = {}
        self._held: dict[Stage, Weights] = {}
        self._files: dict[Stage, PackedFile] = {}
        self._checkpoint_files = KeptFiles()
        self.tables: list[TableFeed] = []
        self._slots: deque[np.ndarray] = deque()
        self._pins = host_memory.Pins(devices.groups[0].tracing_device.client) if layout.platform == "cuda" else None
        self._fetcher = ThreadPoolExecutor(1, "jaxinfer-fetch")
        self._readers = ThreadPoolExecutor(READS_AT_ONCE, "jaxinfer-read")
        self._copies_follow_compute = layout.platform == "cuda"
        self._waiting: deque[Fetch] = deque()
        self._ahead: tuple[Stage, Future[Weights]] | None = None
        self._slot_of: dict[Stage, np.ndarray] = {}
        self._views: dict[tuple[Stage, int], Weights] = {}
        self._last_result: Any = None

    def load(self, stages: Sequence[Stage], reader: WeightReader, loaded: Loaded) -> None:
        """What is in `loaded` is shared and not read again, as by a tied head. The rest is added to it."""
        layout = self._layout
        self._homes = {stage: self._devices.at(stage.home) for stage in stages}
        self.tables = [TableFeed(each, layout.token_buckets[-1]) for each in layout.model.open_tables()]
        folder = PackedFolder(cache_folder(), layout.model.checkpoint)
        on_disk = [stage for stage in stages if stage.tier == "disk" and not stage.reads_checkpoint]
        files = {
            stage.first_part: PackedFile(folder, layout.model, stage, self._homes[stage], self._readers)
            for stage in on_disk
            if layout.packed_with(stage.first_part) == stage.first_part
        }
        self._files = {stage: files[layout.packed_with(stage.first_part)] for stage in on_disk}
        if self._files:
            self._choose_direct_io()
        open_or_pack(files.values(), folder, reader)

        for stage in stages:
            if stage.reads_checkpoint:
                self._read_tables(stage, [0])  # Its files are open from now on.
            elif stage.tier != "disk":
                keys = [(weight, self._homes[stage]) for weight in stage.sources]
                loaded |= {key: self._load(*key, stage, reader) for key in dict.fromkeys(keys) if key not in loaded}
                self._held[stage] = tuple(array for key in keys for array in loaded[key])
        if self._files:
            self._make_slots()

    def reload_adapters(self, reader: WeightReader) -> None:
        """The old factors go before the new ones come, so the two never need room together."""

        def by_source(stage: Stage) -> dict[int, Weights]:
            counts = (structure.num_leaves for structure in stage.blueprint.weights.children())
            arrays = iter(self._held.pop(stage))
            own = [tuple(islice(arrays, count)) for count in counts]
            return {at: own[at] for at, source in enumerate(stage.sources) if source.role != "adapter"}

        stages = [stage for stage in self._held if any(source.role == "adapter" for source in stage.sources)]
        kept, loaded = {stage: by_source(stage) for stage in stages}, Loaded()
        for stage in stages:
            for at, source in enumerate(stage.sources):
                if at not in kept[stage]:
                    key = source, self._homes[stage]
                    kept[stage][at] = loaded[key] = loaded.get(key) or self._load(*key, stage, reader)
            self._held[stage] = tuple(array for at in range(len(stage.sources)) for array in kept[stage][at])

    def hold(self, stage: Stage, arrays: Iterable[Pieces]) -> None:
        """Takes a stage that another has read. What is written to them later shows in a stage that is in RAM."""
        home, held = self._devices.at(stage.home), []
        for described, pieces in zip(stage.blueprint.arrays, arrays, strict=True):
            if self._pins and stage.tier == "host":
                self._pins.pin(pieces.values())
            held.append(jax.block_until_ready(home.put(described, pieces)))
            self._ledger.hold(home, described.piece.nbytes)
        self._homes[stage], self._held[stage] = home, tuple(held)

    def resident(self, stage: Stage) -> Weights:
        return self._held[stage]

    def replace(self, stage: Stage, weights: Weights) -> None:
        self._held[stage] = weights

    def close(self) -> None:
        self._fetcher.shutdown(cancel_futures=True)
        self._readers.shutdown()
        self._ahead = self._last_result = None
        for file in self._files.values():
            file.close()
        for feed in self.tables:
            feed.close()
        self._checkpoint_files.close()
        if self._pins:
            self._pins.release()
        for holder in (self._held, self._slots, self._slot_of, self._views):
            holder.clear()

    def begin(self, fetches: Sequence[Fetch]) -> None:
        self._waiting = deque(
            each for each in fetches if each.stage in self._files or each.group is not self._homes[each.stage]
        )
        self._fetch_next()

    def take(self, stage: Stage) -> Weights:
        if self._ahead is None or self._ahead[0] is not stage:
            return self._held[stage]
        weights = self._ahead[1].result()
        self._fetch_next()
        return weights

    def release(self, result: Any) -> None:
        """Once `result` is computed, the weights that were fetched for it may be overwritten."""
        self._last_result = result

    def read_rows(self, stage: Stage, rows: Sequence[int]) -> Weights:
        """An embedding's tables, cut down to these rows."""
        tables = self._read_tables(stage, rows)
        return tuple(self._homes[stage].put_on_each(stage.blueprint.arrays, jax.tree.leaves(tables)))

    def add_experts(self, stage: Stage, experts: Sequence[int]) -> Weights:
        self._files[stage].read_experts(self._slot_of[stage], experts)
        return self._in_slot(stage)

    def add_experts_meanwhile(self, stage: Stage, experts: Callable[[], Sequence[int]]) -> None:
        """As `add_experts`, on the fetching thread, for the stage that is to be fetched next."""
        assert self._ahead is not None and self._ahead[0] is stage
        self._ahead = stage, self._fetcher.submit(lambda: self.add_experts(stage, experts()))

    def copy_expert(self, stage: Stage, expert: int, into: Sequence[Pieces]) -> None:
        self._files[stage].copy_expert(expert, into)

    def _read_tables(self, stage: Stage, rows: Sequence[int]) -> list[QuantizedTensor]:
        tensors = self._layout.model.checkpoint.tensors
        with self._checkpoint_files.reading():
            return [read_rows(tensors[name], rows) for weight in stage.weights for name in weight.shapes]

    def _load(self, weight: Weight | WeightStack, home: DeviceGroup, stage: Stage, reader: WeightReader) -> Weights:
        if isinstance(weight, WeightStack):
            placed = tuple(reader.place_stack(weight, home, in_host_memory=self._layout.platform == "cpu"))
        else:
            arrays = reader.read(weight)
            if self._pins and self._layout.is_streamed(stage.first_part) and weight.role != "adapter":
                self._pins.pin(piece for pieces in arrays for piece in pieces.values())
            placed = tuple(jax.tree.leaves(reader.place(weight, home, arrays)))
        self._ledger.track(home, placed)
        return placed

    def _choose_direct_io(self) -> None:
        held_bytes = self._layout.usage.host.weights_bytes
        # Every step reads the same files in the same order, which defeats a page cache that cannot hold them all.
        packed_bytes = sum(file.nbytes for file in set(self._files.values()))
        exceeds_ram = packed_bytes > measure_host().available_bytes - held_bytes
        is_forced = os.environ.get("JAXINFER_DIRECT_IO") == "1"
        for stage, file in self._files.items():
            file.past_page_cache = is_forced or (exceeds_ram and stage.kind != "experts")

    def _make_slots(self) -> None:
        for each in self._layout.allocations:
            if (each.purpose, each.place) == ("staging", "host") and each.subject is not None:
                self._slots.append(host_memory.mapped(ArraySpec((each.nbytes,), np.dtype(np.uint8))))
        if self._pins:
            self._pins.pin(self._slots)

    def _fetch_next(self) -> None:
        self._ahead = None
        if self._waiting:
            fetch, earlier, self._last_result = self._waiting.popleft(), self._last_result, None
            if fetch.stage in self._files:
                self._slots.rotate()
                self._slot_of[fetch.stage] = self._slots[0]
            self._ahead = fetch.stage, self._fetcher.submit(self._fetch, fetch, earlier)
            # A copy to a GPU waits for all the compute that was launched before it, so it is issued first. A read
            # from disk takes too long to wait for.
            if self._copies_follow_compute and fetch.stage not in self._files:
                wait([self._ahead[1]])

    def _fetch(self, fetch: Fetch, earlier_result: Any) -> Weights:
        jax.block_until_ready(earlier_result)  # It used the slot that this fetch fills.
        stage, home = fetch.stage, self._homes[fetch.stage]
        if stage not in self._files:
            weights = self._held[stage]
        elif fetch.experts is not None:
            self._files[stage].read_experts(self._slot_of[stage], [NO_EXPERT, *fetch.experts])
            weights = self._in_slot(stage)
        else:
            self._files[stage].read_all(self._slot_of[stage])
            weights = self._in_slot(stage)
        if fetch.group is not home:
            described = stage.blueprint.arrays
            weights = tuple(
                fetch.group.put(each, home.pieces(array)) for each, array in zip(described, weights, strict=True)
            )
            self._ledger.track(fetch.group, weights)
        return weights

    def _in_slot(self, stage: Stage) -> Weights:
        """These are views of the slot, so they are made once."""
        slot = self._slot_of[stage]
        if (key := (stage, id(slot))) not in self._views:
            arrays = zip(stage.blueprint.arrays, self._files[stage].arrays_in(slot, stage.weights), strict=True)
            self._views[key] = tuple(self._homes[stage].put(*array) for array in arrays)
        return self._views[key]
