"""Weights that stay on disk: packed once into a cache folder, then read into bounded buffers for each step."""

import logging
import os
import zlib
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import accumulate, islice

import jax
import numpy as np

from jaxinfer.errors import EngineError
from jaxinfer.formats.changes import Stamp
from jaxinfer.models.description import SECTOR_BYTES, ModelDescription
from jaxinfer.models.weights import Matrix, Weight
from jaxinfer.quant.encoding import ArraySpec, round_up
from jaxinfer.runtime import host_memory
from jaxinfer.runtime.devices import DeviceGroup
from jaxinfer.runtime.stages import Stage
from jaxinfer.runtime.weights.packed_folder import PackedFolder
from jaxinfer.runtime.weights.reader import Pieces, WeightReader

NO_EXPERT = -1
"""Stands for all that belongs to no one expert, such as the router."""
READS_AT_ONCE = 4
"""An SSD gives scattered experts far sooner when it is asked for several at a time."""

logger = logging.getLogger(__name__)


class PackedFile:
    """A stage's arrays, each device's piece in turn, every one starting on a sector.

    A piece, or one expert's part of it, is a *span*, and has a checksum. A span is checked when it is first read, so a
    start reads no more than its steps need, and again whenever the file has been written to.
    """

    def __init__(
        self, folder: PackedFolder, model: ModelDescription, stage: Stage, group: DeviceGroup, readers: Executor
    ) -> None:
        self._folder, self._model, self._stage, self._group, self._readers = folder, model, stage, group, readers
        self._specs = [array.piece for array in stage.blueprint.arrays]
        sizes = [round_up(spec.nbytes, SECTOR_BYTES) for spec in self._specs for _ in range(group.size)]
        *self._offsets, self.nbytes = accumulate(sizes, initial=0)
        self._array_counts = [len(jax.tree.leaves(model.arrays(weight, group.size))) for weight in stage.weights]
        self._expert_counts = [
            len(weight.sources) * weight.stacked if isinstance(weight, Matrix) else weight.experts or 0
            for weight, count in zip(stage.weights, self._array_counts, strict=True)
            for _ in range(count * group.size)
        ]
        self._starts, self._stops, self._experts = np.array(list(self._spans()), np.int64).T
        self._checksums, self._is_checked = np.zeros(0, np.uint32), np.zeros(len(self._starts), bool)
        self.path = folder.path_for(stage.weights, self._specs, group.size)
        self.past_page_cache = False
        self._descriptor = -1
        self._stamp: Stamp | None = None

    def open(self) -> bool:
        """False if the file has to be written first."""
        self.close()
        with suppress(OSError, ValueError):
            self._checksums = np.frombuffer(self._folder.checksums_of(self.path).read_bytes(), np.uint32)
            if self.path.stat().st_size == self.nbytes and len(self._checksums) == len(self._starts):
                self._open_descriptor()
        return self._descriptor >= 0

    def write(self, reader: WeightReader, slot: np.ndarray | None = None) -> None:
        """The file appears only when it is whole, and is then open. Given a `slot`, weights are put together there."""
        unfinished = self.path.with_suffix(".partial")
        checksums: list[int] = []
        try:
            with unfinished.open("wb") as file:
                for piece, experts in zip(self._packed_pieces(reader, slot), self._expert_counts, strict=True):
                    data = piece.reshape(-1).view(np.uint8)
                    checksums += map(_checksum, data.reshape(experts or 1, -1))
                    file.write(data.data)
                    file.write(bytes(-piece.nbytes % SECTOR_BYTES))
                file.flush()
                os.fsync(file.fileno())
            self._checksums = np.array(checksums, np.uint32)
            self._folder.checksums_of(self.path).write_bytes(self._checksums.tobytes())
            unfinished.replace(self.path)
        finally:
            unfinished.unlink(missing_ok=True)
        self._open_descriptor()

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1

    def read_all(self, slot: np.ndarray) -> None:
        self._read(slot, np.arange(len(self._starts)), [(0, self.nbytes)])

    def read_experts(self, slot: np.ndarray, experts: Sequence[int]) -> None:
        """The rest of the slot stays as it was. Neighbours take one read."""
        if not (is_wanted := (self._experts[:, None] == experts).any(axis=1)).any():
            return
        firsts, ends = np.flatnonzero(np.diff(is_wanted, prepend=False, append=False)).reshape(-1, 2).T
        ranges = zip(self._starts[firsts].tolist(), self._stops[ends - 1].tolist(), strict=True)
        self._read(slot, np.flatnonzero(is_wanted), list(ranges))

    def copy_expert(self, expert: int, into: Sequence[Pieces]) -> None:
        """For a thread beside the steps' own, which may meanwhile pack the file again. So it always checks."""
        pieces = (pieces[share] for pieces in into for share in range(self._group.size))
        for span, piece in zip(np.flatnonzero(self._experts == expert), pieces, strict=True):
            start = int(self._starts[span])
            skipped = start % SECTOR_BYTES
            buffer = host_memory.mapped(
                ArraySpec((round_up(skipped + piece.nbytes, SECTOR_BYTES),), np.dtype(np.uint8))
            )
            os.preadv(self._descriptor, [buffer.data], start - skipped)
            data = buffer[skipped : skipped + piece.nbytes]
            if _checksum(data) != self._checksums[span]:
                raise EngineError(f"{self.path} is damaged")
            piece.reshape(-1).view(np.uint8)[:] = data

    def arrays_in(self, slot: np.ndarray, weights: Sequence[Weight]) -> list[Pieces]:
        """Those of some of the file's weights, since an earlier pass of a looped layer may not use them all."""
        offsets = iter(self._offsets)
        arrays = (
            {share: host_memory.view(slot, next(offsets), spec) for share in range(self._group.size)}
            for spec in self._specs
        )
        counts = zip(self._stage.weights, self._array_counts, strict=True)
        by_weight = {weight: list(islice(arrays, count)) for weight, count in counts}
        return [pieces for weight in weights for pieces in by_weight[weight]]

    def _spans(self) -> Iterator[tuple[int, int, int]]:
        for piece, (offset, experts) in enumerate(zip(self._offsets, self._expert_counts, strict=True)):
            size = self._specs[piece // self._group.size].nbytes // (experts or 1)
            for index in range(experts or 1):
                yield offset + index * size, offset + (index + 1) * size, index if experts else NO_EXPERT

    def _packed_pieces(self, reader: WeightReader, slot: np.ndarray | None) -> Iterator[np.ndarray]:
        room: Iterator[Pieces] = iter(())
        if slot is not None:
            slot[: self.nbytes] = 0
            arrays = self.arrays_in(slot, self._stage.weights)
            # The reader fills only one copy of a replicated array.
            room = (
                dict.fromkeys(pieces, pieces[0]) if array.dimension is None else pieces
                for array, pieces in zip(self._stage.blueprint.arrays, arrays, strict=True)
            )
        for weight, count in zip(self._stage.weights, self._array_counts, strict=True):
            for pieces in reader.read(weight, list(islice(room, count))):
                yield from pieces.values()

    def _open_descriptor(self) -> None:
        if self.past_page_cache:
            with suppress(AttributeError, OSError):  # Not every system or file system can.
                self._descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECT)
                return
        self._descriptor = os.open(self.path, os.O_RDONLY)

    def _read(self, slot: np.ndarray, spans: np.ndarray, ranges: Sequence[tuple[int, int]]) -> None:
        if self._read_intact(slot, spans, ranges):
            return
        logger.warning("%s is damaged, so it is packed again.", self.path)
        self.close()
        # The step's own buffer and one thread keep this within the plan, which has no room for a whole weight.
        with self._folder.writing(), ThreadPoolExecutor(1, "jaxinfer-load") as pool:
            self._folder.remove(self.path)
            self._folder.make_room(self.nbytes)
            self.write(WeightReader(self._model, self._group, pool, lambda _: None), slot)
        host_memory.return_freed_memory()
        if not self._read_intact(slot, np.arange(len(self._starts)), [(0, self.nbytes)]):
            raise EngineError(
                f"{self.path} does not read back as it was written. Its disk may be failing: "
                "set JAXINFER_CACHE_DIR to a folder on another."
            )

    def _read_intact(self, slot: np.ndarray, spans: np.ndarray, ranges: Sequence[tuple[int, int]]) -> bool:
        # Every read ends before this does, even after one has failed.
        if not all(list((self._readers.map if len(ranges) > 1 else map)(partial(self._read_range, slot), ranges))):
            return False
        try:
            stamp = Stamp.of(os.fstat(self._descriptor))
        except OSError:
            return False
        if stamp != self._stamp:
            self._stamp, self._is_checked[:] = stamp, False
        for span in spans[~self._is_checked[spans]]:
            if _checksum(slot[self._starts[span] : self._stops[span]]) != self._checksums[span]:
                return False
            self._is_checked[span] = True
        return True

    def _read_range(self, slot: np.ndarray, bounds: tuple[int, int]) -> bool:
        start, stop = bounds[0] - bounds[0] % SECTOR_BYTES, round_up(bounds[1], SECTOR_BYTES)
        with suppress(OSError):
            while start < stop and (count := os.preadv(self._descriptor, [slot[start:stop].data], start)):
                start += count
        return start >= stop


def open_or_pack(files: Collection[PackedFile], folder: PackedFolder, reader: WeightReader) -> None:
    if not (absent := [file for file in files if not file.open()]):
        folder.tidy()
        return
    with folder.writing():
        absent = [file for file in absent if not file.open()]  # Another process may have written them meanwhile.
        for file in absent:
            folder.remove(file.path)
        folder.make_room(sum(file.nbytes for file in absent))
        for file in absent:
            file.write(reader)


def _checksum(data: np.ndarray) -> int:
    """A CRC of each sector's sum, which notices zeroed, flipped and misplaced bytes.

    A CRC of all the bytes would take about as long as reading them.
    """
    whole = len(data) - len(data) % SECTOR_BYTES
    sums = data[:whole].view(np.uint64).reshape(-1, SECTOR_BYTES // 8).sum(axis=1)
    return zlib.crc32(data[whole:].data, zlib.crc32(sums.data))
