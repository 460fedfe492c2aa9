"""DeepSeek's latent attention, in which all heads make their keys and values from one short vector for each token.

Only that vector and one rotated key are cached. A head's key matrix is *absorbed* into its query, and its value matrix
is applied after attention, so no key or value is ever expanded.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinfer.models.batch import Batch
from jaxinfer.models.block import Block
from jaxinfer.models.config import ConfigFields, ModelConfig
from jaxinfer.models.layers import Contract, Expand, Norm, PerHead, norm_scale
from jaxinfer.models.rope import read_rope, yarn_score_gain
from jaxinfer.models.sharding import divide
from jaxinfer.models.state import PagedState
from jaxinfer.models.weights import Axis, Heads, matrix
from jaxinfer.ops.workspace import AttentionShape, Need
from jaxinfer.quant.kv import KVPages

# transformers gives the two inner norms this, whatever `rms_norm_eps` says.
_EPSILON = 1e-6


class LatentSizes(NamedTuple):
    heads: int
    latent: int
    plain: int
    """The part of a head's query and key that RoPE leaves alone."""
    rotated: int
    value: int

    @classmethod
    def read(cls, fields: ConfigFields) -> "LatentSizes":
        names = "num_attention_heads", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"
        return cls(*(fields.count(name, most=2**12) for name in names))


class LatentAttention(Block):
    """It takes transformers' `kv_b_proj` as two tensors: `v_b_proj`, and `k_b_proj` with each head transposed."""

    def __init__(self, config: ModelConfig, scope: str) -> None:
        fields, hidden = config.fields, Axis("hidden", config.hidden_size)
        self.sizes = sizes = LatentSizes.read(fields)
        self.heads = heads = Heads(sizes.heads, 1, sizes.latent + sizes.rotated)
        bias = fields.switch("attention_bias")

        compressing = [matrix(f"{scope}.kv_a_proj_with_mqa", Axis("whole", heads.size), hidden, "key_value")]
        queries = heads.queries(sizes.plain + sizes.rotated)
        if fields.has("q_lora_rank"):
            rank = Axis("whole", fields.count("q_lora_rank"))
            compressing.append(matrix(f"{scope}.q_a_proj", rank, hidden))
            self.query_norm: Norm | None = Norm(norm_scale(f"{scope}.q_a_layernorm", rank.size), _EPSILON)
            self.queries = Expand([matrix(f"{scope}.q_b_proj", queries, rank)])
        else:
            self.query_norm, self.queries = None, Expand([matrix(f"{scope}.q_proj", queries, hidden)])
        self.compress = Expand(compressing, bias=bias)
        self.latent_norm = Norm(norm_scale(f"{scope}.kv_a_layernorm", sizes.latent), _EPSILON)
        self.absorb = PerHead(matrix(f"{scope}.k_b_proj", heads.queries(sizes.latent), Axis("whole", sizes.plain)))
        self.values = PerHead(matrix(f"{scope}.v_b_proj", heads.queries(sizes.value), Axis("whole", sizes.latent)))
        self.output = Contract(matrix(f"{scope}.o_proj", hidden, heads.queries(sizes.value)), bias=bias)

        self.state = PagedState(scope, heads.keys(), value_width=sizes.latent)
        self.ropes = (read_rope(config, interleaved=fields.switch("rope_interleave", True), head_dim=sizes.rotated),)
        self.scale = yarn_score_gain(fields) * (sizes.plain + sizes.rotated) ** -0.5

    def __call__(
        self, x: Float[Array, "tokens hidden"], pages: KVPages, batch: Batch
    ) -> tuple[Float[Array, "tokens hidden"], KVPages]:
        sizes, rows, (rope,) = self.sizes, batch.live_rows, self.ropes
        compressed, *short_query = self.compress(x, rows)
        (queries,) = self.queries(x if self.query_norm is None else self.query_norm(*short_query), rows)

        plain, rotated = jnp.split(queries.reshape(len(x), -1, sizes.plain + sizes.rotated), [sizes.plain], axis=-1)
        queries = jnp.concatenate([self.absorb(plain, rows), rope(rotated, batch.rotations(rope))], axis=-1)
        latent, rotated = jnp.split(compressed[:, None], [sizes.latent], axis=-1)
        key = jnp.concatenate([self.latent_norm(latent), rope(rotated, batch.rotations(rope))], axis=-1)

        keys = jnp.repeat(key, self.ops.devices, axis=1)  # Each device holds the whole cache.
        attended, pages = self.ops.attend(queries, [keys], pages, batch.paging(self.state), self.scale, None)
        return self.output(self.values(attended, rows).reshape(len(x), -1), rows), pages

    def needs(self, devices: int) -> tuple[Need, ...]:
        heads = divide(self.heads.queries(1), devices).width
        attention = AttentionShape(heads, 1, self.heads.size, None, value_width=self.sizes.latent)
        return attention, self.absorb.scratch(devices), self.values.scratch(devices)
