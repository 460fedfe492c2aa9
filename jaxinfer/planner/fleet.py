"""Shares one machine among several models and their replicas.

First each model gets what it needs for a modest context. What is left is then dealt out, but only so far that models
which fitted together still do. Sizes are vectors, with the host first and then each card.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxinfer.errors import JaxinferError, UsageError
from jaxinfer.hardware.detection import Hardware, detect_hardware
from jaxinfer.models.additions import describe_stored
from jaxinfer.models.checkpoints import open_checkpoint
from jaxinfer.models.description import ModelDescription
from jaxinfer.options import EngineOptions
from jaxinfer.planner.api import describe_draft, refuse_another_machine
from jaxinfer.planner.fleet_plan import (
    FRONT_BYTES,
    FRONT_REQUEST_BYTES,
    FRONT_REQUEST_BYTES_WITH_IMAGES,
    FleetPlan,
    PlannedModel,
    Replica,
    Wanted,
)
from jaxinfer.planner.layout import Layout
from jaxinfer.planner.plan import make_plan
from jaxinfer.planner.pooling import FOR_A_CACHE
from jaxinfer.planner.problem import Problem
from jaxinfer.planner.search import AGENT_CONTEXT_TOKENS, solve
from jaxinfer.units import format_bytes

# Models that need no more than this together are given room first, so that a large one does not push them out.
_SMALL_SHARE = 0.25


@dataclass(frozen=True, eq=False)
class _Model:
    wanted: Wanted
    stored: ModelDescription
    draft: ModelDescription | None

    @property
    def devices_asked(self) -> int:
        options = self.wanted.options
        return (options.tensor_parallel_size or 1) * (options.pipeline_parallel_size or 1)


@dataclass(frozen=True)
class _Need:
    """One replica's."""

    layout: Layout
    cards: tuple[int, ...]
    nbytes: np.ndarray


@dataclass(frozen=True)
class _Machine:
    hardware: Hardware
    room_bytes: np.ndarray

    def cards_for(self, model: _Model) -> list[int]:
        is_kept_off = self.hardware.gpus and model.wanted.options.device == "cpu"
        return [] if is_kept_off else list(range(len(self.room_bytes) - 1))

    def problem(self, model: _Model, cards: Sequence[int], room_bytes: np.ndarray, **changes: Any) -> Problem:
        own, gpus = model.wanted.options, self.hardware.gpus
        if len(self.room_bytes) > 1 or own.device == "cpu":
            gpus = tuple(gpus[card] for card in cards if gpus)
        sizes = [int(room_bytes[1 + card]) for card in cards]
        for at in range(len(cards)):
            if own.device_memory:
                sizes[at] = min(sizes[at], own.device_memory[at % len(own.device_memory)])
            elif gpus:
                sizes[at] = min(sizes[at], int(own.gpu_memory_utilization * gpus[at].total_bytes))
        host_bytes = max(1, min(int(room_bytes[0]), own.host_memory or int(room_bytes[0])))
        budgets = tuple(max(1, size) for size in sizes) or own.device_memory
        options = replace(own, host_memory=host_bytes, device_memory=budgets, **changes)
        return Problem(model.stored, replace(self.hardware, gpus=gpus), options, None, model.draft)


def plan_fleet(wanted: Sequence[Wanted], budgets: EngineOptions, *, to_load: bool = False) -> FleetPlan:
    """`budgets` says what the machine has for all of them."""
    if to_load:
        refuse_another_machine(budgets)
    models = list(map(_open, wanted))
    sees = any(model.stored.tower for model in models)
    request_bytes = budgets.request_memory or (FRONT_REQUEST_BYTES_WITH_IMAGES if sees else FRONT_REQUEST_BYTES)
    machine = _machine(models, budgets, FRONT_BYTES + request_bytes, to_load)
    needs = _needs(machine, models)
    totals = np.array([sum(need.nbytes for need in needs[model]) for model in models])
    totals = np.minimum(totals, machine.room_bytes.clip(1))  # Even one that does not fit is a set by itself.
    # A model with no cache has no use for more of a card.
    grows = np.array([[True] + [bool(model.stored.states)] * (totals.shape[1] - 1) for model in models])
    together, factors = _combinations(totals, totals * grows, machine.room_bytes)

    planned = []
    for model, own_factors in zip(models, factors * grows, strict=True):
        shares = [need.nbytes + (need.nbytes * own_factors).astype(np.int64) for need in needs[model]]
        replicas = (_replica(machine, model, *each) for each in zip(needs[model], shares, strict=True))
        planned.append(PlannedModel(model.wanted.name, tuple(replicas), tuple(np.sum(shares, axis=0).tolist())))
    shortfalls = (
        f"{model.name} does not fit{f' {len(model.replicas)} times' * (len(model.replicas) > 1)}, even alone beside "
        f"the {format_bytes(FRONT_BYTES + request_bytes)} of the process behind the port. {each.plan['notes'][0]} "
        "`jaxinfer plan` on that one model suggests flags that save memory."
        for model in planned
        for each in model.replicas
        if not each.plan["fits"]
    )
    room_bytes = tuple(machine.room_bytes.tolist())
    return FleetPlan(tuple(planned), room_bytes, request_bytes, together, next(shortfalls, None))


@contextmanager
def _naming(wanted: Wanted) -> Iterator[None]:
    try:
        yield
    except JaxinferError as error:
        error.args = (f"{wanted.name}: {error}",) if wanted.name != wanted.model else error.args
        raise


def _open(wanted: Wanted) -> _Model:
    """An option that was given for every model applies as far as this one can take it."""
    options = wanted.options
    with _naming(wanted):
        checkpoint = open_checkpoint(wanted.model, options)
        stored, draft = describe_stored(checkpoint, options), describe_draft(options)
    changes: dict[str, Any] = {}
    if "max_model_len" in wanted.inherited and options.max_model_len:
        changes["max_model_len"] = min(options.max_model_len, stored.config.max_position_embeddings)
    if stored.config.is_encoder:
        names = (*FOR_A_CACHE, "max_num_batched_tokens")
        changes |= {name: getattr(EngineOptions(), name) for name in names if name in wanted.inherited}
    return _Model(replace(wanted, options=replace(options, **changes)), stored, draft)


def _machine(models: Sequence[_Model], budgets: EngineOptions, front_bytes: int, to_load: bool) -> _Machine:
    hardware = detect_hardware(budgets)
    host_bytes, gpus = budgets.host_memory or hardware.host.available_bytes, hardware.gpus
    host_bytes = min(host_bytes, hardware.host.available_bytes) if to_load else host_bytes
    sizes = list(budgets.device_memory or [int(budgets.gpu_memory_utilization * gpu.total_bytes) for gpu in gpus])
    if gpus and len(sizes) > len(gpus):
        raise UsageError(f"--device-memory gives {len(sizes)} sizes, and the number of GPUs is {len(gpus)}.")
    if len(sizes) == 1:
        sizes *= len(gpus) or max(model.wanted.replicas * model.devices_asked for model in models)
    if gpus:
        sizes = [min(size, gpu.free_bytes) for size, gpu in zip(sizes, gpus, strict=False)]
    if gpus and all(gpu.shares_host_memory for gpu in gpus) and not budgets.device_memory:
        host_bytes, sizes = min(host_bytes, *sizes), []
    return _Machine(hardware, np.array([host_bytes - front_bytes, *sizes], np.int64))


def _needs(machine: _Machine, models: Sequence[_Model]) -> dict[_Model, list[_Need]]:
    """The largest model chooses its cards first, and each later one takes the emptiest that will do."""
    room_bytes, taken = machine.room_bytes, np.zeros_like(machine.room_bytes)
    needs: dict[_Model, list[_Need]] = {}
    largest_first = sorted(models, key=lambda model: -sum(part.weight_bytes for part in model.stored.parts(1)))
    for model in largest_first:
        needs[model] = _placed(machine, model, room_bytes, taken)
        taken = taken + sum(need.nbytes for need in needs[model])

    aside = np.zeros_like(room_bytes)
    for model in reversed(largest_first):
        own = sum(need.nbytes for need in needs[model])
        if (aside + own <= _SMALL_SHARE * room_bytes).all():
            aside = aside + own
        elif (aside + own > room_bytes).any() and aside.any():
            others = taken - own - aside
            leaner = _placed(machine, model, room_bytes - aside, others)
            offloads = [any(need.layout.slow_bytes for need in each) for each in (leaner, needs[model])]
            if all(need.layout.usage.fits for need in leaner) and offloads[0] <= offloads[1]:
                needs[model] = leaner
    return needs


def _placed(machine: _Machine, model: _Model, room_bytes: np.ndarray, taken: np.ndarray) -> list[_Need]:
    """Replicas divide the cards and the host's memory between them."""
    replicas, asked = model.wanted.replicas, model.devices_asked
    cards = sorted(machine.cards_for(model), key=lambda card: taken[1 + card] - room_bytes[1 + card])
    room_bytes = np.array([room_bytes[0] // replicas, *room_bytes[1:]])
    with _naming(model.wanted):
        if cards and replicas * asked > len(cards):
            raise UsageError(
                f"-dp {replicas} with {asked} for each replica needs {replicas * asked} devices, and the number here "
                f"is {len(cards)}."
            )
        count = asked if asked > 1 else len(cards) // replicas
        needs = []
        for group in (cards[index * count : (index + 1) * count] for index in range(replicas)):
            alone = (_need(machine, model, [card], room_bytes) for card in group if len(group) > 1 and asked == 1)
            whole = _need(machine, model, sorted(group), room_bytes)
            needs.append(next((each for each in alone if _is_as_good(each.layout, whole.layout)), whole))
    return needs


def _is_as_good(layout: Layout, other: Layout) -> bool:
    return layout.usage.fits and not layout.slow_bytes and layout.max_model_len >= other.max_model_len


def _need(machine: _Machine, model: _Model, cards: Sequence[int], room_bytes: np.ndarray) -> _Need:
    layout = solve(machine.problem(model, cards, room_bytes))
    if layout.max_model_len > AGENT_CONTEXT_TOKENS and not model.wanted.options.max_model_len:
        modest = solve(machine.problem(model, cards, room_bytes, max_model_len=AGENT_CONTEXT_TOKENS))
        layout = modest if modest.usage.fits else layout
    nbytes = np.zeros_like(room_bytes)
    nbytes[0] = layout.usage.host.total_bytes
    for usage in layout.usage.devices if cards else ():
        nbytes[1 + cards[usage.device.index]] = usage.total_bytes
    # One that does not fit keeps to the room, in which its plan then says what is missing.
    return _Need(layout, tuple(card for card in cards if nbytes[1 + card]), np.minimum(nbytes, room_bytes.clip(1)))


def _combinations(
    needs: np.ndarray, appetites: np.ndarray, room_bytes: np.ndarray
) -> tuple[tuple[tuple[int, ...], ...], np.ndarray]:
    """The fullest sets that fit, and by what share each model may grow in each place without breaking one up."""
    count = len(needs)
    members = (np.arange(1 << count)[:, None] >> np.arange(count)) & 1
    spare = room_bytes.clip(1) - members @ needs
    fits = (spare >= 0).all(axis=1)
    numbers = np.flatnonzero(fits)
    could_add = fits[numbers[:, None] | 1 << np.arange(count)] & (members[numbers] == 0)
    fullest = numbers[~could_add.any(axis=1)]
    # A byte less, so that rounding cannot overfill a set.
    factors = (spare[fullest] - 1).clip(0) / (members[fullest] @ appetites).clip(1)
    own_factors = np.array([factors[members[fullest, at] == 1].min(axis=0) for at in range(count)])
    return tuple(tuple(np.flatnonzero(members[number]).tolist()) for number in fullest), own_factors


def _replica(machine: _Machine, model: _Model, need: _Need, share_bytes: np.ndarray) -> Replica:
    """With more room the search may take another path, so what is known to fit is the last resort."""
    layout, replicas = need.layout, model.wanted.replicas
    known: dict[str, Any] = {"quantization": layout.problem.options.quantization}
    if need.cards:
        known |= {name: getattr(layout, name) for name in ("tensor_parallel_size", "pipeline_parallel_size")}
    exact = {"max_model_len": layout.max_model_len, "max_num_batched_tokens": layout.token_buckets[-1]}
    for changes in (known, known | exact):
        problem = machine.problem(model, need.cards, share_bytes, **changes)
        plan = make_plan(problem, advise=False)
        is_kept = plan.max_model_len >= layout.max_model_len and plan.layout.slow_bytes <= layout.slow_bytes
        if (plan.fits and is_kept) or not layout.usage.fits:
            break
    described = plan.to_json()
    described["devices"].sort(key=lambda device: device["index"])
    threads = max(1, machine.hardware.host.cores // replicas) if replicas > 1 else None
    return Replica(problem.options, need.cards, threads, described)
