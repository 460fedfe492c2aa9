"""Widens 8-bit floats with integer operations, since Ampere has no instruction for it."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float16, Integer


def widen_e5m2(codes: Integer[Array, "..."]) -> Float16[Array, "..."]:
    return lax.bitcast_convert_type(codes.astype(jnp.uint16) << 8, jnp.float16)


def widen_e4m3(codes: Integer[Array, "..."]) -> Float16[Array, "..."]:
    """Exact, subnormals included; the two codes for NaN become numbers."""
    codes = codes.astype(jnp.uint16)
    # Adding the sign bit to itself moves it one place further, past float16's extra exponent bit.
    return lax.bitcast_convert_type((codes + (codes & 0x80)) << 7, jnp.float16) * 256
