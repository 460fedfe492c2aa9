"""The cache's folder of packed weights: which checkpoint each file came from, and when it goes."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from jaxinfer import __version__
from jaxinfer.errors import DoesNotFitError
from jaxinfer.formats.changes import Stamp
from jaxinfer.formats.checkpoint import Checkpoint
from jaxinfer.hardware.host import free_disk_bytes
from jaxinfer.units import format_bytes

# The cache may be a folder that holds the user's own files too. Release 0.1.0 used the first form.
_OUR_NAME = re.compile(r"([0-9a-f]{64}|[0-9a-f]{32}-[0-9a-f]{32})(\.partial)?")
_ELSEWHERE = "Free some space, or set JAXINFER_CACHE_DIR to a folder on another disk."


class PackedFolder:
    """`weights/SOURCE-CONTENTS` is a packed file. `weights-index/` holds its checksums, and a record of each source.

    Removing a file does no harm to a process that has it open.
    """

    def __init__(self, cache: Path, checkpoint: Checkpoint) -> None:
        self._cache, self._weights, self._index = cache, cache / "weights", cache / "weights-index"
        self._record = json.dumps({"version": __version__, "stamps": checkpoint.stamps})
        self._source, self._fingerprint = _digest(self._record), checkpoint.fingerprint
        self._wanted: set[Path] = set()

    def path_for(self, *contents: object) -> Path:
        path = self._weights / f"{self._source}-{_digest(repr((self._fingerprint, contents)))}"
        self._wanted.add(path)
        return path

    def checksums_of(self, path: Path) -> Path:
        return self._index / f"{path.name}.sums"

    @contextmanager
    def writing(self) -> Iterator[None]:
        """One process at a time adds or removes files."""
        from filelock import FileLock

        try:
            self._cache.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(self._cache / "weights.lock"):
                self._remove_stale()
                yield
        except OSError as error:
            raise DoesNotFitError(f"Cannot write weights to {self._weights}: {error.strerror}. {_ELSEWHERE}") from error

    def tidy(self) -> None:
        """Removes what no checkpoint can use any more. If another process is writing, that one has just done so."""
        if self._files():
            from filelock import FileLock

            with suppress(OSError), FileLock(self._cache / "weights.lock", timeout=0):
                self._remove_stale()

    def make_room(self, needed_bytes: int) -> None:
        """Other models' files go if they must, the oldest first, since the plan counts their room as free."""
        others = sorted((path for path in self._files() if path not in self._wanted), key=os.path.getmtime)
        if needed_bytes <= free_disk_bytes(self._cache) + sum(map(os.path.getsize, others)):
            while others and needed_bytes > free_disk_bytes(self._cache):
                self.remove(others.pop(0))
        if needed_bytes > (free_bytes := free_disk_bytes(self._cache)):
            raise DoesNotFitError(
                f"The weights that stay on disk need {format_bytes(needed_bytes)} in {self._cache}, "
                f"which has {format_bytes(free_bytes)} free. {_ELSEWHERE}"
            )
        for folder in (self._weights, self._index):
            folder.mkdir(mode=0o700, exist_ok=True)
        (self._index / f"{self._source}.json").write_text(self._record)

    def remove(self, path: Path) -> None:
        path.unlink(missing_ok=True)
        self.checksums_of(path).unlink(missing_ok=True)

    def _files(self) -> list[Path]:
        return [path for path in self._weights.glob("*") if _OUR_NAME.fullmatch(path.name)]

    def _remove_stale(self) -> None:
        records = list(self._index.glob("[0-9a-f]" * 32 + ".json"))
        current = {self._source} | {path.stem for path in records if path.stem != self._source and _is_current(path)}
        for path in self._files():
            if path.suffix or path.name.partition("-")[0] not in current:
                self.remove(path)
        for path in records:
            if path.stem not in current:
                path.unlink()


def _is_current(record_path: Path) -> bool:
    """Whether opening the same checkpoint now would give the same source."""
    try:
        record = json.loads(record_path.read_bytes())
        stamps = ((path, Stamp(*stamp)) for path, stamp in record["stamps"].items() if stamp)
        return record["version"] == __version__ and all(Stamp.of(os.stat(path)) == stamp for path, stamp in stamps)
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
