"""A step's tokens as every block sees them, and the one array in which they reach a device."""

import math
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxinfer.models.chunk import Chunk, ImageRows
from jaxinfer.models.rope import Rope
from jaxinfer.models.state import PagedState, Pool
from jaxinfer.models.tables import RowFormat, Table
from jaxinfer.ops.contract import Runs, sequences_of_rows
from jaxinfer.ops.scan import scan_runs
from jaxinfer.ops.sharded import Paging
from jaxinfer.quant.encoding import PAGE_TOKENS, FloatType, ceil_div
from jaxinfer.quant.kv import set_rows

PADDING = -1
"""As a token it embeds to zeros, and as a place or a slot it stores nothing."""


class _Pages(NamedTuple):
    places: Int[Array, " tokens"]
    table: Int[Array, "sequences max_pages"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Batch:
    """Each sequence's new tokens, one after another, and then padding.

    Sequence `s` owns the rows from `query_starts[s]` to `query_starts[s + 1]`, which are the last of its
    `context_lengths[s]` tokens. Unused sequences come last, with no rows and no context.
    """

    token_ids: Int[Array, " tokens"]
    positions: Int[Array, " tokens"]
    query_starts: Int[Array, " sequences_plus_1"]
    context_lengths: Int[Array, " sequences"]
    sources: Int[Array, " sequences"]
    slots: Int[Array, " sequences"]
    settled_ends: Int[Array, " sequences"]
    """`Runs` defines these three, which hold for every `SequenceState`."""
    adapter_slots: Int[Array, " tokens"]
    horizons: Int[Array, " tokens"]
    """These two are empty unless the format has them."""
    input_bits: Int[Array, "tokens input_width"]
    pages: tuple[_Pages, ...]
    table_words: tuple[Array, ...]
    rope_tables: tuple[Array, ...]
    format: "BatchFormat" = field(metadata={"static": True})

    @property
    def live_rows(self) -> Int[Array, ""] | None:
        """How many rows are not padding. None stands for all, as in a step of one token."""
        return self.query_starts[-1] if len(self.token_ids) > 1 else None

    @property
    def sequence_of_row(self) -> Int[Array, " tokens"]:
        return sequences_of_rows(self.query_starts, len(self.token_ids))

    def shifted(self, layer: Int[Array, ""]) -> "Batch":
        """For a block whose states are at this index of stacks that hold several layers' pages or slots in a row."""

        def shift(entries: Array, by: Array) -> Array:
            return jnp.where(entries < 0, entries, entries + by)

        *_, slots = offsets = [layer * count for count in self.format.entries]
        pages = (
            _Pages(shift(places, by * PAGE_TOKENS), table + by)
            for (places, table), by in zip(self.pages, offsets, strict=False)
        )
        return replace(self, pages=tuple(pages), sources=shift(self.sources, slots), slots=shift(self.slots, slots))

    def rotations(self, rope: Rope) -> Float[Array, "2 tokens pairs"]:
        return self.rope_tables[self.format.ropes.index(rope)].view(np.float32)

    def table_rows(self, table: Table) -> Float[Array, "tokens values"]:
        """Each token's rows side by side, in float32. Those of padding are zeros."""
        index = [form.table for form in self.format.tables].index(table)
        return self.format.tables[index].decode(self.table_words[index])

    def paging(self, state: PagedState) -> Paging:
        return Paging(*self.pages[self.format.paged_pools.index(state.pool)], self.query_starts, self.context_lengths)

    @property
    def inputs(self) -> Float[Array, "tokens input_width"]:
        """What the caller gives with each token, beside its id."""
        return self.input_bits.view(np.float32)

    @property
    def runs(self) -> Runs:
        return Runs(self.query_starts, self.sources, self.slots, self.settled_ends)

    def scan(self, step: Callable[[Array, Any], tuple[Array, Any]], state: Array, rows: Any) -> tuple[Any, Array]:
        """Takes each sequence's rows through `step(own_state, row) -> (own_state, result)`, and gives the new state."""
        return scan_runs(step, state, rows, self.runs)

    def read(self, state: Float[Array, "slots ..."]) -> Float[Array, "sequences ..."]:
        """What each sequence's last step left in a `SequenceState`, or zeros for a sequence that starts here."""
        has_past = jnp.expand_dims(self.sources >= 0, range(1, state.ndim))
        return jnp.where(has_past, state.at[self.sources].get(mode="clip"), 0)

    def write(self, state: Float[Array, "slots ..."], values: Float[Array, "sequences ..."]) -> Array:
        """`values` must come from the rows before `settled_ends` alone, since later ones may be wrong guesses."""
        return set_rows(state, self.slots, values.astype(state.dtype))


@dataclass(frozen=True)
class BatchFormat:
    """A batch travels as one int32 array, since a transfer costs more than building all of its parts."""

    pools: tuple[Pool, ...]
    ropes: tuple[Rope, ...]
    max_sequences: int
    context_tokens: int
    activation_type: FloatType
    input_width: int = 0
    entries: tuple[int, ...] = ()
    """How many pages or slots each pool has."""
    tables: tuple[RowFormat, ...] = ()
    """`pack` leaves their rows empty."""
    has_adapters: bool = False
    has_horizons: bool = False

    @property
    def paged_pools(self) -> list[Pool]:
        return [pool for pool in self.pools if not pool.per_sequence]

    def length(self, tokens: int) -> int:
        return sum(map(math.prod, self._shapes(tokens)))

    def pack(self, chunks: Sequence[Chunk], tokens: int) -> np.ndarray:
        """It works by columns, since a numpy call per sequence would cost more than a GPU's step."""
        packed = np.zeros(self.length(tokens), np.int32)
        batch: Any = self.unpack(packed, tokens)
        token_ids, first_positions, entries, unsettled, inputs, _, adapter_slots, shifts, images = zip(
            *chunks, strict=True
        )
        counts, starts, used = np.array(list(map(len, token_ids))), np.array(first_positions), len(chunks)
        ends, owners = counts.cumsum(), np.arange(used).repeat(counts)
        live = len(owners)
        batch.token_ids[:live], batch.token_ids[live:] = list(chain.from_iterable(token_ids)), PADDING
        batch.query_starts[1 : used + 1], batch.query_starts[used + 1 :] = ends, live
        batch.context_lengths[:used] = lengths = starts + counts
        batch.positions[:live] = positions = np.arange(live) + (lengths - ends)[owners]
        batch.settled_ends[:used] = ends - unsettled
        batch.sources[:] = batch.slots[:] = PADDING
        if self.has_adapters:
            batch.adapter_slots[:live] = np.array(adapter_slots)[owners]
        if self.has_horizons:
            batch.horizons[:live] = positions
        for end, rows in zip(ends, inputs, strict=True) if self.input_width else ():
            if rows is not None:
                batch.inputs[end - len(rows) : end] = rows

        page_numbers, offsets = np.divmod(positions, PAGE_TOKENS)
        page_counts, pages = ((lengths + (PAGE_TOKENS - 1)) // PAGE_TOKENS).tolist(), iter(batch.pages)
        for pool, held in zip(self.pools, zip(*entries, strict=True), strict=True):
            if pool.per_sequence:
                batch.sources[:used] = np.where(starts > 0, [own[0] for own in held], PADDING)
                batch.slots[:used] = [own[-1] for own in held]
                continue
            places, table = next(pages)
            flat = table.reshape(-1).data
            for start, own, count in zip(range(0, table.size, table.shape[1]), held, page_counts, strict=False):
                is_ready = isinstance(own, array) and len(own) == count
                flat[start : start + count] = own if is_ready else array("i", own[:count])
            places[:live], places[live:] = table[owners, page_numbers] * PAGE_TOKENS + offsets, PADDING
        turns = (
            batch.positions + np.pad(np.array(shifts)[owners], (0, tokens - live)) if any(shifts) else batch.positions
        )
        for rope, table in zip(self.ropes, batch.rope_tables, strict=True):
            table[:] = rope.rotations(turns).view(np.int32)
        for end, count, own in zip(ends, counts, images, strict=True) if any(images) else ():
            if own is not None:
                self._pack_images(batch, slice(end - count, end), own)
        return packed

    def _pack_images(self, batch: Any, rows: slice, images: ImageRows) -> None:
        if self.has_horizons:
            batch.horizons[rows] = images.horizons
        for rope, table in zip(self.ropes, batch.rope_tables, strict=True):
            table[:, rows] = rope.rotations(images.places).view(np.int32)

    def unpack(self, packed: Any, tokens: int) -> Batch:
        """The parts of a numpy array are views of it."""
        end = 0
        arrays = (packed[end : (end := end + math.prod(shape))].reshape(shape) for shape in self._shapes(tokens))
        plain = [next(arrays) for _ in range(10)]
        pages = tuple(_Pages(next(arrays), next(arrays)) for _ in self.paged_pools)
        words = tuple(next(arrays) for _ in self.tables)
        return Batch(*plain, pages, words, tuple(arrays), self)  # type: ignore[call-arg]

    def _shapes(self, tokens: int) -> list[tuple[int, ...]]:
        sequences, pages = min(tokens, self.max_sequences), ceil_div(self.context_tokens, PAGE_TOKENS)
        shapes: list[tuple[int, ...]] = [
            (tokens,),
            (tokens,),
            (sequences + 1,),
            *[(sequences,)] * 4,
            (tokens * self.has_adapters,),
            (tokens * self.has_horizons,),
            (tokens, self.input_width),
        ]
        shapes += [(tokens,), (sequences, pages)] * len(self.paged_pools)
        shapes += [(tokens, form.token_words) for form in self.tables]
        return shapes + [(2, tokens, len(rope.frequencies)) for rope in self.ropes]
