"""SQLite connections: one for writing, and one for each read in progress."""

import os
import sqlite3
import threading
import weakref
from collections.abc import Callable
from typing import Any


class Shared:
    """One connection for everything: the caller's own, or a database that lives in memory."""

    def __init__(self, connection: sqlite3.Connection, owned: bool) -> None:
        self._connection = connection
        self.owned = owned
        self.write_lock = threading.RLock()
        self.waiting: list[Any] = []

    def writer(self) -> sqlite3.Connection:
        return self._connection

    def lend(self) -> sqlite3.Connection:
        self.write_lock.acquire()
        return self._connection

    def take_back(self, connection: sqlite3.Connection) -> None:
        self.write_lock.release()

    def close(self) -> None:
        if self.owned:
            with self.write_lock:
                self._connection.close()


def borrowed(connection: sqlite3.Connection) -> Shared:
    """A connection has one transaction, so all the savers that are given it must take one lock."""
    with _registry_lock:
        return _borrowed.setdefault(id(connection), Shared(connection, owned=False))


class Pooled:
    """Connections to a file, opened on demand."""

    owned = True

    def __init__(self, connect: Callable[[], sqlite3.Connection]) -> None:
        self._connect = connect
        self._writer: list[sqlite3.Connection] = []
        self._idle: list[sqlite3.Connection] = []
        self.reset()
        weakref.finalize(self, _close_all, self._writer, self._idle)
        with _registry_lock:
            _pools.add(self)

    def reset(self) -> None:
        self.write_lock = threading.RLock()
        self.waiting: list[Any] = []
        self._entry = threading.RLock()
        self._counting = threading.RLock()
        self._returned = threading.Condition(self._counting)
        self._lent = 0

    def writer(self) -> sqlite3.Connection:
        """Hold `write_lock` while using it."""
        if not self._writer:
            self._writer.append(self._connect())
        return self._writer[0]

    def lend(self) -> sqlite3.Connection:
        """A connection to read with, until `take_back`."""
        with self._entry, self._counting:
            connection = self._idle.pop() if self._idle else self._connect()
            self._lent += 1
        return connection

    def take_back(self, connection: sqlite3.Connection) -> None:
        with self._counting:
            self._idle.append(connection)
            self._lent -= 1
            if not self._lent:
                self._returned.notify_all()

    def suspend(self) -> None:
        """Wait for calls in progress, hold back new ones, and close every connection."""
        self.write_lock.acquire()
        self._entry.acquire()
        with self._counting:
            self._returned.wait_for(lambda: not self._lent)
        _close_all(self._writer, self._idle)

    def resume(self) -> None:
        self._entry.release()
        self.write_lock.release()

    def close(self) -> None:
        self.suspend()
        self.resume()


def _close_all(*groups: list[sqlite3.Connection]) -> None:
    for connections in groups:
        while connections:
            connections.pop().close()


# SQLite tracks file locks per process. A child that inherits an open connection believes that it holds
# the parent's locks, even on connections of its own, and loses data when the parent removes the WAL.
_pools: weakref.WeakSet[Pooled] = weakref.WeakSet()
_suspended: list[Pooled] = []
_registry_lock = threading.Lock()
_borrowed: weakref.WeakValueDictionary[int, Shared] = weakref.WeakValueDictionary()


def _before_fork() -> None:
    _registry_lock.acquire()
    _suspended[:] = _pools
    for pool in _suspended:
        pool.suspend()


def _after_fork(reopen: Callable[[Pooled], None]) -> None:
    while _suspended:
        reopen(_suspended.pop())
    _registry_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(Pooled.resume),
        after_in_child=lambda: _after_fork(Pooled.reset),
    )
