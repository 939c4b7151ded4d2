"""The savers for SQLite."""

import os
from typing import Any, Self, Unpack

from langgraph.checkpoint.serde.base import SerializerProtocol

from delta_savers.backends.sqlite.store import SqliteStore, Target
from delta_savers.model.options import Options
from delta_savers.savers.base import AwaitableSetup, DeltaSaver
from delta_savers.savers.settings import checked


class SqliteSaver(DeltaSaver):
    """Keeps checkpoints in SQLite. `DeltaSaver` lists the options.

    `conn` is a file's path, a sqlite3 connection made with `check_same_thread=False`, or an aiosqlite connection.
    """

    def __init__(self, conn: Target, *, serde: SerializerProtocol | None = None, **options: Unpack[Options]) -> None:
        settings = checked(options)
        store = SqliteStore(conn, settings.read_only, settings.compact, settings.timeout)
        super().__init__(settings.engine(store, serde), settings)
        if not isinstance(conn, str | os.PathLike):
            self.conn: Any = conn

    @classmethod
    def from_conn_string(
        cls, conn_string: str | os.PathLike[str], *, serde: SerializerProtocol | None = None, **options: Unpack[Options]
    ) -> Self:
        """The saver for a file's path or `":memory:"`. It can be used with or without `with`."""
        return cls(conn_string, serde=serde, **options)


class AsyncSqliteSaver(AwaitableSetup, SqliteSaver):
    """`SqliteSaver` with an awaitable `setup()`."""
