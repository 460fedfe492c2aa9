"""Spends each step's token budget on the sequences whose computed tokens lag their known ones.

Steps run in the order they were scheduled, and a layer writes all of a step's keys before it reads any. So a page may
be shared as soon as a step is scheduled to fill it, and handed on as soon as no later step needs it. A
snapshot of recurrent state can be shared only from the step after the one that makes it.

A token that the last step is still drawing may count as known: it is *pending*. Whatever is computed from it is
published only once it has arrived, since a key is a hash of tokens.

A sequence whose prefix is on disk is admitted like any other, and sits out steps while it is *restoring*.
"""

from array import array
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, Generic, TypeVar

from jaxinfer.engine.disk_tier import DiskTier
from jaxinfer.engine.pools import PagePool, PageTable
from jaxinfer.engine.slots import SlotPool, Slots
from jaxinfer.engine.waiting import WaitingLine
from jaxinfer.models.chunk import pending_token
from jaxinfer.quant.encoding import PAGE_TOKENS
from jaxinfer.runtime.step import Chunk, PageMove


class TokenSequence:
    def __init__(self, token_ids: Iterable[int], max_length: int, cache_salt: bytes = b"") -> None:
        self.token_ids = array("i", token_ids)
        self.prompt_tokens = len(self.token_ids)
        self.length = len(self.token_ids)
        """It counts pending tokens too."""
        self.pending_readout = 0
        """Which of the last step's readouts draws its pending token, if it has one."""
        self.max_length = max_length
        self.cache_salt = cache_salt
        """Only sequences with the same salt share pages. Salted pages are not kept once their sequences end."""
        self.page_marks: Mapping[int, bytes] = {}
        """By page, what its key depends on beside its tokens: an adapter, or an image that starts there."""
        self.caller: Hashable = object()
        """The sequences of one caller have one share of the batch between them."""
        self.computed = 0
        """Tokens whose keys and values are in the cache, or will be once the steps in flight have run."""
        self.is_held = False
        """Its next token cannot be drawn yet, so its last known one is not computed."""
        self.steps_in_flight = 0
        self.cached_tokens: int | None = None
        """What the prefix cache supplied before its first step."""
        self.page_tables: list[PageTable] = []
        self.table_copies: list[Sequence[int]] = []
        """Its chunks share these, which are replaced and never changed."""
        self.room = 0
        """It is known to hold pages for this many tokens."""
        self.published_pages = 0
        self.slots: Slots | None = None
        self._page_keys: list[bytes] = []

    @property
    def lag(self) -> int:
        return self.length - self.computed

    @property
    def settled(self) -> int:
        """Where its next chunk starts. Recurrent state leaves guesses out, so it reads the right ones again."""
        return self.computed if self.slots is None else self.slots.settled

    @property
    def opening_tokens(self) -> int:
        """How much of the prompt other conversations are likely to share."""
        return 0

    @property
    def reusable_tokens(self) -> int:
        """The first position whose logits are still needed. The cache holds no logits, so reuse stops there."""
        return len(self.token_ids) - 1

    def make_inputs(self) -> Any:
        """For an encoder, what goes with each token beside its id."""
        return None

    def copy_tables(self) -> None:
        self.table_copies = [table.pages[:] for table in self.page_tables]

    def page_keys(self, tokens: int) -> list[bytes]:
        """For each full page of the first `tokens`, a collision-resistant hash of it and all before it."""
        keys = self._page_keys
        for start in range(len(keys) * PAGE_TOKENS, tokens - PAGE_TOKENS + 1, PAGE_TOKENS):
            before = (keys[-1] if keys else self.cache_salt) + self.page_marks.get(len(keys), b"")
            keys.append(sha256(before + self.token_ids[start : start + PAGE_TOKENS].tobytes()).digest())
        return keys[: tokens // PAGE_TOKENS]


S = TypeVar("S", bound=TokenSequence)


@dataclass(slots=True)
class Span(Generic[S]):
    """The positions that one sequence computes in a step: known tokens, then guesses at the next ones."""

    sequence: S
    start: int
    stop: int
    replayed: int = 0
    """How many tokens before `start` are computed again, for recurrent state."""
    guesses: Sequence[int] = ()

    @property
    def tokens(self) -> int:
        return self.replayed + self.stop - self.start + len(self.guesses)


class Scheduler(Generic[S]):
    def __init__(
        self,
        pools: Sequence[PagePool],
        slot_pool: SlotPool | None,
        max_num_seqs: int,
        token_budget: int,
        pipeline_depth: int = 1,
        disk: DiskTier[S] | None = None,
        reach: Callable[[S, int, int, int], int] | None = None,
    ) -> None:
        """`reach(sequence, start, stop, latest)` moves a span's end: back, or on to the latest that the step allows."""
        self.pools, self.slot_pool = pools, slot_pool
        self._all_pools: list[PagePool | SlotPool] = [*pools, slot_pool] if slot_pool else list(pools)
        self.token_budget = token_budget
        self.waiting = WaitingLine[S]()
        self.running: dict[S, None] = {}
        """Oldest first."""
        self.preemptions = 0
        self._max_running = min(max_num_seqs, token_budget)
        self._pipeline_depth = pipeline_depth
        self._disk, self._reach = disk, reach
        self._withheld = 0
        """What pacing has taken off this step's budget."""
        self._short_of_pages = False

    def add(self, sequence: S) -> None:
        self.waiting.add(sequence)

    def remove(self, sequence: S) -> None:
        self.waiting.discard(sequence)
        if sequence in self.running:
            self._release(sequence, has_ended=True)
        if self._disk:
            self._disk.forget(sequence)

    def schedule(self, pace: Callable[[list[Span[S]]], int] | None = None) -> list[Span[S]]:
        """Decodes come first. `pace` may then lower the step's budget, so that prompts do not hold them up for long."""
        self._short_of_pages, self._withheld = False, 0
        for index, pool in enumerate(self.pools):
            for sequence in self.running if pool.window else ():
                if pool.slide(sequence.page_tables[index], sequence.settled):
                    sequence.copy_tables()
        for sequence in self.running if self.slot_pool else ():
            if self.slot_pool and sequence.slots:
                self.slot_pool.renew(sequence.slots)
        for sequence in self._disk.begin_step() if self._disk else ():
            self._requeue(sequence)
        leaving = self._even_out_shares()
        ready = [each for each in self.running if each is not leaving and not self._is_restoring(each)]

        # A pipeline is kept full by giving each of its steps a share of the decodes.
        share = -(-len(self.running) // self._pipeline_depth)
        decoding = [each for each in ready if each.length - each.computed == 1 and not each.is_held][:share]
        spans, spent, reserved = [], 0, self._indivisible_tokens(ready)
        for sequence in decoding:
            # A sequence can give up its pages only once it has no step in flight.
            if self._short_of_pages and sequence.steps_in_flight and sequence is self._first_to_yield():
                continue
            if span := self._advance(sequence, 1, self.token_budget - reserved - spent):
                spans.append(span)
                spent += span.replayed + 1
        readers = [each for each in ready if each in self.running and each.length - each.computed > 1]
        if readers or self._may_start_beside(readers):
            budget = min(self.token_budget, pace(spans)) if pace else self.token_budget
            budget = max(budget, spent + bool(reserved))
            self._withheld = self.token_budget - budget
            spans += self._read_prompts(readers, budget - spent)
        return spans

    def make_room(self, sequence: S, tokens: int) -> bool:
        """Gives a running sequence pages for its first `tokens`, if enough are free."""
        tables = list(zip(self.pools, sequence.page_tables, strict=True))
        for pool, table in tables:
            if not pool.can_grow(table, tokens):
                return False
        for pool, table in tables:
            pool.grow(table, tokens)
        sequence.room = tokens + -tokens % PAGE_TOKENS
        sequence.copy_tables()
        return True

    def chunk_for(self, span: Span[S]) -> Chunk:
        sequence, first = span.sequence, span.start - span.replayed
        token_ids = sequence.token_ids[first : span.stop].tolist()
        if span.stop > len(sequence.token_ids):
            token_ids.append(pending_token(sequence.pending_readout))
        token_ids += span.guesses
        if (slots := sequence.slots) is None:
            return Chunk(token_ids, first, sequence.table_copies, 0, None, sequence.token_ids)
        unsettled = first + len(token_ids) - slots.settled
        tables = [*sequence.table_copies, (slots.source, slots.own)]
        return Chunk(token_ids, first, tables, unsettled, None, sequence.token_ids)

    def expect(self, span: Span[S], readout: int) -> None:
        """Counts the token that a readout draws after this span. Only the very next step may find it still pending."""
        span.sequence.length, span.sequence.pending_readout = span.stop + 1, readout

    def take_moves(self) -> tuple[list[PageMove], list[PageMove]]:
        """What must be swapped out, and then in, before the scheduled spans run."""
        swap_out, swap_in = [], []
        for index, pool in enumerate(self._all_pools):
            going, coming = pool.take_moves()
            swap_out += [PageMove(index, *move) for move in going]
            swap_in += [PageMove(index, *move) for move in coming]
        to_disk, from_disk = self._disk.take_moves() if self._disk else ([], [])
        return swap_out + to_disk, swap_in + from_disk

    def complete(self, span: Span[S], right_guesses: int = 0) -> None:
        """The span's step has run, and its sequence has been given the tokens that it drew."""
        sequence = span.sequence
        sequence.steps_in_flight -= 1
        sequence.computed += right_guesses
        if len(sequence.token_ids) > sequence.length:
            sequence.length = len(sequence.token_ids)
        if sequence.steps_in_flight and sequence.computed % PAGE_TOKENS == 0 and sequence in self.running:
            self._publish(sequence)

    def forget_cache(self) -> None:
        """For when the cache's contents can no longer be trusted. No step may be in flight."""
        for sequence in reversed(list(self.running)):
            self._preempt(sequence)
        for pool in self._all_pools:
            pool.forget_prefixes()
        if self._disk:
            self._disk.forget_steps()

    def _even_out_shares(self) -> S | None:
        """Preempts what a caller has beyond its share. One with a step in flight is returned, to sit this one out."""
        while self.waiting.is_unfair and not self._has_room(self.waiting.first()):
            if (sequence := self._first_to_yield()).steps_in_flight:
                return sequence
            self._preempt(sequence)
        return None

    def _indivisible_tokens(self, ready: list[S]) -> int:
        """What the oldest prompt must take in one step, if that is several tokens. Decodes leave it so much room."""
        reader = next((each for each in ready if each.lag > 1), None) if self._reach else None
        if reader is None or self._reach is None:
            return 0
        start = reader.computed
        tokens = self._reach(reader, start, start + 1, start + self.token_budget) - start
        return tokens if tokens > 1 else 0

    def _is_restoring(self, sequence: S) -> bool:
        return self._disk is not None and self._disk.is_restoring(sequence)

    def _first_to_yield(self) -> S:
        return self.waiting.first_to_yield(self.running)

    def _read_prompts(self, readers: list[S], budget: int) -> list[Span[S]]:
        """In order of arrival, except that a much shorter prompt may share the budget with those being read."""
        spans = []
        for index, sequence in enumerate(readers):
            sharers = len(readers) - index + self._may_start_beside(readers)
            if budget > 0 and (span := self._advance(sequence, -(-budget // sharers), budget)):
                spans.append(span)
                budget -= span.tokens

        spare_pages = self._spare_pages()
        while (
            budget > 0
            and self._may_start_beside(readers)
            and self._admit(sequence := self.waiting.first(), spare_pages)
        ):
            if self._is_restoring(sequence):
                continue
            readers.append(sequence)
            if span := self._advance(sequence, budget, budget):
                spans.append(span)
                budget -= span.tokens
        return spans

    def _may_start_beside(self, readers: list[S]) -> bool:
        if not self.waiting or self._short_of_pages or len(self.running) >= self._max_running:
            return False
        length = len(self.waiting.first().token_ids)
        return all(reader.lag == 0 or reader.lag >= 2 * length for reader in readers)

    def _spare_pages(self) -> int:
        """Newcomers leave a page for each sequence that may soon need one, or they would only be preempted."""
        return sum(each.max_length - len(each.token_ids) > PAGE_TOKENS for each in self.running)

    def _has_room(self, sequence: S) -> bool:
        if len(self.running) >= self._max_running:
            return False
        keys = sequence.page_keys(sequence.reusable_tokens)
        reused = keys[: max(set.intersection(*(pool.reusable_lengths(keys, ()) for pool in self._all_pools)))]
        return self._fits(reused, len(sequence.token_ids), self._spare_pages())

    def _fits(self, reused: Sequence[bytes], length: int, spare_pages: int) -> bool:
        has_pages = all(pool.can_admit(reused, length, self.token_budget, spare_pages) for pool in self.pools)
        return has_pages and (self.slot_pool is None or self.slot_pool.can_admit(reused))

    def _admit(self, sequence: S, spare_pages: int) -> bool:
        keys, length = sequence.page_keys(sequence.reusable_tokens), len(sequence.token_ids)
        stored: Sequence[Container[bytes]] | None = [()] * len(self._all_pools)
        if self._disk:
            stored = self._disk.search(sequence, self.waiting)
        if stored is None:
            return False
        lengths = [pool.reusable_lengths(keys, own) for pool, own in zip(self._all_pools, stored, strict=True)]
        reused = keys[: max(set.intersection(*lengths))]
        if not self._fits(reused, length, spare_pages) or (self._disk and self._disk.is_reading_any(reused)):
            return False
        if self.slot_pool:
            if self._is_snapshot_coming(keys[len(reused) :]):
                return False
            # Where the pages go further than the snapshot, this prompt parts from an earlier one, and so may others.
            parting = max(set.intersection(*lengths[:-1])) * PAGE_TOKENS if self.pools else 0
            own_keys, shared = sequence.page_keys(length - 1), (parting, sequence.opening_tokens)
            sequence.slots = self.slot_pool.admit(own_keys, len(reused), sequence.prompt_tokens, shared)

        self.waiting.note_start(sequence)
        self.running[sequence] = None
        sequence.page_tables = [pool.admit(reused, length) for pool in self.pools]
        sequence.computed, sequence.published_pages = len(reused) * PAGE_TOKENS, len(reused)
        if self._disk:
            self._disk.admit(sequence)
        return True

    def _is_snapshot_coming(self, keys: Sequence[bytes]) -> bool:
        """If it is, waiting for it costs less than computing the same tokens twice."""
        coming = {key for each in self.running if each.slots for key in each.slots.stops.values()}
        return not coming.isdisjoint(keys)

    def _advance(self, sequence: S, most_tokens: int, budget: int) -> Span[S] | None:
        """Schedules a sequence's next tokens."""
        start, slots, replayed = sequence.computed, sequence.slots, 0
        if slots:
            replayed = start - slots.settled
        stop = min(sequence.length - sequence.is_held, start + most_tokens, start + budget - replayed)
        if slots and slots.stops:
            stop = min(stop, *slots.stops)
        if self._reach:
            stop = self._reach(sequence, start, stop, start + budget + self._withheld)
        if stop <= start or (stop > sequence.room and not self._preempt_for(sequence, stop)):
            return None

        if sequence.cached_tokens is None:
            sequence.cached_tokens = start
        sequence.computed = stop
        sequence.steps_in_flight += 1
        if self.slot_pool and slots:
            # A decode that passes the end of a page stops its state there, so that it can be kept.
            page_end = stop - stop % PAGE_TOKENS
            self.slot_pool.write(slots, page_end if replayed and page_end > slots.settled else stop)
        if stop // PAGE_TOKENS > sequence.published_pages or replayed:
            self._publish(sequence)
        return Span(sequence, start, stop, replayed)

    def _preempt_for(self, sequence: S, tokens: int) -> bool:
        """As `make_room`, but preempts others, or the sequence itself, if it needs their pages."""
        while sequence in self.running:
            if self.make_room(sequence, tokens):
                return True
            self._short_of_pages = True
            if (yielding := self._first_to_yield()).steps_in_flight:
                break
            self._preempt(yielding)
        return False

    def _publish(self, sequence: S) -> None:
        """Gives keys to the pages and the state that its scheduled steps make, as far as their tokens have arrived."""
        keys = sequence.page_keys(min(sequence.computed, len(sequence.token_ids)))
        sequence.published_pages = len(keys)
        for pool, table in zip(self.pools, sequence.page_tables, strict=True):
            pool.publish(table, keys)
        if self.slot_pool and sequence.slots:
            self.slot_pool.name(sequence.slots, keys)

    def _preempt(self, sequence: S) -> None:
        self._requeue(sequence)
        self.preemptions += 1

    def _requeue(self, sequence: S) -> None:
        self._release(sequence, has_ended=False)
        sequence.computed = 0
        self.waiting.add(sequence, in_front=True)

    def _release(self, sequence: S, *, has_ended: bool) -> None:
        keep = not (has_ended and sequence.cache_salt)
        del self.running[sequence]
        self.waiting.note_stop(sequence)
        for pool, table in zip(self.pools, sequence.page_tables, strict=True):
            pool.release(table, keep=keep)
        if self.slot_pool and sequence.slots:
            self.slot_pool.release(sequence.slots, keep=keep)
        if self._disk:
            self._disk.release(sequence, has_ended=has_ended)
        sequence.page_tables, sequence.slots, sequence.room = [], None, 0
