"""Postgres connections: our own pool, the caller's pool, or the caller's one connection."""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from psycopg import Connection, OperationalError
from psycopg.pq import TransactionStatus
from psycopg_pool import ConnectionPool, PoolTimeout

from delta_cache.process import PerProcess
from delta_savers.errors import SettingError
from delta_savers.stores import postgres_urls

POOL_WAIT_SECONDS = 30.0
# With a timeout of zero, the pool gives up before it looks.
_NO_WAIT_SECONDS = 0.0002
# A pool grows only when a caller waits, which a loop never does.
_KEPT_FOR_LOOPS = 4


class Connections:
    def __init__(self, target: Any, pool_size: int) -> None:
        if not isinstance(target, str | Connection | ConnectionPool):
            raise SettingError(
                f"PostgresSaver takes a URL, a psycopg pool or a psycopg connection, not {type(target).__name__}"
            )
        self._given = None if isinstance(target, str) else target
        self._parameters: dict[str, Any] = postgres_urls.parse(target) if isinstance(target, str) else {}
        self._lock = PerProcess(threading.RLock)
        self._pool = PerProcess(self._open_pool)
        self._pool_size = pool_size
        self.password: str | None = self._parameters.get("password")
        self.prepare = False
        self.own_pool = self._given is None
        self.reconnects = not isinstance(target, Connection)

    def _connect_options(self) -> dict[str, Any]:
        return {**self._parameters, "autocommit": True, "prepare_threshold": 0 if self.prepare else None}

    def _open_pool(self) -> ConnectionPool[Any]:
        pool: ConnectionPool[Any] = ConnectionPool(
            kwargs=self._connect_options(),
            min_size=1,
            max_size=self._pool_size,
            timeout=POOL_WAIT_SECONDS,
            open=True,
        )
        weakref.finalize(self, _close_pool, pool, os.getpid())
        return pool

    def first(self) -> AbstractContextManager[Connection[Any]]:
        """A connection for set-up. It bypasses our pool, which would hide why a connection fails."""
        return self.borrow() if self._given else Connection.connect(**self._connect_options())

    @contextmanager
    def borrow(self) -> Iterator[Connection[Any]]:
        if isinstance(self._given, Connection):
            with self._lock(), _autocommit(self._given):
                yield self._given
            return
        pool = self._given or self._pool()
        connection = pool.getconn()
        try:
            with _autocommit(connection):
                yield connection
        finally:
            pool.putconn(connection)

    @contextmanager
    def spare(self) -> Iterator[Connection[Any]]:
        """A connection of our own pool that an event loop may hold. Raises `PoolTimeout` rather than wait for one.

        The last is never spare: a sync call on the loop's thread would wait for it while holding up its return.
        """
        pool = self._pool()
        with self._lock():
            if pool.min_size < (wanted := min(_KEPT_FOR_LOOPS, self._pool_size)):
                pool.resize(wanted, self._pool_size)
            if pool.get_stats()["pool_available"] < 2:
                raise PoolTimeout
            connection = pool.getconn(_NO_WAIT_SECONDS)
        try:
            yield connection
        finally:
            pool.putconn(connection)

    def close(self) -> None:
        if pool := self._pool.take():
            pool.close()


@contextmanager
def _autocommit(connection: Connection[Any]) -> Iterator[None]:
    """Make each write durable on return. Inside the caller's own transaction, committing is left to them."""
    if connection.closed:
        raise OperationalError("the connection is closed")
    switch = not connection.autocommit and connection.info.transaction_status == TransactionStatus.IDLE
    if switch:
        connection.autocommit = True
    try:
        yield
    finally:
        if switch and connection.info.transaction_status == TransactionStatus.IDLE:
            connection.autocommit = False


def _close_pool(pool: ConnectionPool[Any], owner: int) -> None:
    if os.getpid() == owner:
        pool.close(timeout=1.0)
