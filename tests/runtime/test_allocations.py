"""The arrays on each device are the plan's allocations, and the checks at run time count all of them."""

import gc
import time
from collections import Counter
from contextlib import closing

import jax
import pytest

from jaxinfer import LLM, SamplingParams
from jaxinfer.planner import estimates
from jaxinfer.planner.api import prepare
from jaxinfer.runtime.loading import load
from jaxinfer.runtime.sampler import PendingTokens, sampling_bytes
from tests.scoring import options_for, running, submit
from tests.tiny import write_tiny_model

AT_REST = ("weights", "cache", "state")
# With this many, the sampler needs more than any of a tiny model's programs.
MANY_TOKENS = 8192


def live_buffers():
    """By device and address, because several arrays may be views of one buffer."""
    pieces = (shard.data for array in jax.live_arrays() for shard in array.addressable_shards)
    return {(piece.device, piece.unsafe_buffer_pointer()): piece for piece in pieces}


@pytest.fixture
def live_bytes():
    """Counts what the test has put on each device. Earlier buffers are kept, so that no address is used again."""
    gc.collect()
    earlier = live_buffers()

    def count():
        totals = Counter()
        for key, piece in live_buffers().items():
            if key not in earlier:
                totals[piece.device] += piece.nbytes
        return totals

    return count


def planned_bytes(layout, purposes):
    totals = Counter()
    for each in layout.allocations:
        if each.purpose in purposes and isinstance(each.place, int):
            totals.update({jax.devices()[index]: each.nbytes for index in layout.device_groups[each.place]})
    return totals


@pytest.fixture
def drafting(tmp_path, monkeypatch):
    """Options for a draft model that guesses whenever it can, whatever this machine's timings say."""
    monkeypatch.setattr("jaxinfer.engine.costs.CostCurve.at_least", lambda *_: 1.0)
    monkeypatch.setattr("jaxinfer.engine.speculation.draft_model.ModelDrafter.seconds_per_guess", lambda *_: 0.0)
    return {"speculative_config": {"model": str(write_tiny_model(tmp_path / "draft", num_hidden_layers=1))}}


QUICK = {(1, 1, True, False), (2, 1, False, False)}
CASES = [(tp, pp, tied, draft) for tp in (1, 2) for pp in (1, 2) for tied in (False, True) for draft in (False, True)]


@pytest.mark.parametrize(
    ("tp", "pp", "tied", "draft"),
    [pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow) for case in CASES],
)
def test_the_live_arrays_are_the_plans_allocations(tmp_path, monkeypatch, live_bytes, drafting, tp, pp, tied, draft):
    model, moments = write_tiny_model(tmp_path, tie_word_embeddings=tied), []
    shape = {"tensor_parallel_size": tp, "pipeline_parallel_size": pp, "step_tokens": 16, "device_memory": "1GiB"}
    options = options_for(**shape, **drafting if draft else {})

    def counting(*fields):
        moments.append(live_bytes())
        return PendingTokens(*fields)

    # The sampler makes its result last, while the logits and their edited copy are still alive.
    monkeypatch.setattr("jaxinfer.runtime.sampler.PendingTokens", counting)

    with LLM.from_plan(*prepare(model, options), options, warm_up=False) as llm:
        layout = llm.plan.layout
        at_rest, at_most = planned_bytes(layout, AT_REST), planned_bytes(layout, (*AT_REST, "workspace", "logits"))
        assert len(at_rest) == tp * pp
        assert live_bytes() == at_rest

        penalties = {"repetition_penalty": 1.2, "frequency_penalty": 0.5}
        params = SamplingParams(seed=0, top_p=0.9, max_tokens=8, ignore_eos=True, logprobs=5, **penalties)
        llm.generate([list(range(2, 30)), [7, 8, 9]], params)
        assert (llm.stats().draft_tokens_total > 0) == draft
        assert moments
        for moment in moments:
            assert at_rest < moment <= at_most

        deadline = time.monotonic() + 10  # The engine's thread hands out the last token before it drops the step.
        while live_bytes() != at_rest and time.monotonic() < deadline:
            time.sleep(0.01)
        assert live_bytes() == at_rest


def test_each_group_of_a_pipeline_is_checked_against_its_own_workspace(tmp_path, monkeypatch):
    monkeypatch.setattr(estimates, "blocks_bytes", lambda *_, **__: 0)
    model = write_tiny_model(tmp_path, vocab_size=MANY_TOKENS)
    options = options_for(step_tokens=16, pipeline_parallel_size=2, device_memory="1GiB")
    first, last = (device.workspace_bytes for device in prepare(model, options)[1].usage.devices)
    with running(model, options) as runner:
        needed_bytes = runner.programs.workspace_bytes(runner.programs.devices.groups[0])
        assert first < needed_bytes < last
        assert [device.workspace_bytes for device in runner.layout.usage.devices] == [needed_bytes, last]


def test_the_start_up_check_and_the_ledger_count_the_sampler(tmp_path, monkeypatch):
    monkeypatch.setattr(estimates, "logits_bytes", lambda *_, **__: 0)
    with running(write_tiny_model(tmp_path, vocab_size=MANY_TOKENS), step_tokens=64, device_memory="1GiB") as runner:
        [(group, at_rest)] = runner.ledger.peak_bytes.items()
        sampler_bytes = sampling_bytes(runner.layout.logit_buckets[-1], MANY_TOKENS, group.tracing_device)
        assert sampler_bytes > max(runner.programs.workspace_bytes(group), estimates.blocks_bytes(runner.layout))
        assert runner.layout.workspace_bytes == sampler_bytes
        submit(runner, [5, 6], 0, 1).result()
        assert runner.ledger.peak_bytes[group] == at_rest + sampler_bytes


def test_a_draft_shares_the_models_ledger(tmp_path, drafting):
    model = write_tiny_model(tmp_path)
    options = options_for(step_tokens=16, device_memory="1GiB", **drafting)
    runner, draft = load(prepare(model, options)[1].layout, options)
    with closing(runner), closing(draft):
        assert draft.ledger is runner.ledger
        assert list(runner.ledger.peak_bytes.values()) == list(planned_bytes(runner.layout, AT_REST).values())
