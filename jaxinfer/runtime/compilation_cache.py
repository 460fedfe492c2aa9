"""Turns on JAX's persistent cache of compiled programs, and has broken entries written again."""

import logging
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache as entries

logger = logging.getLogger(__name__)


def keep_programs_in(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        _warn_unwritable(folder, error.strerror)
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # JAX writes an entry in place and never replaces one, so what a full disk or a kill leaves would stay for good.
    # It has no public hook, and checking every entry beforehand would slow each start.
    entries.get_executable_and_time = partial(_read, folder, entries.get_executable_and_time)
    entries.put_executable_and_time = partial(_write, folder, entries.put_executable_and_time)


def _read(folder: Path, read: Callable[..., Any], key: str, *arguments: Any, **keywords: Any) -> Any:
    try:
        return read(key, *arguments, **keywords)
    except Exception:  # Each decompressor, and XLA, has an error of its own.
        logger.debug("The compiled program %s cannot be read, so it is compiled again.", key, exc_info=True)
        _remove(folder, key)
        return None, None


def _write(folder: Path, write: Callable[..., None], key: str, *arguments: Any, **keywords: Any) -> None:
    try:
        write(key, *arguments, **keywords)
    except OSError as error:
        _remove(folder, key)
        _warn_unwritable(folder, error.strerror)


def _remove(folder: Path, key: str) -> None:
    with suppress(OSError):
        (folder / f"{key}-cache").unlink()


@cache
def _warn_unwritable(folder: Path, reason: str) -> None:
    message = "Cannot write to %s (%s), so every start compiles afresh. JAXINFER_CACHE_DIR names another folder."
    logger.warning(message, folder, reason)
