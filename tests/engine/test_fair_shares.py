"""One caller with many sequences, and others that come after it."""

import pytest

from jaxinfer import SamplingParams
from tests.engine.fake import FakeRunner, Rig, unread
from tests.engine.test_scheduler import TEXTS, assert_right

RUNNERS = {
    "plain": {},
    "two steps deep": {"runs_ahead": True},
    "pipeline": {"depth": 3},
    "recurrent": {"slots": (12, 0)},
}


@pytest.mark.parametrize("settings", RUNNERS.values(), ids=RUNNERS)
@pytest.mark.parametrize(("seqs", "pages"), [(8, 200), (12, 24)], ids=["no slot is free", "no page is free"])
def test_a_later_request_does_not_wait_for_any_of_many_choices_to_end(monkeypatch, settings, seqs, pages):
    rig = Rig(monkeypatch, FakeRunner(pages=(pages,), seqs=seqs, **settings))
    many = rig.add(TEXTS[0][:20], n=16, max_tokens=60)
    rig.turn(20)
    later = rig.add(TEXTS[1][:100], max_tokens=3)
    rig.turn(25)
    assert_right(later)
    assert not any(choice.finish_reason for choice in many.choices)
    rig.finish()
    assert_right(many)


def test_callers_get_equal_shares_and_then_keep_them(monkeypatch):
    rig = Rig(monkeypatch, FakeRunner(pages=(200,), seqs=9))
    requests = []
    for text in TEXTS[:3]:
        requests.append(rig.add(text[:5], n=128, max_tokens=100))
        rig.turn(10)
    for request in requests:
        unread(request)
    preemptions = rig.stats.preemptions_total
    rig.turn(20)
    assert [len(unread(request).outputs) for request in requests] == [3, 3, 3]
    assert rig.stats.preemptions_total == preemptions == 4 + 3


def test_with_one_slot_callers_take_turns(monkeypatch):
    rig = Rig(monkeypatch, FakeRunner(seqs=1))
    rig.add(TEXTS[0][:5], n=128, max_tokens=5)
    rig.turn()
    later = rig.add(TEXTS[1][:5], max_tokens=5)
    rig.turn(3 * 5)
    assert_right(later)


def test_the_prompts_of_one_call_have_one_share_between_them(load, tiny_model):
    endless = SamplingParams(max_tokens=None, ignore_eos=True)
    with load(tiny_model, max_num_seqs=2) as llm:
        many = [llm.submit([1, 2, index], endless, caller="batch") for index in range(40)]
        assert llm.submit([3, 4], SamplingParams(max_tokens=2)).result().finished
        assert llm.stats().requests_waiting > len(many) // 2
