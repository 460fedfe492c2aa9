"""Spends each step's token budget on the sequences whose computed tokens lag their known ones.

Steps run in the order they were scheduled, and a layer writes all of a step's keys before it reads any. So a page may
be shared as soon as a step is scheduled to fill it, and handed on as soon as no later step needs it.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from jaxinfer.engine.page_pool import PagePool
from jaxinfer.engine.sequence import TokenSequence
from jaxinfer.runtime.step import Chunk, PageMove

S = TypeVar("S", bound=TokenSequence)


@dataclass
class Span(Generic[S]):
    """The positions that one sequence computes in a step: known tokens, then guesses at the next ones."""

    sequence: S
    start: int
    stop: int
    guesses: Sequence[int] = ()


class Scheduler(Generic[S]):
    def __init__(
        self, pools: Sequence[PagePool], max_num_seqs: int, token_budget: int, pipeline_depth: int = 1
    ) -> None:
        self.pools = pools
        self.token_budget = token_budget
        self.waiting: OrderedDict[S, None] = OrderedDict()
        self.running: dict[S, None] = {}
        """Oldest first."""
        self.preemptions = 0
        self._max_running = min(max_num_seqs, token_budget)
        self._pipeline_depth = pipeline_depth
        self._page_tokens = pools[0].page_tokens
        self._short_of_pages = False

    def add(self, sequence: S) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: S) -> None:
        self.waiting.pop(sequence, None)
        if sequence in self.running:
            self._release(sequence, keep=not sequence.cache_salt)

    def schedule(self, pace: Callable[[list[Span[S]]], int] | None = None) -> list[Span[S]]:
        """Decodes come first. `pace` may then lower the step's budget, so that prompts do not hold them up for long."""
        self._short_of_pages = False
        for index, pool in enumerate(self.pools):
            for sequence in self.running if pool.window else ():
                pool.slide(sequence.page_tables[index], sequence.computed)

        # A pipeline is kept full by giving each of its steps a share of the decodes.
        share = -(-len(self.running) // self._pipeline_depth)
        decoding = [sequence for sequence in self.running if sequence.lag == 1][:share]
        spans = [span for sequence in decoding if (span := self._advance(sequence, 1))]
        readers = [sequence for sequence in self.running if sequence.lag > 1]
        if readers or self._may_start_beside(readers):
            budget = min(self.token_budget, pace(spans)) if pace else self.token_budget
            spans += self._read_prompts(readers, budget - len(spans))
        return spans

    def make_room(self, sequence: S, tokens: int) -> bool:
        """Gives a running sequence pages for its first `tokens`, if enough are free."""
        tables = list(zip(self.pools, sequence.page_tables, strict=True))
        if not all(pool.can_grow(table, tokens) for pool, table in tables):
            return False
        for pool, table in tables:
            pool.grow(table, tokens)
        return True

    def chunk_for(self, span: Span[S]) -> Chunk:
        token_ids = [*span.sequence.token_ids[span.start : span.stop], *span.guesses]
        pages = self.pools[0].pages_for(span.start + len(token_ids))
        return Chunk(token_ids, span.start, [table.pages[:pages] for table in span.sequence.page_tables])

    def take_moves(self) -> tuple[list[PageMove], list[PageMove]]:
        """What must be swapped out, and then in, before the scheduled spans run."""
        swap_out, swap_in = [], []
        for index, pool in enumerate(self.pools):
            going, coming = pool.take_moves()
            swap_out += [PageMove(index, *move) for move in going]
            swap_in += [PageMove(index, *move) for move in coming]
        return swap_out, swap_in

    def complete(self, span: Span[S], right_guesses: int = 0) -> None:
        span.sequence.steps_in_flight -= 1
        span.sequence.computed += right_guesses

    def forget_cache(self) -> None:
        """For when the cache's contents can no longer be trusted. No step may be in flight."""
        for sequence in reversed(list(self.running)):
            self._preempt(sequence)
        for pool in self.pools:
            pool.forget_prefixes()

    def _read_prompts(self, readers: list[S], budget: int) -> list[Span[S]]:
        """In order of arrival, except that a much shorter prompt may share the budget with those being read."""
        spans = []
        for index, sequence in enumerate(readers):
            sharers = len(readers) - index + self._may_start_beside(readers)
            if budget > 0 and (span := self._advance(sequence, -(-budget // sharers))):
                spans.append(span)
                budget -= span.stop - span.start

        # Newcomers leave a page for each sequence that may soon need one, or they would only be preempted.
        spare_pages = sum(each.max_length - len(each.token_ids) > self._page_tokens for each in self.running)
        while (
            budget > 0
            and self._may_start_beside(readers)
            and self._admit(sequence := next(iter(self.waiting)), spare_pages)
        ):
            readers.append(sequence)
            if span := self._advance(sequence, budget):
                spans.append(span)
                budget -= span.stop - span.start
        return spans

    def _may_start_beside(self, readers: list[S]) -> bool:
        if not self.waiting or self._short_of_pages or len(self.running) >= self._max_running:
            return False
        length = len(next(iter(self.waiting)).token_ids)
        return all(reader.lag == 0 or reader.lag >= 2 * length for reader in readers)

    def _admit(self, sequence: S, spare_pages: int) -> bool:
        keys = sequence.page_keys(sequence.reusable_tokens, self._page_tokens)
        keys = keys[: max(set.intersection(*(pool.reusable_lengths(keys) for pool in self.pools)))]
        length = len(sequence.token_ids)
        for pool in self.pools:
            if pool.pages_to_admit(keys, length, self.token_budget) + spare_pages > pool.free_pages:
                return False

        del self.waiting[sequence]
        self.running[sequence] = None
        sequence.page_tables = [pool.reuse(keys) for pool in self.pools]
        sequence.computed = len(keys) * self._page_tokens
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        for pool, table in zip(self.pools, sequence.page_tables, strict=True):
            if pool.window is None:
                pool.grow(table, length)
        return True

    def _advance(self, sequence: S, most_tokens: int) -> Span[S] | None:
        """Schedules a sequence's next tokens, preempting the newest sequences if it needs their pages."""
        span = Span(sequence, sequence.computed, sequence.computed + min(sequence.lag, most_tokens))
        while sequence in self.running and not self.make_room(sequence, span.stop):
            self._short_of_pages = True
            newest = next(reversed(self.running))
            if newest.steps_in_flight:
                return None
            self._preempt(newest)
        if sequence not in self.running:
            return None

        sequence.computed = span.stop
        sequence.steps_in_flight += 1
        for pool, table in zip(self.pools, sequence.page_tables, strict=True):
            if table.published < span.stop // self._page_tokens:
                pool.publish(table, sequence.page_keys(span.stop, self._page_tokens))
        return span

    def _preempt(self, sequence: S) -> None:
        self._release(sequence, keep=True)
        sequence.computed = 0
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)
        self.preemptions += 1

    def _release(self, sequence: S, *, keep: bool) -> None:
        del self.running[sequence]
        for pool, table in zip(self.pools, sequence.page_tables, strict=True):
            pool.release(table, keep=keep)
        sequence.page_tables = []
