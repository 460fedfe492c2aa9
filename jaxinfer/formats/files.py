"""A model's files, on disk or still on the hub, behind one way of reading them."""

import hashlib
import mmap
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import DTypeLike

from jaxinfer.errors import CheckpointError

LFS_POINTER_START = b"version https://git-lfs"
MAX_LFS_POINTER_BYTES = 1024
WINDOW_BYTES = 4 << 20


class Remote(Protocol):
    """Where the files that are not on disk yet come from."""

    def read_range(self, file: "ModelFile", offset: int, count: int) -> bytes: ...

    def download(self, files: Sequence["ModelFile"]) -> None: ...


@dataclass(frozen=True)
class ModelFile:
    """Every read opens the file anew: threads share nothing, and no number of shards exhausts the descriptors."""

    name: str
    """Within the model's folder or repository, with forward slashes."""
    size: int
    path: Path
    """Where it is, or will be once fetched."""
    remote: Remote | None = None

    @property
    def on_disk(self) -> bool:
        return self.remote is None or self.path.exists()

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

    def read_strided_into(self, offset: int, stride_bytes: int, rows: np.ndarray) -> None:
        """Fills each of `rows` from a place `stride_bytes` after the one before. The file must be on disk.

        Mapping a small window at a time is several times faster than a `pread` for each row, or one through the gaps.
        """
        band_rows = max(1, WINDOW_BYTES // stride_bytes)
        with self._opened() as descriptor:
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
                    band[:] = np.ndarray(band.shape, band.dtype, window, skipped, (stride_bytes, band.itemsize))

    def refuse_lfs_pointer(self) -> None:
        if self.size <= MAX_LFS_POINTER_BYTES and self.read(0, self.size).startswith(LFS_POINTER_START):
            raise CheckpointError(
                f"{self.path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in {self.path.parent}."
            )

    @contextmanager
    def _opened(self) -> Iterator[int]:
        try:
            with open(self.path, "rb", buffering=0) as stream:
                yield stream.fileno()
        except OSError as error:
            raise CheckpointError(f"Cannot read {self.path}: {error.strerror}.") from error

    def _shrunk(self) -> CheckpointError:
        return CheckpointError(f"{self.path} has shrunk since it was opened. Is it being replaced?")

    def _check_range(self, offset: int, count: int) -> None:
        if offset < 0 or count < 0 or offset + count > self.size:
            raise CheckpointError(
                f"{self.name} has {self.size:,} bytes, but bytes {offset:,} to {offset + count:,} are needed. "
                "It is cut short or damaged; download it again."
            )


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
            yield ModelFile(prefix + entry.name, entry.stat().st_size, Path(entry.path))
        elif depth and entry.is_dir() and os.access(entry.path, os.R_OK | os.X_OK):
            yield from _walk(Path(entry.path), f"{prefix}{entry.name}/", depth - 1)


def fetch_files(files: Iterable[ModelFile]) -> None:
    """Downloads those of one folder's files that are not on disk yet, after checking for space."""
    absent = [file for file in files if not file.on_disk]
    if absent and absent[0].remote:
        absent[0].remote.download(absent)


def bytes_to_download(files: Iterable[ModelFile]) -> int:
    return sum(file.size for file in files if not file.on_disk)


def fingerprint_files(files: Iterable[ModelFile], *settings: object) -> str:
    """Changes with the files, and with the settings that decide how they are read."""
    identities = [_identity(file) for file in files]
    return hashlib.sha256(repr((identities, settings)).encode()).hexdigest()[:32]


def _identity(file: ModelFile) -> tuple[str, int, int]:
    # A snapshot's path holds its commit, so a hub file has the same identity before and after its download.
    in_snapshot = file.remote or ("snapshots" in file.path.parts and file.path.is_symlink())
    return str(file.path.absolute()), file.size, 0 if in_snapshot else file.path.stat().st_mtime_ns
