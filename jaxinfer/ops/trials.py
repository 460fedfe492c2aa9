"""Small calls of each kernel, whose results on a device are compared with the reference's on the CPU."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.ops.contract import Kernels, Runs
from jaxinfer.ops.reference import ReferenceKernels
from jaxinfer.ops.samples import (
    AttentionUse,
    IndexUse,
    random_batch,
    random_floats,
    random_index,
    random_recurrence,
    random_weight,
)
from jaxinfer.ops.workspace import RecurrenceShape
from jaxinfer.quant.encoding import Encoding

# The most that any row may be off, as a share of the result's root mean square.
TOLERANCES = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 4e-2}
# No tile divides these, and the inputs are long enough to be split.
_OUTPUTS, _INPUTS = 192, 1056
_COMPILING_THREADS = 4
TRIAL_EXPERTS = 4


class Trial(NamedTuple):
    kernel: str
    subject: Encoding | AttentionUse | IndexUse | RecurrenceShape
    rows: int
    dtype: str
    operands: Callable[[], tuple]
    settings: dict[str, Any]

    def __str__(self) -> str:
        subject = self.subject
        if isinstance(subject, AttentionUse | IndexUse):
            name = f"a {subject.cache_type} cache with heads of {subject.head_dim}"
        elif isinstance(subject, RecurrenceShape):
            name = f"{'Gated DeltaNet' if subject.delta else 'Mamba2'} heads of {subject.key_dim} x {subject.value_dim}"
        else:
            sort = subject.codebook or (f"{subject.bits}-bit" if subject.bits else subject.float_type)
            name = f"{'mixed-width' if subject.kind == 'mixed' else sort} weights"
        return f"{self.kernel} on {name}, {self.rows} rows of {self.dtype}"

    def run(self, kernels: Kernels, device: jax.Device) -> np.ndarray:
        with jax.default_device(device):
            result = getattr(kernels, self.kernel)(*jax.device_put(self.operands(), device), **self.settings)
        # A state follows as further rows.
        arrays = [np.asarray(array).astype(np.float32) for array in jax.tree.leaves(result)]
        return np.concatenate([array.reshape(-1, arrays[0][0].size) for array in arrays])


def as_kernels_see(encoding: Encoding) -> Encoding:
    """Without what differs between weights that run the same code."""
    return replace(encoding, mixed_rows=0, permuted=False)


def matmul_trial(encoding: Encoding, rows: int, dtype: str) -> Trial:
    """The last of several rows is padding, and holds NaN."""
    live_rows = max(rows - 1, 1)

    def operands() -> tuple:
        x = np.array(random_floats((rows, _INPUTS), dtype))
        x[live_rows:] = np.nan
        return x, [random_weight(encoding, _OUTPUTS, _INPUTS)]

    settings = {"out_dtype": jnp.float32, "live_rows": np.int32(live_rows)}
    return Trial("matmul", encoding, rows, dtype, operands, settings)


def expert_trial(encoding: Encoding, rows: int, dtype: str) -> Trial:
    counts = np.array([rows // 2, 0, 1, rows // 3], np.int32)

    def operands() -> tuple:
        return (
            random_floats((rows, _INPUTS), dtype),
            [random_weight(encoding, _OUTPUTS, _INPUTS, TRIAL_EXPERTS)],
            counts,
        )

    return Trial("expert_matmul", encoding, rows, dtype, operands, {"out_dtype": jnp.float32})


def attention_trial(use: AttentionUse, rows: int, dtype: str) -> Trial:
    """A decode whose context is long enough to be split, a prompt, and a row of padding."""

    def operands() -> tuple:
        return random_batch(use, [(1, 700), (rows - 2, rows + 19)], rows, dtype)

    settings: dict[str, Any] = {"scale": use.head_dim**-0.5, "window": use.window, "soft_cap": use.soft_cap}
    if use.listed:
        settings["listed"] = True
    if use.has_sinks:
        settings["sinks"] = 3 * random_floats((rows, use.heads), "float32", seed=1)
    if use.bias_extent:
        settings["relative_bias"] = random_floats((rows, use.heads, use.bias_extent), "float32", seed=2)
    if use.has_horizons:  # The prompt's tokens see each other in runs of 24.
        positions = np.arange(21, rows + 19)
        settings["horizons"] = np.array([699, *np.minimum(positions // 24 * 24 + 23, rows + 18), 0], np.int32)
    return Trial("paged_attention", use, rows, dtype, operands, settings)


def choosing_trial(use: IndexUse, rows: int, dtype: str) -> Trial:
    return Trial("choose_groups", use, rows, dtype, lambda: random_index(use, rows, dtype), {"sparsity": use.sparsity})


def recurrence_trial(shape: RecurrenceShape, rows: int) -> Trial:
    """A decode in place, a prompt that goes to another slot and ends in a guess, and a row of padding."""

    def operands() -> tuple:
        numbers = [0, 1, rows - 1, rows - 1], [2, 0, -1], [2, 1, -1], [1, rows - 2, rows - 1]
        return random_recurrence(shape, Runs._make(np.array(each, np.int32) for each in numbers), rows)

    return Trial("recurrence", shape, rows, "float32", operands, {"delta": shape.delta})


def find_fault(trial: Trial, kernels: Kernels, device: jax.Device) -> str | None:
    """What went wrong, if anything did."""
    expected = _expected(trial, device)
    try:
        actual = trial.run(kernels, device)
    except Exception as error:  # A compiler or a driver may fail in any way.
        first_line = str(error).strip().partition("\n")[0]
        return f"it does not run ({type(error).__name__}: {first_line:.300})"
    share = error_share(actual, expected)
    return None if share <= TOLERANCES[trial.dtype] else f"it differs from the reference by {share:.2%}"


def error_share(actual: np.ndarray, expected: np.ndarray) -> float:
    """Of the worst row, against the root mean square of all that is expected."""
    return float(np.sqrt(np.mean((actual - expected) ** 2, axis=1).max() / np.mean(expected**2)))


def _expected(trial: Trial, device: jax.Device) -> np.ndarray:
    try:
        cpu = jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # Whoever started JAX left the CPU out.
        return trial.run(ReferenceKernels("cuda"), device)
    return trial.run(ReferenceKernels("cpu"), cpu)


def find_faults(trials: Sequence[Trial], kernels: Kernels, device: jax.Device) -> Iterator[tuple[Trial, str | None]]:
    """Nearly all the time goes into compiling, which threads can share."""
    with ThreadPoolExecutor(_COMPILING_THREADS) as threads:
        yield from zip(trials, threads.map(lambda trial: find_fault(trial, kernels, device), trials), strict=True)
