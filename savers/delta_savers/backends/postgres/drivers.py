"""Borrowing a Postgres connection: from our own pool, or from whatever the caller gave us, sync or async.

Every driver is called from a thread that may block. The async one hands each round trip to the connection's loop.
"""

import asyncio
import concurrent.futures
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, closing, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from psycopg import AsyncConnection, Connection, Error, InterfaceError, OperationalError
from psycopg.pq import TransactionStatus
from psycopg_pool import AsyncConnectionPool, ConnectionPool, PoolTimeout

from delta_cache.process import PerProcess
from delta_savers.backends.postgres import sessions, urls
from delta_savers.backends.postgres.pool import Pool
from delta_savers.backends.postgres.sessions import AnyConnection, ConnectionLost, Statement
from delta_savers.model.errors import StorageError, storage_error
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


# A connection has one transaction, so all the savers that are given it must take one lock.
_connection_locks: weakref.WeakKeyDictionary[AnyConnection, Any] = weakref.WeakKeyDictionary()


class SyncConnection(Driver):
    pooled = False

    def __init__(self, connection: Connection[Any], lock: Any = None) -> None:
        self._connection = connection
        self._lock = _connection_locks.setdefault(connection, lock or threading.RLock())

    @contextmanager
    def borrow(self, deadline: float) -> Iterator[Session]:
        if not self._lock.acquire(timeout=_left(deadline)):
            raise PoolTimeout("the connection is in use")
        try:
            with _session(self._connection) as session:
                yield session
        finally:
            self._lock.release()


@contextmanager
def _lost_if_unusable(pooled: AnyConnection) -> Iterator[None]:
    """A connection that the server ends in the middle of a pipeline can fail, and yet not count as closed."""
    try:
        yield
    except Error as error:
        stuck = pooled.info.transaction_status != TransactionStatus.IDLE or pooled.info.pipeline_status
        if stuck or error.diag.severity_nonlocalized in ("FATAL", "PANIC"):
            raise ConnectionLost(error) from None
        raise


class SyncPool(Driver):
    pooled = True

    def __init__(self, pool: Callable[[], ConnectionPool[Any] | Pool]) -> None:
        self._pool = pool

    def pool_stats(self) -> dict[str, int]:
        return self._pool().get_stats()

    @contextmanager
    def borrow(self, deadline: float) -> Iterator[Session]:
        pool = self._pool()
        connection = pool.getconn(_left(deadline))
        try:
            with _lost_if_unusable(connection), _session(connection) as session:
                yield session
        except ConnectionLost:
            connection.close()
            raise
        finally:
            pool.putconn(connection)


class OwnPool(SyncPool):
    """It is a sync pool, so that it serves any number of event loops. Each process opens its own on first use."""

    def __init__(self, parameters: dict[str, Any], size: int) -> None:
        self._parameters = parameters
        self._size = size
        self._pools = PerProcess(partial(Pool, partial(_reconnect, parameters), size))
        weakref.finalize(self, _close_pool, self._pools)
        super().__init__(self._pools)

    @contextmanager
    def borrow_for_setup(self, deadline: float) -> Iterator[Session]:
        """Not from the pool, so that a wrong address or password is an error at once."""
        with closing(_connect(self._parameters, _left(deadline))) as connection, _session(connection) as session:
            yield session

    def pool_stats(self) -> dict[str, int]:
        return pool.get_stats() if (pool := self._pools.peek()) else {"pool_max": self._size}

    def close(self) -> None:
        _close_pool(self._pools)


def _connect(parameters: dict[str, Any], seconds: float) -> Connection[Any]:
    return Connection.connect(**urls.connecting_within(parameters, seconds), autocommit=True)


def _reconnect(parameters: dict[str, Any], seconds: float) -> Connection[Any]:
    try:
        return _connect(parameters, seconds)
    except OperationalError as error:
        raise ConnectionLost(error) from None


def _close_pool(pools: PerProcess[Pool]) -> None:
    if pool := pools.take():
        pool.close()


class AsyncDriver(Driver):
    """The caller's async pool or connection, which only its own event loop may touch."""

    def __init__(
        self, source: AsyncConnectionPool[Any] | AsyncConnection[Any], workers: Workers, lock: Any = None
    ) -> None:
        self._source = source
        self._workers = workers
        self.pooled = isinstance(source, AsyncConnectionPool)
        if isinstance(source, AsyncConnection):
            _connection_locks.setdefault(source, lock or asyncio.Lock())
        with suppress(RuntimeError):  # built outside a loop, it learns which at its first async call
            workers.running_loop()

    def pool_stats(self) -> dict[str, int] | None:
        return self._source.get_stats() if isinstance(self._source, AsyncConnectionPool) else None

    def require_may_block(self) -> None:
        loop = self._workers.loop
        if loop is None or not loop.is_running():
            raise _misuse(
                "it knows no running event loop for its async connection. Call it with await, "
                "or await its setup() on that loop before any sync call"
            )
        with suppress(RuntimeError):
            if asyncio.get_running_loop() is loop:
                raise _misuse(
                    "a sync call on the event loop would block its async connection. Use ainvoke and the like"
                )

    def run(self, statements: Sequence[Statement], prepare: bool, deadline: float) -> list[Any]:
        async def round_trip() -> list[Any]:
            async with self._connection(deadline) as connection:
                return await sessions.arun(connection, statements, prepare, deadline)

        self.require_may_block()
        return self._on_loop(round_trip(), deadline)

    @contextmanager
    def borrow(self, deadline: float) -> Iterator[Session]:
        def run(statements: Sequence[Statement], prepare: bool, deadline: float) -> list[Any]:
            return self._on_loop(sessions.arun(connection, statements, prepare, deadline), deadline)

        self.require_may_block()
        borrowing = self._connection(deadline)
        connection = self._on_loop(borrowing.__aenter__(), deadline)
        lost = None
        try:
            yield Session(connection, run)
        except ConnectionLost as error:
            lost = error
            raise
        finally:
            with suppress(StorageError):  # a loop that is held up will get to it
                self._on_loop(borrowing.__aexit__(type(lost) if lost else None, lost, None), time.monotonic())

    @asynccontextmanager
    async def _connection(self, deadline: float) -> AsyncIterator[AsyncConnection[Any]]:
        if time.monotonic() > deadline:  # the caller has given up, so nothing may be sent for it now
            raise PoolTimeout("the event loop was held up")
        source = self._source
        borrowing = _alone_on(source, deadline) if isinstance(source, AsyncConnection) else _from_pool(source, deadline)
        async with borrowing as connection, sessions.aautocommit(connection):
            in_callers_transaction = sessions.in_transaction(connection)
            try:
                yield connection
            except (GeneratorExit, asyncio.CancelledError):
                # The loop is ending. A transaction of ours that stayed open would later be taken for the caller's.
                if sessions.in_transaction(connection) and not in_callers_transaction:
                    await connection.rollback()
                raise

    def _on_loop(self, call: Coroutine[Any, Any, T], deadline: float) -> T:
        """If the loop is held up or stopped, this raises, and the call stays in the loop's queue."""
        loop = self._workers.loop
        assert loop is not None
        try:
            future = asyncio.run_coroutine_threadsafe(call, loop)
        except RuntimeError:
            call.close()
            raise _misuse("the event loop of its async connection was closed during the call") from None
        while True:
            with suppress(TimeoutError, concurrent.futures.CancelledError):
                future.exception(_LOOP_CHECK_SECONDS)
            if future.done() and not future.cancelled():
                return future.result()
            if future.cancelled() or not loop.is_running():
                raise _misuse("the event loop of its async connection stopped during the call")
            if time.monotonic() > deadline + _LOOP_CHECK_SECONDS:
                raise _misuse("its async connection, or that connection's event loop, was held up for all of timeout=")


@asynccontextmanager
async def _from_pool(pool: AsyncConnectionPool[Any], deadline: float) -> AsyncIterator[AsyncConnection[Any]]:
    connection = await pool.getconn(_left(deadline))
    try:
        with _lost_if_unusable(connection):
            yield connection
    except ConnectionLost:
        await connection.close()
        raise
    finally:
        await pool.putconn(connection)


@asynccontextmanager
async def _alone_on(connection: AsyncConnection[Any], deadline: float) -> AsyncIterator[AsyncConnection[Any]]:
    lock = _connection_locks[connection]
    try:
        async with asyncio.timeout(_left(deadline)):
            await lock.acquire()
    except TimeoutError:
        raise PoolTimeout("the connection is in use") from None
    try:
        yield connection
    finally:
        lock.release()


def _misuse(reason: str) -> Exception:
    return storage_error(f"This saver cannot reach Postgres: {reason}.", InterfaceError)
