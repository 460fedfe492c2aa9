"""What the kernels can measure: the time spent in them, and how fast their threads read memory."""

import time
from typing import NamedTuple

import numpy as np

from jaxinfer.native import library

_MEBIBYTE = 2**20


class KernelSeconds(NamedTuple):
    matmul: float
    attention: float


def kernel_seconds() -> KernelSeconds:
    """Wall time inside each kernel since the library was loaded, summed over devices."""
    loaded = library.load()
    return KernelSeconds(loaded.jaxinfer_matmul_nanoseconds() / 1e9, loaded.jaxinfer_attention_nanoseconds() / 1e9)


def memory_bandwidth(buffer_bytes: int = 1024 * _MEBIBYTE, passes: int = 5) -> float:
    """Bytes per second, in the fastest pass over a buffer. It should be several times the size of the CPU's caches."""
    loaded = library.load()
    mebibytes = max(1, buffer_bytes // _MEBIBYTE)
    buffer = np.ones(mebibytes * _MEBIBYTE, np.uint8)

    def seconds_to_read(streams: int) -> float:
        start = time.perf_counter()
        loaded.jaxinfer_read_memory(buffer.ctypes.data, mebibytes, streams)
        return time.perf_counter() - start

    # Some CPUs read fastest with one stream per thread, and some with several.
    return buffer.nbytes / min(seconds_to_read(streams) for _ in range(passes) for streams in (1, 4))
