"""Decides how many tokens each decode should guess, from how often guesses are right and what they cost."""

import logging
from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import Protocol

from jaxinfer.engine.costs import StepCosts
from jaxinfer.engine.request import Choice
from jaxinfer.engine.scheduler import Scheduler, Span
from jaxinfer.errors import RequestError
from jaxinfer.runtime.runner import Pending
from jaxinfer.runtime.step import Step

logger = logging.getLogger(__name__)

_SIZES_COMPARED = 16
_WORTHWHILE_GAIN = 1.03


class Drafter(Protocol):
    def chances(self, choice: Choice, most: int) -> list[float]:
        """For each guess that it could make, the chance that it is right if those before it are."""
        ...

    def seconds_per_guess(self, choices: int) -> float:
        """What it costs for this many choices to guess one token further."""
        ...

    def guess(self, choices: Sequence[Choice], counts: Sequence[int]) -> list[list[int]]:
        """At most `counts` tokens for each."""
        ...

    def observe(self, step: Step, spans: Sequence[Span[Choice]], pending: Pending) -> None:
        """Called after each step, once its tokens are known."""
        return

    def close(self) -> None: ...


class HitRate:
    """A recent average that starts at, and with no news drifts back to, a rate that is worth a try."""

    def __init__(self) -> None:
        self._hits = self._trials = 0.0

    @property
    def value(self) -> float:
        return (self._hits + 0.6) / (self._trials + 1)

    def record(self, is_hit: bool) -> None:
        self.fade(0.95)
        self._hits += is_hit
        self._trials += 1

    def fade(self, share_kept: float) -> None:
        self._hits *= share_kept
        self._trials *= share_kept


class Speculator:
    def __init__(self, drafter: Drafter, most_guesses: int) -> None:
        self._drafter = drafter
        self._most_guesses = most_guesses

    @property
    def is_on(self) -> bool:
        return self._most_guesses > 0

    def add_guesses(self, spans: Sequence[Span[Choice]], scheduler: Scheduler[Choice], costs: StepCosts) -> None:
        """Fills what is left of the budget and of the pools. A step that reads a prompt has a better use for both."""
        if not self._most_guesses or any(span.stop - span.start > 1 or span.sequence.lag for span in spans):
            return
        spare_tokens = scheduler.token_budget - sum(span.tokens for span in spans)
        counts = self._best_counts([span.sequence for span in spans], spare_tokens, costs)
        wanted = {
            index: count
            for index, (span, count) in enumerate(zip(spans, counts, strict=True))
            if count and scheduler.make_room(span.sequence, span.stop + count)
        }
        try:
            guessed = self._drafter.guess([spans[index].sequence for index in wanted], list(wanted.values()))
            for index, guesses in zip(wanted, guessed, strict=True):
                spans[index].guesses = spans[index].sequence.admissible(guesses)
        except RequestError:
            pass  # A grammar cannot be followed. Its own request fails when it gets there.
        except Exception as error:
            self._give_up(error)

    def observe(self, step: Step, spans: Sequence[Span[Choice]], pending: Pending) -> None:
        try:
            if self._most_guesses:
                self._drafter.observe(step, spans, pending)
        except Exception as error:
            self._give_up(error)

    def close(self) -> None:
        self._drafter.close()

    def _give_up(self, error: Exception) -> None:
        logger.warning("Speculation is now off, since guessing failed: %s", error)
        self._most_guesses = 0

    def _best_counts(self, choices: Sequence[Choice], spare_tokens: int, costs: StepCosts) -> list[int]:
        """Takes guesses from the likeliest down, as far as gives the most tokens per second."""
        offers = []
        for index, choice in enumerate(choices):
            most = min(self._most_guesses, choice.most_guesses)
            chances = self._drafter.chances(choice, most) if most > 0 else []
            offers += [(chance, index) for chance in accumulate(chances, mul)]
        offers = sorted(offers, key=lambda offer: -offer[0])[:spare_tokens]
        best = counts = [0] * len(choices)
        curve = costs.curve()
        if not offers or not curve.at_least(len(choices)):
            return best

        best_rate = _WORTHWHILE_GAIN * len(choices) / curve.at_least(len(choices))
        expected_tokens = float(len(choices))
        stride = -(-len(offers) // _SIZES_COMPARED)
        for start in range(0, len(offers), stride):
            counts = list(counts)
            for chance, index in offers[start : start + stride]:
                counts[index] += 1
                expected_tokens += chance
            guessing = max(counts) * self._drafter.seconds_per_guess(len(counts) - counts.count(0))
            # With recurrent state, the next step computes the right guesses again.
            tokens = sum(counts) + (round(expected_tokens) if choices[0].slots else len(choices))
            if (rate := expected_tokens / (curve.at_least(tokens) + guessing)) > best_rate:
                best, best_rate = counts, rate
        return best
