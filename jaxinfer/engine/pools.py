"""The pages of one kind of state: which are held, and which still hold a prefix worth reusing."""

from array import array
from collections import OrderedDict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxinfer.quant.encoding import PAGE_TOKENS


@dataclass
class PageTable:
    """One sequence's pages in one pool, by position."""

    pages: "array[int]" = field(default_factory=lambda: array("i"))
    first_held: int = 0
    """Earlier pages have left the window, and read 0."""
    published: int = 0


class SwapSpace:
    """Host copies of evicted pages, by key. The least recently used makes room."""

    def __init__(self, page_count: int) -> None:
        self._page_count = page_count
        self._pages: OrderedDict[bytes, int] = OrderedDict()
        self._busy: set[int] = set()

    def __contains__(self, key: bytes) -> bool:
        return key in self._pages

    def use(self, key: bytes) -> int:
        """The copy's page, which is not overwritten before `end_step`."""
        self._pages.move_to_end(key)
        self._busy.add(self._pages[key])
        return self._pages[key]

    def add(self, key: bytes) -> int | None:
        """The page to copy into, if a copy is needed and there is room."""
        if key in self._pages or len(self._busy) == self._page_count:
            return None
        is_full = len(self._pages) == self._page_count
        oldest = next(old for old, page in self._pages.items() if page not in self._busy) if is_full else None
        self._pages[key] = len(self._pages) if oldest is None else self._pages.pop(oldest)
        return self.use(key)

    def reorder(self, key: bytes, *, is_recent: bool) -> None:
        if key in self._pages and self._pages[key] not in self._busy:
            self._pages.move_to_end(key, last=is_recent)

    def end_step(self) -> None:
        self._busy.clear()

    def clear(self) -> None:
        self._pages.clear()
        self._busy.clear()


class KeyedPool:
    """A full page is published under a key that stands for every token up to its end, and from then on is only read.

    It stays in the cache after its last holder lets go, until the page is needed; then it moves to swap space. So a
    preempted sequence needs no state here: it comes back as a prefix hit, and recomputes whatever was lost.

    Keys may also be `stored` on disk. A page that is held for one of those has no key until it is filled.
    """

    needs_every_page = False
    """Whether a prefix is of use only up to its first missing page."""

    def __init__(self, page_count: int, swap_page_count: int) -> None:
        self.page_count = page_count
        self._holders = [0] * page_count
        self._empty = list(reversed(range(page_count)))
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._swap = SwapSpace(swap_page_count)
        self._swap_out: list[tuple[int, int]] = []
        self._swap_in: list[tuple[int, int]] = []
        self._demoted: set[int] = set()
        self._unfilled: list[tuple[bytes, int]] = []

    def __contains__(self, key: bytes) -> bool:
        return key in self._page_of or key in self._swap

    @property
    def free_pages(self) -> int:
        return len(self._empty) + len(self._idle)

    def page_of(self, key: bytes) -> int | None:
        return self._page_of.get(key)

    def worth_storing(self, keys: Sequence[bytes], pages: int, slots: Any, *, has_ended: bool) -> dict[int, bytes]:
        """By their places, those of a sequence's keys that let another go on after that many `pages`, or further."""
        raise NotImplementedError

    def take_unfilled(self) -> list[tuple[bytes, int]]:
        unfilled, self._unfilled = self._unfilled, []
        return unfilled

    def fill(self, page: int, key: bytes) -> None:
        if key not in self._page_of:
            self._publish(page, key)

    def take_moves(self) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
        """The copies out and in, as (page, swap page), that must come before the step being planned."""
        moves, self._swap_out, self._swap_in = (self._swap_out, self._swap_in), [], []
        self._swap.end_step()
        return moves

    def forget_prefixes(self) -> None:
        self._empty += self._idle
        for cache in (self._idle, self._page_of, self._key_of, self._swap, self._swap_out, self._swap_in):
            cache.clear()

    def _is_held(self, key: bytes) -> bool:
        return key in self._page_of and self._holders[self._page_of[key]] > 0

    def _hold(self, keys: Sequence[bytes]) -> list[int]:
        # Everything is claimed before any page is taken, since taking one evicts another.
        swapped = {key: self._swap.use(key) for key in keys if key not in self._page_of and key in self._swap}
        for page in (self._page_of[key] for key in keys if key in self._page_of):
            self._holders[page] += 1
            self._idle.pop(page, None)
            self._demoted.discard(page)
        for key, swap_page in swapped.items():
            self._publish(page := self._take(), key)
            self._swap_in.append((page, swap_page))
        stored = {key: self._take() for key in keys if key not in self._page_of}
        self._unfilled += stored.items()
        return [stored[key] if key in stored else self._page_of[key] for key in keys]

    def _publish(self, page: int, key: bytes) -> None:
        self._page_of[key], self._key_of[page] = page, key
        self._demoted.discard(page)

    def _refresh(self, key: bytes) -> None:
        self._swap.reorder(key, is_recent=True)
        if (page := self._page_of.get(key, -1)) in self._idle:
            self._idle.move_to_end(page)

    def _demote(self, key: bytes) -> None:
        """It is the next to be evicted, and is not worth a copy."""
        self._swap.reorder(key, is_recent=False)
        if (page := self._page_of.get(key, -1)) in self._idle:
            self._idle.move_to_end(page, last=False)
            self._demoted.add(page)

    def _drop(self, key: bytes | None) -> None:
        if key is not None and (page := self._page_of.get(key, -1)) in self._idle:
            del self._idle[page], self._page_of[key], self._key_of[page]
            self._empty.append(page)

    def _take(self) -> int:
        page = self._empty.pop() if self._empty else self._evict()
        self._holders[page] = 1
        return page

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        key = self._key_of.pop(page)
        del self._page_of[key]
        if page not in self._demoted and (swap_page := self._swap.add(key)) is not None:
            self._swap_out.append((page, swap_page))
        return page

    def _let_go(self, page: int, *, keep: bool) -> None:
        self._holders[page] -= 1
        if self._holders[page]:
            return
        if page in self._key_of and keep:
            self._idle[page] = None
            return
        if page in self._key_of:
            del self._page_of[self._key_of.pop(page)]
        self._empty.append(page)


class PagePool(KeyedPool):
    def __init__(self, page_count: int, swap_page_count: int, window: int | None) -> None:
        super().__init__(page_count, swap_page_count)
        self.window, self.needs_every_page = window, window is None

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // PAGE_TOKENS)

    def reusable_lengths(self, keys: Sequence[bytes], stored: Container[bytes]) -> set[int]:
        """The numbers of leading pages after which a sequence could go on: all that it would see there is cached."""
        lengths, last_missing = {0}, -1
        for index, key in enumerate(keys):
            if key not in self and key not in stored:
                if self.window is None:
                    break
                last_missing = index
            if last_missing < self._first_seen((index + 1) * PAGE_TOKENS):
                lengths.add(index + 1)
        return lengths

    def worth_storing(self, keys: Sequence[bytes], pages: int, slots: Any, *, has_ended: bool) -> dict[int, bytes]:
        first = self._first_seen(pages * PAGE_TOKENS)
        return dict(enumerate(keys[first:], first))

    def can_admit(self, keys: Sequence[bytes], tokens: int, step_tokens: int, spare_pages: int) -> bool:
        """Whether enough pages are free to reuse `keys`, read on to `tokens`, and leave some to spare."""
        first = self._first_seen(len(keys) * PAGE_TOKENS)
        held = self.pages_for(tokens) - first
        if self.window is not None:
            held = min(held, self.pages_for(self.window - 1 + step_tokens) + 1)
        shared = sum(map(self._is_held, keys[first:]))
        return held - shared + spare_pages <= self.free_pages

    def admit(self, keys: Sequence[bytes], tokens: int) -> PageTable:
        first = self._first_seen(len(keys) * PAGE_TOKENS)
        table = PageTable(array("i", [0] * first + self._hold(keys[first:])), first, len(keys))
        if self.window is None:
            self.grow(table, tokens)
        return table

    def can_grow(self, table: PageTable, tokens: int) -> bool:
        return self.pages_for(tokens) - len(table.pages) <= self.free_pages

    def grow(self, table: PageTable, tokens: int) -> None:
        while len(table.pages) * PAGE_TOKENS < tokens:
            table.pages.append(self._take())

    def publish(self, table: PageTable, keys: Sequence[bytes]) -> None:
        """Offers the first `len(keys)` pages for reuse."""
        for index in range(max(table.published, table.first_held), len(keys)):
            if keys[index] not in self._page_of:
                self._publish(table.pages[index], keys[index])
        table.published = len(keys)

    def slide(self, table: PageTable, position: int) -> bool:
        """Lets go of the pages that no token from `position` on can see, and says whether there were any."""
        before, first_seen = table.first_held, self._first_seen(position)
        while table.first_held < first_seen:
            self._let_go(table.pages[table.first_held], keep=True)
            table.pages[table.first_held] = 0
            table.first_held += 1
        return before < first_seen

    def release(self, table: PageTable, *, keep: bool) -> None:
        # Last page first, so that the end of a prefix is evicted before its start.
        for page in reversed(table.pages[table.first_held :]):
            self._let_go(page, keep=keep)

    def _first_seen(self, position: int) -> int:
        return 0 if self.window is None else max(0, position - self.window + 1) // PAGE_TOKENS
