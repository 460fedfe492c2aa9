"""All that the kernels use of Pallas's Triton back end, so that another can take its place."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array

from jaxinfer.errors import DoesNotFitError

# The same containers hold arrays outside a kernel, and references to them inside it.
Ref = jax.Ref | Array

# JAX warns whenever it lowers a kernel, which is long after any call of ours has returned. Users cannot act on it.
warnings.filterwarnings("ignore", message="The Pallas Triton backend is deprecated")

# JAX imports these when it first lowers a kernel. They add to sets of effects, which fails a thread that is tracing.
for _module in ("mosaic_gpu.core", "mosaic.primitives"):
    with suppress(ImportError):
        import_module(f"jax._src.pallas.{_module}")


def launch(
    kernel: Callable[..., None],
    operands: tuple[Any, ...],
    results: Any,
    *,
    name: str,
    grid: tuple[int, ...],
    warps: int,
    stages: int,
    interpret: bool,
) -> Any:
    """Runs `kernel(*operands, results)` on references to whole arrays.

    A result that is given as an array is updated in place. In one given as a shape, what is not stored is undefined.
    """
    for array in jax.tree.leaves(operands):
        # Pallas widens its signed 32-bit offsets only for arrays of over 4 GiB.
        if array.dtype.itemsize == 1 and 2**31 < array.size <= 2**32:
            raise DoesNotFitError(
                "Pallas cannot address an array of 2 to 4 GiB of single bytes. Use --kernels reference."
            )
    updated = {index: leaf for index, leaf in enumerate(jax.tree.leaves(results)) if isinstance(leaf, jax.Array)}
    return pl.pallas_call(
        lambda _, *refs: kernel(*refs),
        out_shape=[jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), results)],
        input_output_aliases=dict(enumerate(updated)),
        grid=grid,
        name=name,
        compiler_params=triton.CompilerParams(num_warps=warps, num_stages=stages),
        interpret=interpret,
    )(list(updated.values()), *operands)[0]


def load(ref: Ref, *indexes: Array | int, mask: Array | None = None) -> Array:
    """Zero where `mask` is false. Elsewhere the indexes must be in bounds: a GPU does not check them."""
    return triton.load(ref.at[indexes], mask=mask, other=None if mask is None else jnp.zeros((), ref.dtype))  # type: ignore[arg-type]


def store(ref: Ref, *indexes: Array | int, values: Array, mask: Array | None = None) -> None:
    triton.store(ref.at[indexes], values.astype(ref.dtype), mask=mask)  # type: ignore[arg-type]


def dot(left: Array, right: Array, left_axis: int, right_axis: int) -> Array:
    """Sums over the two axes in float32. Float32 operands keep all their bits, so they use no tensor cores."""
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else lax.Precision.DEFAULT
    axes = ((left_axis,), (right_axis,)), ((), ())
    return lax.dot_general(left, right, axes, precision=precision, preferred_element_type=jnp.float32)


def assembly(text: str, operands: list[Array]) -> Array:
    """Runs PTX on each 32 bits of like arrays. It reads them from `$1` onwards, and writes `$0`."""
    like = operands[0]
    [result] = triton.elementwise_inline_asm(
        text,
        args=operands,
        constraints="=r" + ",r" * len(operands),
        pack=4 // like.dtype.itemsize,
        # Pallas cannot lower an unsigned result.
        result_shape_dtypes=[jax.ShapeDtypeStruct(like.shape, f"int{8 * like.dtype.itemsize}")],
    )
    return lax.bitcast_convert_type(result, like.dtype)


def count(length: int) -> Array:
    return lax.iota(jnp.int32, length)
