"""Host memory for weights and swap space: aligned, pinned where a GPU reads it, and given back when it is freed."""

import ctypes
import logging
import mmap
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from jaxinfer.quant.encoding import ArraySpec
from jaxinfer.units import MIB

_ALIGNMENT_BYTES = 64
_MAPPED_FROM_BYTES = 64 * 1024
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_WORTH_PINNING_BYTES = MIB

logger = logging.getLogger(__name__)


def zeros(spec: ArraySpec) -> np.ndarray:
    """Aligned, so that a CPU device uses it without a copy."""
    if spec.nbytes >= _MAPPED_FROM_BYTES:
        return mapped(spec)
    raw = np.zeros(spec.nbytes + _ALIGNMENT_BYTES, np.uint8)
    return view(raw, -raw.ctypes.data % _ALIGNMENT_BYTES, spec)


def mapped(spec: ArraySpec) -> np.ndarray:
    """Zeros in pages of their own, which take no memory until written and go back to the system when dropped."""
    mapping = mmap.mmap(-1, spec.nbytes, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Huge pages speed up reading, and only Linux has them.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return view(np.frombuffer(mapping, np.uint8), 0, spec)


def view(raw: np.ndarray, offset_bytes: int, spec: ArraySpec) -> np.ndarray:
    return raw[offset_bytes : offset_bytes + spec.nbytes].view(spec.dtype).reshape(spec.shape)


def return_freed_memory() -> None:
    """glibc keeps what each thread frees for that thread, where it counts as resident and is seldom used again."""
    with suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)


def limit_malloc_retention(workspace_bytes: int = 0) -> None:
    """Left alone, glibc raises these limits until each of XLA's threads keeps a step's temporaries for itself.

    Small ones are kept all the same: faulting them in anew takes a sixth of a small model's step.
    """
    kept_bytes = 16 * MIB
    with suppress(AttributeError, OSError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, max(workspace_bytes, 4 * MIB) if workspace_bytes < kept_bytes else 4 * MIB)
        mallopt(_M_TRIM_THRESHOLD, kept_bytes)


class Pins:
    """Pins memory where it lies, so that no second copy is made. After a failure, all of it is pageable again."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._pinned: dict[int, np.ndarray] = {}
        self._has_failed = False

    def pin(self, arrays: Iterable[np.ndarray]) -> None:
        for array in arrays:
            address = array.ctypes.data
            if self._has_failed or array.nbytes < _WORTH_PINNING_BYTES or address in self._pinned:
                continue
            try:
                self._client.dma_map(address, array.nbytes)
                self._pinned[address] = array
            except (RuntimeError, AttributeError) as error:
                self._has_failed = True
                self.release()  # The limit is reached, and XLA and the driver cannot copy without pins of their own.
                logger.warning(
                    "Host memory cannot be pinned (%s), so offloaded weights reach the GPU more slowly.", error
                )

    def release(self) -> None:
        while self._pinned:
            address, _still_mapped = self._pinned.popitem()
            self._client.dma_unmap(address)
