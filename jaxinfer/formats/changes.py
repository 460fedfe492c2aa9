"""Tells whether a file still holds the bytes that it held, without reading them."""

import os
from pathlib import Path
from typing import NamedTuple


class Stamp(NamedTuple):
    """As in git's index. `cp -p` and `touch` can restore the time of modification, but not that of the last change."""

    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class Watch:
    """Follows one file from when it is first seen."""

    def __init__(self, status: os.stat_result | None = None) -> None:
        self.first = self._last = status
        self._was_away = False

    def is_unchanged(self, path: Path, status: os.stat_result) -> bool:
        """Moving, linking, deleting and `chmod` count as changes to the system, but leave the bytes as they were."""
        if self._last is None:
            self.first = self._last = status
        was_away, last = self._was_away, self._last
        if (stamp := Stamp.of(status)) == Stamp.of(last):
            return True
        if stamp._replace(changed_ns=last.st_ctime_ns) != Stamp.of(last):
            return False
        is_away = not _names(path, status)
        if not (is_away or was_away or _links_and_rights(status) != _links_and_rights(last)):
            return False
        self._last, self._was_away = status, is_away
        return True


def _names(path: Path, status: os.stat_result) -> bool:
    try:
        return os.path.samestat(path.stat(), status)
    except OSError:
        return False


def _links_and_rights(status: os.stat_result) -> tuple[int, ...]:
    return status.st_nlink, status.st_mode, status.st_uid, status.st_gid
