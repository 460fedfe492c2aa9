"""Finds the best setup that fits, giving up the cheapest thing first."""

from dataclasses import dataclass, replace
from itertools import product

from jaxinfer.models.parts import PartKind
from jaxinfer.planner.memory import FEED_FORWARDS, device_workspace_bytes
from jaxinfer.planner.pipeline import assign_groups
from jaxinfer.planner.placement import OFFLOAD_ORDER, Attempt, place
from jaxinfer.planner.pool import longest_default_context, swap_tokens_in
from jaxinfer.planner.problem import Job, Problem, Setup
from jaxinfer.planner.steps import step_shapes
from jaxinfer.planner.target import Groups
from jaxinfer.units import GIB

AGENT_CONTEXT_TOKENS = 32768
CHAT_CONTEXT_TOKENS = 4096
_CONTEXT_STEP_TOKENS = 256
_SMALLEST_JOB_TOKENS = 512
_WORKSPACE_SHARE = 0.08


@dataclass(frozen=True)
class _Concession:
    to_host: tuple[PartKind, ...] = ()
    to_disk: bool = False
    least_tokens: int | None = None
    """How short the context may get; None to keep it whole."""
    lengthens: bool = False
    """Whether to take the longest context that fits, rather than keep more weights on the device."""
    smallest_step: bool = False


_CONCESSIONS = (
    _Concession(),
    _Concession(("embedding",), least_tokens=AGENT_CONTEXT_TOKENS, lengthens=True),
    _Concession(("embedding", "experts"), least_tokens=AGENT_CONTEXT_TOKENS),
    _Concession(("embedding", "experts"), least_tokens=CHAT_CONTEXT_TOKENS, lengthens=True),
    _Concession(OFFLOAD_ORDER, least_tokens=CHAT_CONTEXT_TOKENS),
    _Concession(OFFLOAD_ORDER, to_disk=True, least_tokens=CHAT_CONTEXT_TOKENS),
    _Concession(OFFLOAD_ORDER, to_disk=True, least_tokens=CHAT_CONTEXT_TOKENS, smallest_step=True),
    _Concession(OFFLOAD_ORDER, to_disk=True, least_tokens=_CONTEXT_STEP_TOKENS, lengthens=True, smallest_step=True),
)


def best_attempt(problem: Problem) -> Attempt:
    """Its pool holds one context. If nothing fits, it is the most frugal setup, which shows what is missing."""
    target = problem.target
    if target.lone_device and (attempt := _concede(problem, target.lone_device, _Concession())).usage.fits:
        return attempt
    concessions = _concessions(problem)
    for concession, groups in (*product(concessions, target.arrangements), *product(concessions, target.last_resorts)):
        if _is_hopeless(problem, groups, concession):
            continue
        if (attempt := _concede(problem, groups, concession)).usage.fits:
            return _with_largest_context(problem, attempt, concession)
    return _concede(problem, target.arrangements[0], concessions[-1])


def wanted_context(problem: Problem) -> int:
    """The context if memory were no object."""
    own_tokens = problem.model.config.max_position_embeddings
    if problem.options.max_model_len:
        return problem.options.max_model_len
    if problem.job and problem.job.prompt_tokens:
        tokens = _longest_prompt(problem, problem.job) + problem.job.answer_tokens
        # Few sizes, so that the next job finds its programs compiled.
        return min(own_tokens, max(_SMALLEST_JOB_TOKENS, 1 << (tokens - 1).bit_length()))
    return own_tokens


def _context_range(problem: Problem) -> tuple[int, int]:
    """The shortest context that will do, and the longest to try."""
    wanted_tokens = wanted_context(problem)
    if problem.options.max_model_len:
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
    if forbids_offload or problem.target.devices_are_host:
        concessions = [replace(each, to_host=()) for each in concessions]
    return concessions


def _is_hopeless(problem: Problem, groups: Groups, concession: _Concession) -> bool:
    """A quick test, which spares a large model most of the search."""
    staying = (part for part in problem.parts(len(groups[0]))[1:] if part.kind not in concession.to_host)
    room_bytes = sum(min(device.budget_bytes for device in group) for group in groups)
    return not concession.to_disk and sum(part.weight_bytes for part in staying) > room_bytes


def _concede(problem: Problem, groups: Groups, concession: _Concession) -> Attempt:
    """At the shortest context that the concession allows."""
    shortest, longest = _context_range(problem)
    tokens = min(longest, max(shortest, concession.least_tokens or longest))
    steps = step_shapes(problem, groups, longest)
    budget_bytes = min(device.budget_bytes for group in groups for device in group)
    modest = (
        step
        for step in steps
        if device_workspace_bytes(problem, Setup(groups, step, tokens, tokens)) <= _WORKSPACE_SHARE * budget_bytes
    )
    step = steps[-1] if concession.smallest_step else next(modest, steps[-1])
    return _first_fit(problem, Setup(groups, step, tokens, tokens), concession)


def _with_largest_context(problem: Problem, attempt: Attempt, concession: _Concession) -> Attempt:
    if not concession.lengthens:
        return attempt
    shortest, longest = attempt.setup.context_tokens, _context_range(problem)[1]
    sizes = [*range(shortest - shortest % _CONTEXT_STEP_TOKENS, longest, _CONTEXT_STEP_TOKENS)[1:], longest]
    while sizes:
        middle = len(sizes) // 2
        longer = _first_fit(
            problem, replace(attempt.setup, context_tokens=sizes[middle], pool_tokens=sizes[middle]), concession
        )
        attempt, sizes = (longer, sizes[middle + 1 :]) if longer.usage.fits else (attempt, sizes[:middle])
    return attempt


def _first_fit(problem: Problem, setup: Setup, concession: _Concession) -> Attempt:
    """Tries the ways to place one setup, best first, and returns the last if none fits."""
    setup = replace(setup, swap_tokens=swap_tokens_in(problem, setup, (problem.options.swap_space or 0) * GIB))
    steps = [setup.step]
    if any(
        part.kind in FEED_FORWARDS and part.kind in concession.to_host
        for part in problem.parts(setup.tensor_parallel_size)
    ):
        # Feed-forwards that are always computed on the host need no room to be streamed into.
        steps.append(replace(setup.step, host_compute_tokens=setup.step.tokens))
    # A pipeline is cut by all that it holds or, failing that, by what cannot leave the devices.
    cuts = dict.fromkeys(assign_groups(problem, setup, weightless) for weightless in ((), concession.to_host))
    for step in steps:
        for groups in cuts:
            attempt = place(problem, replace(setup, step=step), groups, concession.to_host, to_disk=concession.to_disk)
            if attempt.usage.fits:
                return attempt
    return attempt
