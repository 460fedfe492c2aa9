"""The pools' tier on disk, over a runner that checks every page and slot that it is given."""

import random
import threading

import pytest

from jaxinfer.engine import disk_tier
from tests.engine.fake import FakeFiles, FakeRunner, Rig, unread
from tests.engine.test_scheduler import TEXTS, assert_right, run_random_traffic

PROMPT = TEXTS[0][:400]
MODELS = {
    "plain": ({"pages": (64,)}, 384),
    "windows": ({"windows": (None, 40), "pages": (64, 16)}, 384),
    "recurrent": ({"pages": (64,), "slots": (12, 0)}, 368),
}
every_model = pytest.mark.parametrize(("settings", "reusable"), MODELS.values(), ids=MODELS)


@pytest.fixture
def restart(monkeypatch):
    def start(**settings):
        runner = FakeRunner(transit=8, **settings)
        files = FakeFiles(runner, start.stored)
        rig = Rig(monkeypatch, runner, files=files)
        rig.files, (rig.reader, rig.writer) = files, files.workers
        return rig

    start.stored = {}
    return start


def cached_tokens(rig, prompt=PROMPT, **settings):
    request = rig.add(prompt, **{"max_tokens": 2} | settings)
    rig.finish()
    return assert_right(request).num_cached_tokens


def run_restarts(seeds):
    disks, hits = {}, 0
    for seed in seeds:
        rig = run_random_traffic(seed, disks)
        hits += rig.stats.prompt_cache_disk_hits_total
        for lane in rig.step_loop._disk._lanes:
            assert len(lane.free_in) == len(lane.free_out) == rig.runner.layout.transit_entries(None) // 2
        rng = random.Random(seed)
        for stored in disks.values():
            for entry in [entry for entry in stored if rng.random() < 0.01]:
                stored[entry] = None
    assert hits > len(seeds) // 8


def test_under_random_traffic_restarts_and_damage_every_request_gets_its_own_tokens():
    run_restarts(range(16))


@pytest.mark.slow
def test_the_same_holds_over_many_more_restarts():
    run_restarts(range(100, 200))


@every_model
def test_a_prompt_is_on_disk_before_its_reply_ends(restart, settings, reusable):
    killed = restart(**settings)
    running = killed.add(PROMPT, max_tokens=200)
    killed.turn(30)
    assert not unread(running).finished
    rig = restart(**settings)
    assert cached_tokens(rig) == reusable
    assert rig.tokens_computed() == len(PROMPT) - reusable + 1
    assert rig.stats.prompt_cache_disk_hits_total == 1


@every_model
def test_the_next_turn_finds_the_last_reply_after_a_clean_exit(restart, settings, reusable):
    rig = restart(**settings)
    request = rig.add(PROMPT, max_tokens=200)
    rig.turn(110)
    rig.step_loop.close()
    conversation = PROMPT + unread(request).outputs[0].token_ids
    assert cached_tokens(restart(**settings), conversation + TEXTS[1][:50]) >= len(conversation) - 16


@every_model
def test_choices_read_the_disk_once_and_write_nothing_that_is_there(restart, settings, reusable):
    cached_tokens(restart(**settings))
    rigs = restart(**settings), restart(**settings)
    for rig, choices in zip(rigs, (1, 5), strict=True):
        assert cached_tokens(rig, n=choices) == reusable
    assert rigs[0].files.read_bytes == rigs[1].files.read_bytes
    assert rigs[1].files.written_bytes <= 1  # A snapshot of the reply's end.


@every_model
def test_a_folder_of_damaged_files_is_a_miss_once(restart, settings, reusable):
    cached_tokens(restart(**settings))
    restart.stored.update(dict.fromkeys(restart.stored))
    assert [cached_tokens(restart(**settings)) for _ in range(2)] == [0, reusable]


def test_the_pages_before_a_damaged_one_are_used(restart):
    cached_tokens(restart())
    restart.stored[list(restart.stored)[10]] = None
    assert cached_tokens(restart()) == 160


def test_what_memory_has_evicted_comes_back_from_disk(restart):
    rig = restart(pages=(26,))
    assert [cached_tokens(rig, text[:400]) for text in (TEXTS[0], TEXTS[1], TEXTS[0])] == [0, 0, 384]


def test_streams_go_on_while_the_disk_is_slow_and_nothing_waits_for_one_that_hangs(restart):
    cached_tokens(restart())
    rig = restart()
    stream = rig.add(TEXTS[1][:5], max_tokens=100)
    restoring = rig.add(PROMPT, max_tokens=2)
    rig.turn(3)
    assert 0 < rig.files.read_bytes < 24
    rig.reader.is_paused = True
    unread(stream)
    rig.turn(10)
    assert len(unread(stream).outputs[0].token_ids) == 10
    assert unread(restoring) is None
    rig.reader.is_stalled = rig.writer.is_stalled = True
    rig.finish()
    assert_right(restoring)
    assert cached_tokens(rig, TEXTS[2][:100]) == 0


def test_closing_gives_up_on_a_disk_that_is_too_slow(restart, monkeypatch):
    monkeypatch.setattr(disk_tier, "CLOSING_SECONDS", 0.01)
    rig = restart()
    rig.writer.is_paused = True
    rig.add(PROMPT, max_tokens=2)
    rig.turn(20)
    rig.step_loop.close()
    assert rig.runner.is_closed
    assert not restart.stored


def test_a_worker_says_when_its_job_hangs_and_recovers_when_it_ends(monkeypatch):
    monkeypatch.setattr(disk_tier, "STALL_SECONDS", -1)
    has_news, started, may_end, results = threading.Event(), threading.Event(), threading.Event(), []
    worker = disk_tier.Worker("test", has_news)
    worker.submit(lambda: started.set() or may_end.wait(), results.append)
    started.wait()
    assert (worker.is_stalled, worker.is_busy) == (True, False)
    may_end.set()
    has_news.wait()
    worker.collect()
    worker.close()
    assert (worker.is_stalled, results) == (False, [True])
