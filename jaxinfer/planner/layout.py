"""One way to run a model, which may or may not fit. The runtime carries out the one that the planner chooses."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from jaxinfer.models.batch import BatchFormat
from jaxinfer.models.description import ModelDescription, Part
from jaxinfer.models.state import Pool, entry_bytes
from jaxinfer.models.vision.description import TowerDescription
from jaxinfer.ops.contract import BackendName
from jaxinfer.planner import estimates
from jaxinfer.planner.devices import Groups
from jaxinfer.planner.memory import Allocation, Place, Usage, add_up, list_allocations
from jaxinfer.planner.problem import Problem
from jaxinfer.planner.prompt_cache import transit_entries
from jaxinfer.quant.encoding import PAGE_TOKENS, FloatType, ceil_div
from jaxinfer.quant.kv import CacheType

Tier = Literal["device", "host", "disk"]

# A windowed pool has room for short sequences that add up to this share of the context. Its pages may be ten times
# as large as the full pool's, so that room also takes no more than a share of that pool's bytes.
_SHORT_SEQUENCES_SHARE, _MOST_SHARE_OF_BYTES = 1 / 8, 1 / 2


class Placement(NamedTuple):
    group: int
    """The group of devices that a part belongs to. It decreases only where a looped layer runs again."""
    tier: Tier


class ExpertSlots(NamedTuple):
    """How many of a layer's experts each tier serves. Which ones those are changes with use."""

    device: int
    ram: int
    disk: int

    @property
    def experts(self) -> int:
        return sum(self)

    @property
    def ram_slots(self) -> int:
        """One is spare, for an expert that leaves the device."""
        return self.ram + (self.device > 0)


@dataclass(frozen=True)
class Layout:
    """Its fields are the planner's choices. All else follows from them, so the plan and the runtime cannot differ."""

    problem: Problem = field(compare=False, repr=False)
    model: ModelDescription = field(compare=False, repr=False)
    groups: Groups
    max_model_len: int
    pool_tokens: int
    max_num_seqs: int
    token_buckets: tuple[int, ...]
    """The sizes that a step is padded to, ascending. The last is the step's token budget."""
    logit_buckets: tuple[int, ...]
    """The numbers of rows that logits are made for at a time, ascending."""
    host_compute_tokens: int = 0
    """A step of at most this many tokens computes offloaded feed-forwards on the host; a larger one streams them."""
    swap_tokens: int = 0
    snapshots: int = 0
    """Slots of recurrent state beyond one per sequence. Snapshots also use the slots that no sequence is in."""
    swap_snapshots: int = 0
    placements: tuple[Placement, ...] = ()
    """One per part."""
    device_experts: tuple[int, ...] = ()
    """With an expert cache, how many experts each group keeps of each layer whose experts are offloaded."""
    ram_experts: int = 0
    """How many more are kept in RAM, of such a layer that is on disk."""
    compiled_bytes: tuple[int, ...] = ()
    """For each group, the most that the compiler needs for a step, if that was more than the estimate."""
    extra_request_bytes: int = 0
    """What the pool for requests has beyond the least that will do."""
    template_workers: int = 1
    tower_place: Place | None = None
    """Where the vision tower lies and runs; None to leave it out."""

    @cached_property
    def allocations(self) -> list[Allocation]:
        return list_allocations(self)

    @cached_property
    def usage(self) -> Usage:
        return add_up(self)

    @cached_property
    def parts(self) -> tuple[Part, ...]:
        return self.model.parts(self.tensor_parallel_size)

    @cached_property
    def draft(self) -> "Layout | None":
        """What guesses. It shares the model's page tables, and a draft model lives whole on the first group."""
        if mtp := self.model.mtp:
            # The MTP head's embedding and output matrix are the model's own, and its layer follows the model's last.
            last = Placement(len(self.groups) - 1, "device")
            ends = dict(zip(("embedding", "head"), self.placements[:1] + self.placements[-1:], strict=False))
            kinds = (part.kind for part in mtp.parts(self.tensor_parallel_size))
            return replace(self, model=mtp, placements=tuple(ends.get(kind, last) for kind in kinds))
        if (draft := self.problem.draft) is None or self.is_draft:
            return None
        resident = (Placement(0, "device"),) * len(draft.parts(self.tensor_parallel_size))
        # Its recurrent state has a second slot per sequence, for guesses.
        pools: dict[str, Any] = {"swap_tokens": 0, "swap_snapshots": 0, "snapshots": self.max_num_seqs}
        return replace(self, model=draft, groups=self.groups[:1], placements=resident, **pools)

    @property
    def tower(self) -> TowerDescription | None:
        return None if self.tower_place is None else self.model.tower

    @cached_property
    def image_buckets(self) -> tuple[int, ...]:
        """The sizes of a step with images. It goes through the stages, so that text pays nothing for them."""
        staged = tuple(tokens for tokens in self.token_buckets if tokens not in self.whole_step_buckets)
        return (staged or self.token_buckets[-1:]) if self.tower else ()

    @property
    def is_draft(self) -> bool:
        return self.model is self.problem.draft or self.is_mtp

    @property
    def is_mtp(self) -> bool:
        return self.model.builder is self.problem.stored.mtp_builder

    @property
    def with_draft(self) -> tuple["Layout", ...]:
        return (self, self.draft) if self.draft else (self,)

    def home(self, index: int) -> Place:
        """Where a part's weights lie, or land when they are read from disk."""
        group, tier = self.placements[index]
        return group if tier == "device" or self.problem.devices_are_host else "host"

    def expert_slots(self, index: int) -> ExpertSlots | None:
        """None for a part that is placed whole. Of any other, all but the experts stays on its devices."""
        experts, (group, tier) = self.parts[index].experts, self.placements[index]
        if not (experts and self.device_experts) or tier == "device":
            return None
        left = experts - self.device_experts[group]
        ram = left if tier == "host" else min(self.ram_experts, left - 1)
        return ExpertSlots(experts - left, ram or 1, left - (ram or 1))

    @cached_property
    def cached_parts(self) -> dict[int, ExpertSlots]:
        return {index: slots for index in range(len(self.placements)) if (slots := self.expert_slots(index))}

    def packed_with(self, index: int) -> int:
        """The part whose file holds this one's weights on disk: the last that repeats it there, or else itself."""
        while (later := self.parts[index].repeated_by) and self.placements[later].tier == "disk":
            index = later
        return index

    def runs_on(self, index: int, tokens: int) -> Place:
        """RAM is faster than PCIe, so only a large step, or a block with state, is worth sending weights for."""
        part = self.parts[index]
        stays = part.kind in ("embedding", "head") or (not part.states and tokens <= self.host_compute_tokens)
        return self.home(index) if stays else self.placements[index].group

    def is_streamed(self, index: int) -> bool:
        return self.runs_on(index, self.token_buckets[-1]) != self.home(index)

    @cached_property
    def whole_step_buckets(self) -> tuple[int, ...]:
        """Steps of these sizes are one program each, sampler included. An MTP head's steps seldom need its logits."""
        if not self._is_resident or self.problem.options.enforce_eager or self.is_mtp or not self.draws:
            return ()
        return tuple(tokens for tokens in self.token_buckets if tokens in self.logit_buckets)

    @property
    def runs_ahead(self) -> bool:
        """Whether a step may be submitted before the last one's tokens are known. A CPU has no core to spare for it."""
        is_alone = self.problem.options.nnodes == 1
        return self._is_resident and self.platform == "cuda" and is_alone and self.draws and not self.is_draft

    @property
    def draws(self) -> bool:
        """Whether the head gives logits, and not vectors or scores."""
        return self.problem.stored.pooling.task == "generate"

    @property
    def _is_resident(self) -> bool:
        """Whether all but the embedding stays on the first group of devices."""
        return all(placement == (0, "device") for placement in self.placements[1:])

    def entries(self, pool: Pool) -> int:
        """How many pages or slots a pool has on the devices."""
        if pool.per_sequence:
            return self.max_num_seqs + self.snapshots
        full_pages = ceil_div(self.pool_tokens, PAGE_TOKENS)
        if pool.window is None:
            return full_pages
        window_pages, step_pages = ceil_div(pool.window, PAGE_TOKENS) + 1, ceil_div(self.token_buckets[-1], PAGE_TOKENS)
        context_pages = ceil_div(self.max_model_len, PAGE_TOKENS)
        least_pages = max(window_pages + step_pages, self._short_sequences_pages(pool, context_pages))
        return min(full_pages, least_pages + full_pages - context_pages, self.max_num_seqs * window_pages + step_pages)

    def _short_sequences_pages(self, windowed: Pool, context_pages: int) -> int:
        affordable = _MOST_SHARE_OF_BYTES * self._entry_bytes[Pool()] / self._entry_bytes[windowed]
        return int(context_pages * min(_SHORT_SEQUENCES_SHARE, affordable or 1))

    @cached_property
    def _entry_bytes(self) -> Counter[Pool]:
        """One page or slot of each pool, in all its layers."""
        sizes = Counter[Pool]()
        for state in self.model.states:
            sizes[state.pool] += entry_bytes(state, self.cache_type, self.tensor_parallel_size)
        return sizes

    def swap_entries(self, pool: Pool) -> int:
        kept = self.swap_snapshots if pool.per_sequence else self.swap_tokens // PAGE_TOKENS
        return kept + self.transit_entries(pool)

    def transit_entries(self, pool: Pool) -> int:
        """Those of its swap entries that lead to the disk. A draft model's cache is not kept there."""
        return 0 if self.model is self.problem.draft else transit_entries(self.problem, pool)

    @property
    def page_counts(self) -> tuple[int, ...]:
        return tuple(map(self.entries, self.model.pools))

    @property
    def swap_page_counts(self) -> tuple[int, ...]:
        return tuple(map(self.swap_entries, self.model.pools))

    @property
    def batch_format(self) -> BatchFormat:
        decoder = self.model.decoder
        sizes = self.max_num_seqs, self.max_model_len, self.activation_type, decoder.input_width
        options = decoder.has_adapters, self.tower is not None and self.tower.tower.format.is_seen_whole
        return BatchFormat(decoder.pools, decoder.ropes, *sizes, self.page_counts, self.model.tables, *options)

    @property
    def request_bytes(self) -> int:
        """The pool that a server admits requests against."""
        return self.problem.options.request_memory or estimates.least_request_bytes(self) + self.extra_request_bytes

    @property
    def slow_bytes(self) -> int:
        """Offloaded weights, less embeddings, which cost nothing there."""
        total = 0
        for index, (part, placement) in enumerate(zip(self.parts, self.placements, strict=True)):
            if slots := self.cached_parts.get(index):
                total += part.expert_bytes * (slots.disk + slots.ram * (not self.problem.devices_are_host))
            elif placement.tier != "device" and part.kind != "embedding":
                total += part.weight_bytes
        return self.tensor_parallel_size * total

    @property
    def platform(self) -> Literal["cpu", "cuda"]:
        return self.problem.platform

    @property
    def shares_host_memory(self) -> bool:
        return all(device.shares_host_memory for group in self.groups for device in group)

    @property
    def kernels(self) -> BackendName:
        return self.problem.backend.name

    @property
    def activation_type(self) -> FloatType:
        return self.problem.activation_type

    @property
    def cache_type(self) -> CacheType:
        return self.problem.cache_type

    @property
    def exact(self) -> bool:
        """With `--dtype float32`, no kernel may round activations lower."""
        return self.problem.options.dtype == "float32"

    @property
    def tensor_parallel_size(self) -> int:
        return len(self.groups[0])

    @property
    def pipeline_parallel_size(self) -> int:
        return len(self.groups)

    @property
    def device_groups(self) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(device.index for device in group) for group in self.groups)

    @property
    def device_budget_bytes(self) -> tuple[int, ...] | None:
        """What JAX's allocator may take on each device. None when the devices are simply the host."""
        if self.problem.devices_are_host:
            return None
        return tuple(
            each.budget_bytes - each.outside_allocator_bytes(len(group)) for group in self.groups for each in group
        )

    @property
    def workspace_bytes(self) -> int:
        """The most that any device may need for the temporaries and results of one step."""
        return max(device.workspace_bytes for device in self.usage.devices)
