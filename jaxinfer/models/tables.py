"""Tables too large to load. The host reads the rows of each step from the checkpoint, and they travel in the batch."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxinfer.formats.checkpoint import StoredTensor
from jaxinfer.formats.files import KeptFiles
from jaxinfer.quant.decode import dequantize
from jaxinfer.quant.encoding import ArraySpec, Encoding, ceil_div
from jaxinfer.quant.tensor import QuantizedTensor

BEFORE_START = -1
"""In a window, a position before the start of the sequence."""
SLICE_BYTES = 2**20
"""Rows are read this many bytes at a time, which bounds the copies that repacking makes."""
_WORD_BYTES = 4

Run = tuple[Sequence[int], int, Sequence[int]]
"""Some tokens of a sequence: its known ids from the start, the position of the first token, and their own ids."""


def own_row(windows: np.ndarray) -> np.ndarray:
    return windows[:, -1:]


@dataclass(frozen=True)
class Table:
    """A block lists it in `tables`, and gets its tokens' rows from `batch.table_rows`."""

    sources: tuple[str, ...]
    """The tensors that hold its rows, one after another. All but the last have `source_rows`."""
    rows: int
    width: int
    row_numbers: Callable[[np.ndarray], np.ndarray] = own_row
    """From int64 ids `[tokens, look_back + 1]`, oldest first, to `[tokens, rows_per_token]`. It must be hashable."""
    rows_per_token: int = 1
    look_back: int = 0

    @property
    def source_rows(self) -> int:
        return ceil_div(self.rows, len(self.sources))

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        each = self.source_rows
        return {name: (min(each, self.rows - index * each), self.width) for index, name in enumerate(self.sources)}

    def numbers_for(self, runs: Iterable[Run]) -> np.ndarray:
        """Each token's rows, one token after another."""
        ids: list[int] = []
        ends: list[int] = []
        for known_ids, start, own_ids in runs:
            earlier = known_ids[max(start - self.look_back, 0) : start]
            assert len(earlier) == min(start, self.look_back), "A chunk must bring the ids before its own."
            ids += [*[BEFORE_START] * (self.look_back - len(earlier)), *earlier, *own_ids]
            ends += range(len(ids) - len(own_ids), len(ids))
        windows = np.array(ids, np.int64)[np.array(ends)[:, None] + np.arange(-self.look_back, 1)]
        return self.row_numbers(windows).reshape(-1)


@dataclass(frozen=True)
class RowFormat:
    """A row travels as int32 words, still quantized: its share of each array of the encoding, one after another."""

    table: Table
    encoding: Encoding

    @cached_property
    def fields(self) -> dict[str, ArraySpec]:
        specs = self.encoding.array_specs(1, self.table.width)
        return {name: ArraySpec(shape[1:2], dtype) for name, (shape, dtype) in specs.items()}

    @cached_property
    def row_words(self) -> int:
        return sum(ceil_div(spec.nbytes, _WORD_BYTES) for spec in self.fields.values())

    @property
    def token_words(self) -> int:
        return self.table.rows_per_token * self.row_words

    def pack(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        words, start = np.zeros((len(arrays["codes"]), self.row_words), np.int32), 0
        for name, spec in self.fields.items():
            words[:, start:].view(spec.dtype)[:, : arrays[name].shape[1]] = arrays[name]
            start += ceil_div(spec.nbytes, _WORD_BYTES)
        return words

    def decode(self, words: Int[Array, "tokens token_words"]) -> Float[Array, "tokens values"]:
        rows, arrays, start = jnp.reshape(words, (-1, self.row_words)), {}, 0
        for name, spec in self.fields.items():
            own = rows[:, start : (start := start + ceil_div(spec.nbytes, _WORD_BYTES))]
            values = jax.lax.bitcast_convert_type(own, spec.dtype).reshape(len(rows), -1)[:, : spec.shape[0]]
            arrays[name] = values.T[None]  # One tile, as wide as the step needs.
        return dequantize(QuantizedTensor(arrays, self.encoding, len(rows), self.table.width)).reshape(len(words), -1)


class TableReader:
    """Its files are open from the start, so that they can be moved or deleted while the model runs."""

    def __init__(self, form: RowFormat, tensors: Mapping[str, StoredTensor]) -> None:
        self.format = form
        self._sources, self._files = [tensors[name] for name in form.table.sources], KeptFiles()
        self.close = weakref.finalize(self, self._files.close)
        self.read(np.arange(0, form.table.rows, form.table.source_rows))

    def read(self, numbers: np.ndarray) -> np.ndarray:
        """The words of these rows, whose numbers ascend."""
        form, count = self.format, ceil_div(SLICE_BYTES, _WORD_BYTES * self.format.row_words)
        sources, rows = np.divmod(numbers, form.table.source_rows)
        starts = np.flatnonzero((np.diff(sources, prepend=-1) > 0) | (np.arange(len(rows)) % count == 0)).tolist()
        slices = [
            (self._sources[sources[start]], slice(start, stop))
            for start, stop in zip(starts, [*starts[1:], len(rows)], strict=False)
        ]
        words = np.empty((len(rows), form.row_words), np.int32)
        with self._files.reading():
            for source, some in slices if len(rows) > 1 else ():
                source.announce_rows(rows[some])
            for source, some in slices:
                words[some] = form.pack(source.gather_rows(rows[some]))
        return words

    def read_sequences(self, token_ids: np.ndarray) -> np.ndarray:
        """`[tokens, token_words]` for whole sequences. An id outside the vocabulary gets the nearest row."""
        table = self.format.table
        numbers = table.numbers_for(((), 0, ids) for ids in np.asarray(token_ids).tolist())
        distinct, places = np.unique(numbers.clip(0, table.rows - 1), return_inverse=True)
        return self.read(distinct)[places].reshape(-1, self.format.token_words)
