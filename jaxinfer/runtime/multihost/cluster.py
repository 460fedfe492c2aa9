"""Several hosts as one tensor-parallel group. Rank 0 schedules, and sends each step to the others.

Steps travel over a plain connection and not as a collective: an idle host then waits without a time limit, and either
end learns at once when the other is gone.
"""

import logging
import threading
from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import jax

from jaxinfer.errors import EngineError, UsageError
from jaxinfer.hardware.detection import jax_is_running
from jaxinfer.options import EngineOptions
from jaxinfer.planner.layout import Layout
from jaxinfer.runtime.multihost.link import Link
from jaxinfer.runtime.multihost.meeting import meet
from jaxinfer.runtime.step import Chunk, Readout, Step

# JAX aborts a process this long after a peer's last heartbeat, which ends even one that is stuck in a collective.
_HEARTBEAT_SECONDS = 40
_SHUTDOWN_SECONDS = 10

logger = logging.getLogger(__name__)


class Cluster:
    def __init__(self, layout: Layout, options: EngineOptions) -> None:
        if jax_is_running():
            raise UsageError("--nnodes needs a process in which JAX has not started yet.")
        agreement = meet(layout, options)
        if agreement.layout.page_counts != layout.page_counts:
            logger.warning(
                "Another host has less free memory, so its plan is used: %d tokens of context.",
                agreement.layout.max_model_len,
            )
        self.layout, self._links = agreement.layout, agreement.links
        self.lost: Future[EngineError] = Future()
        """Set when another host is gone, and no step can run again."""
        self._leads, self._is_closing, self._was_stopped = options.node_rank == 0, False, False
        self._inbox: SimpleQueue[Any] = SimpleQueue()
        for rank, link in self._links.items():
            threading.Thread(target=self._listen, args=(rank, link), name="jaxinfer-link", daemon=True).start()

        address = f"[{options.master_addr}]" if ":" in options.master_addr else options.master_addr
        coordinator = f"{address}:{agreement.coordinator_port}"
        jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
        jax.distributed.initialize(
            coordinator,
            options.nnodes,
            options.node_rank,
            cluster_detection_method="deactivate",
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
            shutdown_timeout_seconds=_SHUTDOWN_SECONDS,
            coordinator_bind_address=coordinator,
        )

    def wait_until_all_loaded(self) -> None:
        """A collective has a time limit, and a slower host's loading must not count against it."""
        for rank in self._links:
            self._send(rank, "loaded")
        for _ in self._links:
            self._next_message()

    def share(self, step: Step) -> None:
        """The other hosts need no sampling settings: only rank 0's tokens count."""
        if self._leads:
            chunks = list(map(self._message_for, step.chunks))
            for rank in self._links:
                self._send(rank, [chunks, [readout.row for readout in step.readouts]])

    def steps(self) -> Iterator[Step]:
        """What rank 0 shares, until it stops."""
        while (message := self._next_message()) != "stop":
            chunks, rows = message
            yield Step([_chunk_from(*chunk) for chunk in chunks], [Readout(row) for row in rows])

    def _message_for(self, chunk: Chunk) -> list[Any]:
        start, tables = chunk.first_position, self.layout.model.decoder.tables
        earlier_ids = chunk.known_ids[max(start - max((table.look_back for table in tables), default=0), 0) : start]
        pages = list(map(list, chunk.page_tables))
        return [list(chunk.token_ids), start, pages, chunk.unsettled, list(earlier_ids), chunk.adapter_slot]

    def give_up(self, cause: BaseException) -> None:
        """After a failed step the hosts are out of step, and the next collective would add up unrelated numbers."""
        with suppress(InvalidStateError):
            self.lost.set_result(
                EngineError(f"A step that spans hosts failed ({cause!r:.500}). Start all hosts again.")
            )

    def close(self) -> None:
        self._is_closing = True
        if not self.lost.done() and (self._leads or self._was_stopped):
            for link in self._links.values():
                with suppress(OSError):
                    link.send("stop")
            jax.distributed.shutdown()
        for link in self._links.values():
            link.close()

    def _listen(self, rank: int, link: Link) -> None:
        try:
            while (message := link.receive()) != "stop":
                self._inbox.put(message)
            self._was_stopped = True
            self._inbox.put(message)
        except OSError as error:
            if not self._is_closing:
                self._lose(rank, error)

    def _send(self, rank: int, message: Any) -> None:
        try:
            self._links[rank].send(message)
        except OSError as error:
            self._lose(rank, error)
        if self.lost.done():
            raise self.lost.result()

    def _next_message(self) -> Any:
        if isinstance(message := self._inbox.get(), EngineError):
            raise message
        return message

    def _lose(self, rank: int, cause: OSError) -> None:
        error = EngineError(f"Lost the host of rank {rank}: {cause}. Its log may say why. Start all hosts again.")
        with suppress(InvalidStateError):
            self.lost.set_result(error)
            logger.error("%s", error)  # At once, since JAX may abort this process before the error is raised.
        self._inbox.put(error)


def _chunk_from(
    token_ids: list[int], start: int, pages: list[list[int]], unsettled: int, earlier: list[int], adapter_slot: int
) -> Chunk:
    """Of the ids before the chunk, only those that a table looks back at are sent."""
    known_ids = [0] * (start - len(earlier)) + earlier if earlier else []
    return Chunk(token_ids, start, pages, unsettled, known_ids=known_ids, adapter_slot=adapter_slot)
