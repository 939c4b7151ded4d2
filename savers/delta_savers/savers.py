"""The three savers, and `open_saver`."""

import os
import sqlite3
from abc import abstractmethod
from difflib import get_close_matches
from typing import Any, Self, Unpack

from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.serde.base import SerializerProtocol

from delta_savers.errors import SettingError
from delta_savers.limits import checked_text
from delta_savers.mode import freeze
from delta_savers.mode.gate import GatedSaver
from delta_savers.options import Options, check_flag, check_mode, check_number, made_for_saver, resolve_cache, scheme_of
from delta_savers.stores.saver import StoreSaver
from delta_savers.stores.sqlite import SqliteStore
from delta_savers.stores.transcripts import MemorySaverCore

DEFAULT_POOL_SIZE = 10
_NEEDS_POSTGRES = 'PostgresSaver needs: pip install "langgraph-checkpoint-delta[postgres]"'


class _OnStore(GatedSaver):
    _owns_store = True

    def __init__(self, target: Any, options: Options) -> None:
        """Every option is checked before anything is opened or created."""
        for name in options.keys() - Options.__annotations__:
            meant = get_close_matches(name, Options.__annotations__, 1)
            raise TypeError(f"Unknown option {name!r}" + (f"; did you mean {meant[0]!r}?" if meant else ""))
        mode = check_mode(options.get("mode", "full"))
        frequency = freeze.frequency_or_default(options.get("snapshot_frequency"))
        freeze.check(mode, frequency)
        cache = resolve_cache(options.get("cache", "memory"))
        compact = check_flag("compact", options.get("compact", False))
        read_only = check_flag("read_only", options.get("read_only", False))
        inner = self._open(target, options.get("serde"), compact, read_only)
        super().__init__(inner, mode=mode, snapshot_frequency=frequency, cache=cache)
        self._owns_cache = made_for_saver(cache, options.get("cache"))

    @abstractmethod
    def _open(
        self, target: Any, serde: SerializerProtocol | None, compact: bool, read_only: bool
    ) -> BaseCheckpointSaver[Any]: ...


class InMemorySaver(_OnStore):
    """Keeps checkpoints in this process."""

    def __init__(self, **options: Unpack[Options]) -> None:
        super().__init__(None, options)

    @classmethod
    def from_conn_string(cls, conn_string: str = "memory://", **options: Unpack[Options]) -> Self:
        return cls(**options)

    def _open(self, target: Any, serde: SerializerProtocol | None, compact: bool, read_only: bool) -> Any:
        return MemorySaverCore(serde, compact, read_only)


class SqliteSaver(_OnStore):
    """Keeps checkpoints in SQLite. Takes a file's path, or a connection made with `check_same_thread=False`."""

    def __init__(self, conn: str | os.PathLike[str] | sqlite3.Connection | Any, **options: Unpack[Options]) -> None:
        super().__init__(conn, options)

    @classmethod
    def from_conn_string(cls, conn_string: str | os.PathLike[str], **options: Unpack[Options]) -> Self:
        return cls(conn_string, **options)

    def _open(self, target: Any, serde: SerializerProtocol | None, compact: bool, read_only: bool) -> Any:
        if not isinstance(target, str | os.PathLike | sqlite3.Connection):
            raise SettingError(f"SqliteSaver takes a path or a sqlite3 connection, not {type(target).__name__}")
        if isinstance(target, sqlite3.Connection):
            self.conn = target
        return StoreSaver(SqliteStore(target, read_only), serde, compact, read_only)


class PostgresSaver(_OnStore):
    """Keeps checkpoints in Postgres. Takes a URL, a psycopg pool or a psycopg connection.

    `pipe` and `pipeline` are the official saver's. They are accepted and unused: each write is one round trip.
    """

    def __init__(
        self,
        conn: Any,
        pipe: object = None,
        *,
        schema: str | None = None,
        pool_size: int = DEFAULT_POOL_SIZE,
        **options: Unpack[Options],
    ) -> None:
        if schema and len(checked_text("schema", schema).encode()) > 63:
            raise SettingError("schema is longer than the 63 bytes that Postgres keeps of a name")
        self._schema = schema or None
        self._pool_size = check_number("pool_size", pool_size)
        super().__init__(conn, options)
        if not isinstance(conn, str):
            self.conn = conn

    @classmethod
    def from_conn_string(cls, conn_string: str, *, pipeline: bool = False, **options: Any) -> Self:
        return cls(conn_string, **options)

    def _open(self, target: Any, serde: SerializerProtocol | None, compact: bool, read_only: bool) -> Any:
        try:
            from delta_savers.stores.postgres import PostgresStore
        except ImportError as error:
            raise ImportError(_NEEDS_POSTGRES) from error
        return StoreSaver(PostgresStore(target, self._schema, self._pool_size, read_only), serde, compact, read_only)


class _AwaitableSetup(GatedSaver):
    async def setup(self) -> None:
        if (setting_up := super().setup()) is not None:
            await setting_up


def _refuse_with_async_connection(**settings: object) -> None:
    for name in filter(settings.get, settings):
        raise SettingError(f"{name} does not work with an async connection: pass a URL or a path")


class AsyncSqliteSaver(_AwaitableSetup, SqliteSaver):
    """`SqliteSaver` with an awaitable `setup()`. Given an aiosqlite connection, it wraps the official saver."""

    def _open(self, target: Any, serde: SerializerProtocol | None, compact: bool, read_only: bool) -> Any:
        from aiosqlite import Connection
        from langgraph.checkpoint.sqlite import aio

        if not isinstance(target, Connection):
            return super()._open(target, serde, compact, read_only)
        _refuse_with_async_connection(compact=compact, read_only=read_only)
        self.conn = target  # type: ignore[assignment]
        return aio.AsyncSqliteSaver(target, serde=serde)


class AsyncPostgresSaver(_AwaitableSetup, PostgresSaver):
    """`PostgresSaver` with an awaitable `setup()`. Given an async connection or pool, it wraps the official saver."""

    def _open(self, target: Any, serde: SerializerProtocol | None, compact: bool, read_only: bool) -> Any:
        try:
            from langgraph.checkpoint.postgres import aio
            from psycopg import AsyncConnection
            from psycopg_pool import AsyncConnectionPool
        except ImportError as error:
            raise ImportError(_NEEDS_POSTGRES) from error
        if not isinstance(target, AsyncConnection | AsyncConnectionPool):
            return super()._open(target, serde, compact, read_only)
        _refuse_with_async_connection(compact=compact, read_only=read_only, schema=self._schema)
        return aio.AsyncPostgresSaver(target, serde=serde)


def open_saver(url: str, **options: Any) -> GatedSaver:
    """The saver for `sqlite:///relative.db`, `sqlite:////absolute.db`, `postgresql://...` or `memory://`."""
    scheme = scheme_of(url) if isinstance(url, str) else ""
    backend = scheme.partition("+")[0]
    if backend == "memory":
        return InMemorySaver(**options)
    if backend in ("postgres", "postgresql"):
        return PostgresSaver(url, **options)
    if backend == "sqlite":
        path = url.strip().partition("://")[2]
        if not path.startswith("/") or path == "/":
            raise SettingError("A SQLite URL is sqlite:///relative.db or sqlite:////absolute.db")
        if "?" in path:
            raise SettingError(
                "A SQLite URL takes no query. For options, pass SqliteSaver a sqlite3 connection; "
                "for a file with ? in its name, pass it the path."
            )
        return SqliteSaver(path[1:], **options)
    found = f"Unknown URL scheme {scheme!r}" if scheme else "The URL has no scheme"
    raise SettingError(f"{found}: expected sqlite:///agent.db, postgresql://... or memory://")
