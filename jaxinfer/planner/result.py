"""A plan: what the runtime carries out, and what a user is told."""

from dataclasses import dataclass, field, replace
from typing import Any

from jaxinfer.errors import DoesNotFitError
from jaxinfer.models.description import ModelDescription
from jaxinfer.planner.layout import Layout
from jaxinfer.planner.memory import DeviceUsage, Usage
from jaxinfer.planner.suggestions import Suggestion
from jaxinfer.planner.table import format_table


@dataclass(frozen=True)
class Draft:
    description: ModelDescription
    layout: Layout


@dataclass(frozen=True, repr=False)
class Plan:
    """One that does not fit describes the most frugal setup that was tried."""

    description: ModelDescription = field(compare=False)
    layout: Layout
    usage: Usage
    kv_cache_tokens: int
    tokens_per_second: float | None
    """An estimate from bandwidth, for one stream."""
    shortfall: str | None
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    suggestions: tuple[Suggestion, ...]
    draft: Draft | None = field(default=None, compare=False)

    @property
    def fits(self) -> bool:
        return self.shortfall is None

    @property
    def max_model_len(self) -> int:
        return self.layout.max_model_len

    def as_loaded(self, layout: Layout) -> "Plan":
        """The runtime may have shrunk the cache for the compiler, or adopted a smaller host's layout."""
        if layout == self.layout:
            return self
        tokens = self.kv_cache_tokens * layout.page_counts[0] // self.layout.page_counts[0]
        note = "The model was loaded with less than was planned here, so the sizes above are upper bounds."
        return replace(self, layout=layout, kv_cache_tokens=tokens, notes=(*self.notes, note))

    def require_fit(self) -> None:
        if self.shortfall is None:
            return
        headings = (
            "No flag that was tried makes it fit.",
            "This fits:",
            "Either of these fits:",
            "Each of these fits:",
        )
        heading = headings[min(len(self.suggestions), len(headings) - 1)]
        raise DoesNotFitError("\n".join([self.shortfall, heading, *(f"  {each}" for each in self.suggestions)]))

    def context_flags(self, tokens: int) -> list[str] | None:
        """The mildest of the suggestions that give a context this long."""
        return next((list(each.flags) for each in self.suggestions if each.max_model_len >= tokens), None)

    def to_json(self) -> dict[str, Any]:
        layout, host = self.layout, self.usage.host
        return {
            "fits": self.fits,
            "model": self.description.checkpoint.name,
            "quantization": self.description.checkpoint.quantization,
            "dtype": layout.activation_type,
            "kv_cache_dtype": layout.cache_type,
            "platform": layout.platform,
            "kernels": layout.kernels,
            "max_model_len": layout.max_model_len,
            "kv_cache_tokens": self.kv_cache_tokens,
            "max_num_seqs": layout.max_num_seqs,
            "max_num_batched_tokens": layout.token_buckets[-1],
            "tensor_parallel_size": layout.tensor_parallel_size,
            "pipeline_parallel_size": layout.pipeline_parallel_size,
            "devices": [_device_json(usage) for usage in self.usage.devices],
            "host": {
                "budget_bytes": host.budget_bytes,
                "weights_bytes": host.weights_bytes,
                "devices_bytes": host.devices_bytes,
                "swap_bytes": host.swap_bytes,
                "workspace_bytes": host.workspace_bytes,
                "staging_bytes": host.staging_bytes,
                "overhead_bytes": host.overhead_bytes,
                "total_bytes": host.total_bytes,
            },
            "disk": {"weights_bytes": self.usage.disk_bytes},
            "estimated_tokens_per_second": self.tokens_per_second and float(f"{self.tokens_per_second:.2g}"),
            "warnings": list(self.warnings),
            "notes": [*filter(None, [self.shortfall]), *self.warnings, *self.notes],
            "suggestions": [list(suggestion.flags) for suggestion in self.suggestions],
        }

    def __repr__(self) -> str:
        return format_table(self.to_json())


def _device_json(usage: DeviceUsage) -> dict[str, Any]:
    return {
        "name": usage.device.name,
        "index": usage.device.index,
        "budget_bytes": usage.device.budget_bytes,
        "weights_bytes": usage.weights_bytes,
        "kv_cache_bytes": usage.kv_cache_bytes,
        "workspace_bytes": usage.workspace_bytes,
        "staging_bytes": usage.staging_bytes,
        "overhead_bytes": usage.overhead_bytes,
        "total_bytes": usage.total_bytes,
    }
