"""What conversations cost on a model with recurrent state. The runner checks every slot that it is given."""

import random

import pytest

from jaxinfer.engine.speculation.ngram import NgramDrafter
from jaxinfer.engine.speculation.speculator import Speculator
from tests.engine.fake import EOS, FakeRunner, Rig, continuation, unread

SLACK = 64
OPEN_THOUGHT = [6, 6, 6, 6]


def text(seed, length):
    return random.Random(seed).choices(range(EOS - 1), k=length)


def hybrid(monkeypatch, slots=(8, 0), **settings):
    return Rig(monkeypatch, FakeRunner(pages=(1000,), seqs=2, slots=slots), max_model_len=16000, **settings)


class Agent:
    """It checks each reply, and that a prompt costs little more than the tokens that the engine has not seen."""

    def __init__(self, rig, seen, name):
        self.rig, self.seen, self.name, self.turns = rig, seen, name, 0
        self.history = [*text("system", 300), EOS]

    def add_message(self, length):
        self.turns += 1
        self.history += [*text(f"{self.name}{self.turns}", length), EOS]

    def ask(self, reply_tokens):
        prompt = self.history + OPEN_THOUGHT
        request = self.rig.add(prompt, max_tokens=reply_tokens)
        self.rig.finish()
        output = unread(request)
        reply = output.outputs[0].token_ids
        assert reply == continuation(prompt, reply_tokens)
        known = max((shared_length(prompt, earlier) for earlier in self.seen), default=0)
        assert output.num_cached_tokens >= known - SLACK
        self.seen.append(prompt + reply)
        return reply


def shared_length(one, other):
    return next(
        (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other))
    )


@pytest.mark.parametrize(
    "slots", [(8, 0), pytest.param((4, 6), marks=pytest.mark.slow)], ids=["on the device", "in swap space"]
)
def test_two_agents_whose_template_drops_reasoning_take_turns_and_compute_only_what_is_new(monkeypatch, slots):
    rig, seen = hybrid(monkeypatch, slots), []
    agents = [Agent(rig, seen, name) for name in "ab"]
    for turn in range(20):
        for agent in agents:
            agent.add_message(100 + turn)
            agent.history += [*agent.ask(90)[70:], EOS]


@pytest.mark.slow
@pytest.mark.parametrize("guesses", [0, 4])
def test_a_long_tool_loop_reuses_each_reply_and_then_falls_back_to_the_start_of_its_turn(monkeypatch, guesses):
    rig = hybrid(monkeypatch, (6, 0), speculator=guesses and Speculator(NgramDrafter(1, 3), guesses))
    agent = Agent(rig, [], "a")
    for _ in range(2):
        agent.add_message(200)
        without_reasoning = list(agent.history)
        for step in range(15):
            reply, result = agent.ask(100), [*text(step, 80), EOS]
            agent.history += OPEN_THOUGHT + reply + result
            without_reasoning += reply[70:] + result
        agent.history = without_reasoning
    assert bool(rig.stats.accepted_draft_tokens_total) == bool(guesses)


def test_prompts_that_share_a_document_read_it_twice_at_most(monkeypatch):
    rig, cached = hybrid(monkeypatch), []
    for question in range(4):
        request = rig.add(text("document", 500) + text(question, 100), max_tokens=2)
        rig.finish()
        cached.append(unread(request).num_cached_tokens)
    assert cached == [0, 0, 496, 496]


@pytest.mark.parametrize(("prefix_caching", "choices"), [(True, 5), (False, 2)])
def test_choices_read_only_the_end_of_their_prompt_again(monkeypatch, prefix_caching, choices):
    rig = hybrid(monkeypatch, prefix_caching=prefix_caching)
    rig.add(text(0, 500), n=choices, max_tokens=5)
    rig.finish()
    assert rig.tokens_computed() <= 500 + (choices - 1) * SLACK


def test_nothing_is_kept_without_prefix_caching(monkeypatch):
    rig = hybrid(monkeypatch, prefix_caching=False)
    for _ in range(2):
        request = rig.add(text(0, 200), max_tokens=40)
        rig.finish()
        assert unread(request).num_cached_tokens == 0


def test_a_preempted_request_goes_on_from_its_last_page_in_swap_space(monkeypatch):
    rig = Rig(monkeypatch, FakeRunner(pages=(12,), swap_pages=(16,), seqs=2, slots=(4, 2)))
    requests = [rig.add(text(seed, 30), max_tokens=150) for seed in range(2)]
    rig.finish()
    for request in requests:
        assert unread(request).outputs[0].token_ids == continuation(request.prompt_token_ids, 150)
    assert rig.stats.preemptions_total == 1
    assert rig.tokens_computed() < 2 * 179 + 16
