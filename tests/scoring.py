"""Scores known tokens on the runtime, with no engine in between, and with any placement."""

import json
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from jaxinfer.options import EngineOptions
from jaxinfer.planner.api import prepare
from jaxinfer.quant.kv import PAGE_TOKENS
from jaxinfer.runtime.runner import Runner
from jaxinfer.runtime.step import Chunk, Readout, Step

ARCHITECTURES = Path(__file__).parent / "data" / "architectures"
TOKENS = 72
DECODE_TOKENS = 2


def expected(architecture):
    return json.loads((ARCHITECTURES / architecture / "expected.json").read_text())


@contextmanager
def running(model, *, tier=None, step_tokens=TOKENS, layout=None, **options):
    """With `tier`, every part lives there. `layout` replaces fields of the planned one."""
    defaults = {"dtype": "float32", "max_model_len": TOKENS, "max_num_seqs": 2, "max_num_batched_tokens": TOKENS}
    if tier == "host":
        defaults["device_memory"] = "1GiB"
    parsed = EngineOptions.parse(**defaults | options)
    description, plan = prepare(model, parsed)
    changes = {
        "token_buckets": (DECODE_TOKENS, step_tokens),
        "logit_buckets": (8,),
        "page_counts": (8,) * len(description.cache_windows),
        "host_compute_tokens": DECODE_TOKENS,
        "workspace_bytes": 2**26,
        "spare_bytes": 0,
    }
    if tier:
        changes["placements"] = tuple(replace(placement, tier=tier) for placement in plan.layout.placements)
    with closing(Runner(description, replace(plan.layout, **changes | (layout or {})), parsed)) as runner:
        yield runner


def submit(runner, ids, start, stop, pages=None):
    """Computes `ids[start:stop]` on scattered pages, and scores the token after each."""
    pages = pages or np.random.default_rng(0).permutation(8)[: -(-len(ids) // PAGE_TOKENS)].tolist()
    chunk = Chunk(ids[start:stop], start, [pages] * len(runner.layout.page_counts))
    readouts = [Readout(row, top_logprobs=0, given_token=token) for row, token in enumerate(ids[start + 1 : stop + 1])]
    return runner.submit(Step([chunk], readouts))


def score(runner, ids, *, decoded=0):
    """The log-probability of each token after the first. The last `decoded` are computed one at a time."""
    prompt_end = len(ids) - 1 - decoded
    bounds = [*range(0, prompt_end, runner.layout.token_buckets[-1]), *range(prompt_end, len(ids))]
    steps = [submit(runner, ids, start, stop) for start, stop in pairwise(bounds)]
    return np.array([result.logprob for step in steps for result in step.result()])


def assert_matches_transformers(model, case, *, decoded=0, **settings):
    with running(model, **settings) as runner:
        np.testing.assert_allclose(score(runner, case["ids"], decoded=decoded), case["logprobs"], rtol=0, atol=0.01)
