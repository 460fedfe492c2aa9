"""The scheduler and the page pool, driven through a runner that checks every page it is given."""

import random
import statistics

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxinfer import EngineError, StructuredOutputsParams
from jaxinfer.engine.speculation.draft_model import ModelDrafter
from jaxinfer.engine.speculation.ngram import NgramDrafter
from jaxinfer.engine.speculation.speculator import Speculator
from tests.engine.fake import EOS, FakeFiles, FakeRunner, Rig, continuation, next_token, score, state_after, unread

CONTEXT = 128
TEXTS = [random.Random(seed).choices(range(EOS), k=4000) for seed in range(4)]
SETTINGS = [
    {"stop": ["ca", "gb", "abcdefgabc"]},
    {"stop_token_ids": [3], "min_tokens": 1},
    {"temperature": 1, "seed": 5},
    {"temperature": 1, "seed": 6, "ignore_eos": True, "logprobs": 0},
    {"repetition_penalty": 1.5, "frequency_penalty": 0.2, "ignore_eos": True},
    {"structured_outputs": StructuredOutputsParams(regex="([a-d][c-g]){3,12}")},
]


def least_pages(window, budget):
    return CONTEXT // 16 if window is None else min(CONTEXT // 16, -(-(window - 1 + budget) // 16) + 1)


def random_rig(monkeypatch, rng, disks=None):
    """`disks` has what earlier engines stored, for each kind of model."""
    windows = rng.choice([(None,), (None,), (None, 20), (None, 2), (17,), (16, 40)])
    budget = rng.choice([3, 16, 25, 64])
    pages = tuple(least_pages(window, budget) + rng.choice([0, 1, 4, 12]) for window in windows)
    swap_pages = tuple(rng.choice([0, 1, 3, 30]) for _ in windows)
    seqs = rng.choice([1, 3, 8])
    slots = rng.choice([None, (seqs + rng.choice([0, 1, 2, 10]), rng.choice([0, 1, 5]))])
    runs_ahead = rng.random() < 0.5
    depth = 1 if runs_ahead else rng.choice([1, 1, 2, 3])
    transit = 0 if disks is None else rng.choice([2, 4, 32])
    runner = FakeRunner(
        windows, pages, swap_pages, (budget,), seqs, depth, slots=slots, runs_ahead=runs_ahead, transit=transit
    )
    files = None if disks is None else FakeFiles(runner, disks.setdefault((windows, bool(slots)), {}), rng)
    guessing = 0.25 if runs_ahead else 0.5
    drafter = NgramDrafter(1, 3) if rng.random() < guessing else None
    if windows == (None,) and rng.random() < guessing:
        model, slots = lambda state, last: next_token(state, last, 12), rng.choice([None, (2 * seqs, 0)])
        draft = FakeRunner(windows, pages, buckets=(budget,), model=model, slots=slots)
        draft.may_write_twice = True  # Choices that share a page may both fill it in, with the same values.
        drafter = ModelDrafter(draft)
    speculator = drafter and Speculator(drafter, rng.choice([1, 5, 20]))
    caches = rng.random() < 0.8 or files is not None
    return Rig(monkeypatch, runner, prefix_caching=caches, speculator=speculator, max_model_len=CONTEXT, files=files)


def add_random_request(rig, rng, earlier):
    prompt = rng.choice(TEXTS[:2])[: rng.choice([1, 16, 17, 32, 33, rng.randrange(1, 100)])]
    prompt += rng.choice(TEXTS)[: rng.choice([0, 0, 20])]
    if earlier and rng.random() < 0.3:
        # It finds in the cache whatever that request published, also from beyond its end.
        before = rng.choice(earlier)
        prompt = [*before.prompt_token_ids, *alone(before)[0].token_ids, *prompt[:20]][: CONTEXT - 1]
    own = {name: value for each in rng.sample(SETTINGS, rng.choice([0, 0, 1, 2])) for name, value in each.items()}
    max_tokens = rng.choice([0, 1, 20, 50, None])
    if "min_tokens" in own:
        own["min_tokens"] = min(18, CONTEXT if max_tokens is None else max_tokens)
    return rig.add(
        prompt, n=rng.choice([1, 1, 3]), max_tokens=max_tokens, prompt_logprobs=rng.choice([None, None, 0]), **own
    )


def alone(request):
    """Its choices from an engine that has room, takes one step at a time and runs nothing else."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        rig = Rig(monkeypatch, FakeRunner(), max_model_len=CONTEXT)
        twin = rig.add(request.prompt_token_ids, **vars(request.params))
        rig.finish()
    return unread(twin).outputs


def is_plain(params):
    return not any(
        getattr(params, name)
        for name in ("stop", "stop_token_ids", "temperature", "frequency_penalty", "structured_outputs")
    )


def assert_right(request, *, may_be_aborted=False):
    output, prompt = unread(request), request.prompt_token_ids
    twins = None if is_plain(request.params) else alone(request)
    assert output.finished
    assert [choice.index for choice in output.outputs] == list(range(request.params.n))
    for choice in output.outputs:
        was_aborted = may_be_aborted and choice.finish_reason == "abort"
        expected = twins[choice.index].token_ids if twins else continuation(prompt, request.max_tokens)
        if twins and not was_aborted:
            assert choice == twins[choice.index]
        assert choice.token_ids == expected[: len(choice.token_ids) if was_aborted else None]
    if request.params.prompt_logprobs is not None and not may_be_aborted:
        scores = [each[token_id].logprob for each, token_id in zip(output.prompt_logprobs[1:], prompt[1:], strict=True)]
        assert scores == [score(state_after(prompt[:stop])) for stop in range(1, len(prompt))]
    return output


def run_random_traffic(seed, disks=None):
    rng = random.Random(seed)
    with pytest.MonkeyPatch.context() as monkeypatch:
        rig = random_rig(monkeypatch, rng, disks)
        requests, aborted, failures = [], set(), 0
        for _ in range(rng.randrange(1, 14)):
            requests.append(add_random_request(rig, rng, requests))
            rig.turn(rng.choice([0, 0, 1, 5, 30]))
            if rng.random() < 0.2:
                aborted.add(victim := rng.choice(requests))
                rig.step_loop.abort(victim.request_id)
            if rng.random() < 0.03 and failures < 2:
                failures += 1
                rig.runner.failures.append(RuntimeError("RESOURCE_EXHAUSTED"))
        rig.finish()

    assert rig.stats.kv_cache_usage_ratio == 0
    slot_pool = rig.step_loop._scheduler.slot_pool
    assert slot_pool is None or slot_pool.free_pages == slot_pool.page_count
    returned = 0
    for request in requests:
        try:
            output = assert_right(request, may_be_aborted=request in aborted)
            returned += sum(len(choice.token_ids) for choice in output.outputs)
        except EngineError:
            assert failures
        except AssertionError:
            if not failures:
                raise
            # What was made before a failed step is read first, and then its error.
            with pytest.raises(EngineError, match="ran out of memory"):
                unread(request)
    assert failures or rig.stats.generation_tokens_total == returned
    return rig


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 2**32))
def test_under_random_traffic_every_request_ends_with_its_own_tokens_and_state_and_nothing_leaks(seed):
    run_random_traffic(seed)


@pytest.mark.slow
@settings(max_examples=1000, derandomize=True, deadline=None, database=None)
@given(st.integers(2**32, 2**64))
def test_the_same_holds_under_much_more_traffic(seed):
    run_random_traffic(seed)


@pytest.mark.parametrize("windows", [(None,), (None, 20), (20,)])
@pytest.mark.parametrize(("prefix_caching", "cached"), [(True, 96), (False, 0)])
def test_a_repeated_prompt_comes_from_the_cache_unless_that_is_turned_off(monkeypatch, windows, prefix_caching, cached):
    rig = Rig(monkeypatch, FakeRunner(windows, (32,) * len(windows)), prefix_caching=prefix_caching)
    for expected in (0, cached):
        request = rig.add(TEXTS[0][:100], max_tokens=3)
        rig.finish()
        assert assert_right(request).num_cached_tokens == expected


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_choices_compute_their_prompt_once(monkeypatch, prefix_caching):
    rig = Rig(monkeypatch, FakeRunner(), prefix_caching=prefix_caching)
    request = rig.add(TEXTS[0][:161], n=4, max_tokens=5)
    rig.finish()
    assert_right(request)
    assert rig.tokens_computed() == 160 + 4 * 5


def test_an_evicted_prefix_comes_back_from_swap_space(monkeypatch):
    rig = Rig(monkeypatch, FakeRunner(pages=(8,), swap_pages=(16,)))
    for text in (TEXTS[0], TEXTS[1], TEXTS[0]):
        request = rig.add(text[:120], max_tokens=2)
        rig.finish()
    assert assert_right(request).num_cached_tokens == 112


def test_the_newest_request_is_preempted_and_swap_space_saves_recomputing_it(monkeypatch):
    computed = []
    for swap_pages in (0, 16):
        rig = Rig(monkeypatch, FakeRunner(pages=(12,), swap_pages=(swap_pages,)))
        older, newer = (rig.add(text[:30], max_tokens=150) for text in TEXTS[:2])
        rig.finish()
        assert assert_right(older).metrics.finished_time < assert_right(newer).metrics.finished_time
        assert rig.stats.preemptions_total == 1
        computed.append(rig.tokens_computed() - 2 * 179)
    assert computed == [96, 0]


def test_a_windowed_pool_serves_a_sequence_many_times_its_size(monkeypatch):
    rig = Rig(monkeypatch, FakeRunner((32,), (4,), buckets=(16,)))
    request = rig.add(TEXTS[0][:500], max_tokens=100)
    rig.finish()
    assert_right(request)
    assert rig.stats.preemptions_total == 0


def test_a_pipeline_has_a_step_in_flight_for_each_stage(monkeypatch):
    rig = Rig(monkeypatch, FakeRunner(depth=3))
    for text in TEXTS[:3]:
        rig.add(text[:5], n=2, max_tokens=20)
    rig.finish()
    assert rig.runner.most_in_flight == 3
    assert [len(step.chunks) for step in rig.runner.steps[5:20]] == [2] * 15


@pytest.mark.parametrize(("seconds_per_token", "usual_step"), [(0.003, 64), (0.00001, 512)])
def test_a_long_prompt_is_read_in_steps_that_keep_a_stream_going(monkeypatch, seconds_per_token, usual_step):
    runner = FakeRunner(pages=(300,), buckets=(1, 16, 64, 256, 512))
    runner.seconds_for = lambda tokens: 0.02 + seconds_per_token * tokens
    rig = Rig(monkeypatch, runner)
    stream = rig.add(TEXTS[0][:5], max_tokens=200)
    rig.turn(5)
    long = rig.add(TEXTS[1][:2000], max_tokens=1)
    while long.choices:
        rig.turn()
        assert [len(choice.token_ids) for choice in unread(stream).outputs] in ([1], [5])
    sizes = [sum(len(chunk.token_ids) for chunk in step.chunks) for step in runner.steps[5:]]
    assert statistics.mode(sizes) == usual_step
    assert max(map(runner.seconds_for, sizes)) < 0.5


def test_pacing_does_not_shrink_the_steps_of_a_model_that_is_slow_at_any_size(monkeypatch):
    runner = FakeRunner(pages=(300,), buckets=(16, 512))
    runner.seconds_for = lambda tokens: 5 + 0.001 * tokens
    rig = Rig(monkeypatch, runner)
    rig.add(TEXTS[0][:16], max_tokens=200)
    rig.turn()
    long = rig.add(TEXTS[1][:2000], max_tokens=1)
    rig.turn(10)
    assert_right(long)


def test_a_short_prompt_does_not_wait_for_a_long_one_to_be_read(monkeypatch):
    rig = Rig(monkeypatch, FakeRunner(pages=(300,)))
    long = rig.add(TEXTS[0][:2000], max_tokens=1)
    rig.turn()
    short = rig.add(TEXTS[1][:40], max_tokens=3)
    rig.turn(7)
    assert_right(short)
    assert unread(long) is None


def test_queued_requests_cost_a_step_nothing(monkeypatch):
    rig = Rig(monkeypatch, FakeRunner(seqs=2))
    requests = [rig.add(TEXTS[0][index : index + 40], max_tokens=50) for index in range(100)]
    for request in requests[3:]:
        request.choices[0].__class__ = Untouchable
    rig.turn(20)
    assert rig.stats.requests_running == 2


class Untouchable:
    def __getattribute__(self, name):
        raise SystemError(f"a step looked at {name} of a request deep in the queue")
