"""A norm over all heads at once, wherever they are held."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxinfer.models.layers import Norm, UsesOps
from jaxinfer.models.sharding import divide
from jaxinfer.models.weights import Vector


class JointNorm(Norm, UsesOps):
    """RMSNorm over the whole axis of its scale. Heads of padding are zeros, and every key head has as many copies."""

    def __init__(self, scale: Vector, epsilon: float) -> None:
        super().__init__(scale, epsilon)
        self.axis = scale.axis

    def __call__(self, x: Float[Array, "tokens heads head_dim"]) -> Float[Array, "tokens heads head_dim"]:
        wide = x.astype(jnp.float32)
        held = sum(map(len, divide(self.axis, self.ops.devices).ranges))
        wide *= jax.lax.rsqrt(jnp.square(wide).sum(axis=(1, 2), keepdims=True) / held + self.epsilon)
        return (wide * self.scale.get_value().reshape(x.shape[1:])).astype(x.dtype)
