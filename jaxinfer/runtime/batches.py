"""Turns a step's chunks into the padded arrays that the stages take."""

from collections.abc import Sequence

import numpy as np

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


def build_batch(chunks: Sequence[Chunk], window_index: int, bucket: int, layout: Layout) -> Batch:
    sequences = min(bucket, layout.max_num_seqs)
    positions, slots = np.zeros(bucket, np.int32), np.full(bucket, PADDING, np.int32)
    page_table = np.zeros((sequences, ceil_div(layout.max_model_len, PAGE_TOKENS)), np.int32)
    query_starts, context_lengths = np.zeros(sequences + 1, np.int32), np.zeros(sequences, np.int32)
    row = 0
    for index, chunk in enumerate(chunks):
        context_tokens = chunk.first_position + len(chunk.token_ids)
        pages = chunk.page_tables[window_index][: ceil_div(context_tokens, PAGE_TOKENS)]
        page_table[index, : len(pages)] = pages
        rows, places = slice(row, row + len(chunk.token_ids)), np.arange(chunk.first_position, context_tokens)
        positions[rows] = places
        slots[rows] = page_table[index, places // PAGE_TOKENS] * PAGE_TOKENS + places % PAGE_TOKENS
        context_lengths[index] = context_tokens
        query_starts[index + 1] = row = rows.stop
    query_starts[len(chunks) :] = row
    return Batch(positions, slots, page_table, query_starts, context_lengths)
