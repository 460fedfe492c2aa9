"""Sorts the rows of an expert layer by expert, in few launches."""

import jax.numpy as jnp
from jaxtyping import Array, Int

# Up to this many rows, comparing every pair takes one launch, where a sort and its scatters take several.
MOST_COMPARED_ROWS = 512


def sort_picks(picks: Int[Array, " rows"], experts: int) -> tuple[Int[Array, " rows"], Int[Array, " experts"]]:
    """Each pick's place in a stable sort, and how often each expert is picked. A pick of `experts` is padding."""
    indexes = jnp.arange(len(picks))
    if len(picks) > MOST_COMPARED_ROWS:
        places = jnp.zeros_like(picks).at[jnp.argsort(picks)].set(indexes)
        return places, jnp.zeros(experts, jnp.int32).at[picks].add(1, mode="drop")
    keys = picks * len(picks) + indexes
    return jnp.sum(keys < keys[:, None], axis=1), jnp.sum(picks == jnp.arange(experts)[:, None], axis=1)


def experts_of_rows(rows_per_expert: Int[Array, " experts"], places: Int[Array, "..."]) -> Int[Array, "..."]:
    """The expert whose rows include each place. Padding counts as the last expert's."""
    return jnp.sum(places[..., None] >= jnp.cumsum(rows_per_expert)[:-1], axis=-1)


def tokens_of_rows(places: Int[Array, "tokens chosen"]) -> Int[Array, " rows"]:
    """The token in each place."""
    tokens = jnp.arange(len(places))[:, None]
    if places.size > MOST_COMPARED_ROWS:
        return jnp.zeros(places.size, jnp.int32).at[places].set(tokens)
    return jnp.sum(jnp.where(places == jnp.arange(places.size)[:, None, None], tokens, 0), axis=(1, 2))
