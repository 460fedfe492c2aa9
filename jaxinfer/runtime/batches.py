"""Turns a step's chunks into the padded arrays that the stages take."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Array

from jaxinfer.models.attention import Attention
from jaxinfer.models.rope import Rope
from jaxinfer.ops.sharded import Batch
from jaxinfer.planner.layout import Layout
from jaxinfer.quant.encoding import ceil_div
from jaxinfer.quant.kv import PAGE_TOKENS
from jaxinfer.runtime.step import Chunk

PADDING = -1
"""As a token it embeds to zeros, as a slot it stores nothing, and as a row it selects zeros."""


def bucket_for(count: int, buckets: Sequence[int]) -> int:
    return next(bucket for bucket in buckets if bucket >= count)


def padded(values: Sequence[int], length: int) -> np.ndarray:
    array = np.full(length, PADDING, np.int32)
    array[: len(values)] = values
    return array


@dataclass(frozen=True)
class BatchPacking:
    """Every layer's batch travels in one int32 array, since a transfer costs more than building them all."""

    layout: Layout
    windows: tuple[int | None, ...]
    ropes: tuple[Rope, ...]

    def length(self, bucket: int) -> int:
        return sum(math.prod(shape) for shape in self._shapes(bucket))

    def pack(self, chunks: Sequence[Chunk], bucket: int) -> np.ndarray:
        packed = np.zeros(self.length(bucket), np.int32)
        query_starts, context_lengths, paging, rotations = self._split(packed, bucket)
        positions, row = np.zeros(bucket, np.int32), 0
        for index, chunk in enumerate(chunks):
            context_lengths[index] = context_tokens = chunk.first_position + len(chunk.token_ids)
            rows, page_count = slice(row, row + len(chunk.token_ids)), ceil_div(context_tokens, PAGE_TOKENS)
            positions[rows] = np.arange(chunk.first_position, context_tokens)
            for (_, page_table), pages in zip(paging, chunk.page_tables, strict=True):
                page_table[index, :page_count] = pages[:page_count]
            query_starts[index + 1] = row = rows.stop
        query_starts[len(chunks) :] = row

        owners = np.repeat(np.arange(len(context_lengths)), np.diff(query_starts))
        page_numbers, offsets = np.divmod(positions[:row], PAGE_TOKENS)
        for slots, page_table in paging:
            slots[:row], slots[row:] = page_table[owners, page_numbers] * PAGE_TOKENS + offsets, PADDING
        for rope, table in zip(self.ropes, rotations, strict=True):
            table[:] = rope.rotations(positions).view(np.int32)
        return packed

    def unpack(self, packed: Array, bucket: int, attention: Attention) -> Batch:
        query_starts, context_lengths, paging, rotations = self._split(packed, bucket)
        slots, page_table = paging[self.windows.index(attention.window)]
        table = rotations[self.ropes.index(attention.rope)].view(np.float32)
        return Batch(table, slots, page_table, query_starts, context_lengths)

    def _shapes(self, bucket: int) -> list[tuple[int, ...]]:
        sequences, pages = min(bucket, self.layout.max_num_seqs), ceil_div(self.layout.max_model_len, PAGE_TOKENS)
        paging: list[tuple[int, ...]] = [(bucket,), (sequences, pages)] * len(self.windows)
        return [(sequences + 1,), (sequences,), *paging, *((2, bucket, len(rope.frequencies)) for rope in self.ropes)]

    def _split(self, packed: Any, bucket: int) -> tuple[Any, Any, list[tuple[Any, Any]], list[Any]]:
        """Query starts, context lengths, each window's slots and page table, and each RoPE's rotations."""
        end = 0
        arrays = (packed[end : (end := end + math.prod(shape))].reshape(shape) for shape in self._shapes(bucket))
        return next(arrays), next(arrays), [(next(arrays), next(arrays)) for _ in self.windows], list(arrays)
