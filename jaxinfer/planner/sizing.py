"""Sizes a layout's steps, and spends the memory that its weights leave over on requests, the cache and swap space."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from jaxinfer.errors import DoesNotFitError
from jaxinfer.models.state import PagedState, State, entry_bytes
from jaxinfer.planner import estimates
from jaxinfer.planner.devices import Groups
from jaxinfer.planner.layout import Layout
from jaxinfer.planner.pooling import with_pooling_steps
from jaxinfer.planner.problem import Problem
from jaxinfer.planner.vision import least_step_tokens
from jaxinfer.quant.encoding import PAGE_TOKENS
from jaxinfer.units import GIB, MIB, format_bytes

# Kernels skip padding rows, and each bucket costs a compilation, so they are far apart.
_TOKEN_BUCKETS = {"cpu": (1, 4, 16, 64, 256, 512), "cuda": (1, 16, 64, 256, 512, 1024, 2048)}
_EAGER_BUCKET = 16
_SMALLEST_STEP_TOKENS = 16
_MOST_SEQUENCES = {"cpu": 64, "cuda": 256}
_MOST_LOGIT_ROWS = 64
_FEW_LOGIT_ROWS = 8
_TOKENS_PER_LOGIT_ROW = 16

# Bytes of weights that one core multiplies by one token each second, at half of what int4 was measured to reach.
_HOST_MATMUL_RATE = 60e9
# A virtual device has no link to weigh against. This leaves steps on both sides, as a GPU has.
_VIRTUAL_HOST_COMPUTE_TOKENS = 16

_RAM_SHARE = 0.25
_SPARE_SHARE_FOR_REQUESTS = 0.5
# A CPU computes too slowly to keep more than this busy, unless the user says otherwise.
_CPU_POOL_TOKENS = 32768
_DEFAULT_SWAP_BYTES = 2 * GIB
# Free memory differs from run to run, and the pool's size is part of every compiled program.
_SIZES_PER_DOUBLING = 8

# Recurrent state gets this share of a device before any context does, and up to half of what the context leaves.
_STATE_SHARE = 0.04
_SPARE_SHARE_FOR_STATE = 0.5
_CPU_STATE_SHARE = 0.1
# One conversation needs a snapshot each for its system prompt, its turn, its last prompt and its last reply.
_LEAST_SNAPSHOTS = 4
_SNAPSHOTS_PER_SEQUENCE = 2
_SNAPSHOTS_AT_REST = 12


def with_each_step(
    problem: Problem, groups: Groups, context_tokens: int, longest_tokens: int, *, frugal: bool
) -> Iterator[Layout]:
    """Layouts that hold one context and place nothing yet, from the largest step worth having to the smallest."""
    options, platform = problem.options, problem.platform
    sequences = _most_sequences(problem)
    guesses = options.speculative_config.num_speculative_tokens if options.speculative_config else 0

    if options.max_num_batched_tokens:
        sizes = [options.max_num_batched_tokens]
    else:
        least_tokens = max(_SMALLEST_STEP_TOKENS, options.max_num_seqs or 0, guesses + 1)
        least_tokens = max(least_tokens, context_tokens if problem.model.config.is_encoder else 0)
        least_tokens = max(least_tokens, least_step_tokens(problem) * (problem.tower_place is not None))
        sizes = [max(least_tokens, min(_TOKEN_BUCKETS[platform][-1], power_of_two_above(longest_tokens * sequences)))]
        while sizes[-1] // 2 >= least_tokens:
            sizes.append(sizes[-1] // 2)

    least_rows = max(_FEW_LOGIT_ROWS, guesses + 1) if guesses else 1
    break_even = _break_even_tokens(problem, groups)
    for tokens in sizes:
        rows = min(max(tokens // _TOKENS_PER_LOGIT_ROW, least_rows), _MOST_LOGIT_ROWS)
        buckets, logit_buckets = _up_to(tokens, _TOKEN_BUCKETS[platform]), _up_to(rows, _TOKEN_BUCKETS[platform])
        if options.enforce_eager:
            buckets, logit_buckets = _up_to(tokens, (_EAGER_BUCKET,)), (min(rows, max(least_rows, _FEW_LOGIT_ROWS)),)
        layout = Layout(
            problem,
            problem.model,
            groups,
            max_model_len=context_tokens,
            pool_tokens=context_tokens,
            max_num_seqs=min(tokens, sequences),
            token_buckets=buckets,
            logit_buckets=logit_buckets,
            host_compute_tokens=max(each for each in buckets if each <= max(break_even, buckets[0]))
            if break_even
            else 0,
            tower_place=problem.tower_place,
        )
        layout = layout if problem.stored.pooling.task == "generate" else with_pooling_steps(layout)
        budget_bytes = sum(min(device.budget_bytes for device in group) for group in groups)
        layout = _with_slots(layout, 0 if frugal else _STATE_SHARE * budget_bytes)
        yield _with_swap(layout, options.swap_space * GIB) if options.swap_space else layout


def with_fewer_slots(layout: Layout) -> Iterator[Layout]:
    """Halves the room for recurrent state again and again, down to what one conversation needs."""
    slots = layout.max_num_seqs + layout.snapshots
    while layout.snapshots and (slots := slots // 2):
        if (fewer := _with_slots(layout, slots * _slot_bytes(layout))) != layout:
            yield (layout := fewer)


def grow_pools(layout: Layout) -> Layout:
    problem = layout.problem
    if problem.job is None:
        layout = _with_room_for_requests(layout)
    if slot_bytes := _slot_bytes(layout):
        spare_bytes = min(device.spare_bytes for device in layout.usage.devices) * len(layout.groups)
        room_bytes = slot_bytes * (layout.max_num_seqs + layout.snapshots) + _SPARE_SHARE_FOR_STATE * spare_bytes
        if problem.devices_are_host:
            room_bytes = min(room_bytes, _CPU_STATE_SHARE * problem.host_budget_bytes / layout.tensor_parallel_size)
        most = replace(layout, max_num_seqs=min(_most_sequences(problem), layout.token_buckets[-1]))
        while (roomier := _with_slots(most, room_bytes)).page_counts[-1] > layout.page_counts[-1]:
            layout, room_bytes = (roomier, 0) if roomier.usage.fits else (layout, room_bytes / 2)
    layout = _largest_fit(layout, _coarse_sizes(layout.pool_tokens, _most_pool_tokens(layout)))
    is_serving = problem.job is None or problem.job.sequences > 1
    if (
        problem.options.swap_space is None
        and not layout.shares_host_memory
        and problem.options.nnodes == 1
        and is_serving
    ):
        layout = _with_swap(layout, min(_DEFAULT_SWAP_BYTES, _RAM_SHARE * layout.usage.host.spare_bytes))
        return replace(layout, swap_tokens=min(layout.swap_tokens, layout.pool_tokens))
    return layout


def with_compiled_workspace(layout: Layout, compiled_bytes: Sequence[int], *, may_shrink: bool) -> Layout:
    """Makes room for what the compiler needs on each group: from what is spare, the KV cache, and then the experts'."""
    planned = zip(compiled_bytes, layout.usage.groups, strict=True)
    if (excess_bytes := max(needed - group[0].workspace_bytes for needed, group in planned)) <= 0:
        return layout
    layout = replace(layout, compiled_bytes=tuple(compiled_bytes))
    least = replace(layout, pool_tokens=layout.max_model_len) if may_shrink else layout
    is_planned = max(layout.device_experts, default=0) > 1 and not layout.problem.options.expert_cache
    if is_planned and not _fits_devices(least):
        fewer = replace(layout, device_experts=tuple(n - (n > 1) for n in layout.device_experts), compiled_bytes=())
        if fewer.usage.host.spare_bytes >= 0:
            return with_compiled_workspace(fewer, compiled_bytes, may_shrink=may_shrink)
    if not _fits_devices(least):
        raise DoesNotFitError(
            f"The compiled step needs {format_bytes(excess_bytes)} more workspace than was planned, which leaves no "
            f"room for {layout.max_model_len} tokens of context. Lower --max-num-batched-tokens or --max-model-len."
        )
    sizes = range(layout.pool_tokens, least.pool_tokens, -PAGE_TOKENS)
    first = bisect_left(sizes, True, key=lambda size: _fits_devices(replace(layout, pool_tokens=size)))
    return replace(layout, pool_tokens=sizes[first]) if first < len(sizes) else least


def longest_default_context(problem: Problem) -> int:
    """On a plain CPU, what keeps the pool within its share of the RAM."""
    growing = [state for state in _paged(problem) if state.window is None]
    if not problem.devices_are_host or not growing:
        return problem.model.config.max_position_embeddings
    ram_bytes = max(problem.hardware.host.total_bytes, problem.host_budget_bytes)
    tokens = _tokens_in(problem, len(problem.arrangements.preferred[0][0]), _RAM_SHARE * ram_bytes, growing)
    return tokens - tokens % 1024


def growth_bytes(problem: Problem, shards: int, tokens: int) -> int:
    """What so many more tokens of a long context take, on one device of each group together."""
    growing = (state for state in _paged(problem) if state.window is None)
    return sum(entry_bytes(state, problem.cache_type, shards) for state in growing) * tokens // PAGE_TOKENS


def power_of_two_above(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _with_room_for_requests(layout: Layout) -> Layout:
    """More template workers come only with an ample pool, or with one that a flag has fixed."""
    room_bytes = int(_SPARE_SHARE_FOR_REQUESTS * layout.usage.host.spare_bytes) // MIB * MIB
    wanted_bytes = estimates.ample_request_bytes(layout) - estimates.least_request_bytes(layout)
    extra_bytes = 0 if layout.problem.options.request_memory else min(wanted_bytes, room_bytes)
    workers = min(1 + (room_bytes - extra_bytes) // estimates.TEMPLATE_WORKER_BYTES, estimates.MOST_TEMPLATE_WORKERS)
    return replace(layout, extra_request_bytes=extra_bytes, template_workers=workers)


def _most_sequences(problem: Problem) -> int:
    sequences = problem.options.max_num_seqs or _MOST_SEQUENCES[problem.platform]
    return min(problem.job.sequences, sequences) if problem.job else sequences


def _slot_bytes(layout: Layout) -> int:
    """One sequence's recurrent state, on one device of each group together."""
    states = (state for state in layout.model.states if state.pool.per_sequence)
    return sum(entry_bytes(state, layout.cache_type, layout.tensor_parallel_size) for state in states)


def _with_slots(layout: Layout, room_bytes: float) -> Layout:
    """Shares room for recurrent state between sequences and snapshots. With none, there is one sequence and no more."""
    if not (slot_bytes := _slot_bytes(layout)):
        return layout
    problem, slots = layout.problem, int(room_bytes // slot_bytes)
    slots -= slots % max(1, power_of_two_above(slots + 1) // _SIZES_PER_DOUBLING)
    sequences = layout.max_num_seqs if problem.options.max_num_seqs else min(layout.max_num_seqs, max(1, slots // 2))
    is_one_prompt = problem.job is not None and len(problem.job.prompt_tokens) == problem.job.sequences == 1
    if (is_one_prompt and not problem.options.prompt_cache_disk) or not room_bytes:
        return replace(layout, max_num_seqs=sequences, snapshots=0)
    most = _SNAPSHOTS_PER_SEQUENCE * sequences + _SNAPSHOTS_AT_REST
    return replace(layout, max_num_seqs=sequences, snapshots=min(max(slots - sequences, _LEAST_SNAPSHOTS), most))


def _with_swap(layout: Layout, size_bytes: float) -> Layout:
    """Pages are of no use without a snapshot to go on from, so snapshots get half of the space."""
    shards, slot_bytes = layout.tensor_parallel_size, _slot_bytes(layout)
    snapshots = int(size_bytes / 2 // (shards * slot_bytes)) if layout.snapshots else 0
    tokens = _tokens_in(layout.problem, shards, size_bytes - snapshots * shards * slot_bytes)
    return replace(layout, swap_tokens=tokens, swap_snapshots=snapshots)


def _break_even_tokens(problem: Problem, groups: Groups) -> float:
    """Up to how many tokens the host computes a feed-forward sooner than the link delivers it."""
    if (gpu := groups[0][0].gpu) is None:
        return _VIRTUAL_HOST_COMPUTE_TOKENS
    feed_forwards = [part for part in problem.model.parts(len(groups[0])) if part.kind in ("mlp", "experts")]
    if not (feed_forwards and problem.hardware.has_native_kernels):
        return 0
    idle_ratio = sum(part.weight_bytes for part in feed_forwards) / sum(part.active_bytes for part in feed_forwards)
    return idle_ratio * problem.hardware.host.cores * _HOST_MATMUL_RATE / (gpu.link_bytes_per_second * len(groups[0]))


def _paged(problem: Problem) -> list[PagedState]:
    model = problem.model
    return [
        state for state in (*model.states, *(model.mtp.states if model.mtp else ())) if isinstance(state, PagedState)
    ]


def _tokens_in(problem: Problem, shards: int, size_bytes: float, states: Iterable[State] | None = None) -> int:
    """How many tokens of cache, in whole pages, fit in this much of the host's memory."""
    page_bytes = shards * sum(entry_bytes(state, problem.cache_type, shards) for state in states or _paged(problem))
    return int(size_bytes) // page_bytes * PAGE_TOKENS if page_bytes else 0


def _most_pool_tokens(layout: Layout) -> int:
    problem, shards = layout.problem, layout.tensor_parallel_size
    tokens = layout.max_num_seqs * layout.max_model_len
    if layout.platform == "cuda" or problem.options.device_memory:
        return tokens
    ram_bytes = min(problem.host_budget_bytes, problem.hardware.host.total_bytes)
    tokens = min(tokens, _tokens_in(problem, shards, _RAM_SHARE * ram_bytes))
    return tokens if problem.options.max_num_seqs else min(tokens, _CPU_POOL_TOKENS)


def _largest_fit(layout: Layout, sizes: Sequence[int]) -> Layout:
    too_large = bisect_left(sizes, True, key=lambda size: not replace(layout, pool_tokens=size).usage.fits)
    return replace(layout, pool_tokens=sizes[too_large - 1]) if too_large else layout


def _fits_devices(layout: Layout) -> bool:
    if layout.problem.has_one_budget:
        return layout.usage.host.spare_bytes >= 0
    return all(device.spare_bytes >= 0 for device in layout.usage.devices)


def _coarse_sizes(above: int, most: int) -> list[int]:
    sizes = []
    size = PAGE_TOKENS
    while size <= most:
        sizes.append(size)
        size += max(PAGE_TOKENS, (1 << size.bit_length() - 1) // _SIZES_PER_DOUBLING)
    return [size for size in sizes if size > above]


def _up_to(largest: int, sizes: tuple[int, ...]) -> tuple[int, ...]:
    return (*(size for size in sizes if size < largest), largest)
