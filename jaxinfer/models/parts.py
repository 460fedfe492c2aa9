"""A model as the planner sees it: a row of parts, each of which can live on a device, the host or the disk."""

from dataclasses import dataclass
from typing import Literal

PartKind = Literal["embedding", "attention", "mlp", "experts", "head"]


@dataclass(frozen=True)
class CacheNeed:
    """The state that an attention part keeps per token."""

    kv_heads: int
    head_dim: int
    window: int | None


@dataclass(frozen=True)
class Part:
    """Sizes are for one device of a tensor-parallel group, padding and replicas included."""

    kind: PartKind
    weight_bytes: int
    active_bytes: int
    """What decoding one token reads."""
    widest_input: int
    widest_output: int
    """The most values per token that one matmul of the part takes and gives, summed over the experts it uses."""
    cache: CacheNeed | None = None
    heads: int = 0
