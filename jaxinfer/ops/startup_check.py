"""Tries the kernels that a model needs on the card that will run them, and replaces any that fail."""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxinfer.errors import EngineError
from jaxinfer.ops.contract import Kernels
from jaxinfer.ops.reference import ReferenceKernels
from jaxinfer.ops.samples import AttentionUse, IndexUse
from jaxinfer.ops.trials import (
    TRIAL_EXPERTS,
    as_kernels_see,
    attention_trial,
    choosing_trial,
    expert_trial,
    find_fault,
    find_faults,
    matmul_trial,
    recurrence_trial,
)
from jaxinfer.ops.workspace import RecurrenceShape
from jaxinfer.pallas.tiles import power_of_two_above
from jaxinfer.quant.encoding import Encoding
from jaxinfer.quant.tensor import QuantizedTensor

# A decode and a prompt, which use different tiles. No tile has more rows than the second.
TRIAL_ROWS = (4, 150)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class MendedKernels:
    """A back end, with the reference in place of the parts that failed."""

    kernels: Kernels
    reference: Kernels
    dropped: frozenset[tuple[str, Encoding | None]]

    def matmul(
        self, x: Array, weights: Sequence[QuantizedTensor], out_dtype: DTypeLike, live_rows: Array | None = None
    ) -> Array:
        return self._for("matmul", weights).matmul(x, weights, out_dtype, live_rows)

    def expert_matmul(
        self, x: Array, weights: Sequence[QuantizedTensor], rows_per_expert: Array, out_dtype: DTypeLike
    ) -> Array:
        return self._for("expert_matmul", weights).expert_matmul(x, weights, rows_per_expert, out_dtype)

    def paged_attention(self, *operands: Any, **settings: Any) -> Array:
        kernels = self.reference if ("paged_attention", None) in self.dropped else self.kernels
        return kernels.paged_attention(*operands, **settings)

    def choose_groups(self, *operands: Any, **settings: Any) -> Array:
        kernels = self.reference if ("choose_groups", None) in self.dropped else self.kernels
        return kernels.choose_groups(*operands, **settings)

    def recurrence(self, *operands: Any, **settings: Any) -> tuple[Array, Array]:
        kernels = self.reference if ("recurrence", None) in self.dropped else self.kernels
        return kernels.recurrence(*operands, **settings)

    def _for(self, kernel: str, weights: Sequence[QuantizedTensor]) -> Kernels:
        is_dropped = any((kernel, as_kernels_see(weight.encoding)) in self.dropped for weight in weights)
        return self.reference if is_dropped else self.kernels


def checked_kernels(
    kernels: Kernels,
    device: jax.Device,
    *,
    explicit: bool,
    dtype: str,
    encodings: Iterable[Encoding],
    expert_encodings: Iterable[Encoding],
    attention: Iterable[AttentionUse],
    recurrences: Iterable[RecurrenceShape],
    matmul_rows: Iterable[int],
    rows_per_expert: Iterable[float],
    indexes: Iterable[IndexUse] = (),
) -> Kernels:
    """`explicit` kernels were asked for by name, so a fault in one is an error. The rows choose the tiles to try."""
    plain, stacked = (dict.fromkeys(map(as_kernels_see, used)) for used in (encodings, expert_encodings))
    plain_rows = _one_per_tile(matmul_rows)
    stacked_rows = _one_per_tile(TRIAL_EXPERTS * max(rows, 1) for rows in rows_per_expert)
    trials = [matmul_trial(encoding, rows, dtype) for encoding in plain for rows in plain_rows]
    trials += [expert_trial(encoding, rows, dtype) for encoding in stacked for rows in stacked_rows]
    trials += [attention_trial(use, rows, dtype) for use in dict.fromkeys(attention) for rows in TRIAL_ROWS]
    trials += [choosing_trial(use, TRIAL_ROWS[0], dtype) for use in dict.fromkeys(indexes)]
    trials += [recurrence_trial(shape, rows) for shape in dict.fromkeys(recurrences) for rows in TRIAL_ROWS]
    reference = ReferenceKernels("cpu" if device.platform == "cpu" else "cuda")
    dropped: set[tuple[str, Encoding | None]] = set()
    for trial, fault in find_faults(trials, kernels, device):
        part = trial.kernel, trial.subject if isinstance(trial.subject, Encoding) else None
        if fault is None or part in dropped:
            continue
        problem = f"The Pallas {trial}, failed its check on the {device.device_kind}: {fault}."
        # A kernel that faults takes the CUDA context with it, and then nothing else runs either.
        if explicit or find_fault(trial, reference, device):
            raise EngineError(f"{problem} Use --kernels reference, and please report what `jaxinfer check-gpu` prints.")
        logger.warning("%s The slower reference takes its place. Please report this.", problem)
        dropped.add(part)
    return MendedKernels(kernels, reference, frozenset(dropped)) if dropped else kernels


def _one_per_tile(rows: Iterable[float]) -> list[int]:
    """A tile's rows are a power of two."""
    return sorted({min(power_of_two_above(math.ceil(each)), TRIAL_ROWS[-1]) for each in rows})
