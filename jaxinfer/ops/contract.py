"""What a back end computes. Everything else in a model is plain XLA."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxinfer.quant.kv import KVPages, Sparsity
from jaxinfer.quant.tensor import QuantizedTensor

BackendName = Literal["pallas", "native", "reference"]


class Runs(NamedTuple):
    """Each sequence's rows in a ragged batch, and where its recurrent state comes from and goes to.

    Unused sequences come last, with no rows. Several sequences may read one slot, but a slot that one of them writes is
    read by no other.
    """

    query_starts: Int[Array, " sequences_plus_1"]
    sources: Int[Array, " sequences"]
    """The slot that holds the state before its first row. A negative one stands for zeros."""
    slots: Int[Array, " sequences"]
    """The slot to write, which is usually the source. It is negative for an unused sequence."""
    settled_ends: Int[Array, " sequences"]
    """The state is written as it stands before this row, which is past the first. Later rows are guesses."""


def sequences_of_rows(query_starts: Int[Array, " sequences_plus_1"], rows: int) -> Int[Array, " rows"]:
    """The sequence that owns each row of a ragged batch. Padding counts as the last sequence's."""
    return jnp.sum(query_starts[1:-1] <= jnp.arange(rows)[:, None], axis=1)


class Kernels(Protocol):
    """One device's share of the work. Implementations are frozen dataclasses, so equal ones share compiled programs.

    Activations are float32, bfloat16 or float16. They arrive padded to whole blocks and already permuted. A weight may
    be one `layer` of a stack, which must be read where it lies.
    """

    def matmul(
        self,
        x: Float[Array, "tokens inputs"],
        weights: Sequence[QuantizedTensor],
        out_dtype: DTypeLike,
        live_rows: Int[Array, ""] | None = None,
    ) -> Float[Array, "tokens padded_outputs"]:
        """`x` times each weight, side by side. The weights may differ in encoding and in outputs.

        Rows from `live_rows` on are padding: they may hold anything, give zeros, and cost no work as far as the back
        end's tiles allow. The count is from 0 to the rows of `x`, and None means all of them.
        """
        ...

    def expert_matmul(
        self,
        x: Float[Array, "rows inputs"],
        weights: Sequence[QuantizedTensor],
        rows_per_expert: Int[Array, " experts"],
        out_dtype: DTypeLike,
    ) -> Float[Array, "rows padded_outputs"]:
        """As `matmul`, for stacks of experts and rows sorted by expert. Rows past the last expert's give zeros.

        An expert with no rows is never read: its memory may hold anything.
        """
        ...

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
        """Causal attention for a ragged batch whose keys and values are already in `pages`.

        Sequence `s` owns rows `query_starts[s]` to `query_starts[s + 1]`: the last of its `context_lengths[s]` tokens.
        Unused sequences come last, with no rows and no context. Rows past the last sequence's give zeros.
        A token sees itself and the `window - 1` tokens before it. Entries of `page_table` that no token sees are 0.

        A score is `scale * dot(query, key)`, then `soft_cap * tanh(score / soft_cap)`, and then gains the entry of
        `relative_bias` for the key's distance, if that is under the extent. A sink is one more score in the softmax,
        with a value of zero. Both arrays are float32. Heads may be 512 wide, and a latent cache's keys 576.

        With `horizons`, a row also sees the keys after its own, up to that position, as the tokens of an image do. They
        are within the context, and never fall along a sequence. The window still counts back from the row itself.

        With `listed`, an entry of the table is not a page but one token's place, `page * PAGE_TOKENS + offset`. So a
        sequence may be any keys of the cache, and no others are read. Entries past its context may then hold anything.
        """
        ...

    def choose_groups(
        self,
        queries: Float[Array, "tokens heads head_dim"],
        pages: KVPages,
        page_table: Int[Array, "sequences max_pages"],
        sequences: Int[Array, " tokens"],
        group_counts: Int[Array, " tokens"],
        sparsity: Sparsity,
    ) -> Int[Array, "tokens chosen"]:
        """For each row, the best of the first `group_counts` groups of its sequence, in ascending order.

        `pages` has one head, a multiple of 16 wide, and holds a group's key in the place of the group's last token. A
        score is the sum over heads of `max(dot(query, key), 0)`, and of equal scores the earlier group wins. A row with
        no more groups than are chosen reads nothing, and gives 0, 1, 2 and so on.
        """
        ...

    def recurrence(
        self,
        queries: Float[Array, "tokens key_heads key_dim"],
        keys: Float[Array, "tokens key_heads key_dim"],
        values: Float[Array, "tokens heads value_dim"],
        log_decays: Float[Array, "tokens heads"],
        strengths: Float[Array, "tokens heads"],
        state: Float[Array, "slots heads key_dim value_dim"],
        runs: Runs,
        *,
        delta: bool,
    ) -> tuple[Float[Array, "tokens heads value_dim"], Float[Array, "slots heads key_dim value_dim"]]:
        """Gated DeltaNet with `delta`, and else Mamba2. All is float32, and `state` is updated in place.

        For each row of a sequence in turn, and each head with its matrix `S`:

            S = exp(log_decay) * S
            S = S + outer(key, strength * (value - key @ S if delta else value))
            result = query @ S

        Each key head serves a run of neighbouring heads. Rows past the last sequence's may hold anything, and give
        zeros. A slot that is not a source may hold anything too, and only those in `runs.slots` change.
        """
        ...
