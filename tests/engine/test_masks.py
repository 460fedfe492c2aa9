"""Grammars are followed off the step's thread."""

import threading

import pytest

from jaxinfer import RequestError, StructuredOutputsParams
from jaxinfer.engine.request import Choice
from jaxinfer.text import grammar
from tests.engine.fake import FakeRunner, Rig, continuation, unread

FORM = StructuredOutputsParams(regex="[a-g]{6}")


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_others_go_on_while_a_mask_is_being_made(monkeypatch, runs_ahead):
    gate, follow = threading.Event(), Choice.follow_grammar
    monkeypatch.setattr(Choice, "follow_grammar", lambda choice: gate.wait(30) and follow(choice))
    rig = Rig(monkeypatch, FakeRunner(runs_ahead=runs_ahead))
    bound, aborted = (rig.add([1, 2], structured_outputs=FORM) for _ in range(2))
    free = rig.add([3], max_tokens=10)
    rig.turn(14)
    assert unread(free).outputs[0].token_ids == continuation([3], 10)
    assert len(unread(bound).outputs[0].token_ids) == 1
    rig.step_loop.abort(aborted.request_id)
    rig.turn()
    assert unread(aborted).finished

    gate.set()
    rig.finish()
    rest = unread(bound).outputs[0]
    assert (rest.token_ids, rest.finish_reason) == (continuation([1, 2], 6)[1:], "stop")


@pytest.mark.parametrize(("max_tokens", "reason"), [(5, "length"), (6, "stop")])
def test_a_grammar_that_ends_with_the_last_token_allowed_has_stopped(monkeypatch, max_tokens, reason):
    rig = Rig(monkeypatch, FakeRunner())
    request = rig.add([1], structured_outputs=FORM, max_tokens=max_tokens)
    rig.finish()
    assert unread(request).outputs[0].finish_reason == reason


def test_a_grammar_that_takes_too_long_fails_its_own_request_only(monkeypatch):
    rig = Rig(monkeypatch, FakeRunner())
    bound, free = rig.add([1], structured_outputs=FORM, n=3), rig.add([3])
    monkeypatch.setattr(grammar, "MAX_SECONDS_PER_TOKEN", 0)
    rig.finish()
    assert unread(free).outputs[0].token_ids == continuation([3], 16)
    with pytest.raises(RequestError, match=" s a token"):
        while unread(bound):
            pass
