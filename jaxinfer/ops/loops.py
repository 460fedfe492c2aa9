"""What the reference kernels' loops share."""

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array


def zeros_after(operand: Array, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Zeros for a loop to fill. XLA makes plain ones for all of a stage's layers at its start, and holds them."""
    _, zero = lax.optimization_barrier((operand, jnp.zeros((), dtype)))
    return jnp.broadcast_to(zero, shape)
