"""Gated DeltaNet: each head keeps a decaying matrix that maps keys to values, and corrects it with every token."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinfer.models.batch import Batch
from jaxinfer.models.block import Block
from jaxinfer.models.config import ConfigFields, ModelConfig
from jaxinfer.models.convolution import ShortConvolution
from jaxinfer.models.feed_forward import ACTIVATIONS, read_activation
from jaxinfer.models.layers import Contract, Expand, Norm, norm_scale, parameter
from jaxinfer.models.sharding import divide
from jaxinfer.models.state import SequenceState
from jaxinfer.models.weights import Axis, Heads, Vector, fused_matrices, matrix
from jaxinfer.ops.workspace import Need, RecurrenceShape

_LENGTH_EPSILON = 1e-6
_WIDEST_CONVOLUTION = 64


def read_heads(fields: ConfigFields) -> tuple[Heads, int]:
    """The heads and the size of a value. Value heads stand where attention has query heads."""
    heads = Heads(*map(fields.count, ("linear_num_value_heads", "linear_num_key_heads", "linear_key_head_dim")))
    if heads.count % heads.kv_count:
        fields.reject("linear_num_key_heads", f"a divisor of linear_num_value_heads ({heads.count})")
    return heads, fields.count("linear_value_head_dim")


class GatedDeltaNet(Block):
    def __init__(self, config: ModelConfig, scope: str, *, sigmoid_gate: bool = False) -> None:
        fields, hidden = config.fields, Axis("hidden", config.hidden_size)
        heads, self.value_dim = read_heads(fields)
        values, each_head = heads.queries(self.value_dim), heads.queries(1)
        qkv = [heads.keys(), heads.keys(), values]
        self.inputs = Expand(
            [
                *fused_matrices(f"{scope}.in_proj_qkv", qkv, hidden),
                matrix(f"{scope}.in_proj_z", values, hidden),
                matrix(f"{scope}.in_proj_b", each_head, hidden, "gate"),
                matrix(f"{scope}.in_proj_a", each_head, hidden, "gate"),
            ]
        )
        width = fields.count("linear_conv_kernel_dim", least=2, most=_WIDEST_CONVOLUTION)
        self.convolution = ShortConvolution(f"{scope}.conv1d", qkv, width)
        self.heads, self.activation, self.sigmoid_gate = heads, read_activation(config), sigmoid_gate
        self.log_rates = parameter(Vector(f"{scope}.A_log", each_head))
        self.step_biases = parameter(Vector(f"{scope}.dt_bias", each_head, role="bias"))
        self.norm = Norm(norm_scale(f"{scope}.norm", self.value_dim), fields.number("rms_norm_eps"))
        self.output = Contract(matrix(f"{scope}.out_proj", hidden, values))
        self.state = (SequenceState(scope, (each_head, heads.size, self.value_dim)), *self.convolution.state)

    def __call__(
        self, x: Float[Array, "tokens hidden"], state: Sequence[Array], batch: Batch
    ) -> tuple[Float[Array, "tokens hidden"], tuple[Array, ...]]:
        *qkv, gates, strengths, steps = (y.astype(jnp.float32) for y in self.inputs(x, batch.live_rows))
        qkv, tails = self.convolution(qkv, state[1:], batch)
        queries, keys, values = (
            ACTIVATIONS[self.activation](y).reshape(len(x), -1, size)
            for y, size in zip(qkv, (self.heads.size, self.heads.size, self.value_dim), strict=True)
        )
        log_decays = -jnp.exp(self.log_rates.get_value()) * jax.nn.softplus(steps + self.step_biases.get_value())
        rows = _unit(queries) * self.heads.size**-0.5, _unit(keys), values, log_decays, jax.nn.sigmoid(strengths)
        recalled, matrices = self.ops.recur(rows, state[0], batch.runs, delta=True)
        gated = self.norm(recalled).reshape(len(x), -1) * (jax.nn.sigmoid if self.sigmoid_gate else jax.nn.silu)(gates)
        return self.output(gated.astype(x.dtype), batch.live_rows), (matrices, *tails)

    def needs(self, devices: int) -> tuple[Need, ...]:
        heads, key_heads = (divide(axis, devices).width for axis in (self.heads.queries(1), self.heads.keys(1)))
        return RecurrenceShape(heads, key_heads, self.heads.size, self.value_dim, True), self.convolution.scratch(
            devices
        )


def _unit(x: Float[Array, "... width"]) -> Float[Array, "... width"]:
    return x * jax.lax.rsqrt(jnp.square(x).sum(axis=-1, keepdims=True) + _LENGTH_EPSILON)
