"""The pools' last tier, below swap space: files that outlive the process.

A page reaches the disk, or comes back, through a few *transit* pages at the end of its pool's swap space. Steps copy
to and from those as they do for any swap, and two threads do all that touches a file. All else here runs on the
engine's thread.
"""

import logging
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from jaxinfer.engine.pools import KeyedPool
from jaxinfer.engine.slots import REWRITTEN_TOKENS
from jaxinfer.quant.encoding import PAGE_TOKENS
from jaxinfer.runtime.prompt_files import Entry, PromptFiles, Write
from jaxinfer.runtime.step import PAGES_PER_MOVE, PageMove, Step

if TYPE_CHECKING:
    from jaxinfer.engine.scheduler import TokenSequence

S = TypeVar("S", bound="TokenSequence")

STALL_SECONDS = 10.0
"""Nothing waits longer than this for one piece of work on the disk."""
CLOSING_SECONDS = 10.0

# Each page counts as used a little before the one that it follows, so that a prefix is evicted from its end.
_NANOSECONDS_PER_PAGE = 1000
_SEARCHES_AT_ONCE = 32

logger = logging.getLogger(__name__)


class Worker:
    """A thread that does jobs in order. It is a daemon, so that a hung disk cannot keep the process from ending."""

    def __init__(self, name: str, has_news: threading.Event) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], Any] | None] = queue.SimpleQueue()
        self._results: deque[Any] = deque()
        self._receivers: deque[Callable[[Any], None]] = deque()
        self._has_news, self._is_closed = has_news, False
        self._started: float | None = None
        threading.Thread(target=self._run, name=name, daemon=True).start()

    @property
    def is_busy(self) -> bool:
        return bool(self._receivers) and not self.is_stalled

    @property
    def is_stalled(self) -> bool:
        return (started := self._started) is not None and time.monotonic() - started > STALL_SECONDS

    def submit(self, job: Callable[[], Any], receive: Callable[[Any], None]) -> None:
        """`collect` gives the job's result to `receive`, or None if it failed."""
        self._receivers.append(receive)
        self._jobs.put(job)

    def collect(self) -> None:
        while self._results:
            self._receivers.popleft()(self._results.popleft())

    def close(self) -> None:
        self._is_closed = True
        self._receivers.clear()
        self._jobs.put(None)

    def _run(self) -> None:
        level = logging.WARNING
        while (job := self._jobs.get()) and not self._is_closed:
            self._started, result = time.monotonic(), None
            try:
                result = job()
            except Exception as error:
                logger.log(level, "The prompt cache on disk failed: %r", error)
                level = logging.DEBUG
            self._started = None
            self._results.append(result)
            self._has_news.set()


@dataclass(eq=False)
class _Search:
    found: list[set[bytes]] | None = None
    """For each pool, the keys on disk. None until the answer comes."""
    met_damage: bool = False


@dataclass(eq=False)
class _Restore:
    search: _Search
    pages: dict[Entry, int]
    """The device's pages that still wait for their contents."""
    unread: list[deque[Entry]]
    has_failed: bool = False


@dataclass
class _Reading:
    """How much of a running sequence's prompt has been offered to the disk."""

    start_ns: int
    reused_pages: int
    replaces: bool
    """Beside one damaged file there may be more, so what it computes is written even where a file is there."""
    offered_pages: int = 0


class _Landed(NamedTuple):
    restore: _Restore
    entry: Entry
    swap_page: int


@dataclass
class _Lane:
    """One pool's way to the disk."""

    pool: KeyedPool
    free_out: list[int]
    free_in: list[int]
    unwritten: dict[bytes, int] = field(default_factory=dict)
    """Keys that the disk lacks, with their times of use."""


class DiskTier(Generic[S]):
    def __init__(self, files: PromptFiles, pools: Sequence[KeyedPool], transit_pages: Sequence[range]) -> None:
        self._files = files
        self._lanes = [
            _Lane(pool, list(pages[::2]), list(pages[1::2])) for pool, pages in zip(pools, transit_pages, strict=True)
        ]
        self._has_news = threading.Event()
        self._reader, self._writer = (Worker(f"jaxinfer-prompt-{job}", self._has_news) for job in ("read", "write"))
        self._searches: dict[S, _Search] = {}
        self._restores: dict[S, _Restore] = {}
        self._readings: dict[S, _Reading] = {}
        self._landed: list[_Landed] = []
        self._moves_out: list[PageMove] = []
        self._leaving: dict[PageMove, Write] = {}
        self._arriving: set[PageMove] = set()
        """These two hold the copies of steps that have not yet run."""
        self._hits = 0
        self._deadline = math.inf
        self._writer.submit(files.trim, lambda _: None)

    @property
    def is_busy(self) -> bool:
        """Whether further turns would move anything on."""
        has_work = self._has_copies or self._reader.is_busy or self._writer.is_busy
        return has_work and time.monotonic() < self._deadline

    @property
    def totals(self) -> dict[str, int]:
        return {
            "prompt_cache_disk_hits_total": self._hits,
            "prompt_cache_disk_read_bytes_total": self._files.read_bytes,
            "prompt_cache_disk_written_bytes_total": self._files.written_bytes,
            "prompt_cache_disk_errors_total": self._files.damaged_files + (not self._files.is_writable),
        }

    def wait(self, seconds: float) -> None:
        if not self._has_copies:
            self._has_news.wait(seconds)

    def begin_closing(self) -> None:
        self._deadline = time.monotonic() + CLOSING_SECONDS

    def close(self) -> None:
        self._reader.close()
        self._writer.close()

    def search(self, sequence: S, behind: Iterable[S]) -> Sequence[set[bytes]] | None:
        """For each pool, its keys that are on disk; None until that is known. Those behind it are asked about too."""
        nothing = [set[bytes]()] * len(self._lanes)
        if self._reader.is_stalled:
            return nothing
        if sequence not in self._searches:
            by_prompt: dict[bytes, _Search] = {}
            for each in (sequence, *islice(behind, _SEARCHES_AT_ONCE)):
                if each not in self._searches:
                    keys = each.page_keys(each.reusable_tokens)
                    if (last := b"".join(keys[-1:])) not in by_prompt:
                        by_prompt[last] = self._start_search(keys)
                    self._searches[each] = by_prompt[last]
        return self._searches[sequence].found

    def is_restoring(self, sequence: S) -> bool:
        return sequence in self._restores

    def is_reading_any(self, keys: Sequence[bytes]) -> bool:
        wanted = set(keys) if self._restores else ()
        return any(entry.key in wanted for restore in self._restores.values() for entry in restore.pages)

    def admit(self, sequence: S) -> None:
        """It restores until the pages that the pools just gave it for keys on disk are filled."""
        pages = {
            Entry(index, key): page for index, lane in enumerate(self._lanes) for key, page in lane.pool.take_unfilled()
        }
        search = self._searches.get(sequence) or _Search()
        if pages:
            unread = [deque(entry for entry in pages if entry.pool == index) for index in range(len(self._lanes))]
            self._restores[sequence] = _Restore(search, pages, unread)
        else:
            self._searches.pop(sequence, None)
        self._readings[sequence] = _Reading(time.time_ns(), sequence.published_pages, search.met_damage)

    def release(self, sequence: S, *, has_ended: bool) -> None:
        """A reply is written once it has ended, so that no decode waits for a copy of its own page."""
        reading = self._readings.pop(sequence, None)
        if restore := self._restores.pop(sequence, None):
            restore.pages.clear()
        elif has_ended:
            if reading:
                self._offer_prompt(sequence, reading)
            keys, now_ns = sequence.page_keys(sequence.published_pages * PAGE_TOKENS), time.time_ns()
            next_turn = max(0, min(len(keys), (sequence.prompt_tokens - REWRITTEN_TOKENS) // PAGE_TOKENS))
            for index, lane in enumerate(self._lanes):
                self._offer(index, lane.pool.worth_storing(keys, next_turn, sequence.slots, has_ended=True), now_ns)

    def forget(self, sequence: S) -> None:
        self._searches.pop(sequence, None)

    def begin_step(self) -> list[S]:
        """Gives the sequences whose pages cannot be read. Every page with a key must be filled by a step under way."""
        self._has_news.clear()
        self._reader.collect()
        self._writer.collect()
        for index, lane in enumerate(self._lanes):
            while lane.unwritten and lane.free_out:
                use_ns = lane.unwritten.pop(key := next(iter(lane.unwritten)))
                if (page := lane.pool.page_of(key)) is not None and self._files.is_writable:
                    self._moves_out.append(move := PageMove(index, page, lane.free_out.pop()))
                    self._leaving[move] = Write(Entry(index, key), move.swap_page, use_ns)
        for sequence, reading in list(self._readings.items()):
            if sequence not in self._restores:
                self._offer_prompt(sequence, reading)
                if sequence.computed >= sequence.prompt_tokens:
                    del self._readings[sequence]
        return [each for each, restore in self._restores.items() if restore.has_failed or self._reader.is_stalled]

    def take_moves(self) -> tuple[list[PageMove], list[PageMove]]:
        """Comes after all else that is decided for a step, so that no page is given away before it is filled."""
        outward, inward, self._moves_out = self._moves_out, [], []
        for restore, entry, swap_page in self._landed:
            lane = self._lanes[entry.pool]
            if (page := restore.pages.pop(entry, None)) is None:
                lane.free_in.append(swap_page)
            else:
                lane.pool.fill(page, entry.key)
                inward.append(PageMove(entry.pool, page, swap_page))
        self._landed.clear()
        self._arriving.update(inward)
        for sequence in [each for each, restore in self._restores.items() if not restore.pages]:
            del self._restores[sequence], self._searches[sequence]
            self._hits += 1
        self._start_reads()
        return outward, inward

    def end_step(self, step: Step) -> None:
        """The step has run, in an MTP head too."""
        if written := [self._leaving.pop(move) for move in step.swap_out if move in self._leaving]:
            self._writer.submit(partial(self._files.write, written), partial(self._end_writes, written))
        for move in self._arriving.intersection(step.swap_in):
            self._arriving.remove(move)
            self._lanes[move.pool].free_in.append(move.swap_page)
        self._start_reads()

    def forget_steps(self) -> None:
        """The steps under way have failed, so what they copied is not to be trusted."""
        for move in self._leaving:
            self._lanes[move.pool].free_out.append(move.swap_page)
        for move in self._arriving:
            self._lanes[move.pool].free_in.append(move.swap_page)
        self._leaving.clear()
        self._arriving.clear()

    @property
    def _has_copies(self) -> bool:
        return bool(self._landed) or any(lane.unwritten and lane.free_out for lane in self._lanes)

    def _offer_prompt(self, sequence: S, reading: _Reading) -> None:
        if sequence.published_pages == reading.offered_pages:
            return
        keys = sequence.page_keys(sequence.published_pages * PAGE_TOKENS)
        for index, lane in enumerate(self._lanes):
            places = lane.pool.worth_storing(keys, reading.reused_pages, sequence.slots, has_ended=False).items()
            reused = {at: key for at, key in places if reading.offered_pages <= at < reading.reused_pages}
            computed = {at: key for at, key in places if at >= max(reading.offered_pages, reading.reused_pages)}
            self._offer(index, reused, reading.start_ns)
            self._offer(index, computed, reading.start_ns, replaces=reading.replaces)
        reading.offered_pages = len(keys)

    def _offer(self, pool: int, keys: dict[int, bytes], use_ns: int, *, replaces: bool = False) -> None:
        """Notes a use of these keys, by their place in a sequence, and has those written that the disk lacks."""
        if not keys or not self._files.is_writable or self._writer.is_stalled:
            return
        uses = {key: use_ns - index * _NANOSECONDS_PER_PAGE for index, key in keys.items()}

        def touch() -> dict[bytes, int]:
            return {key: ns for key, ns in uses.items() if replaces or not self._files.touch(Entry(pool, key), ns)}

        self._writer.submit(touch, partial(self._queue_writes, self._lanes[pool]))

    def _start_search(self, keys: Sequence[bytes]) -> _Search:
        search = _Search()
        absent = [[(at, key) for at, key in enumerate(keys) if key not in lane.pool] for lane in self._lanes]
        needs_all = [lane.pool.needs_every_page for lane in self._lanes]

        def look() -> list[set[bytes]]:
            found: list[set[bytes]] = [set() for _ in absent]
            first_gap = len(keys)
            for pool, places in enumerate(absent):
                for at, key in places:
                    if at < first_gap and self._files.holds(Entry(pool, key)):
                        found[pool].add(key)
                    elif needs_all[pool]:
                        first_gap = min(first_gap, at)
            return found

        def receive(found: list[set[bytes]] | None) -> None:
            search.found = found or [set() for _ in absent]

        if any(absent):
            self._reader.submit(look, receive)
        else:
            receive(None)
        return search

    def _start_reads(self) -> None:
        """The restore with the least left goes first, so that a short prompt does not wait for a long one."""
        for restore in sorted(self._restores.values(), key=lambda restore: len(restore.pages)):
            for lane, unread in zip(self._lanes, restore.unread, strict=True):
                while unread and lane.free_in:
                    count = min(len(unread), len(lane.free_in), PAGES_PER_MOVE)
                    batch = [_Landed(restore, unread.popleft(), lane.free_in.pop()) for _ in range(count)]
                    self._reader.submit(partial(self._read, batch), partial(self._end_reads, batch))

    def _read(self, batch: Sequence[_Landed]) -> list[bool]:
        return [self._files.read(each.entry, each.swap_page) for each in batch]

    def _end_reads(self, batch: Sequence[_Landed], results: list[bool] | None) -> None:
        for landed, is_read in zip(batch, results or [False] * len(batch), strict=True):
            restore, entry, swap_page = landed
            if is_read:
                self._landed.append(landed)
                continue
            assert restore.search.found
            restore.search.found[entry.pool].discard(entry.key)
            restore.has_failed = restore.search.met_damage = True
            self._lanes[entry.pool].free_in.append(swap_page)

    def _queue_writes(self, lane: _Lane, uses: dict[bytes, int] | None) -> None:
        lane.unwritten |= uses or {}
        if len(lane.unwritten) > 2 * lane.pool.page_count:  # The disk is slower than the model.
            kept = ((key, ns) for key, ns in lane.unwritten.items() if lane.pool.page_of(key) is not None)
            lane.unwritten = dict(kept)

    def _end_writes(self, written: Sequence[Write], _: None) -> None:
        for write in written:
            self._lanes[write.entry.pool].free_out.append(write.swap_page)
