"""The connections that a saver opens for a URL.

psycopg's pool connects in the background. It hides why that fails, logs each attempt, and backs off for so long that
calls go on failing for minutes after the server is back. Here the caller who needs a connection opens it.
"""

import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from psycopg import Connection
from psycopg.pq import TransactionStatus
from psycopg_pool import PoolTimeout

from delta_cache.process import keep_swept

_LIFETIME_SECONDS = 3600.0


class Pool:
    def __init__(self, connect: Callable[[float], Connection[Any]], size: int) -> None:
        """`connect` is given the seconds that it may take."""
        self._connect = connect
        self._size = size
        self._places = threading.Semaphore(size)
        self._waiting: set[int] = set()
        self._idle: list[Connection[Any]] = []
        self._opened: weakref.WeakKeyDictionary[Connection[Any], float] = weakref.WeakKeyDictionary()
        self._waited = 0.0
        self._closed = False
        keep_swept(self)

    def getconn(self, timeout: float) -> Connection[Any]:
        began = time.monotonic()
        self._waiting.add(threading.get_ident())
        try:
            if not self._places.acquire(timeout=timeout):
                raise PoolTimeout("every connection of the pool is in use")
        finally:
            self._waiting.discard(threading.get_ident())
            self._waited += time.monotonic() - began
        with suppress(IndexError):
            return self._idle.pop()
        try:
            connection = self._connect(began + timeout - time.monotonic())
        except BaseException:
            self._places.release()
            raise
        self._opened[connection] = time.monotonic()
        return connection

    def putconn(self, connection: Connection[Any]) -> None:
        sound = connection.info.transaction_status == TransactionStatus.IDLE
        if sound:
            self._idle.append(connection)
        else:
            connection.close()
        # What ended one connection has probably ended the idle ones, and each could take a timeout to find out.
        if self._closed or not sound:
            self._close_idle(0)
        self._places.release()

    def get_stats(self) -> dict[str, int]:
        """With the names that psycopg's pools use."""
        return {
            "pool_max": self._size,
            "pool_size": sum(not connection.closed for ref in self._opened.keyrefs() if (connection := ref())),
            "pool_available": len(self._idle),
            "requests_waiting": len(self._waiting),
            "requests_wait_ms": int(1000 * self._waited),
        }

    def sweep(self) -> None:
        self._close_idle(_LIFETIME_SECONDS)

    def close(self) -> None:
        self._closed = True
        self._close_idle(0)

    def _close_idle(self, age: float) -> None:
        for connection in self._idle.copy():
            if time.monotonic() - self._opened[connection] >= age:
                with suppress(ValueError):  # it has just been borrowed
                    self._idle.remove(connection)
                    connection.close()
