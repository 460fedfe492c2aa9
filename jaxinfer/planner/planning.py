"""From a checkpoint's headers, the hardware and the options to a `Plan`. It measures nothing and changes nothing."""

from dataclasses import replace

from jaxinfer.options import EngineOptions
from jaxinfer.planner.layout import Layout, Placement
from jaxinfer.planner.memory import Usage
from jaxinfer.planner.notes import notes_for, shortfall, warnings_for
from jaxinfer.planner.pages import pool_pages
from jaxinfer.planner.placement import Attempt
from jaxinfer.planner.pool import grow_pools
from jaxinfer.planner.problem import Problem, Setup
from jaxinfer.planner.result import Draft, Plan
from jaxinfer.planner.solver import Solver
from jaxinfer.planner.speed import estimate_tokens_per_second
from jaxinfer.planner.suggestions import improvements, remedies
from jaxinfer.quant.kv import PAGE_TOKENS


def make_plan(solver: Solver, options: EngineOptions) -> Plan:
    solution = solver.solve(options)
    problem, fits = solution.problem, solution.usage.fits
    suggestions = (improvements if fits else remedies)(solver, options, solution)
    attempt = Attempt(solution.setup, solution.usage)
    if fits:
        attempt = grow_pools(problem, attempt)
    layout = _layout(problem, attempt.setup, attempt.usage)
    return Plan(
        description=problem.model,
        layout=layout,
        usage=attempt.usage,
        kv_cache_tokens=attempt.setup.pool_tokens,
        tokens_per_second=estimate_tokens_per_second(problem, attempt.setup) if fits else None,
        shortfall=None if fits else shortfall(solution),
        warnings=tuple(warnings_for(solution)),
        notes=tuple(notes_for(options, solution, suggestions)),
        suggestions=tuple(suggestions),
        draft=Draft(problem.draft, _draft_layout(problem, layout)) if problem.draft else None,
    )


def _layout(problem: Problem, setup: Setup, usage: Usage) -> Layout:
    windows = problem.model.cache_windows
    budgets = tuple(
        each.device.budget_bytes - each.device.outside_allocator_bytes(setup.tensor_parallel_size)
        for each in usage.devices
    )
    return Layout(
        platform=problem.target.platform,
        device_groups=tuple(tuple(device.index for device in group) for group in setup.groups),
        device_budget_bytes=None if problem.target.devices_are_host else budgets,
        workspace_bytes=usage.devices[-1].workspace_bytes,
        spare_bytes=max(0, min(each.spare_bytes for each in usage.devices)),
        placements=setup.placements,
        kernels=problem.backend.name,
        activation_type=problem.activation_type,
        cache_type=problem.cache_type,
        exact=problem.options.dtype == "float32",
        max_model_len=setup.context_tokens,
        max_num_seqs=setup.step.sequences,
        token_buckets=setup.step.token_buckets,
        logit_buckets=setup.step.logit_buckets,
        page_counts=tuple(pool_pages(setup, window) for window in windows),
        swap_page_counts=(setup.swap_tokens // PAGE_TOKENS,) * len(windows),
        host_compute_tokens=setup.step.host_compute_tokens,
    )


def _draft_layout(problem: Problem, layout: Layout) -> Layout:
    """The draft shares the model's page tables, and the first group of its devices."""
    shards = layout.tensor_parallel_size
    return replace(
        layout,
        device_groups=layout.device_groups[:1],
        device_budget_bytes=layout.device_budget_bytes and layout.device_budget_bytes[:shards],
        placements=(Placement(0, "device"),) * len(problem.draft_parts(shards)),
        swap_page_counts=(0,),
    )
