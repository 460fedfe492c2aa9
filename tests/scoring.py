"""Scores known tokens on the runtime, with no engine in between. Every layout here is one that the planner made."""

import json
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import pairwise

import numpy as np

from jaxinfer.options import EngineOptions
from jaxinfer.planner.api import plan_with
from jaxinfer.quant.encoding import PAGE_TOKENS
from jaxinfer.runtime.loading import load
from jaxinfer.runtime.step import Chunk, Readout, Step
from tests.seeded import ARCHITECTURES

TOKENS = 72


def expected(architecture):
    return json.loads((ARCHITECTURES / architecture / "expected.json").read_text())


def with_least_memory(model, options):
    """The options, with the smallest `device_memory` in which the model runs."""
    options = replace(options, device_memory=(1,), cpu_offload_gb=0)
    return replace(options, device_memory=(max(each.total_bytes for each in plan_with(model, options).usage.devices),))


def options_for(*, tier=None, step_tokens=TOKENS, **options):
    """Few shapes, of which the smaller computes offloaded weights on the host. `tier` is where the blocks go."""
    shapes = {"max_model_len": TOKENS, "max_num_seqs": 2, "max_num_batched_tokens": step_tokens, "enforce_eager": True}
    offload = {"device_memory": "1GiB", "cpu_offload_gb": 1} if tier == "host" else {}
    # A tiny model saves less on disk than offloading costs, so only the plan for a host with no room puts it there.
    offload = {"host_memory": "1MiB"} if tier == "disk" else offload
    return EngineOptions.parse(**{"dtype": "float32"} | shapes | offload | options)


@contextmanager
def running(model, options=None, *, tier=None, **settings):
    options = options or options_for(tier=tier, **settings)
    layout = plan_with(model, options).layout
    assert layout.usage.fits or tier == "disk"
    assert tier is None or {placement.tier for placement in layout.placements[1:-1]} == {tier}
    with closing(load(layout, options)[0]) as runner:
        yield runner


def submit(runner, ids, start, stop, pages=None):
    """Computes `ids[start:stop]` on scattered pages, and scores the token after each."""
    scattered = (np.random.default_rng(0).permutation(count) for count in runner.layout.page_counts)
    tables = [
        [0, 0] if pool.per_sequence else pages or each[: -(-len(ids) // PAGE_TOKENS)].tolist()
        for pool, each in zip(runner.layout.model.pools, scattered, strict=True)
    ]
    chunk = Chunk(ids[start:stop], start, tables, known_ids=ids)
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
