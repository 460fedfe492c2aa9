"""What the draw's two forms have in common, and what the sampler compiles to on a GPU."""

import re
from functools import partial

import jax
import numpy as np
import pytest

from jaxinfer.planner.estimates import _LOGIT_COPIES
from jaxinfer.runtime import sampler
from jaxinfer.runtime.drawing import SETTINGS_WIDTH, draw, pack_settings
from jaxinfer.runtime.ledger import workspace_bytes
from jaxinfer.runtime.step import Readout
from tests.gpus import compile_for, needs_cuda_plugin

ROWS, VOCAB = 512, 1500
DRAW = jax.jit(draw, static_argnums=(2, 3))


@pytest.mark.parametrize(
    ("settings", "share"),
    [({}, 1), ({"top_k": 20}, 1), ({"top_k": 700}, 1), ({"top_p": 0.9}, 0.9), ({"top_k": 20, "top_p": 0.8}, 0.8)],
    ids=str,
)
def test_the_platforms_draw_the_same_token_unless_top_p_rejects_the_first(settings, share):
    rng = np.random.default_rng(0)
    logits = rng.normal(scale=2, size=(ROWS, VOCAB)).astype(np.float32)
    packed = pack_settings([Readout(0, temperature=1, uniform=u, **settings) for u in rng.random(ROWS)], ROWS, VOCAB)
    assert np.mean(DRAW(logits, packed, VOCAB, "cpu") == DRAW(logits, packed, VOCAB, "cuda")) >= share


@needs_cuda_plugin
@pytest.mark.optimised
@pytest.mark.parametrize(
    ("capability", "rows", "vocab"), [((8, 6), 1, 128_256), pytest.param((9, 0), 64, 262_144, marks=pytest.mark.slow)]
)
def test_on_a_gpu_no_program_loops_or_branches_or_outgrows_the_plan(capability, rows, vocab):
    def like(dtype, *shape):
        return jax.ShapeDtypeStruct((rows, *shape), dtype)

    logits, tokens, edits = like(np.float32, vocab), like(np.int32), like(np.float32, 1024)
    for program, *arguments in [
        (partial(draw, sampleable=vocab - 3, platform="cuda"), like(np.int32, SETTINGS_WIDTH)),
        (partial(sampler._score, vocab_rows=vocab), tokens, tokens),
        (sampler._mask, like(np.int32, vocab // 32)),
        (sampler._edit, like(np.int32, 1024), edits, edits),
    ]:
        compiled = compile_for(capability, program, logits, *arguments)
        text = compiled.as_text()
        assert not re.search(r" (while|conditional)\(", text)
        assert len(re.findall(r" (fusion|custom-call)\(", text[text.index("\nENTRY") :])) <= 64
        # The logits and their edited copy are two of the plan's copies.
        assert workspace_bytes(compiled) <= (_LOGIT_COPIES - 2) * 4 * rows * vocab
