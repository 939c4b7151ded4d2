"""Borrowing a Postgres connection: from our own pool, or from whatever the caller gave us, sync or async.

Every driver is called from a thread that may block. The async one hands each round trip to the connection's loop.
"""

import asyncio
import os
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from psycopg import AsyncConnection, Connection, InterfaceError
from psycopg_pool import AsyncConnectionPool, ConnectionPool, PoolTimeout

from delta_cache.process import PerProcess
from delta_savers.backends.postgres import sessions
from delta_savers.backends.postgres.sessions import AnyConnection, ConnectionLost, Statement
from delta_savers.model.errors import storage_error
from delta_savers.model.plans import Workers

T = TypeVar("T")

_LOOP_CHECK_SECONDS = 1.0


class Session(NamedTuple):
    """A borrowed connection. It is in autocommit mode, unless its owner has a transaction open."""

    connection: AnyConnection
    run: Callable[[Sequence[Statement], bool, float], list[Any]]
    """Takes statements, whether to prepare them, and a deadline."""


class Driver(ABC):
    """Its calls raise `PoolTimeout` if no connection is free by the deadline."""

    pooled: bool
    """Whether a lost connection is replaced. Only a single connection can be in a transaction of the caller's."""

    @abstractmethod
    def borrow(self, deadline: float) -> AbstractContextManager[Session]: ...

    def borrow_for_setup(self, deadline: float) -> AbstractContextManager[Session]:
        return self.borrow(deadline)

    def run(self, statements: Sequence[Statement], prepare: bool, deadline: float) -> list[Any]:
        """One round trip, on any connection."""
        with self.borrow(deadline) as session:
            return session.run(statements, prepare, deadline)

    def pool_stats(self) -> dict[str, int] | None:
        return None

    def require_may_block(self) -> None:  # noqa: B027
        """Raise if this thread would wait for ever."""

    def close(self) -> None:  # noqa: B027
        """Close the connections that the saver opened."""


def _left(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0.001)


@contextmanager
def _session(connection: Connection[Any]) -> Iterator[Session]:
    with sessions.autocommit(connection):
        yield Session(connection, partial(sessions.run, connection))


_connection_locks: weakref.WeakKeyDictionary[AnyConnection, Any] = weakref.WeakKeyDictionary()


@contextmanager
def _only_user_of(connection: AnyConnection, deadline: float) -> Iterator[None]:
    """A connection has one transaction, so all the savers that are given it must take one lock."""
    lock = _connection_locks[connection]
    if not lock.acquire(timeout=_left(deadline)):
        raise PoolTimeout("the connection is in use")
    try:
        yield
    finally:
        lock.release()


class SyncConnection(Driver):
    pooled = False

    def __init__(self, connection: Connection[Any], lock: Any = None) -> None:
        self._connection = connection
        _connection_locks.setdefault(connection, lock or threading.RLock())

    @contextmanager
    def borrow(self, deadline: float) -> Iterator[Session]:
        with _only_user_of(self._connection, deadline), _session(self._connection) as session:
            yield session


class SyncPool(Driver):
    pooled = True

    def __init__(self, pool: Callable[[], ConnectionPool[Any]]) -> None:
        self._pool = pool

    def pool_stats(self) -> dict[str, int]:
        return self._pool().get_stats()

    @contextmanager
    def borrow(self, deadline: float) -> Iterator[Session]:
        pool = self._pool()
        connection = pool.getconn(_left(deadline))
        try:
            with _session(connection) as session:
                yield session
        except ConnectionLost:
            connection.close()
            raise
        finally:
            pool.putconn(connection)


class OwnPool(SyncPool):
    """It is a sync pool, so that it serves any number of event loops. Each process opens its own on first use."""

    def __init__(self, parameters: dict[str, Any], size: int) -> None:
        self._parameters = {**parameters, "autocommit": True}
        self._size = size
        self._pools = PerProcess(self._open)
        super().__init__(self._pools)

    def _open(self) -> ConnectionPool[Any]:
        pool: ConnectionPool[Any] = ConnectionPool(kwargs=self._parameters, min_size=1, max_size=self._size, open=True)
        weakref.finalize(self, _close_pool, pool, os.getpid())
        return pool

    @contextmanager
    def borrow_for_setup(self, deadline: float) -> Iterator[Session]:
        """Not from the pool, which would hide why a connection fails."""
        with Connection.connect(**self._parameters) as connection, _session(connection) as session:
            yield session

    def pool_stats(self) -> dict[str, int]:
        return pool.get_stats() if (pool := self._pools.peek()) else {"pool_max": self._size}

    def close(self) -> None:
        if pool := self._pools.take():
            pool.close()


def _close_pool(pool: ConnectionPool[Any], owner: int) -> None:
    if os.getpid() == owner:
        pool.close(timeout=1.0)


class AsyncDriver(Driver):
    """The caller's async pool or connection, which only its own event loop may touch."""

    def __init__(self, source: AsyncConnectionPool[Any] | AsyncConnection[Any], workers: Workers) -> None:
        self._source = source
        self._workers = workers
        self.pooled = isinstance(source, AsyncConnectionPool)
        if isinstance(source, AsyncConnection):
            _connection_locks.setdefault(source, threading.RLock())
        with suppress(RuntimeError):  # built outside a loop, it learns which at its first async call
            workers.running_loop()

    def pool_stats(self) -> dict[str, int] | None:
        return self._source.get_stats() if isinstance(self._source, AsyncConnectionPool) else None

    def require_may_block(self) -> None:
        loop = self._workers.loop
        if loop is None or not loop.is_running():
            raise _misuse("the event loop of its async connection is not running. Call it with await")
        with suppress(RuntimeError):
            if asyncio.get_running_loop() is loop:
                raise _misuse(
                    "a sync call on the event loop would block its async connection. Use ainvoke and the like"
                )

    def run(self, statements: Sequence[Statement], prepare: bool, deadline: float) -> list[Any]:
        async def round_trip() -> list[Any]:
            async with self._connection(deadline) as connection:
                return await sessions.arun(connection, statements, prepare, deadline)

        return self._on_loop(round_trip) if self.pooled else super().run(statements, prepare, deadline)

    @contextmanager
    def borrow(self, deadline: float) -> Iterator[Session]:
        self.require_may_block()
        with self._alone(deadline):
            borrowing = self._connection(deadline)
            connection = self._on_loop(borrowing.__aenter__)
            try:
                yield Session(connection, lambda *args: self._on_loop(partial(sessions.arun, connection, *args)))
            except BaseException as error:
                self._on_loop(partial(borrowing.__aexit__, type(error), error, error.__traceback__))
                raise
            self._on_loop(partial(borrowing.__aexit__, None, None, None))

    def _alone(self, deadline: float) -> AbstractContextManager[None]:
        return _only_user_of(self._source, deadline) if isinstance(self._source, AsyncConnection) else nullcontext()

    @asynccontextmanager
    async def _connection(self, deadline: float) -> AsyncIterator[AsyncConnection[Any]]:
        source = self._source
        connection = await source.getconn(_left(deadline)) if isinstance(source, AsyncConnectionPool) else source
        try:
            async with sessions.aautocommit(connection):
                yield connection
        except ConnectionLost:
            if self.pooled:
                await connection.close()
            raise
        finally:
            if isinstance(source, AsyncConnectionPool):
                await source.putconn(connection)

    def _on_loop(self, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
        self.require_may_block()
        assert self._workers.loop is not None
        future = asyncio.run_coroutine_threadsafe(start(), loop := self._workers.loop)
        while True:
            try:
                return future.result(_LOOP_CHECK_SECONDS)
            except TimeoutError:
                if future.done():
                    return future.result()
                if not loop.is_running():
                    raise _misuse("the event loop of its async connection stopped during the call") from None


def _misuse(reason: str) -> Exception:
    return storage_error(f"This saver cannot reach Postgres: {reason}.", InterfaceError)
