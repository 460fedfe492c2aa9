"""The temporaries and results of one step, on one device. Tests compare them with what the compiler reports."""

from collections.abc import Iterable

from jaxinfer.models.parts import Part
from jaxinfer.planner.problem import Problem, Setup
from jaxinfer.quant.encoding import ceil_div
from jaxinfer.quant.kv import PAGE_TOKENS

_FLOAT32_BYTES = 4
# The residual on its way in and out, its norm, a block's update, and the next step's, which may be under way.
_HIDDEN_COPIES = 6
# The logits themselves, and the sampler's temporaries.
_LOGIT_COPIES = 5


def block_workspace_bytes(problem: Problem, setup: Setup, parts: Iterable[Part], tokens: int) -> int:
    """For running these attention and feed-forward parts, one after another."""
    widths = {part.widest_input + part.widest_output for part in parts if part.kind not in ("embedding", "head")}
    if not widths:
        return 0
    page_tables = len(problem.model.cache_windows) * setup.step.sequences * ceil_div(setup.context_tokens, PAGE_TOKENS)
    return _FLOAT32_BYTES * (
        tokens * (max(widths) + _HIDDEN_COPIES * problem.model.config.hidden_size) + 2 * page_tables
    )


def logits_workspace_bytes(problem: Problem, setup: Setup) -> int:
    return _LOGIT_COPIES * _FLOAT32_BYTES * setup.step.logit_rows * problem.model.config.vocab_size
