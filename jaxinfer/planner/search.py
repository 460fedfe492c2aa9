"""Finds the best layout that fits, giving up the cheapest thing first."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product, takewhile

from jaxinfer.errors import UsageError
from jaxinfer.models.block import PartKind
from jaxinfer.planner import estimates
from jaxinfer.planner.devices import Groups
from jaxinfer.planner.expert_cache import refuse_unusable_size, with_planned_cache
from jaxinfer.planner.layout import Layout
from jaxinfer.planner.placement import OFFLOAD_ORDER, assign_groups, place
from jaxinfer.planner.problem import Job, Problem
from jaxinfer.planner.sizing import (
    growth_bytes,
    longest_default_context,
    power_of_two_above,
    with_each_step,
    with_fewer_slots,
)
from jaxinfer.planner.vision import least_step_tokens, tower_places, with_tower_if_free

MILDEST_FIRST = (None, "int8", "int4")
AGENT_CONTEXT_TOKENS = 32768
CHAT_CONTEXT_TOKENS = 4096
_CONTEXT_STEP_TOKENS = 256
_SMALLEST_JOB_TOKENS = 512
_WORKSPACE_SHARE = 0.08

# Up to here, context is worth more than a large step or another sequence. Beyond it, few conversations would use it.
_AMPLE_CONTEXT_TOKENS = 65536
# Beside offloaded experts, that context may cost this share of the room that the other weights leave.
_AMPLE_CONTEXT_SHARE = 0.1
# A smaller step than this would slow prompts, and frees little.
_LEAN_STEP_TOKENS = 512
# A leaner batch is not worth a smaller gain in context than this.
_WORTHWHILE_CONTEXT_RATIO = 1.05
# Offloaded weights are streamed once per step, so a smaller step has to keep a good share of them on the device.
_WORTHWHILE_OFFLOAD_SHARE = 0.2


@dataclass(frozen=True)
class _Concession:
    to_host: tuple[PartKind, ...] = ()
    to_disk: bool = False
    least_tokens: int | None = None
    """How short the context may get; None to keep it whole."""
    lengthens: bool = False
    """Whether to take the longest context that fits, rather than keep more weights on the device."""
    smallest_step: bool = False


_AMPLE_BESIDE_EXPERTS = _Concession(("embedding", "experts"), least_tokens=_AMPLE_CONTEXT_TOKENS)
_CONCESSIONS = (
    _Concession(),
    _Concession(("embedding",), least_tokens=AGENT_CONTEXT_TOKENS, lengthens=True),
    _AMPLE_BESIDE_EXPERTS,
    _Concession(("embedding", "experts"), least_tokens=AGENT_CONTEXT_TOKENS),
    _Concession(("embedding", "experts"), least_tokens=CHAT_CONTEXT_TOKENS, lengthens=True),
    _Concession(OFFLOAD_ORDER, least_tokens=CHAT_CONTEXT_TOKENS),
    _Concession(OFFLOAD_ORDER, to_disk=True, least_tokens=CHAT_CONTEXT_TOKENS),
    _Concession(OFFLOAD_ORDER, to_disk=True, least_tokens=CHAT_CONTEXT_TOKENS, smallest_step=True),
    _Concession(OFFLOAD_ORDER, to_disk=True, least_tokens=_CONTEXT_STEP_TOKENS, lengthens=True, smallest_step=True),
)


def solve(problem: Problem) -> Layout:
    """Its pool holds one context. If nothing fits, it is the most frugal layout, which shows what is missing.

    The options of its problem never say `-q auto`, but what that came to.
    """
    if problem.options.quantization != "auto":
        return _best_layout(problem)
    fitting = None
    for quantization in (None,) if problem.stored.checkpoint.quantization else MILDEST_FIRST:
        layout = _best_layout(replace(problem, options=replace(problem.options, quantization=quantization)))
        fitting = layout if layout.usage.fits else fitting
        # Nearly anything runs from the disk, so a fit is one that offloads no more than it was told to.
        is_as_told = problem.options.cpu_offload_gb and all(each.tier != "disk" for each in layout.placements)
        if layout.usage.fits and (is_as_told or not layout.slow_bytes):
            break
    return fitting or layout


def _best_layout(problem: Problem) -> Layout:
    """The language model is planned first, so that a tower which nobody asked for takes nothing from it."""
    options, layout = problem.options, with_tower_if_free(_best_for_text(problem))
    if layout.tower_place == 0 or not (options.insists_on_images and tower_places(problem) and layout.usage.fits):
        return layout
    if (options.max_num_batched_tokens or math.inf) < (tokens := least_step_tokens(problem)):
        raise UsageError(f"This model reads an image in one step. Raise --max-num-batched-tokens to {tokens}.")
    for where in tower_places(problem):
        insisting = _best_for_text(replace(problem, tower_place=where))
        # A card makes room out of its context or its expert cache, and not by giving up whole layers.
        if insisting.usage.fits and (insisting.device_experts or insisting.slow_bytes <= layout.slow_bytes):
            break
    return insisting


def _best_for_text(problem: Problem) -> Layout:
    layout = with_planned_cache(_best_placement(problem))
    if problem.options.expert_cache:
        refuse_unusable_size(layout, lambda size: _best_placement(_with_expert_cache(problem, size)).usage.fits)
    return layout


def _with_expert_cache(problem: Problem, nbytes: int) -> Problem:
    return replace(problem, options=replace(problem.options, expert_cache=nbytes))


def _best_placement(problem: Problem) -> Layout:
    preferred, last_resorts, lone_device = problem.arrangements
    if lone_device and (layout := _concede(problem, lone_device, _Concession())).usage.fits:
        return layout
    concessions = _concessions(problem)
    for concession, groups in (*product(concessions, preferred), *product(concessions, last_resorts)):
        if not _is_hopeless(problem, groups, concession):
            choose = _longest_fit if concession.lengthens else _least_offloaded_fit
            if fit := choose(_batches(problem, groups, concession), concession):
                return fit
    return _concede(problem, preferred[0], concessions[-1])


def wanted_context(problem: Problem) -> int:
    """The context if memory were no object."""
    own_tokens = problem.stored.pooling.max_tokens or problem.model.config.max_position_embeddings
    if problem.options.max_model_len:
        return problem.options.max_model_len
    if problem.model.config.is_encoder:
        return min(own_tokens, problem.options.max_num_batched_tokens or own_tokens)
    if problem.job and problem.job.prompt_tokens:
        tokens = _longest_prompt(problem, problem.job) + problem.job.answer_tokens
        # Few sizes, so that the next job finds its programs compiled.
        return min(own_tokens, max(_SMALLEST_JOB_TOKENS, power_of_two_above(tokens)))
    return own_tokens


def _context_range(problem: Problem) -> tuple[int, int]:
    """The shortest context that will do, and the longest to try."""
    wanted_tokens = wanted_context(problem)
    if problem.options.max_model_len or problem.model.config.is_encoder:
        return wanted_tokens, wanted_tokens
    if problem.job and problem.job.prompt_tokens:
        # A huge limit on the answer usually means "no limit", and is no reason to refuse.
        answer_tokens = min(problem.job.answer_tokens, CHAT_CONTEXT_TOKENS)
        return min(_longest_prompt(problem, problem.job) + answer_tokens, wanted_tokens), wanted_tokens
    return 1, min(wanted_tokens, max(CHAT_CONTEXT_TOKENS, longest_default_context(problem)))


def _longest_prompt(problem: Problem, job: Job) -> int:
    """A prompt too long for the model is refused, and needs no room. If all are, the refusal should name its limit."""
    own_tokens = problem.model.config.max_position_embeddings
    return max((tokens for tokens in job.prompt_tokens if tokens < own_tokens), default=own_tokens)


def _concessions(problem: Problem) -> list[_Concession]:
    """Those that the options allow."""
    forbids_offload = problem.options.cpu_offload_gb == 0 or problem.options.nnodes > 1
    concessions = [replace(each, to_disk=False) for each in _CONCESSIONS] if forbids_offload else list(_CONCESSIONS)
    if forbids_offload or problem.has_one_budget or not any(part.experts for part in problem.model.parts(1)):
        concessions.remove(_AMPLE_BESIDE_EXPERTS)
    if forbids_offload or problem.has_one_budget:
        concessions = [replace(each, to_host=()) for each in concessions]
    return concessions


def _is_hopeless(problem: Problem, groups: Groups, concession: _Concession) -> bool:
    """A quick test, which spares a large model most of the search."""
    shards = len(groups[0])
    parts = problem.model.parts(shards)[1:]
    room_bytes = sum(min(device.budget_bytes for device in group) for group in groups)
    staying_bytes = sum(part.unshared_bytes for part in parts if part.kind not in concession.to_host)
    if concession == _AMPLE_BESIDE_EXPERTS:
        further_bytes = growth_bytes(problem, shards, _AMPLE_CONTEXT_TOKENS - AGENT_CONTEXT_TOKENS)
        if further_bytes > _AMPLE_CONTEXT_SHARE * (room_bytes - staying_bytes):
            return True
    if concession.to_disk or problem.options.expert_cache:
        return False
    total_bytes = sum(part.unshared_bytes for part in parts)
    return staying_bytes > room_bytes or total_bytes > room_bytes + problem.host_budget_bytes / shards


def _concede(problem: Problem, groups: Groups, concession: _Concession) -> Layout:
    return _first_fit(_batches(problem, groups, concession)[0], concession)


def _batches(problem: Problem, groups: Groups, concession: _Concession) -> list[Layout]:
    """Unplaced layouts at the shortest context that the concession allows, each leaner than the one before.

    The first has the largest step whose workspace is modest. What the options leave open then gives way: first the
    step, and then sequences and snapshots of recurrent state.
    """
    shortest, longest = _context_range(problem)
    tokens = min(longest, max(shortest, concession.least_tokens or longest))
    modest_bytes = _WORKSPACE_SHARE * min(device.budget_bytes for group in groups for device in group)
    steps = with_each_step(problem, groups, tokens, longest, frugal=concession.smallest_step)
    for layout in steps:
        if (
            not concession.smallest_step
            and estimates.blocks_bytes(layout) + estimates.logits_bytes(layout) <= modest_bytes
        ):
            break
    batches = [layout, *takewhile(lambda each: each.token_buckets[-1] >= _LEAN_STEP_TOKENS, steps)]
    return [*batches, *with_fewer_slots(batches[-1])]


def _longest_fit(batches: Sequence[Layout], concession: _Concession) -> Layout | None:
    """The roomiest batch that leaves an ample context or, if none does, nearly as much as the leanest leaves."""
    if not (leanest := _first_fit(batches[-1], concession)).usage.fits:
        return None

    def roomiest_with(tokens: int) -> Layout | None:
        tokens = max(tokens, leanest.max_model_len)
        fits = (_first_fit(replace(each, max_model_len=tokens, pool_tokens=tokens), concession) for each in batches)
        return next((each for each in fits if each.usage.fits), None)

    layout = roomiest_with(min(_AMPLE_CONTEXT_TOKENS, _context_range(leanest.problem)[1]))
    if layout is None:
        longest = _with_largest_context(leanest, concession)
        tokens = int(longest.max_model_len / _WORTHWHILE_CONTEXT_RATIO)
        if len(batches) == 1 or (layout := roomiest_with(tokens - tokens % _CONTEXT_STEP_TOKENS)) is None:
            return longest
    return _with_largest_context(layout, concession)


def _least_offloaded_fit(batches: Sequence[Layout], concession: _Concession) -> Layout | None:
    """For a context that was asked for, the leanest batch is taken if only it fits, or if it offloads much less."""
    layout = _first_fit(batches[0], concession)
    if layout.problem.options.max_model_len and concession.to_host and len(batches) > 1:
        lean = _first_fit(batches[-1], concession)
        offloads_less = lean.slow_bytes < (1 - _WORTHWHILE_OFFLOAD_SHARE) * layout.slow_bytes
        if lean.usage.fits and (offloads_less or not layout.usage.fits):
            return lean
    return layout if layout.usage.fits else None


def _with_largest_context(layout: Layout, concession: _Concession) -> Layout:
    shortest, longest = layout.max_model_len, _context_range(layout.problem)[1]
    sizes = [*range(shortest - shortest % _CONTEXT_STEP_TOKENS, longest, _CONTEXT_STEP_TOKENS)[1:], longest]
    while sizes:
        middle = len(sizes) // 2
        longer = _first_fit(replace(layout, max_model_len=sizes[middle], pool_tokens=sizes[middle]), concession)
        layout, sizes = (longer, sizes[middle + 1 :]) if longer.usage.fits else (layout, sizes[:middle])
    return layout


def _first_fit(unplaced: Layout, concession: _Concession) -> Layout:
    """Tries the ways to place the parts, best first, and returns the last if none fits."""
    variants = [unplaced]
    if any(part.kind in ("mlp", "experts") and part.kind in concession.to_host for part in unplaced.parts):
        # Feed-forwards that are always computed on the host need no room to be streamed into.
        variants.append(replace(unplaced, host_compute_tokens=unplaced.token_buckets[-1]))
    # A pipeline is cut by all that it holds or, failing that, by what cannot leave the devices.
    cuts = dict.fromkeys(assign_groups(unplaced, weightless) for weightless in ((), concession.to_host))
    for variant, groups in product(variants, cuts):
        if (layout := place(variant, groups, concession.to_host, to_disk=concession.to_disk)).usage.fits:
            break
    return layout
