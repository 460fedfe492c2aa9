"""The slots of recurrent state: one for each running sequence, and the rest for snapshots.

Recurrent state cannot go back, so a prefix can be reused only from a position where it was kept. A step reads one slot
and may write another. So a snapshot is a slot that its sequence has moved on from, and neither taking nor restoring one
copies anything.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from jaxinfer.engine.pools import KeyedPool
from jaxinfer.quant.encoding import PAGE_TOKENS

# A template may write the end of this prompt differently in the next one, as when it drops an opened thought.
REWRITTEN_TOKENS = 32
# Fewer tokens than this are computed again sooner than another snapshot is kept.
_WORTH_KEEPING_TOKENS = 64


@dataclass
class Slots:
    """One sequence's place in the pool."""

    own: int
    source: int
    """Where its state is: in its own slot, or in a snapshot that it holds until a step has read it."""
    settled: int
    """The tokens in that state, once the steps in flight have run."""
    stops: dict[int, bytes]
    """The positions ahead that are worth a snapshot, in order, with their keys."""
    anchors: set[bytes]
    is_written: bool = False
    """Whether a step that writes its own slot has been scheduled since `source` was set."""
    key: bytes | None = None
    """That step's, if it ends on a page and its tokens are known."""
    passing: bytes | None = None
    """A snapshot that it keeps only until its next. The last of these marks the end of its reply."""
    made: list[bytes] = field(default_factory=list)


class SlotPool(KeyedPool):
    """Snapshots are kept under the keys of the pages that they follow, and spill to swap space as pages do.

    An *anchor* is a snapshot that a later prompt may fall back to from far ahead: the end of the system prompt, a point
    where prompts part, or the start of a turn whose reasoning the template will drop. The others only link one step of
    an agent's tool loop to the next, and are the first to go once the loop has passed them.
    """

    def __init__(self, slot_count: int, swap_count: int, *, keeps_snapshots: bool) -> None:
        super().__init__(slot_count, swap_count)
        self._keeps_snapshots = keeps_snapshots
        self._anchors: set[bytes] = set()

    def reusable_lengths(self, keys: Sequence[bytes], stored: Container[bytes]) -> set[int]:
        stored = stored if self._keeps_snapshots else ()  # There may be no slot to read one into.
        return {0, *(count for count, key in enumerate(keys, 1) if key in self or key in stored)}

    def worth_storing(self, keys: Sequence[bytes], pages: int, slots: Slots, *, has_ended: bool) -> dict[int, bytes]:
        wanted = {*keys[:pages][-1:], *slots.made, slots.passing if has_ended else None}
        return {at: key for at, key in enumerate(keys) if key in wanted or key in self._anchors}

    def can_admit(self, keys: Sequence[bytes]) -> bool:
        return self.free_pages >= 1 + sum(not self._is_held(key) for key in keys[-1:])

    def admit(self, keys: Sequence[bytes], reused: int, prompt_tokens: int, shared_tokens: Sequence[int]) -> Slots:
        """Starts after the first `reused` of a sequence's keys. Other prompts may share its first `shared_tokens`."""
        start = reused * PAGE_TOKENS
        self._reorder([key for key in keys[:reused] if key in self])
        sources = self._hold(keys[:reused][-1:])
        own = self._take()

        def stops_at(*positions: int) -> dict[int, bytes]:
            pages = sorted(position // PAGE_TOKENS for position in positions if self._keeps_snapshots)
            return {count * PAGE_TOKENS: keys[count - 1] for count in pages if reused < count <= len(keys)}

        shared = [position for position in shared_tokens if position >= start + _WORTH_KEEPING_TOKENS]
        stops = stops_at(*shared, prompt_tokens - REWRITTEN_TOKENS)
        is_in_loop = reused and keys[reused - 1] not in self._anchors
        anchors = stops_at(*shared) if is_in_loop else stops
        return Slots(own, sources[0] if sources else own, start, stops, set(anchors.values()))

    def write(self, slots: Slots, settled: int) -> None:
        """A step is scheduled to bring the state to `settled` tokens."""
        slots.settled, slots.is_written, slots.key = settled, True, None

    def name(self, slots: Slots, keys: Sequence[bytes]) -> None:
        """The state being written may become a snapshot, if it ends with the last of these pages."""
        if self._keeps_snapshots and keys and slots.settled == len(keys) * PAGE_TOKENS:
            slots.key = keys[-1]

    def renew(self, slots: Slots) -> None:
        """What the last step wrote becomes the next one's source, and a snapshot if there is a slot to move on to."""
        if not slots.is_written:
            return
        self._end_write(slots)
        if self._is_worth_keeping(slots) and self.free_pages:
            self._keep(slots)
            slots.own = self._take()
        slots.stops.pop(slots.settled, None)

    def release(self, slots: Slots, *, keep: bool) -> None:
        is_written = slots.is_written
        self._end_write(slots)
        if is_written and self._is_worth_keeping(slots):
            self._keep(slots)
        self._let_go(slots.own, keep=True)
        for key in () if keep else (*slots.made, slots.passing):
            self._drop(key)

    def _end_write(self, slots: Slots) -> None:
        if slots.source != slots.own:
            self._let_go(slots.source, keep=True)
        slots.source, slots.is_written = slots.own, False

    def _is_worth_keeping(self, slots: Slots) -> bool:
        """If it is, the snapshot that it replaces is dropped, so that its slot can be used."""
        if slots.key in slots.anchors:
            self._anchors = {key for key in self._anchors if key in self} | {slots.key}
        if slots.key is None or slots.key in self:
            return False
        if slots.passing not in self._anchors:
            self._drop(slots.passing)
        slots.passing = None
        return True

    def _keep(self, slots: Slots) -> None:
        assert slots.key is not None
        self._publish(slots.own, slots.key)
        if slots.settled in slots.stops:
            slots.made.append(slots.key)
        else:
            slots.passing = slots.key

    def _reorder(self, path: list[bytes]) -> None:
        """Of the snapshots that lead to a new prompt, its first and last anchors may be needed again."""
        anchors = [key for key in path if key in self._anchors]
        for key in path[:-1]:
            if key not in self._anchors:
                self._demote(key)
        for key in anchors[:1] + anchors[-1:]:
            self._refresh(key)
