"""The prompt cache's folder: a file for each page or snapshot, within a size that all its processes keep to together.

A file holds its own name, its arrays and their checksum. Its time of modification says when it was last of use. Writers
hold the folder's lock, under which they keep a count of its bytes; readers need no lock, since a file appears whole.
"""

import errno
import heapq
import logging
import os
import re
import stat
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from io import BufferedIOBase, BufferedReader, FileIO
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock, Timeout

from jaxinfer.quant.encoding import round_up
from jaxinfer.units import MIB

FORMAT_VERSION = 1
"""Raise it when a file's layout changes, or the meaning of what a block stores."""

_ENTRY_NAME = re.compile(r"[0-9a-f]+-\d+-[0-9a-f]+")
_CHECKSUM_BYTES = 4
_BLOCK_BYTES = 4096
_COUNT_DIGITS = 20
_LOCK_SECONDS = 5
_OLDEST_REMEMBERED = 8192

logger = logging.getLogger(__name__)


class Entry(NamedTuple):
    pool: int
    key: bytes


class Write(NamedTuple):
    entry: Entry
    swap_page: int
    use_ns: int


class PromptFiles:
    """One thread may call `holds` and `read`, while another calls the rest."""

    def __init__(self, folder: Path, size_bytes: int, identity: str, buffers: Sequence[Sequence[np.ndarray]]) -> None:
        """`buffers` has each pool's arrays in swap space. `identity` stands for all that their contents depend on."""
        self._folder, self._size_bytes, self._identity, self._buffers = folder, size_bytes, identity, buffers
        self._entry_bytes = [sum(array[0].nbytes for array in arrays) for arrays in buffers]
        self._oldest: list[tuple[int, str]] = []
        """Times and names from the last look at the folder, the oldest last."""
        self.is_writable = True
        self.read_bytes = self.written_bytes = self.damaged_files = 0

    def trim(self) -> None:
        """Brings the folder within the size, which may be smaller than it was."""
        with self._writing() as count:
            if count is not None:
                _store(count, self._make_room(self._survey(), 0, time.time_ns()))

    def holds(self, entry: Entry) -> bool:
        return self._last_use(entry) is not None

    def touch(self, entry: Entry, use_ns: int) -> bool:
        """Notes a use of the entry, and says whether it is there."""
        if (last_ns := self._last_use(entry)) is None:
            return False
        if not use_ns <= last_ns <= time.time_ns():
            with suppress(OSError):
                os.utime(self._path(entry), ns=(use_ns, use_ns))
        return True

    def read(self, entry: Entry, swap_page: int) -> bool:
        """A damaged file is deleted. After a failure, the swap page holds nothing of use."""
        path, pieces = self._path(entry), self._pieces(entry, swap_page)
        try:
            with BufferedReader(FileIO(path, opener=_open_private), MIB) as file:
                if _read_checked(file, self._name(entry), pieces):
                    self.read_bytes += self._file_bytes(entry)
                    return True
        except FileNotFoundError:
            return False
        except OSError:
            pass
        if not self.damaged_files:
            logger.warning("%s is damaged or unreadable, so its prompt is computed again.", path)
        self.damaged_files += 1
        with suppress(OSError):
            os.unlink(path)
        return False

    def write(self, writes: Sequence[Write]) -> None:
        """An entry that is older than all the others gets no room."""
        with self._writing() as count:
            if count is None:
                return
            text = os.pread(count, _COUNT_DIGITS, 0)
            used_bytes = int(text) if len(text) == _COUNT_DIGITS and text.isdigit() else self._survey()
            for entry, swap_page, use_ns in writes:
                if (needed_bytes := round_up(self._file_bytes(entry), _BLOCK_BYTES)) > self._size_bytes:
                    continue
                used_bytes = self._make_room(used_bytes - self._remove(self._name(entry)), needed_bytes, use_ns)
                has_room = used_bytes + needed_bytes <= self._size_bytes
                # It is counted first, so that a killed writer leaves the count too high and never too low.
                _store(count, used_bytes := used_bytes + needed_bytes * has_room)
                if has_room:
                    self._write(entry, swap_page, use_ns)

    @contextmanager
    def _writing(self) -> Iterator[int | None]:
        """Gives the open file of the count, or None if nothing can be written now. An error ends writing for good."""
        with ExitStack() as held:
            count = None
            try:
                count = self._lock(held) if self.is_writable else None
            except Timeout:
                pass
            except OSError as error:
                self._stop_writing(error)
            try:
                yield count
            except FileNotFoundError:
                pass  # The folder was deleted meanwhile, and the next write makes it again.
            except OSError as error:
                self._stop_writing(error)

    def _lock(self, held: ExitStack) -> int:
        self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder.mkdir(mode=0o700, exist_ok=True)
        if (status := self._folder.stat()).st_uid != os.geteuid():
            raise PermissionError(errno.EPERM, "it belongs to another user")
        if stat.S_IMODE(status.st_mode) != 0o700:
            self._folder.chmod(0o700)
        held.enter_context(FileLock(self._folder / "lock", timeout=_LOCK_SECONDS, mode=0o600))
        count = _open_private(self._folder / "bytes", os.O_RDWR | os.O_CREAT)
        held.callback(os.close, count)
        (self._folder / "partial").unlink(missing_ok=True)  # Only a killed writer leaves one.
        return count

    def _stop_writing(self, error: OSError) -> None:
        self.is_writable = False
        logger.warning(
            "No more prompts are written to %s: %s. Free some space there or set JAXINFER_CACHE_DIR, and start again.",
            self._folder,
            error.strerror or error,
        )

    def _write(self, entry: Entry, swap_page: int, use_ns: int) -> None:
        """There is no `fsync`: what a power cut leaves fails its checksum."""
        partial, pieces = self._folder / "partial", self._pieces(entry, swap_page)
        try:
            with open(partial, "xb", buffering=MIB, opener=_open_private) as file:
                file.writelines([self._name(entry).encode(), *pieces, _checksum(pieces)])
            os.utime(partial, ns=(use_ns, use_ns))
            partial.replace(self._path(entry))
        finally:
            partial.unlink(missing_ok=True)
        self.written_bytes += self._file_bytes(entry)

    def _make_room(self, used_bytes: int, needed_bytes: int, use_ns: int) -> int:
        """Removes entries that were last used before `use_ns`, and gives the bytes that are then in use."""
        may_survey = True
        while used_bytes + needed_bytes > self._size_bytes:
            if not self._oldest:
                if not may_survey:
                    break
                used_bytes, may_survey = self._survey(), False
                continue
            last_ns, name = self._oldest[-1]
            with suppress(FileNotFoundError):
                if _use_time(os.lstat(self._folder / name)) == last_ns:
                    if last_ns >= use_ns:
                        break
                    used_bytes, may_survey = used_bytes - self._remove(name), True
            self._oldest.pop()
        return used_bytes

    def _survey(self) -> int:
        """Counts the bytes of every model's entries afresh, and notes which are the oldest."""
        used_bytes = 0

        def entries() -> Iterator[tuple[int, str]]:
            nonlocal used_bytes
            with os.scandir(self._folder) as files:
                for file in files:
                    with suppress(FileNotFoundError):
                        if _ENTRY_NAME.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                            used_bytes += round_up(file.stat().st_size, _BLOCK_BYTES)
                            yield _use_time(file.stat()), file.name

        self._oldest = heapq.nsmallest(_OLDEST_REMEMBERED, entries())[::-1]
        return used_bytes

    def _remove(self, name: str) -> int:
        try:
            size_bytes = os.lstat(self._folder / name).st_size
            os.unlink(self._folder / name)
        except FileNotFoundError:
            return 0
        return round_up(size_bytes, _BLOCK_BYTES)

    def _last_use(self, entry: Entry) -> int | None:
        """None unless it is a file of this user's, and of the right size."""
        try:
            status = os.lstat(self._path(entry))
        except OSError:
            return None
        is_ours = stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid()
        return status.st_mtime_ns if is_ours and status.st_size == self._file_bytes(entry) else None

    def _name(self, entry: Entry) -> str:
        return f"{self._identity}-{entry.pool}-{entry.key.hex()}"

    def _path(self, entry: Entry) -> str:
        return os.path.join(self._folder, self._name(entry))

    def _file_bytes(self, entry: Entry) -> int:
        return len(self._name(entry)) + self._entry_bytes[entry.pool] + _CHECKSUM_BYTES

    def _pieces(self, entry: Entry, swap_page: int) -> list[memoryview]:
        return [array[swap_page].data.cast("B") for array in self._buffers[entry.pool]]


def _open_private(path: str | Path, flags: int) -> int:
    """It follows no link, and does not wait for a pipe."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


def _read_checked(file: BufferedIOBase, name: str, pieces: Sequence[memoryview]) -> bool:
    return (
        file.read(len(name)) == name.encode()
        and all(file.readinto(piece) == len(piece) for piece in pieces)
        and file.read(_CHECKSUM_BYTES + 1) == _checksum(pieces)
    )


def _checksum(pieces: Sequence[memoryview]) -> bytes:
    value = 0
    for piece in pieces:
        value = zlib.crc32(piece, value)
    return value.to_bytes(_CHECKSUM_BYTES)


def _store(count: int, used_bytes: int) -> None:
    os.pwrite(count, b"%0*d" % (_COUNT_DIGITS, max(used_bytes, 0)), 0)


def _use_time(status: os.stat_result) -> int:
    """A time in the future, from a clock that was set back, would keep its file for good."""
    return status.st_mtime_ns if status.st_mtime_ns <= time.time_ns() else 0
