"""How long a step takes on this machine, by its number of tokens, learnt from the steps that have run."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

# While streams are running, a step that also reads prompts may take the longest of these.
_PACE_SECONDS = 0.25
_PACE_IN_DECODE_STEPS = 3
_PACE_IN_SMALLEST_STEPS = 1.5
_LEAST_PROMPT_TOKENS = 15

_SAMPLES = 5
_SHORTEST_MEMORY_STEPS = 32


@dataclass
class _Timings:
    seconds: deque[float] = field(default_factory=lambda: deque(maxlen=_SAMPLES))
    trusted_until_step: int = 0


class StepCosts:
    """Timings expire, and the sooner the fewer they are, so that one slow step does not rule out its size for good."""

    def __init__(self) -> None:
        self._steps = 0
        self._timings: dict[int, _Timings] = {}

    def record(self, tokens: int, seconds: float) -> None:
        self._steps += 1
        timings = self._timings.setdefault(_size_class(tokens), _Timings())
        timings.seconds.append(seconds)
        timings.trusted_until_step = self._steps + (_SHORTEST_MEMORY_STEPS << len(timings.seconds))

    def curve(self) -> "CostCurve":
        # Noise only ever adds time.
        trusted = (item for item in self._timings.items() if item[1].trusted_until_step > self._steps)
        return CostCurve({size: min(timings.seconds) for size, timings in trusted})


@dataclass(frozen=True)
class CostCurve:
    seconds_by_size: dict[int, float]

    def at_least(self, tokens: int) -> float:
        """A size with no timing is given the lowest plausible one, so that it gets tried."""
        size = _size_class(tokens)
        if size in self.seconds_by_size:
            return self.seconds_by_size[size]
        return max((seconds * min(1, size / known) for known, seconds in self.seconds_by_size.items()), default=0)

    def paced_tokens(self, decodes: int, buckets: Sequence[int]) -> int:
        """The size of a step that reads prompts without holding up its decodes for long."""
        # A step is padded to a bucket, so it may as well fill one; powers of two bridge the gaps between few buckets.
        sizes = sorted({*buckets, *(1 << bit for bit in range(buckets[-1].bit_length()))})
        smallest = next((size for size in sizes if size >= decodes + _LEAST_PROMPT_TOKENS), buckets[-1])
        limit_seconds = max(
            _PACE_SECONDS,
            _PACE_IN_DECODE_STEPS * self.at_least(decodes),
            _PACE_IN_SMALLEST_STEPS * self.at_least(smallest),
        )
        return max([smallest, *(size for size in sizes if self._may_be_within(size, limit_seconds))])

    def _may_be_within(self, tokens: int, limit_seconds: float) -> bool:
        """Whether it is worth a try: nothing says that it takes longer, and it cannot take twice as long."""
        timings = self.seconds_by_size.items()
        at_most = min((seconds * max(1, tokens / known) for known, seconds in timings), default=math.inf)
        return self.at_least(tokens) <= limit_seconds and at_most <= 2 * limit_seconds


def _size_class(tokens: int) -> int:
    """Rounded up to three significant bits: 1 to 8, 10, 12, 14, 16, 20..."""
    spacing = 1 << max(0, tokens.bit_length() - 3)
    return -(-tokens // spacing) * spacing
