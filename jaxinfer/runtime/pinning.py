"""Pins host memory where it lies, so that a GPU reads it directly and no second copy is made."""

import logging
from collections.abc import Iterable
from typing import Any

import numpy as np

_WORTH_PINNING_BYTES = 2**20

logger = logging.getLogger(__name__)


class Pins:
    """An optimisation only: after the first failure, memory stays pageable."""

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
                logger.warning(
                    "Host memory cannot be pinned (%s), so offloaded weights reach the GPU more slowly.", error
                )

    def release(self) -> None:
        while self._pinned:
            address, _still_mapped = self._pinned.popitem()
            self._client.dma_unmap(address)
