"""Guards the folder that a conversion writes, so that it appears whole or not at all, and destroys nothing else."""

import errno
import fcntl
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from jaxinfer.errors import DoesNotFitError, UsageError
from jaxinfer.formats.converted.manifest import is_converted
from jaxinfer.units import format_bytes


def check_destination(out: Path, *, force: bool, inputs: Sequence[Path] = ()) -> None:
    with _explaining_failures(out):
        out = Path(os.path.realpath(out))
        for path in inputs:
            source = Path(os.path.realpath(path))
            written = (out, _workspace_of(out))
            if os.path.exists(source) and (out.is_relative_to(source) or any(map(source.is_relative_to, written))):
                raise UsageError(f"{out} overlaps the input, {path}, which is never changed. Name a folder outside it.")
        if not out.exists():
            return
        if not out.is_dir() or (any(out.iterdir()) and not is_converted(out)):
            raise UsageError(
                f"{out} exists and is not a converted checkpoint, so not even --force replaces it. Name a new folder."
            )
        if os.path.ismount(out) or out.samefile("."):
            raise UsageError(f"{out} cannot be replaced in one step. Name a new folder in it, such as {out / 'model'}.")
        if is_converted(out) and not force:
            raise UsageError(f"{out} already holds a converted checkpoint. Add --force to replace it.")


def check_space(folder: Path, needed_bytes: int, out: Path) -> None:
    if needed_bytes > (free_bytes := shutil.disk_usage(folder).free):
        raise DoesNotFitError(
            f"{out} needs {format_bytes(needed_bytes)}, and its disk has {format_bytes(free_bytes)} free. "
            "Free some space, or name a folder on another disk."
        )


@contextmanager
def staged(out: Path, *, force: bool, inputs: Sequence[Path] = ()) -> Iterator[Path]:
    """Gives an empty folder on `out`'s disk, which becomes `out` if the block ends without an error."""
    check_destination(out, force=force, inputs=inputs)
    out = Path(os.path.realpath(out))
    with _explaining_failures(out), _workspace(out) as workspace:
        new, old = workspace / "new", workspace / "old"
        new.mkdir()
        yield new
        check_destination(out, force=force, inputs=inputs)  # Minutes have passed.
        if is_converted(out):
            out.rename(old)
        try:
            new.rename(out)
        finally:
            if old.exists() and not out.exists():
                old.rename(out)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _workspace_of(out: Path) -> Path:
    return out.parent / f".{out.name}.jaxinfer-partial"


@contextmanager
def _workspace(out: Path) -> Iterator[Path]:
    """A lock dies with its process, which tells a conversion in progress from the remains of a killed one."""
    workspace = _workspace_of(out)
    workspace.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(workspace, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        _lock(descriptor, out)
        for remains in ("new", "old"):
            shutil.rmtree(workspace / remains, ignore_errors=True)
        try:
            yield workspace
        finally:
            shutil.rmtree(workspace, ignore_errors=True)
    finally:
        os.close(descriptor)


def _lock(descriptor: int, out: Path) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UsageError(f"Another conversion is writing {out}. Wait for it, or name another folder.") from None
    except OSError:
        pass  # Some network file systems have no locks.


@contextmanager
def _explaining_failures(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise DoesNotFitError(
                f"Writing {out} failed: {error.strerror}. Free some space, or name a folder on another disk."
            ) from error
        raise UsageError(f"Cannot write {out}: {error.strerror}. Name another folder.") from error
