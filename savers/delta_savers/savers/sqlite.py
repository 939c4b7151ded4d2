"""The savers for SQLite."""

import asyncio
import math
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, ClassVar, Self, Unpack

import aiosqlite
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from delta_cache.process import PerProcess
from delta_savers.backends.sqlite.files import OwnConnections
from delta_savers.backends.sqlite.store import SqliteStore, Target
from delta_savers.model.options import Options
from delta_savers.model.plans import pauses
from delta_savers.savers.base import AwaitableSetup
from delta_savers.savers.connected import ConnectedSaver, given, wait_for
from delta_savers.savers.settings import checked


class _Sqlite(ConnectedSaver):
    """The sync and async classes are siblings, since callers choose their SQL by `isinstance`."""

    _is_async: ClassVar[bool]
    lock: Any
    is_setup: bool = False
    jsonplus_serde: SerializerProtocol = JsonPlusSerializer()

    def __init__(self, conn: Target, *, serde: SerializerProtocol | None = None, **options: Unpack[Options]) -> None:
        settings, lock = checked(options), _AsyncLock() if self._is_async else threading.RLock()
        store = SqliteStore(conn, settings.read_only, settings.compact, settings.timeout, lock)
        # All the savers on one sqlite3 connection share the lock of the first.
        self.lock = lock if self._is_async else getattr(store.driver, "lock", lock)
        self._conn = None if isinstance(conn, str | os.PathLike) else conn
        self._opened = PerProcess(partial(_move_to_one_connection, store, self.lock, self._is_async))
        super().__init__(settings.engine(store, serde), settings)

    @classmethod
    def from_conn_string(
        cls, conn_string: str | os.PathLike[str], *, serde: SerializerProtocol | None = None, **options: Unpack[Options]
    ) -> Self:
        """The saver for a file's path or `":memory:"`. It can be used with or without `with`."""
        return cls(conn_string, **given(serde=serde), **options)


class SqliteSaver(_Sqlite):
    """Keeps checkpoints in SQLite.

    `help(DeltaSaver)` explains the options: mode, snapshot_frequency, cache, serde, compact, read_only, memory_limit,
    timeout and retention.

    `conn` is a file's path, a sqlite3 connection made with `check_same_thread=False`, or an aiosqlite connection.

    Attributes, as on the official class:
        lock: Hold it with `with` to keep the saver off `conn`.
        is_setup: Whether `setup` has been called.
        jsonplus_serde: LangGraph's default serializer. The saver itself uses `serde`.
    """

    _is_async = False

    def setup(self) -> None:
        """Create any tables that are missing. The saver does this by itself before its first call."""
        super().setup()
        self.is_setup = True

    @contextmanager
    def cursor(self, transaction: bool = True) -> Iterator[sqlite3.Cursor]:
        """A cursor on `conn`, held under `lock`. With `transaction`, leaving it commits."""
        conn = self.conn
        if not self.is_setup:
            self.setup()
        with self.lock, closing(conn.cursor()) as cursor:
            try:
                yield cursor
            finally:
                if transaction:
                    conn.commit()


class AsyncSqliteSaver(AwaitableSetup, _Sqlite):
    """As `SqliteSaver`, but `setup()` is awaited, and the `conn` of a path is an aiosqlite connection.

    Attributes, as on the official class:
        lock: Hold it with `async with` to keep the saver off `conn`.
        is_setup: Whether `setup` has been called.
        jsonplus_serde: LangGraph's default serializer. The saver itself uses `serde`.
    """

    _is_async = True

    async def setup(self) -> None:
        """Create any tables that are missing. The saver does this by itself before its first call."""
        await super().setup()
        self.is_setup = True


class _AsyncLock:
    """Callers take it with `async with`, and the saver's worker threads by blocking."""

    def __init__(self) -> None:
        lock = threading.Lock()
        self.acquire, self.release, self.locked = lock.acquire, lock.release, lock.locked

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *exc_info: object) -> None:
        self.release()

    async def __aenter__(self) -> None:
        for pause in pauses(math.inf):
            if self.acquire(blocking=False):
                return
            await asyncio.sleep(pause)

    async def __aexit__(self, *exc_info: object) -> None:
        self.release()


def _move_to_one_connection(store: SqliteStore, lock: Any, is_async: bool) -> Any:
    """On a second connection, a write that the caller leaves for the saver to commit would lock the saver out."""
    own: Any = store.driver
    is_file = isinstance(own, OwnConnections)
    connection = own.connect() if is_file else own.connection
    connection.isolation_level = ""  # sqlite3's default, under which the caller's `rollback` works
    connection.execute("PRAGMA busy_timeout = 5000").fetchall()
    conn = wait_for(lambda: aiosqlite.Connection(lambda: connection, 64)) if is_async else connection
    store.driver = store.driver_for(conn, lock)
    if is_file:
        own.close()
    return conn
