"""The temporaries and results of one step, on one device. Tests compare them with what the compiler reports."""

from collections.abc import Iterable
from functools import partial

from jaxinfer.models.parts import CacheNeed, Part
from jaxinfer.ops.contract import BackendName
from jaxinfer.ops.workspace import attention_workspace_bytes, matmul_workspace_bytes
from jaxinfer.planner.problem import Problem, Setup
from jaxinfer.quant.encoding import ceil_div
from jaxinfer.quant.kv import PAGE_TOKENS

_BLOCKS = ("attention", "mlp", "experts")
_FLOAT32_BYTES = _INDEX_BYTES = 4
_STEPS_IN_FLIGHT = 2
# The residual on its way in and out, its norm, and a block's update.
_HIDDEN_COPIES = 4
# The logits themselves, and the sampler's temporaries.
_LOGIT_COPIES = 5


def block_workspace_bytes(problem: Problem, setup: Setup, parts: Iterable[Part], tokens: int, *, on_host: bool) -> int:
    """For running these attention and feed-forward parts, one after another."""
    kinds = {(part.widest_input, part.widest_output, part.heads, part.cache) for part in parts if part.kind in _BLOCKS}
    if not kinds or not tokens:
        return 0
    backend, platform = _kernels(problem, on_host)
    value_bytes = _FLOAT32_BYTES if platform == "cpu" or problem.activation_type == "float32" else _FLOAT32_BYTES // 2
    hidden = problem.model.config.hidden_size

    def part_bytes(inputs: int, outputs: int, heads: int, cache: CacheNeed | None) -> int:
        matmul = partial(matmul_workspace_bytes, backend, platform=platform, rows=tokens)
        own_bytes = max(matmul(inputs=hidden, outputs=outputs), matmul(inputs=inputs, outputs=hidden))
        if cache:
            attention = partial(attention_workspace_bytes, backend, platform=platform, tokens=tokens, heads=heads)
            own_bytes = max(own_bytes, attention(kv_heads=cache.kv_heads, head_dim=cache.head_dim))
        return value_bytes * tokens * (inputs + outputs) + own_bytes

    pages = ceil_div(setup.context_tokens, PAGE_TOKENS) * len(problem.model.cache_windows)
    page_tables_bytes = _STEPS_IN_FLIGHT * _INDEX_BYTES * min(tokens, setup.step.sequences) * pages
    return max(part_bytes(*kind) for kind in kinds) + value_bytes * tokens * _HIDDEN_COPIES * hidden + page_tables_bytes


def logits_workspace_bytes(problem: Problem, setup: Setup, *, on_host: bool) -> int:
    backend, platform = _kernels(problem, on_host)
    config, rows = problem.model.config, setup.step.logit_rows
    outputs = ceil_div(config.vocab_size, setup.tensor_parallel_size)
    own_bytes = matmul_workspace_bytes(
        backend, platform=platform, rows=rows, inputs=config.hidden_size, outputs=outputs
    )
    return _LOGIT_COPIES * _FLOAT32_BYTES * rows * config.vocab_size + own_bytes


def _kernels(problem: Problem, on_host: bool) -> tuple[BackendName, str]:
    backend, platform = problem.backend.name, problem.target.platform
    if not on_host or (backend, platform) == ("reference", "cpu"):
        return backend, platform
    return "native" if problem.hardware.has_native_kernels else "reference", "cpu"
