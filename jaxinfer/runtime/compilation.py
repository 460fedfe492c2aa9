"""Which programs a layout needs, and whether their workspace is what the plan allowed for."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from jax.stages import Compiled

from jaxinfer.errors import DoesNotFitError
from jaxinfer.models.blocks import AttentionBlock
from jaxinfer.models.description import ModelDescription
from jaxinfer.planner.layout import Layout
from jaxinfer.quant.encoding import ceil_div
from jaxinfer.quant.kv import PAGE_TOKENS
from jaxinfer.runtime.batches import BatchPacking
from jaxinfer.runtime.group import DeviceGroup
from jaxinfer.runtime.programs import Programs, describe_pages, workspace_bytes
from jaxinfer.runtime.rig import Rig
from jaxinfer.runtime.stages import Stage, cut_into_stages, excerpt_blueprint
from jaxinfer.units import format_bytes

logger = logging.getLogger(__name__)


class Call(NamedTuple):
    stage: Stage
    group: DeviceGroup
    program: Compiled
    route: Compiled | None = None
    """For experts on disk, in a step so small that reading only the chosen ones beats reading ahead."""


class StepPrograms:
    """The engine's step, for each size of batch. The rig's devices may be ones that can only be compiled for."""

    def __init__(self, description: ModelDescription, layout: Layout, rig: Rig) -> None:
        self.layout, self._rig, self._windows = layout, rig, description.cache_windows
        self.stages = cut_into_stages(description, layout)
        modules = [
            module
            for blueprint in dict.fromkeys(stage.blueprint for stage in self.stages)
            for module in blueprint.modules
        ]
        ropes = dict.fromkeys(module.attention.rope for module in modules if isinstance(module, AttentionBlock))
        self.packing = BatchPacking(layout, self._windows, tuple(ropes))
        self._programs = Programs(self.packing, description.config.hidden_size)
        self._calls: dict[int, list[Call]] = {}
        self.head_group = rig.home_of(self.stages[-1])

    def body(self, tokens: int) -> list[Call]:
        """From the embedding to the last layer."""
        if tokens not in self._calls:
            self._calls[tokens] = [self._call(stage, tokens) for stage in self.stages[:-1]]
        return self._calls[tokens]

    def select(self, tokens: int, rows: int) -> Compiled:
        return self._programs.select(self.body(tokens)[-1].group, tokens, rows)

    def head(self, rows: int) -> Compiled:
        return self._programs.head(self.stages[-1].blueprint, self.head_group, rows)

    def compile_each(self, token_buckets: Sequence[int], logit_buckets: Sequence[int]) -> Iterator[None]:
        """Pauses after each piece of work, so that the caller can stop."""
        for tokens in token_buckets:
            self.body(tokens)
            yield
            for rows in logit_buckets:
                self.select(tokens, rows)
                self.head(rows)
                yield

    def workspace_bytes(self) -> int:
        """The most that a program of the largest step allocates on one of the rig's devices."""
        tokens, rows = self.layout.token_buckets[-1], self.layout.logit_buckets[-1]
        calls = [*self.body(tokens), Call(self.stages[-1], self.head_group, self.head(rows))]
        return max((workspace_bytes(call.program) for call in calls if call.group in self._rig.groups), default=0)

    def confirmed_layout(self, *, may_shrink: bool) -> Layout:
        """The layout, with a smaller pool if the compiler needs more workspace than there is room for."""
        layout = self.layout
        if (excess_bytes := self.workspace_bytes() - layout.workspace_bytes - layout.spare_bytes) <= 0:
            return layout
        page_bytes = [0] * len(self._rig.groups)
        for stage in self.stages:
            for need in stage.blueprint.caches:
                if need.window == self._windows[0]:
                    arrays = describe_pages(need, 1, layout).arrays.values()
                    page_bytes[stage.placement.group] += sum(array.piece.nbytes for array in arrays)
        pages = layout.page_counts[0] - ceil_div(excess_bytes, min(size for size in page_bytes if size))
        cause = f"The compiled step needs {format_bytes(excess_bytes)} more workspace than was planned or is spare"
        longest_tokens = min(
            layout.max_model_len, (self._windows[0] or layout.max_model_len) + layout.token_buckets[-1] + PAGE_TOKENS
        )
        if pages * PAGE_TOKENS < longest_tokens or not may_shrink:
            raise DoesNotFitError(
                f"{cause}, which leaves no room for {layout.max_model_len} tokens of context. "
                "Lower --max-num-batched-tokens or --max-model-len."
            )
        logger.warning("%s, so the KV cache holds %d tokens.", cause, pages * PAGE_TOKENS)
        return replace(layout, page_counts=(pages, *layout.page_counts[1:]), workspace_bytes=self.workspace_bytes())

    def _call(self, stage: Stage, tokens: int) -> Call:
        group, blueprint, is_on_disk = self._rig.runs_on(stage, tokens), stage.blueprint, stage.placement.tier == "disk"
        if stage.kind == "embedding":
            blueprint = excerpt_blueprint(stage, tokens) if is_on_disk else blueprint
            return Call(stage, group, self._programs.embed(blueprint, group, tokens))
        route = None
        if stage.kind == "experts" and is_on_disk and group is self._rig.home_of(stage):
            experts = blueprint.modules[0].feed_forward
            if tokens * experts.chosen <= 2 * experts.experts:
                route = self._programs.route(blueprint, group, tokens)
        return Call(stage, group, self._programs.blocks(blueprint, group, tokens), route)
