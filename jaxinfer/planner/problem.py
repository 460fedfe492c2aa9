"""Everything that a plan depends on."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from jaxinfer.errors import UsageError
from jaxinfer.formats.transforms import apply_load_options
from jaxinfer.hardware.detection import Hardware
from jaxinfer.models.description import ModelDescription
from jaxinfer.models.state import PagedState, Pool
from jaxinfer.models.vision.description import TowerDescription
from jaxinfer.ops.choice import BackendChoice, choose_backend
from jaxinfer.ops.contract import BackendName
from jaxinfer.options import EngineOptions
from jaxinfer.planner.devices import Arrangements, arrange
from jaxinfer.planner.pooling import check_pooling_options
from jaxinfer.quant.encoding import FloatType
from jaxinfer.quant.kv import NIBBLE_RUN, CacheType
from jaxinfer.units import MIB

if TYPE_CHECKING:
    from jaxinfer.planner.memory import Place

_OLDEST_BFLOAT16_CAPABILITY = (8, 0)
_SMALLEST_REQUEST_MEMORY_MIB = 8


@dataclass(frozen=True)
class Job:
    """What is known of the work ahead, so that no more cache is made than it can use."""

    sequences: int = 1
    prompt_tokens: tuple[int, ...] = ()
    """The lengths of its prompts, if they are known."""
    answer_tokens: int = 0
    may_have_images: bool = False


@dataclass(frozen=True)
class Problem:
    stored: ModelDescription
    """The model as its files hold it."""
    hardware: Hardware
    options: EngineOptions
    job: Job | None = None
    draft: ModelDescription | None = None
    tower_place: "Place | None" = None
    """If it is set, every layout has the vision tower there, whatever that costs."""
    _models: dict[Hashable, ModelDescription] = field(default_factory=dict, repr=False)
    """Shared with the copies of this problem in which other options are tried, since sizing a model is slow."""

    def __post_init__(self) -> None:
        check_pooling_options(self.stored, self.draft, self.options, is_to_generate=self.job is not None)
        pools = {*self.stored.pools, *self.draft.pools} if self.draft else {Pool()}
        if pools - {Pool(per_sequence=True)} != {Pool()}:
            raise UsageError(
                "A draft model shares the model's KV pages, which sliding-window layers do not allow. "
                """Use --speculative-config '{"method": "ngram"}'."""
            )
        if self.draft and any(table.look_back for table in self.draft.decoder.tables):
            raise UsageError(
                f"{self.draft.checkpoint.name} has a table of n-grams, which a draft model may not. "
                """Use another, or --speculative-config '{"method": "ngram"}'."""
            )
        if self.options.request_memory is not None and self.options.request_memory < _SMALLEST_REQUEST_MEMORY_MIB * MIB:
            raise UsageError(f"--request-memory must be at least {_SMALLEST_REQUEST_MEMORY_MIB}MiB, or be left out.")
        if self.options.wants_mtp and not self.stored.holds_mtp:
            has_window = any(pool.window for pool in self.stored.pools)
            draft = "" if has_window else """, or '{"model": "DRAFT"}' with a smaller model of the same family"""
            raise UsageError(
                f"{self.stored.checkpoint.name} has no MTP head that jaxinfer can run. Use --speculative-config "
                f"""'{{"method": "ngram"}}'{draft}."""
            )
        if self.options.expert_cache and not any(part.experts for part in self.stored.parts(1)):
            raise UsageError(
                f"--expert-cache is for mixtures of experts, and {self.stored.checkpoint.name} has none to choose "
                "among. Leave it out."
            )
        if self.options.kv_cache_dtype == "int4" and (widths := self.widths_unfit_for_int4):
            raise UsageError(
                f"--kv-cache-dtype int4 needs keys and values whose width is a multiple of {NIBBLE_RUN}, and "
                f"these are {widths[0]} wide. Use --kv-cache-dtype int8."
            )

    @property
    def widths_unfit_for_int4(self) -> list[int]:
        states = (*self.stored.states, *(self.draft.states if self.draft else ()))
        paged = [state for state in states if isinstance(state, PagedState)]
        return [
            width for state in paged for width in (state.keys.head_size, state.value_width or 0) if width % NIBBLE_RUN
        ]

    @cached_property
    def model(self) -> ModelDescription:
        """The model as the options load it."""
        key = self.options.quantization, self.options.load_format
        if key not in self._models:
            self._models[key] = replace(
                self.stored, checkpoint=apply_load_options(self.stored.checkpoint, self.options)
            )
        return self._models[key]

    @property
    def tower(self) -> TowerDescription | None:
        return self.stored.tower if self.job is None or self.job.may_have_images else None

    @property
    def platform(self) -> Literal["cpu", "cuda"]:
        return "cuda" if self.hardware.gpus else "cpu"

    @property
    def host_budget_bytes(self) -> int:
        """Memory that a card shares is also held to `--gpu-memory-utilization`."""
        shared = (gpu for gpu in self.hardware.gpus if gpu.shares_host_memory)
        limits = [min(int(self.options.gpu_memory_utilization * gpu.total_bytes), gpu.free_bytes) for gpu in shared]
        return min([self.options.host_memory or self.hardware.host.available_bytes, *limits])

    @cached_property
    def has_one_budget(self) -> bool:
        """The devices live in the host's memory and have no budget of their own, so offloading to it frees nothing."""
        shares = all(gpu.shares_host_memory for gpu in self.hardware.gpus)
        return shares and not (self.options.device_memory or self.options.cpu_offload_gb)

    @cached_property
    def devices_are_host(self) -> bool:
        """Plain CPU devices also compute on the host's own arrays, with no copy."""
        return self.has_one_budget and self.platform == "cpu"

    @cached_property
    def arrangements(self) -> Arrangements:
        return arrange(self.hardware, self.options, self.host_budget_bytes, len(self.stored.cuts) + 1)

    @cached_property
    def capability(self) -> tuple[int, int] | None:
        """The oldest card's."""
        devices = (device for group in self.arrangements.preferred[0] for device in group)
        return min((device.gpu.capability for device in devices if device.gpu), default=None)

    @cached_property
    def backend(self) -> BackendChoice:
        has_native = self.hardware.has_native_kernels
        return choose_backend(
            self.options.kernels, platform=self.platform, capability=self.capability, native_available=has_native
        )

    @cached_property
    def host_kernels(self) -> BackendName:
        """Those that compute offloaded weights."""
        wants_reference = (self.platform, self.backend.name) == ("cpu", "reference")
        return "native" if self.hardware.has_native_kernels and not wants_reference else "reference"

    @cached_property
    def activation_type(self) -> FloatType:
        config = self.stored.config
        if self.options.dtype != "auto":
            return self.options.dtype
        if self.capability is None:
            return "float32"
        if self.capability < _OLDEST_BFLOAT16_CAPABILITY:
            return "float32" if config.overflows_float16 else "float16"
        return "float16" if config.dtype == "float16" and not config.overflows_float16 else "bfloat16"

    @cached_property
    def cache_type(self) -> CacheType:
        if self.options.kv_cache_dtype != "auto":
            return self.options.kv_cache_dtype
        is_halved = self.options.dtype == "auto" and self.platform == "cpu" and self.stored.states
        return "float16" if is_halved else self.activation_type
