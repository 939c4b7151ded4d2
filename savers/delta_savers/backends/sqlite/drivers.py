"""Running work on a SQLite connection that the saver did not open for itself: sqlite3's, or aiosqlite's."""

import asyncio
import sqlite3
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any, TypeVar

import aiosqlite

from delta_cache.process import PerProcess
from delta_savers.backends.sqlite import transactions

T = TypeVar("T")

Work = Callable[[sqlite3.Connection], T]


class ConnectionInUse(Exception):
    """No connection became free by the deadline."""


class Driver(ABC):
    @abstractmethod
    def writing(self, work: Work[T], deadline: float) -> T:
        """Run `work` on the one connection that writes, which nothing else uses meanwhile."""

    def reading(self, work: Work[T], deadline: float) -> T:
        return self.writing(work, deadline)

    def close(self) -> None:  # noqa: B027
        """Close the connections that the saver opened."""


@contextmanager
def holding(lock: Any, deadline: float) -> Iterator[None]:
    if not lock.acquire(timeout=max(deadline - time.monotonic(), 0)):
        raise ConnectionInUse
    try:
        yield
    finally:
        lock.release()


def _by_deadline(work: Work[T], connection: sqlite3.Connection, deadline: float) -> T:
    """The caller's connection may be one that waits for a lock longer than the saver may."""
    milliseconds = max(int(1000 * (deadline - time.monotonic())), 0)
    with transactions.pragma(connection, "busy_timeout", milliseconds, at_most=True):
        return work(connection)


class OneConnection(Driver):
    """One connection for everything: the caller's own, or a database that lives in memory."""

    def __init__(self, connection: sqlite3.Connection, owned: bool, lock: Any = None) -> None:
        self.connection = connection
        self.lock = lock or threading.RLock()
        self._owned = owned

    def writing(self, work: Work[T], deadline: float) -> T:
        with holding(self.lock, deadline):
            return work(self.connection) if self._owned else _by_deadline(work, self.connection, deadline)

    def close(self) -> None:
        if self._owned:
            with self.lock:
                self.connection.close()


_borrowed: weakref.WeakValueDictionary[int, OneConnection] = weakref.WeakValueDictionary()
_borrowing = PerProcess(threading.Lock)


def borrowed(connection: sqlite3.Connection, lock: Any) -> OneConnection:
    """A connection has one transaction, so all the savers that are given it must take one lock."""
    with _borrowing():
        return _borrowed.setdefault(id(connection), OneConnection(connection, owned=False, lock=lock))


def _start_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="delta-savers-aiosqlite", daemon=True).start()
    return loop


# An aiosqlite connection answers on whichever loop asked. With one of our own, no caller's loop has to be running.
_loop = PerProcess(_start_loop)


class Aiosqlite(Driver):
    """Each piece of work runs whole on the connection's thread, so none of the caller's statements falls inside it.

    aiosqlite has no public call for that. tests/test_upstream.py pins the private names that are used here.
    """

    def __init__(self, connection: aiosqlite.Connection, lock: Any = None) -> None:
        self.connection: Any = connection
        self._lock = lock or threading.Lock()

    def writing(self, work: Work[T], deadline: float) -> T:
        def unless_withdrawn(connection: sqlite3.Connection) -> Any:
            return turn.set_running_or_notify_cancel() and _by_deadline(once.pop(), connection, deadline)

        once = [work]  # aiosqlite keeps its last function, which must not keep the saver
        turn: Future[None] = Future()
        with holding(self._lock, deadline):
            done: Future[T] = asyncio.run_coroutine_threadsafe(self._on_its_thread(unless_withdrawn), _loop())
            # The caller's own statements may keep the thread busy. Work that has begun is waited for.
            if wait([done], deadline - time.monotonic()).not_done and turn.cancel():
                raise ConnectionInUse
            try:
                return done.result()
            except (ValueError, RuntimeError):  # from aiosqlite, if the work never began
                if turn.running():
                    raise
                raise sqlite3.ProgrammingError("Cannot operate on a closed database.") from None

    async def _on_its_thread(self, work: Work[T]) -> T:
        connection = self.connection
        if connection._running and connection._connection is None:  # `aiosqlite.connect(...)` was never awaited
            await connection
        result: T = await connection._execute(work, connection._connection)
        return result
