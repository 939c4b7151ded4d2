"""The saver's own connections to a SQLite file: one for writing, and one for each read in progress."""

import os
import sqlite3
import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

from delta_savers.backends.sqlite.drivers import Driver, Work, holding

T = TypeVar("T")


class OwnConnections(Driver):
    def __init__(self, connect: Callable[[], sqlite3.Connection]) -> None:
        self.connect = connect
        self._writer: list[sqlite3.Connection] = []
        self._idle: list[sqlite3.Connection] = []
        self.reset()
        weakref.finalize(self, _close_all, self._writer, self._idle)
        with _registry_lock:
            _open.add(self)

    def reset(self) -> None:
        self._write_lock = threading.RLock()
        self._entry = threading.RLock()
        self._returned = threading.Condition()
        self._readers = 0

    def writing(self, work: Work[T], deadline: float) -> T:
        with holding(self._write_lock, deadline):
            if not self._writer:
                self._writer.append(self.connect())
            return work(self._writer[0])

    def reading(self, work: Work[T], deadline: float) -> T:
        with self._entry, self._returned:
            connection = self._idle.pop() if self._idle else self.connect()
            self._readers += 1
        try:
            return work(connection)
        finally:
            with self._returned:
                self._idle.append(connection)
                self._readers -= 1
                self._returned.notify_all()

    def suspend(self) -> None:
        """Wait for calls in progress, hold back new ones, and close every connection."""
        self._write_lock.acquire()
        self._entry.acquire()
        with self._returned:
            self._returned.wait_for(lambda: not self._readers)
        _close_all(self._writer, self._idle)

    def resume(self) -> None:
        self._entry.release()
        self._write_lock.release()

    def close(self) -> None:
        self.suspend()
        self.resume()


def _close_all(*groups: list[sqlite3.Connection]) -> None:
    for connections in groups:
        while connections:
            connections.pop().close()


# SQLite tracks file locks per process. A child that inherits an open connection believes that it holds
# the parent's locks, even on connections of its own, and loses data when the parent removes the WAL.
_open: weakref.WeakSet[OwnConnections] = weakref.WeakSet()
_suspended: list[OwnConnections] = []
_registry_lock = threading.Lock()


def _before_fork() -> None:
    _registry_lock.acquire()
    _suspended[:] = _open
    for connections in _suspended:
        connections.suspend()


def _after_fork(reopen: Callable[[OwnConnections], None]) -> None:
    while _suspended:
        reopen(_suspended.pop())
    _registry_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(OwnConnections.resume),
        after_in_child=lambda: _after_fork(OwnConnections.reset),
    )
