"""A model's files, on disk or still on the hub, behind one way of reading them."""

import errno
import mmap
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from io import FileIO
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from jaxinfer.errors import CheckpointError
from jaxinfer.formats.changes import Stamp, Watch

LFS_POINTER_START = b"version https://git-lfs"
MAX_LFS_POINTER_BYTES = 1024
WINDOW_BYTES = 4 << 20
MOST_BUFFERS_PER_WRITE = 1024


class Remote(Protocol):
    """Where the files that are not on disk yet come from."""

    def read_range(self, file: "ModelFile", offset: int, count: int) -> bytes: ...

    def download(self, files: Sequence["ModelFile"]) -> None: ...


@dataclass(frozen=True)
class ModelFile:
    """Every read opens the file anew: threads share nothing, and no number of shards exhausts the descriptors.

    A read gives the bytes that the file had when it was listed, or an error. See `KeptFiles` for reads after loading.
    """

    name: str
    """Within the model's folder or repository, with forward slashes."""
    size: int
    path: Path
    """Where it is, or will be once fetched."""
    remote: Remote | None = None
    watch: Watch = field(default_factory=Watch, compare=False, repr=False)

    @classmethod
    def at(cls, name: str, path: Path) -> "ModelFile":
        status = path.stat()
        return cls(name, status.st_size, path, watch=Watch(status))

    @property
    def stamp(self) -> Stamp | None:
        """Of the file as it was first seen. None until it is fetched."""
        if self.watch.first is None and self.path.exists():
            self.watch.is_unchanged(self.path, self.path.stat())
        return self.watch.first and Stamp.of(self.watch.first)

    @property
    def on_disk(self) -> bool:
        return self.remote is None or self.stamp is not None

    def read(self, offset: int, count: int) -> bytes:
        """Exactly `count` bytes. Before the file is fetched, each call is a request to the hub."""
        return self.read_array(offset, np.uint8, count).tobytes()

    def read_array(self, offset: int, dtype: DTypeLike, count: int) -> np.ndarray:
        """`count` items in a new, flat array."""
        self._check_range(offset, count * np.dtype(dtype).itemsize)
        array = np.empty(count, dtype)
        self.read_into(offset, array)
        return array

    def read_into(self, offset: int, array: np.ndarray) -> None:
        """Fills a contiguous array. It uses `pread`, because mapped pages would count as resident memory."""
        unfilled = array.reshape(-1).view(np.uint8)
        self._check_range(offset, len(unfilled))
        if not len(unfilled):
            return
        if self.remote and not self.on_disk:
            unfilled[:] = np.frombuffer(self.remote.read_range(self, offset, len(unfilled)), np.uint8)
            return
        with self._opened() as descriptor:
            while len(unfilled):
                if not (count := os.preadv(descriptor, [unfilled.data], offset)):
                    raise self._shrunk()
                unfilled, offset = unfilled[count:], offset + count

    def read_scattered(self, offsets: np.ndarray, count: int) -> np.ndarray:
        """`count` bytes from each of `offsets`, as the rows of an array. The file must be on disk."""
        self._check_range(int(offsets.max()), count)
        rows = np.empty((len(offsets), count), np.uint8)
        with self._opened() as descriptor:
            for row, offset in zip(rows, offsets.tolist(), strict=True):
                if os.preadv(descriptor, [row.data], offset) < count:
                    raise self._shrunk()
        return rows

    def announce(self, offsets: np.ndarray, count: int) -> None:
        """Has the system start on a `read_scattered`, and does not wait for it."""
        if sys.platform == "linux":
            with self._opened() as descriptor:
                for offset in offsets.tolist():
                    os.posix_fadvise(descriptor, offset, count, os.POSIX_FADV_WILLNEED)

    def read_strided_into(self, offset: int, stride_bytes: int, rows: np.ndarray) -> None:
        """Fills each of `rows` from a place `stride_bytes` after the one before. The file must be on disk.

        Mapping a small window at a time is several times faster than a `pread` for each row, or one through the gaps.
        The system copies from the window, by way of a scratch file. If we did, a truncation would kill us with SIGBUS.
        """
        band_rows = min(max(1, WINDOW_BYTES // stride_bytes), MOST_BUFFERS_PER_WRITE)
        with self._opened() as descriptor, _scratch_file() as scratch:
            for first in range(0, len(rows), band_rows):
                band = rows[first : first + band_rows]
                start = offset + first * stride_bytes
                skipped = start % mmap.ALLOCATIONGRANULARITY
                length = skipped + (len(band) - 1) * stride_bytes + band[0].nbytes
                try:
                    window = mmap.mmap(descriptor, length, mmap.MAP_PRIVATE, mmap.PROT_READ, offset=start - skipped)
                except ValueError:
                    raise self._shrunk() from None
                with window:
                    window.madvise(mmap.MADV_WILLNEED)
                    shape, strides = (len(band), band[0].nbytes), (stride_bytes, 1)
                    parts: list[Any] = list(np.ndarray(shape, np.uint8, window, skipped, strides))
                    try:
                        copied_bytes = os.pwritev(scratch.fileno(), parts, 0)
                    finally:
                        parts.clear()  # A window cannot be closed while it is referred to.
                if copied_bytes < band.nbytes:
                    raise self._shrunk()
                os.preadv(scratch.fileno(), [band.reshape(-1).view(np.uint8).data], 0)

    def refuse_lfs_pointer(self) -> None:
        if self.size <= MAX_LFS_POINTER_BYTES and self.read(0, self.size).startswith(LFS_POINTER_START):
            raise CheckpointError(
                f"{self.path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in {self.path.parent}."
            )

    @contextmanager
    def _opened(self) -> Iterator[int]:
        kept = _kept.get()
        try:
            with nullcontext(kept.open(self)) if kept else open(self.path, "rb", buffering=0) as stream:
                yield stream.fileno()
                # A write changes the file's times before its bytes, so looking afterwards covers the whole read.
                status = os.fstat(stream.fileno())
        except FileNotFoundError as error:
            raise self._changed("moved or deleted") from error
        except OSError as error:
            if error.errno == errno.EFAULT:
                raise self._shrunk() from error
            raise CheckpointError(f"Cannot read {self.path}: {error.strerror}.") from error
        if not self.watch.is_unchanged(self.path, status):
            raise self._changed("replaced or modified")

    def _shrunk(self) -> CheckpointError:
        return self._changed("cut short")

    def _changed(self, how: str) -> CheckpointError:
        return CheckpointError(
            f"{self.path} was {how} while it was in use. Load the model again once its files have stopped changing."
        )

    def _check_range(self, offset: int, count: int) -> None:
        if offset < 0 or count < 0 or offset + count > self.size:
            raise CheckpointError(
                f"{self.name} has {self.size:,} bytes, but bytes {offset:,} to {offset + count:,} are needed. "
                "It is cut short or damaged; download it again."
            )


def _scratch_file() -> IO[bytes]:
    return FileIO(os.memfd_create("jaxinfer"), "r+") if sys.platform == "linux" else tempfile.TemporaryFile()


class KeptFiles:
    """Keeps files open between reads, so that they can be renamed over, moved or deleted meanwhile."""

    def __init__(self) -> None:
        self._streams: dict[Path, FileIO] = {}

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Applies to whichever files this thread reads within the block, since only a tensor's reader knows its own."""
        token = _kept.set(self)
        try:
            yield
        finally:
            _kept.reset(token)

    def open(self, file: ModelFile) -> FileIO:
        if file.path not in self._streams:
            self._streams[file.path] = FileIO(file.path)
        return self._streams[file.path]

    def close(self) -> None:
        while self._streams:
            self._streams.popitem()[1].close()


_kept: ContextVar[KeptFiles | None] = ContextVar("kept", default=None)


@dataclass(frozen=True)
class Folder:
    """A folder on disk, or one revision of a hub repository."""

    name: str
    """As the user gave it."""
    path: Path
    files: Mapping[str, ModelFile]

    def matching(self, wanted: Callable[[str], bool]) -> list[ModelFile]:
        return [file for name, file in sorted(self.files.items()) if wanted(name)]


def list_folder(path: Path, name: str, depth: int = 0) -> Folder:
    """Goes `depth` levels into subfolders. Hidden files and broken links are left out."""
    try:
        return Folder(name, path, {file.name: file for file in _walk(path, "", depth)})
    except OSError as error:
        raise CheckpointError(f"Cannot read {error.filename}: {error.strerror}.") from error


def _walk(path: Path, prefix: str, depth: int) -> Iterable[ModelFile]:
    for entry in list(os.scandir(path)):
        if entry.name.startswith("."):
            continue
        if entry.is_file():
            yield ModelFile.at(prefix + entry.name, Path(entry.path))
        elif depth and entry.is_dir() and os.access(entry.path, os.R_OK | os.X_OK):
            yield from _walk(Path(entry.path), f"{prefix}{entry.name}/", depth - 1)


def fetch_files(files: Iterable[ModelFile]) -> None:
    """Downloads those of one folder's files that are not on disk yet, after checking for space."""
    absent = [file for file in files if not file.on_disk]
    if absent and absent[0].remote:
        absent[0].remote.download(absent)


def bytes_to_download(files: Iterable[ModelFile]) -> int:
    return sum(file.size for file in files if not file.on_disk)
