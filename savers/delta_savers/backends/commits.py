"""Shared commits: the changes that arrive while one commit is under way all go into the next.

Every caller waits for the commit that holds its change. One who finds the store idle waits for no other caller.
"""

import asyncio
import enum
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from delta_cache.process import PerProcess
from delta_savers.codec.compact.pieces import NO_PIECES, PieceBatch
from delta_savers.model.keys import Key
from delta_savers.model.plans import Plan, Workers
from delta_savers.model.rows import Entry, Row, Write

# Postgres takes two or three locks for each change, from a table that all its sessions share.
_MAX_CHANGES = 256
_MAX_BYTES = 4 * 2**20
# A larger change commits alone, so that small ones do not wait while it is sent.
_MAX_SHARED_BYTES = 2**18
_LINGER_SECONDS = 0.002


@dataclass(slots=True)
class Change:
    """A checkpoint's row, or one task's writes, to be stored only if nothing about it needs a closer look.

    Either is stored only if the checkpoint `needs` exists, and the older pieces that `pieces` builds on.
    A row must be new, and its parent must hold exactly `expected` writes to `channels`. Its `entries` must be new.
    Writes to `channels` must be the first of their task, and no child's counters may name one of those channels.
    """

    key: Key
    size: int
    needs: str | None
    channels: Sequence[str]
    row: Row | None = None
    expected: int = 0
    writes: Sequence[Write] = ()
    pieces: PieceBatch = NO_PIECES
    entries: Sequence[Entry] = ()
    may_linger: Callable[[], bool] = lambda: False
    """Whether these writes' own checkpoint is still on its way. They then wait a moment, to share its commit."""

    def stored_bytes(self) -> int:
        """Its size once it is encoded, less its keys."""
        size = 0
        if row := self.row:
            size = len(row.metadata) + len(row.body if isinstance(row.body, str) else row.body.data)
            for blob in row.blobs.values():
                size += len(blob.data)
        for write in self.writes:
            size += len(write.blob.data)
        for entry in self.entries:
            size += len(entry.blob.data)
        for piece in self.pieces.new:
            size += len(piece[3])
        return size


class Outcome(enum.Enum):
    STORED = enum.auto()
    REFUSED = enum.auto()
    """A condition did not hold, or the store could not tell."""
    BUSY = enum.auto()
    """Another writer was in the way. The change can be sent again as it is."""


@dataclass(slots=True)
class _Waiter:
    change: Change
    deadline: float
    signal: "threading.Lock | asyncio.Future[None]"
    withdrawn: bool = False
    """Whether its caller has gone. A cancelled change must not be stored later, perhaps after a delete."""
    outcome: Outcome = Outcome.REFUSED
    error: Exception | None = None

    def result(self) -> Outcome:
        if self.error:
            raise self.error
        return self.outcome


@dataclass(slots=True)
class _Line:
    lock: threading.Lock = field(default_factory=threading.Lock)
    waiters: deque[_Waiter] = field(default_factory=deque)
    served: bool = False
    """Whether some thread is committing, and will see to the waiters."""
    wanted: bool = False
    """Whether a waiter needs another commit to start, as against joining one if it does."""


class CommitQueue:
    def __init__(self, commit_all: Callable[[Sequence[Change], float], list[Outcome]], workers: Workers) -> None:
        self._commit_all = commit_all
        self._workers = workers
        self._line = PerProcess(_Line)

    def commit(self, change: Change, deadline: float) -> Plan[Outcome]:
        if change.size > _MAX_SHARED_BYTES:
            return (yield from self._workers.call(self._commit_all, [change], deadline))[0]
        outcome: Outcome = yield self._block, self._await, (change, deadline)
        return outcome

    def _block(self, change: Change, deadline: float) -> Outcome:
        (signal := threading.Lock()).acquire()
        waiter = _Waiter(change, deadline, signal)
        try:
            self._line().waiters.append(waiter)
            if not (change.may_linger() and signal.acquire(timeout=_LINGER_SECONDS)):
                if self._ask():
                    self._serve_once()
                signal.acquire()
        finally:
            waiter.withdrawn = True
        return waiter.result()

    async def _await(self, change: Change, deadline: float) -> Outcome:
        loop, timer = self._workers.running_loop(), None
        waiter = _Waiter(change, deadline, signal := loop.create_future())
        try:
            self._line().waiters.append(waiter)
            if change.may_linger() and not self._line().wanted:
                timer = loop.call_later(_LINGER_SECONDS, self._ask_a_worker)
            else:
                self._ask_a_worker()
            await signal
        finally:
            waiter.withdrawn = True
            if timer:
                timer.cancel()
        return waiter.result()

    def _ask(self) -> bool:
        """Ask for a commit. Returns whether the line was idle, in which case the caller must have it served."""
        line = self._line()
        with line.lock:
            idle, line.served, line.wanted = not line.served, True, True
        return idle

    def _ask_a_worker(self) -> None:
        if self._ask():
            self._hand_over()

    def _hand_over(self) -> None:
        try:
            self._workers.start(self._serve_all)
        except RuntimeError:  # the interpreter is shutting down, and starts no more threads
            self._serve_all()

    def _serve_once(self) -> None:
        """A sync caller commits its own change, and leaves those who came meanwhile to a worker."""
        try:
            self._commit_next()
        finally:
            if self._has_more():
                self._hand_over()

    def _serve_all(self) -> None:
        while self._has_more():
            self._commit_next()

    def _has_more(self) -> bool:
        line = self._line()
        with line.lock:
            line.served = line.wanted
            return line.served

    def _commit_next(self) -> None:
        line, batch, size = self._line(), list[_Waiter](), 0
        waiters, line.wanted = line.waiters, False
        while waiters and len(batch) < _MAX_CHANGES and size < _MAX_BYTES:
            if not (waiter := waiters.popleft()).withdrawn:
                batch.append(waiter)
                size += waiter.change.size
        if waiters:
            line.wanted = True
        if not batch:
            return
        try:
            outcomes = self._commit_all([waiter.change for waiter in batch], batch[0].deadline)
            for waiter, outcome in zip(batch, outcomes, strict=True):
                waiter.outcome = outcome
        except Exception as error:
            # One caller's bad change must not fail another's. Each that has time left goes on alone.
            for waiter in batch:
                if len(batch) == 1 or waiter.deadline <= time.monotonic():
                    waiter.error = error
        finally:
            _wake(batch)


def _wake(batch: Sequence[_Waiter]) -> None:
    by_loop: dict[asyncio.AbstractEventLoop, list[asyncio.Future[Any]]] = {}
    for waiter in batch:
        if isinstance(waiter.signal, asyncio.Future):
            by_loop.setdefault(waiter.signal.get_loop(), []).append(waiter.signal)
        else:
            waiter.signal.release()
    for loop, futures in by_loop.items():
        with suppress(RuntimeError):  # the loop has been closed
            loop.call_soon_threadsafe(_resolve, futures)


def _resolve(futures: Sequence[asyncio.Future[Any]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
