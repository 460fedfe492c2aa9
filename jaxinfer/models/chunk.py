"""One sequence's share of a step. It is plain data, so that the scheduler can make it without JAX."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class ImageRows(NamedTuple):
    """What differs in a chunk that has tokens of images."""

    vectors: Sequence[tuple[int, np.ndarray]]
    """They replace the embeddings, each run from that token of the chunk on."""
    places: np.ndarray
    """`[3, tokens]`: RoPE's positions in time, by row and by column."""
    horizons: np.ndarray
    """The last position that each token sees, in the layers that see an image whole."""


class Chunk(NamedTuple):
    token_ids: Sequence[int]
    """The last may be a `pending_token`."""
    first_position: int
    page_tables: Sequence[Sequence[int]]
    """Per pool, the page of each `PAGE_TOKENS` positions from 0 on, with 0 for those that left the window.

    For a pool of slots, it is the slot to read and the slot to write.
    """
    unsettled: int = 0
    """How many of the last tokens stay out of the recurrent state, which could not take them back."""
    inputs: np.ndarray | None = None
    """A row for each token, if the model takes more than ids."""
    known_ids: Sequence[int] = ()
    """The sequence's tokens from position 0 on, for tables that look back or read ahead. It may grow later."""
    adapter_slot: int = 0
    rope_shift: int = 0
    """What earlier images add to its positions for RoPE."""
    images: ImageRows | None = None


def pending_token(readout: Any) -> Any:
    """The id that stands for the token that this readout of the step before draws. The function is its own inverse."""
    return -2 - readout
