"""The shapes that a step may take: its token buckets, its rows of logits, and when the host computes."""

from dataclasses import replace

from jaxinfer.planner.problem import Problem, StepShape
from jaxinfer.planner.target import Groups

# Kernels skip padding rows and each bucket costs a compilation, so they are far apart.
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


def step_shapes(problem: Problem, groups: Groups, context_tokens: int) -> list[StepShape]:
    """From the largest worth having to the smallest."""
    options, platform = problem.options, problem.target.platform
    sequences = options.max_num_seqs
    if problem.job:
        sequences = min(problem.job.sequences, sequences or _MOST_SEQUENCES[platform])

    if options.max_num_batched_tokens:
        sizes = [options.max_num_batched_tokens]
    else:
        useful_tokens = context_tokens * (sequences or _MOST_SEQUENCES[platform])
        least_tokens = max(_SMALLEST_STEP_TOKENS, options.max_num_seqs or 0, _guesses(problem) + 1)
        sizes = [max(least_tokens, min(_TOKEN_BUCKETS[platform][-1], _power_of_two_above(useful_tokens)))]
        while sizes[-1] // 2 >= least_tokens:
            sizes.append(sizes[-1] // 2)
    shapes = [_shape(problem, tokens, min(tokens, sequences or _MOST_SEQUENCES[platform])) for tokens in sizes]
    return [replace(shape, host_compute_tokens=_host_compute_tokens(problem, groups, shape)) for shape in shapes]


def _shape(problem: Problem, tokens: int, sequences: int) -> StepShape:
    least_rows = max(_FEW_LOGIT_ROWS, _guesses(problem) + 1) if _guesses(problem) else 1
    rows = min(max(tokens // _TOKENS_PER_LOGIT_ROW, least_rows), _MOST_LOGIT_ROWS)
    if problem.options.enforce_eager:
        return StepShape(_up_to(tokens, (_EAGER_BUCKET,)), (min(rows, max(least_rows, _FEW_LOGIT_ROWS)),), sequences)
    buckets = _TOKEN_BUCKETS[problem.target.platform]
    return StepShape(_up_to(tokens, buckets), _up_to(rows, (1, _FEW_LOGIT_ROWS)), sequences)


def _host_compute_tokens(problem: Problem, groups: Groups, shape: StepShape) -> int:
    """The largest bucket for which the host computes a feed-forward sooner than the link delivers it."""
    gpu = groups[0][0].gpu
    if gpu is None:
        break_even: float = _VIRTUAL_HOST_COMPUTE_TOKENS
    elif not problem.hardware.has_native_kernels:
        return 0
    else:
        feed_forwards = [part for part in problem.parts(len(groups[0])) if part.kind in ("mlp", "experts")]
        idle_ratio = sum(part.weight_bytes for part in feed_forwards) / sum(part.active_bytes for part in feed_forwards)
        link_rate = gpu.link_bytes_per_second * len(groups[0])
        break_even = idle_ratio * problem.hardware.host.cores * _HOST_MATMUL_RATE / link_rate
    return max(bucket for bucket in shape.token_buckets if bucket <= max(break_even, shape.token_buckets[0]))


def _guesses(problem: Problem) -> int:
    speculation = problem.options.speculative_config
    return speculation.num_speculative_tokens if speculation else 0


def _up_to(largest: int, sizes: tuple[int, ...]) -> tuple[int, ...]:
    return (*(size for size in sizes if size < largest), largest)


def _power_of_two_above(count: int) -> int:
    return 1 << (count - 1).bit_length()
