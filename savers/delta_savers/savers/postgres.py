"""The savers for Postgres."""

import asyncio
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from functools import partial
from typing import Any, ClassVar, Self, Unpack

from langgraph.checkpoint.serde.base import SerializerProtocol

from delta_cache.process import PerProcess
from delta_savers.model.errors import SettingError
from delta_savers.model.limits import checked_text
from delta_savers.model.options import DEFAULT_POOL_SIZE, Options, check_number
from delta_savers.savers.base import AwaitableSetup
from delta_savers.savers.connected import ConnectedSaver, given
from delta_savers.savers.settings import checked


class _Migrations:
    """The official saver's list of statements that make the tables."""

    def __get__(self, instance: object, owner: type) -> list[str]:
        from langgraph.checkpoint.postgres.base import MIGRATIONS  # an optional dependency

        return MIGRATIONS


class _Postgres(ConnectedSaver):
    """The sync and async classes are siblings, since callers choose their SQL by `isinstance`."""

    _is_async: ClassVar[bool]
    MIGRATIONS: ClassVar[_Migrations] = _Migrations()
    lock: Any

    def __init__(
        self,
        conn: Any,
        pipe: object = None,
        serde: SerializerProtocol | None = None,
        *,
        schema: str | None = None,
        pool_size: int = DEFAULT_POOL_SIZE,
        **options: Unpack[Options],
    ) -> None:
        settings = checked(options)
        if schema and len(checked_text("schema", schema).encode()) > 63:
            raise SettingError("schema is longer than the 63 bytes that Postgres keeps of a name")
        check_number("pool_size", pool_size)
        try:
            from delta_savers.backends.postgres.store import PostgresStore
            from delta_savers.savers import postgres_conn
        except ImportError as error:
            raise ImportError('PostgresSaver needs: pip install "langgraph-checkpoint-delta[postgres]"') from error
        self._conn = None if isinstance(conn, str) else conn
        is_async = self._is_async if isinstance(conn, str) else isinstance(conn, postgres_conn.ASYNC)
        self.lock = asyncio.Lock() if is_async else threading.RLock()
        store = PostgresStore(
            conn, schema, pool_size, settings.read_only, settings.compact, settings.timeout, self.lock
        )
        self._opened = PerProcess(partial(postgres_conn.connect, store, schema, is_async))
        super().__init__(settings.engine(store, serde), settings)

    @classmethod
    def from_conn_string(
        cls,
        conn_string: str,
        *,
        pipeline: bool = False,
        serde: SerializerProtocol | None = None,
        schema: str | None = None,
        pool_size: int | None = None,
        **options: Unpack[Options],
    ) -> Self:
        """The saver for a URL, to use with or without `with`. `pipeline` is the official saver's, and unused."""
        return cls(conn_string, **given(serde=serde, schema=schema, pool_size=pool_size), **options)


class PostgresSaver(_Postgres):
    """Keeps checkpoints in Postgres.

    `help(DeltaSaver)` explains the options: mode, snapshot_frequency, cache, serde, compact, read_only, memory_limit,
    timeout and retention.

    `conn` is a URL, or a psycopg pool or connection, sync or async. `schema` holds the tables, and is created if it is
    missing. `pool_size` bounds the pool that the saver opens for a URL. `pipe` is the official saver's, and is unused.

    Attributes, as on the official class:
        lock: Hold it with `with` to keep the saver off a single connection.
        MIGRATIONS: The official statements that make the tables.
    """

    _is_async = False

    @contextmanager
    def _cursor(self, *, pipeline: bool = False) -> Iterator[Any]:
        """As on the official class, where much code calls it: dict rows, and with `pipeline` one transaction."""
        from psycopg.rows import dict_row
        from psycopg_pool import ConnectionPool

        with ExitStack() as stack:
            if isinstance(conn := self.conn, ConnectionPool):
                conn = stack.enter_context(conn.connection())
            else:
                stack.enter_context(self.lock)
            if pipeline:
                stack.enter_context(conn.transaction())
            yield stack.enter_context(conn.cursor(binary=True, row_factory=dict_row))


class AsyncPostgresSaver(AwaitableSetup, _Postgres):
    """As `PostgresSaver`, but `setup()` is awaited, and the `conn` of a URL is an `AsyncConnection`.

    Attributes, as on the official class:
        lock: Hold it with `async with` to keep the saver off a single connection.
        MIGRATIONS: The official statements that make the tables.
    """

    _is_async = True

    @asynccontextmanager
    async def _cursor(self, *, pipeline: bool = False) -> AsyncIterator[Any]:
        """The async twin of `PostgresSaver._cursor`."""
        from psycopg.rows import dict_row
        from psycopg_pool import AsyncConnectionPool

        async with AsyncExitStack() as stack:
            if isinstance(conn := self.conn, AsyncConnectionPool):
                conn = await stack.enter_async_context(conn.connection())
            else:
                await stack.enter_async_context(self.lock)
            if pipeline:
                await stack.enter_async_context(conn.transaction())
            yield await stack.enter_async_context(conn.cursor(binary=True, row_factory=dict_row))
