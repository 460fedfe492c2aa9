"""The sequences that wait to run, and whose turn it is. Callers share the batch evenly, however much each asks for."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator, Reversible
from itertools import chain
from typing import Generic, Protocol, TypeVar


class _Owned(Protocol):
    caller: Hashable


S = TypeVar("S", bound=_Owned)


class WaitingLine(Generic[S]):
    """The caller with the fewest running sequences goes next, and equals take turns."""

    def __init__(self) -> None:
        self._lines: OrderedDict[Hashable, OrderedDict[S, None]] = OrderedDict()
        self._running: Counter[Hashable] = Counter()

    def __bool__(self) -> bool:
        return bool(self._lines)

    def __iter__(self) -> Iterator[S]:
        return chain.from_iterable(self._lines.values())

    def add(self, sequence: S, *, in_front: bool = False) -> None:
        line = self._lines.setdefault(sequence.caller, OrderedDict())
        line[sequence] = None
        if in_front:
            line.move_to_end(sequence, last=False)
            self._lines.move_to_end(sequence.caller, last=False)

    def discard(self, sequence: S) -> None:
        if (line := self._lines.get(sequence.caller)) is not None:
            line.pop(sequence, None)
            if not line:
                del self._lines[sequence.caller]

    def first(self) -> S:
        """It looks no further than the first caller with nothing running, so a long line costs nothing."""
        best = next(iter(self._lines))
        for caller in self._lines:
            if self._running[caller] < self._running[best]:
                best = caller
            if not self._running[best]:
                break
        return next(iter(self._lines[best]))

    def note_start(self, sequence: S) -> None:
        self._lines.move_to_end(sequence.caller)
        self.discard(sequence)
        self._running[sequence.caller] += 1

    def note_stop(self, sequence: S) -> None:
        self._running[sequence.caller] -= 1
        if not self._running[sequence.caller]:
            del self._running[sequence.caller]

    @property
    def is_unfair(self) -> bool:
        """Whether the first in line would still have no more than another caller, after taking a place from it."""
        return bool(self) and max(self._running.values(), default=0) >= self._running[self.first().caller] + 2

    def first_to_yield(self, running: Reversible[S]) -> S:
        """The newest sequence of the callers that have the most."""
        most = max(self._running.values())
        return next(each for each in reversed(running) if self._running[each.caller] == most)
