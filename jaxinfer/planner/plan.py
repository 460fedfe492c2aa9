"""A plan: what the runtime carries out, and what a user is told."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from jaxinfer.errors import DoesNotFitError
from jaxinfer.models.description import ModelDescription
from jaxinfer.planner import speed
from jaxinfer.planner.adapters import check_adapters
from jaxinfer.planner.advice import Suggestion, improvements, remedies
from jaxinfer.planner.layout import Layout
from jaxinfer.planner.memory import DeviceUsage, Usage
from jaxinfer.planner.notes import notes_for, shortfall, warnings_for
from jaxinfer.planner.problem import Problem
from jaxinfer.planner.search import solve
from jaxinfer.planner.sizing import grow_pools
from jaxinfer.planner.table import format_table
from jaxinfer.planner.vision import vision_json


class Draft(NamedTuple):
    description: ModelDescription
    layout: Layout


@dataclass(frozen=True, repr=False)
class Plan:
    """One that does not fit describes the most frugal layout that was tried."""

    layout: Layout
    shortfall: str | None
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    suggestions: tuple[Suggestion, ...]
    timings: speed.Timings = field(default_factory=dict, compare=False)
    """Of this CPU's matmuls. They change only the estimates of speed."""

    @property
    def fits(self) -> bool:
        return self.shortfall is None

    @property
    def description(self) -> ModelDescription:
        return self.layout.model

    @property
    def draft(self) -> Draft | None:
        return Draft(layout.model, layout) if (layout := self.layout.draft) else None

    @property
    def usage(self) -> Usage:
        return self.layout.usage

    @property
    def max_model_len(self) -> int:
        return self.layout.max_model_len

    @property
    def kv_cache_tokens(self) -> int:
        return self.layout.pool_tokens if self.description.states else 0

    @property
    def tokens_per_second(self) -> float | None:
        """An estimate for one stream."""
        return speed.decode_tokens_per_second(self.layout, self.timings) if self.fits and self.layout.draws else None

    @property
    def prompt_tokens_per_second(self) -> float | None:
        """An estimate for a prompt of 512 tokens."""
        return speed.prompt_tokens_per_second(self.layout, self.timings) if self.fits else None

    @property
    def file_bytes(self) -> int:
        """The size of the model's files, once they are whole."""
        checkpoint = self.layout.problem.stored.checkpoint
        listed_bytes = sum(file.size for file in checkpoint.files)
        if not checkpoint.missing_weights and listed_bytes:
            return listed_bytes
        return max(listed_bytes, checkpoint.download_bytes, sum(t.stored_bytes for t in checkpoint.tensors.values()))

    @property
    def download_bytes(self) -> int:
        """What is not on this disk yet."""
        checkpoint, tower = self.description.checkpoint, self.layout.tower
        if not checkpoint.missing_weights:
            return checkpoint.download_bytes + (tower.checkpoint.download_bytes if tower else 0)
        return self.file_bytes - sum(file.size for file in checkpoint.files if file.on_disk)

    def as_loaded(self, layout: Layout) -> "Plan":
        """The runtime may have shrunk the cache for the compiler, or adopted a smaller host's layout."""
        is_smaller = layout.pool_tokens < self.kv_cache_tokens or layout.max_model_len < self.max_model_len
        notes = ["The model was loaded with less cache than was first planned."] * is_smaller
        return replace(self, layout=layout, notes=(*self.notes, *notes))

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
        layout = self.layout
        return {
            "fits": self.fits,
            "model": self.description.checkpoint.name,
            "task": self.description.pooling.task,
            "quantization": self.description.checkpoint.quantization,
            "dtype": layout.activation_type,
            "kv_cache_dtype": layout.cache_type,
            "platform": layout.platform,
            "kernels": layout.kernels,
            "max_model_len": layout.max_model_len,
            "kv_cache_tokens": self.kv_cache_tokens,
            "max_num_seqs": layout.max_num_seqs,
            "state_snapshots": layout.snapshots,
            "swapped_state_snapshots": layout.swap_snapshots,
            "max_num_batched_tokens": layout.token_buckets[-1],
            "tensor_parallel_size": layout.tensor_parallel_size,
            "pipeline_parallel_size": layout.pipeline_parallel_size,
            "one_budget": layout.problem.has_one_budget,
            "devices": [_device_json(usage) for usage in self.usage.devices],
            "host": asdict(self.usage.host),
            "disk": {
                "weights_bytes": self.usage.disk_bytes,
                "checkpoint_bytes": self.usage.checkpoint_bytes,
                "table_bytes": self.usage.table_bytes,
                "prompt_cache_bytes": layout.problem.options.prompt_cache_disk or 0,
            },
            "vision": vision_json(layout),
            "adapters": list(dict(layout.problem.options.lora_modules)),
            "file_bytes": self.file_bytes,
            "download_bytes": self.download_bytes,
            "estimated_tokens_per_second": _roughly(self.tokens_per_second),
            "estimated_prompt_tokens_per_second": _roughly(self.prompt_tokens_per_second),
            "expected_expert_hit_rate": _roughly(speed.expected_hit_rate(layout)),
            "cpu_was_timed": bool(self.timings),
            "warnings": list(self.warnings),
            "notes": [*filter(None, [self.shortfall]), *self.warnings, *self.notes],
            "suggestions": [list(suggestion.flags) for suggestion in self.suggestions],
        }

    def __repr__(self) -> str:
        return format_table(self.to_json())


def make_plan(problem: Problem, *, advise: bool = True) -> Plan:
    """It measures nothing and changes nothing."""
    layout = solve(problem)
    check_adapters(layout)
    fits = layout.usage.fits
    suggestions = tuple((improvements if fits else remedies)(problem, layout)) if advise else ()
    grown = grow_pools(layout) if fits else layout
    return Plan(
        layout=grown,
        shortfall=None if fits else shortfall(layout),
        warnings=tuple(warnings_for(layout)),
        notes=tuple(notes_for(problem.options, grown, suggestions)),
        suggestions=suggestions,
    )


def _roughly(rate: float | None) -> float | None:
    return rate and float(f"{rate:.2g}")


def _device_json(usage: DeviceUsage) -> dict[str, Any]:
    sizes = dict(vars(usage))
    device = sizes.pop("device")
    known = {name: getattr(device, name) for name in ("name", "index", "shares_host_memory", "budget_bytes")}
    return known | sizes
