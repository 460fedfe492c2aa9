"""Puts a table's rows into each step's batch, and reads those of a prompt's next chunk while the step runs."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from jaxinfer.models.chunk import Chunk
from jaxinfer.models.tables import Run, TableReader


class _Rows(NamedTuple):
    numbers: np.ndarray
    """Distinct, and ascending."""
    words: np.ndarray


class TableFeed:
    def __init__(self, reader: TableReader, step_tokens: int) -> None:
        self._reader, self._table, self._step_tokens = reader, reader.format.table, step_tokens
        self._thread = ThreadPoolExecutor(1, "jaxinfer-rows")
        self._ahead: Future[_Rows] | None = None

    def fill(self, words: np.ndarray, token_ids: np.ndarray, chunks: Sequence[Chunk]) -> None:
        """`words` and `token_ids` are the batch's, in which no id is pending."""
        ids, end = np.maximum(token_ids, 0).tolist(), 0
        runs = [(each.known_ids, each.first_position, ids[end : (end := end + len(each.token_ids))]) for each in chunks]
        numbers = self._table.numbers_for(runs)
        ahead, self._ahead = self._ahead, None
        held = ahead.result() if ahead else None
        rows = self._read(numbers, held)
        live = words[:end].reshape(len(numbers), -1)
        rows.words.take(rows.numbers.searchsorted(numbers), axis=0, out=live, mode="clip")
        if upcoming := self._upcoming(chunks):
            self._ahead = self._thread.submit(self._read, self._table.numbers_for(upcoming), held)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._ahead = None
        self._reader.close()

    def _upcoming(self, chunks: Sequence[Chunk]) -> list[Run]:
        """The known tokens that follow these chunks, as many as a step can take."""
        runs: list[Run] = []
        room = self._step_tokens
        for chunk in chunks:
            start = chunk.first_position + len(chunk.token_ids)
            if ids := chunk.known_ids[start : start + room]:
                runs.append((chunk.known_ids, start, ids))
                room -= len(ids)
        return runs

    def _read(self, numbers: np.ndarray, held: _Rows | None) -> _Rows:
        numbers = np.unique(numbers)
        if held is None:
            return _Rows(numbers, self._reader.read(numbers))
        places = held.numbers.searchsorted(numbers)
        words, missing = held.words.take(places, axis=0, mode="clip"), held.numbers.take(places, mode="clip") != numbers
        words[missing] = self._reader.read(numbers[missing])
        return _Rows(numbers, words)
