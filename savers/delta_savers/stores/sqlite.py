"""The SQLite store."""

import os
import secrets
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

from langgraph.checkpoint.sqlite import SqliteSaver as OfficialSaver

from delta_savers._plans import Plan, work
from delta_savers.codec.pieces import Batch
from delta_savers.errors import SettingError, StorageError
from delta_savers.stores import sqlite_commits as commits
from delta_savers.stores import sqlite_guarded as guarded
from delta_savers.stores.rows import Early, Key, Rivals, Row, Store, Tx, Write
from delta_savers.stores.sqlite_connections import Pooled, Shared, borrowed
from delta_savers.stores.sqlite_tx import CREATE_PIECES, SqliteTx

T = TypeVar("T")

# Long, because converting or repacking a big thread holds the file's one write lock.
BUSY_SECONDS = 600.0
_READERS_MILLISECONDS = 250
_FAILURES = (sqlite3.Error, OSError)


class SqliteStore(Store):
    backend = "sqlite"
    whole_rows = True

    def __init__(self, target: str | os.PathLike[str] | sqlite3.Connection, read_only: bool) -> None:
        self._read_only = read_only
        self._has_task_path = True
        self.location = "the given connection" if isinstance(target, sqlite3.Connection) else os.fspath(target)
        with self._errors():
            self._connections = self._open(target)
            with self._connections.write_lock:
                connection = self._connections.writer()
                if not read_only:
                    with _autocommit(connection):
                        _set_up(connection)
                tx = SqliteTx(connection, True)
                columns = {name for (name,) in tx.sql("SELECT name FROM pragma_table_info('writes')")}
                file = tx.sql("SELECT file FROM pragma_database_list WHERE name = 'main'")[0][0]
        if not columns:
            raise StorageError(f"SQLite database {self.location} has no checkpoint tables")
        self._has_task_path = "task_path" in columns
        self.location = file or ":memory:"
        self.identity = os.path.realpath(file) if file else secrets.token_hex()

    def _open(self, target: str | os.PathLike[str] | sqlite3.Connection) -> Shared | Pooled:
        if isinstance(target, sqlite3.Connection):
            if target.text_factory is bytes:
                raise SettingError("SqliteSaver reads text as str: it needs a connection without text_factory=bytes")
            return borrowed(target)
        if self.location == ":memory:":
            return Shared(sqlite3.connect(target, check_same_thread=False, isolation_level=None), owned=True)
        if self.location.startswith("file:"):
            raise SettingError(
                "SqliteSaver takes no file: URI. Pass sqlite3.connect(uri, uri=True, check_same_thread=False), "
                "or the absolute path of a file that has such a name."
            )
        if not self.location or "://" in self.location or self.location.startswith("sqlite:"):
            raise SettingError("SqliteSaver takes a file's path or a connection. For a URL, use open_saver.")
        path = Path(target).expanduser().absolute()
        if self._read_only and not path.exists():
            raise StorageError(f"SQLite database {path} does not exist")
        if not self._read_only:
            path.parent.mkdir(parents=True, exist_ok=True)
        uri = f"{path.as_uri()}?mode={'ro' if self._read_only else 'rwc'}"
        return Pooled(partial(_connect, uri))

    def _failure(self, error: Exception) -> StorageError:
        return StorageError(f"SQLite database {self.location}: {error}")

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except _FAILURES as error:
            raise self._failure(error) from error

    def read(self, work: Callable[[Tx], T]) -> T:
        try:
            connection = self._connections.lend()
            try:
                return work(SqliteTx(connection, self._has_task_path))
            finally:
                self._connections.take_back(connection)
        except _FAILURES as error:
            raise self._failure(error) from error

    def snapshot(self, work: Callable[[Tx], T]) -> T:
        def repeatable(tx: Any) -> T:
            tx.sql("SAVEPOINT reading")
            try:
                return work(tx)
            finally:
                tx.sql("RELEASE reading")

        return self.read(repeatable)

    def _on_connection(self, work: Callable[[Tx], T]) -> Callable[[sqlite3.Connection], T]:
        return lambda connection: work(SqliteTx(connection, self._has_task_path))

    def write(self, thread_ids: Sequence[str], work: Callable[[Tx], T]) -> T:
        # A caller's connection may be one that leaves deleted rows in the file's free space.
        with self._errors(), self._pragma("secure_delete", 1):
            return cast(T, commits.alone(self._connections, self._on_connection(work)))

    def try_writes(
        self, key: Key, writes: Sequence[Write], overwrite: bool, rivals: Rivals, batch: Batch, early: Early
    ) -> Plan[int]:
        if self._connections.owned and (entries := guarded.writes(key, writes, rivals, batch)).fit():
            return len(writes) if (yield self._queued, (entries, early), None) else 0
        return (yield from super().try_writes(key, writes, overwrite, rivals, batch, early))

    def try_row(self, row: Row, channels: Sequence[str], expected: int, batch: Batch) -> Plan[int]:
        if self._connections.owned and (entries := guarded.row(row, channels, expected, batch)).fit():
            return work(True, self._queued, entries)
        return super().try_row(row, channels, expected, batch)

    def _quickly(self, key: Key, work: Callable[[Tx], T], early: Early = None) -> T:
        return cast(T, self._queued(self._on_connection(work), early))

    def _queued(self, work: commits.Work, early: Early = None) -> Any:
        try:
            return commits.together(self._connections, work, early)
        except _FAILURES as error:
            raise self._failure(error) from error

    def enable_pieces(self) -> None:
        self._execute(CREATE_PIECES)

    def scrub(self) -> None:
        """The WAL holds earlier versions of each page. It cannot be emptied while a read of it is in progress."""
        with suppress(StorageError, sqlite3.OperationalError), self._pragma("busy_timeout", _READERS_MILLISECONDS):
            self._execute("PRAGMA wal_checkpoint(TRUNCATE)")

    @contextmanager
    def _pragma(self, name: str, value: int) -> Iterator[None]:
        with self._connections.write_lock:
            tx = SqliteTx(self._connections.writer(), self._has_task_path)
            ((before,),) = tx.sql(f"PRAGMA {name}")
            tx.sql(f"PRAGMA {name} = {value}")
            try:
                yield
            finally:
                tx.sql(f"PRAGMA {name} = {'FAST' if (name, before) == ('secure_delete', 2) else before}")

    def shrink(self) -> None:
        self._execute("VACUUM")
        self._execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def _execute(self, statement: str) -> None:
        with self._errors(), self._connections.write_lock, _autocommit(connection := self._connections.writer()):
            connection.execute(statement).fetchall()

    def close(self) -> None:
        self._connections.close()


def _connect(uri: str) -> sqlite3.Connection:
    connection = sqlite3.connect(uri, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True)
    connection.execute("PRAGMA secure_delete = ON").fetchall()
    return connection


@contextmanager
def _autocommit(connection: Any) -> Iterator[None]:
    """Leave the standing transaction of `autocommit=False`, for statements that cannot run in one."""
    if switch := commits.always_in_transaction(connection):
        connection.autocommit = True
    try:
        yield
    finally:
        if switch:
            connection.autocommit = False


def _set_up(connection: sqlite3.Connection) -> None:
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            return OfficialSaver(connection).setup()
        except sqlite3.OperationalError as error:
            # Switching to WAL does not wait for the busy timeout when another process is doing the same.
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
