"""The kernel contract on the CPU, as calls through XLA's foreign function interface."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxinfer.native import library
from jaxinfer.native.calls import Call, attention_call, choosing_call, matmul_call, recurrence_call
from jaxinfer.quant.kv import KVPages, Scoring, Sparsity
from jaxinfer.quant.tensor import QuantizedTensor


@dataclass(frozen=True)
class NativeKernels:
    exact: bool
    """Float32 throughout. Otherwise activations that meet quantized weights are rounded to int8, per 32."""

    def __post_init__(self) -> None:
        library.load()

    def matmul(
        self,
        x: Float[Array, "tokens inputs"],
        weights: Sequence[QuantizedTensor],
        out_dtype: DTypeLike,
        live_rows: Int[Array, ""] | None = None,
    ) -> Float[Array, "tokens padded_outputs"]:
        count = None if live_rows is None else jnp.asarray(live_rows, jnp.int32)
        return run(matmul_call(x.astype(jnp.float32), weights, count, exact=self.exact)).astype(out_dtype)

    def expert_matmul(
        self,
        x: Float[Array, "rows inputs"],
        weights: Sequence[QuantizedTensor],
        rows_per_expert: Int[Array, " experts"],
        out_dtype: DTypeLike,
    ) -> Float[Array, "rows padded_outputs"]:
        call = matmul_call(x.astype(jnp.float32), weights, rows_per_expert.astype(jnp.int32), exact=self.exact)
        return run(call).astype(out_dtype)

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
        table, starts, lengths = (array.astype(jnp.int32) for array in (page_table, query_starts, context_lengths))
        scoring = Scoring(scale, window, soft_cap, listed)
        terms = sinks, relative_bias, horizons
        call = attention_call(queries.astype(jnp.float32), pages, table, starts, lengths, scoring, *terms)
        return run(call).astype(queries.dtype)

    def choose_groups(
        self,
        queries: Float[Array, "tokens heads head_dim"],
        pages: KVPages,
        page_table: Int[Array, "sequences max_pages"],
        sequences: Int[Array, " tokens"],
        group_counts: Int[Array, " tokens"],
        sparsity: Sparsity,
    ) -> Int[Array, "tokens chosen"]:
        table, sequences, counts = (array.astype(jnp.int32) for array in (page_table, sequences, group_counts))
        call = choosing_call(queries.astype(jnp.float32), pages, table, sequences, counts, sparsity)
        return run(call).astype(jnp.int32)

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
        rows = [array.astype(jnp.float32) for array in (queries, keys, values, log_decays, strengths)]
        call = recurrence_call(rows, state, [array.astype(jnp.int32) for array in runs], delta=delta)
        result, state = run_updating(call)
        return result, state


def run(call: Call) -> Array:
    return run_updating(call)[0]


def run_updating(call: Call) -> list[Array]:
    """The result, and then the operand that the call updates, if there is one."""
    updated = [] if call.updated is None else [call.updated]
    result_types = (
        jax.ShapeDtypeStruct(call.result_shape, jnp.float32),
        jax.ShapeDtypeStruct((call.scratch_bytes,), jnp.uint8),
        *(jax.ShapeDtypeStruct(call.operands[index].shape, jnp.float32) for index in updated),
    )
    kernel = jax.ffi.ffi_call(call.target, result_types, input_output_aliases=dict.fromkeys(updated, 2))
    result, _, *changed = kernel(*call.operands, record=np.frombuffer(call.record, np.int32))
    return [result, *changed]
