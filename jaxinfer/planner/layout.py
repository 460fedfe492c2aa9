"""The part of a plan that the runtime carries out."""

from dataclasses import dataclass
from typing import Literal

from jaxinfer.ops.contract import BackendName
from jaxinfer.quant.encoding import FloatType
from jaxinfer.quant.kv import CacheType

Tier = Literal["device", "host", "disk"]


@dataclass(frozen=True)
class Placement:
    group: int
    """The pipeline stage whose devices run the part. It never decreases from one part to the next."""
    tier: Tier


@dataclass(frozen=True)
class Layout:
    platform: Literal["cpu", "cuda"]
    device_groups: tuple[tuple[int, ...], ...]
    """Device indexes: a group per pipeline stage, each as long as the tensor-parallel size."""
    device_budget_bytes: tuple[int, ...] | None
    """In the order of `device_groups`. None when the devices are simply the host, which then has no `host` tier."""
    workspace_bytes: int
    """What one device may need for the temporaries and results of one step."""
    placements: tuple[Placement, ...]
    """One per `ModelDescription.parts`."""

    kernels: BackendName
    activation_type: FloatType
    cache_type: CacheType
    exact: bool
    """`--dtype float32`: no kernel may round activations lower."""

    max_model_len: int
    max_num_seqs: int
    token_buckets: tuple[int, ...]
    """The sizes that a step is padded to, ascending. The last is the step's token budget."""
    logit_buckets: tuple[int, ...]
    """The numbers of rows that logits are made for at a time, ascending."""
    page_counts: tuple[int, ...]
    """One per `ModelDescription.cache_windows`."""
    swap_page_counts: tuple[int, ...]
    host_compute_tokens: int
    """A step of at most this many tokens computes offloaded feed-forwards on the host; a larger one streams them."""
    spare_bytes: int = 0
    """What the fullest device has left of its budget."""

    @property
    def tensor_parallel_size(self) -> int:
        return len(self.device_groups[0])

    @property
    def pipeline_parallel_size(self) -> int:
        return len(self.device_groups)
