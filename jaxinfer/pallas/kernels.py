"""The kernel contract on Pallas."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import jax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxinfer.pallas.attention import Queries, paged_attention
from jaxinfer.pallas.choosing import choose_groups
from jaxinfer.pallas.matmul import matmul
from jaxinfer.pallas.recurrence import recurrence
from jaxinfer.pallas.recurrence_maths import Rows
from jaxinfer.pallas.tiles import Card, card_of
from jaxinfer.quant.kv import KVPages, Scoring, Sparsity
from jaxinfer.quant.tensor import QuantizedTensor


@dataclass(frozen=True)
class PallasKernels:
    card: Card
    interpret: bool

    @classmethod
    def for_device(cls, platform: str, capability: tuple[int, int] | None) -> "PallasKernels":
        """A CPU interprets the kernels, with a real card's tiles."""
        return cls(card_of(capability or (8, 6)), interpret=platform == "cpu")

    @partial(jax.jit, static_argnames=("self", "out_dtype"))
    def matmul(
        self,
        x: Float[Array, "tokens inputs"],
        weights: Sequence[QuantizedTensor],
        out_dtype: DTypeLike,
        live_rows: Int[Array, ""] | None = None,
    ) -> Float[Array, "tokens padded_outputs"]:
        return matmul(x, weights, live_rows, None, out_dtype, self.card, self.interpret)

    @partial(jax.jit, static_argnames=("self", "out_dtype"))
    def expert_matmul(
        self,
        x: Float[Array, "rows inputs"],
        weights: Sequence[QuantizedTensor],
        rows_per_expert: Int[Array, " experts"],
        out_dtype: DTypeLike,
    ) -> Float[Array, "rows padded_outputs"]:
        return matmul(x, weights, None, rows_per_expert, out_dtype, self.card, self.interpret)

    @partial(jax.jit, static_argnames=("self", "scale", "window", "soft_cap", "listed"))
    def paged_attention(
        self,
        queries: Float[Array, "tokens heads head_dim"],
        pages: KVPages,
        page_table: Int[Array, "sequences max_pages"],
        query_starts: Int[Array, " sequences_plus_1"],
        context_lengths: Int[Array, " sequences"],
        *,
        scale: float,
        window: int | None,
        soft_cap: float | None = None,
        sinks: Float[Array, "tokens heads"] | None = None,
        relative_bias: Float[Array, "tokens heads extent"] | None = None,
        horizons: Int[Array, " tokens"] | None = None,
        listed: bool = False,
    ) -> Float[Array, "tokens heads value_dim"]:
        rows, scoring = Queries(queries, sinks, relative_bias, horizons), Scoring(scale, window, soft_cap, listed)
        return paged_attention(
            rows, pages, page_table, query_starts, context_lengths, scoring, self.card, self.interpret
        )

    @partial(jax.jit, static_argnames=("self", "sparsity"))
    def choose_groups(
        self,
        queries: Float[Array, "tokens heads head_dim"],
        pages: KVPages,
        page_table: Int[Array, "sequences max_pages"],
        sequences: Int[Array, " tokens"],
        group_counts: Int[Array, " tokens"],
        sparsity: Sparsity,
    ) -> Int[Array, "tokens chosen"]:
        return choose_groups(queries, pages, page_table, sequences, group_counts, sparsity, self.card, self.interpret)

    @partial(jax.jit, static_argnames=("self", "delta"))
    def recurrence(
        self,
        queries: Float[Array, "tokens key_heads key_dim"],
        keys: Float[Array, "tokens key_heads key_dim"],
        values: Float[Array, "tokens heads value_dim"],
        log_decays: Float[Array, "tokens heads"],
        strengths: Float[Array, "tokens heads"],
        state: Float[Array, "slots heads key_dim value_dim"],
        runs: Sequence[Int[Array, " _"]],
        *,
        delta: bool,
    ) -> tuple[Float[Array, "tokens heads value_dim"], Float[Array, "slots heads key_dim value_dim"]]:
        return recurrence(Rows(queries, keys, values, log_decays, strengths), state, runs, delta, self.interpret)
