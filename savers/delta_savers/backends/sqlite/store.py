"""The SQLite store: opening a database, set-up, transactions, and keeping the WAL in check."""

import os
import secrets
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import aiosqlite
from langgraph.checkpoint.sqlite import SqliteSaver as OfficialSaver

from delta_cache.process import PerProcess
from delta_savers.backends.commits import Change, Outcome
from delta_savers.backends.sqlite import drivers, transactions
from delta_savers.backends.sqlite.drivers import Driver, Work
from delta_savers.backends.sqlite.files import OwnConnections
from delta_savers.backends.sqlite.tx import CREATE_PIECES, SqliteTx
from delta_savers.backends.store import Store, Tx
from delta_savers.model.errors import SettingError, StorageError, storage_error
from delta_savers.model.plans import pauses

T = TypeVar("T")

Target = str | os.PathLike[str] | sqlite3.Connection | aiosqlite.Connection

# How long SQLite itself waits for a lock, or for readers. A longer wait is made of several, up to the deadline.
_BUSY_MILLISECONDS = 250
# SQLite starts its WAL again only at a moment when nobody is reading it. With busy readers, we make one.
_MAX_WAL_BYTES = 16 * 2**20
_BYTES_BETWEEN_WAL_CHECKS = 2 * 2**20
_PAGE_BYTES_PER_COMMIT = 16 * 2**10


class SqliteStore(Store):
    backend = "sqlite"
    single_blob = True
    driver_error = sqlite3.OperationalError

    def __init__(self, target: Target, read_only: bool, compact: bool, timeout: float, lock: Any = None) -> None:
        super().__init__(read_only, compact, timeout)
        self.location = os.fspath(target) if isinstance(target, str | os.PathLike) else "the given connection"
        self._setting_up = PerProcess(threading.Lock)
        self._has_task_path = True
        self._unchecked_bytes = 0
        self._wal_limit = _MAX_WAL_BYTES
        with self._errors():
            self.driver = self.driver_for(target, lock)
        if not isinstance(target, aiosqlite.Connection):
            self.setup()

    def driver_for(self, target: Target, lock: Any) -> Driver:
        if isinstance(target, sqlite3.Connection):
            return drivers.borrowed(target, lock)
        if isinstance(target, aiosqlite.Connection):
            return drivers.Aiosqlite(target, lock)
        if not isinstance(target, str | os.PathLike):
            raise SettingError(
                f"SqliteSaver takes a path, or a sqlite3 or aiosqlite connection, not {type(target).__name__}"
            )
        if self.location == ":memory:":
            return drivers.OneConnection(_connect(":memory:"), owned=True, lock=lock)
        return OwnConnections(partial(_connect, _file_uri(self.location, self.read_only)))

    def setup(self) -> None:
        self._run(self.driver.writing, self._set_up_on, self.deadline())
        self.ready = True

    def _set_up_on(self, connection: sqlite3.Connection) -> None:
        if connection.text_factory is bytes:
            raise SettingError("SqliteSaver reads text as str: it needs a connection without text_factory=bytes")
        tx = SqliteTx(connection, True)
        if not self.read_only:
            with transactions.outside_any(connection):
                OfficialSaver(connection).setup()
                if self.compact:
                    tx.sql(CREATE_PIECES)
        if not (columns := {name for (name,) in tx.sql("SELECT name FROM pragma_table_info('writes')")}):
            raise storage_error(f"SQLite database {self.location} has no checkpoint tables", sqlite3.OperationalError)
        ((file,),) = tx.sql("SELECT file FROM pragma_database_list WHERE name = 'main'")
        self._has_task_path = "task_path" in columns
        self.location = file or ":memory:"
        if not self.ready:
            self.identity = os.path.realpath(file) if file else secrets.token_hex()

    def _require_ready(self) -> None:
        if not self.ready:
            with self._setting_up():
                if not self.ready:
                    self.setup()

    def commit_all(self, changes: Sequence[Change], deadline: float) -> list[Outcome]:
        def store(tx: SqliteTx) -> list[Outcome]:
            return [Outcome.STORED if tx.try_change(change) else Outcome.REFUSED for change in changes]

        def commit(connection: sqlite3.Connection) -> list[Outcome]:
            tx = SqliteTx(connection, self._has_task_path)
            is_one_statement = len(changes) == 1 and not (any(changes[0].pieces) or changes[0].entries)
            if is_one_statement and transactions.commits_each_statement(connection):
                outcomes = store(tx)
            else:
                outcomes = transactions.write(connection, partial(store, tx))
            self._note_written(connection, sum(change.size for change in changes))
            return outcomes

        self._require_ready()
        return self._run(self.driver.writing, commit, deadline)

    def read(self, work: Callable[[Tx], T], deadline: float) -> T:
        self._require_ready()
        return self._run(self.driver.reading, lambda connection: work(self._tx(connection)), deadline)

    def snapshot(self, work: Callable[[Tx], T], deadline: float) -> T:
        def repeatable(connection: sqlite3.Connection) -> T:
            return transactions.read(connection, partial(work, self._tx(connection)))

        self._require_ready()
        return self._run(self.driver.reading, repeatable, deadline)

    def write(self, thread_ids: Sequence[str], work: Callable[[Tx], T], deadline: float) -> T:
        def locked(connection: sqlite3.Connection) -> T:
            # A caller's connection may be one that leaves deleted rows in the file's free space.
            with transactions.pragma(connection, "secure_delete", 1):
                return transactions.write(connection, partial(work, self._tx(connection)))

        self._require_ready()
        return self._run(self.driver.writing, locked, deadline)

    def _tx(self, connection: sqlite3.Connection) -> SqliteTx:
        return SqliteTx(connection, self._has_task_path)

    def _run(self, use: Callable[[Work[T], float], T], work: Work[T], deadline: float) -> T:
        """Run `work` on a connection, and again for as long as another process has the database locked."""
        waiting_for = "another writer (database is locked)"
        with self._errors():
            for pause in pauses(deadline):
                try:
                    return use(work, deadline)
                except drivers.ConnectionInUse:
                    waiting_for = "its connection, which is in use"
                    break
                except sqlite3.OperationalError as error:
                    if not _is_busy(error):
                        raise
                self.retries += 1
                time.sleep(pause)
        raise self.timed_out(waiting_for)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except StorageError:
            raise
        except (sqlite3.Error, OSError) as error:
            kind = type(error) if isinstance(error, sqlite3.Error) else sqlite3.OperationalError
            advice = " Connect with check_same_thread=False." if "in that same thread" in str(error) else ""
            raise storage_error(f"SQLite database {self.location}: {error}{advice}", kind) from error

    def _note_written(self, connection: sqlite3.Connection, size: int) -> None:
        self._unchecked_bytes += size + _PAGE_BYTES_PER_COMMIT
        if self._unchecked_bytes < _BYTES_BETWEEN_WAL_CHECKS:
            return
        self._unchecked_bytes = 0
        with suppress(OSError):  # the database has no WAL
            if os.path.getsize(wal := f"{self.location}-wal") > self._wal_limit:
                _empty_wal(connection)
                # Someone else's long read can make that fail. Do not wait for it again at once.
                self._wal_limit = os.path.getsize(wal) + _MAX_WAL_BYTES

    def enable_pieces(self) -> None:
        self._execute(CREATE_PIECES)

    def erase_log(self) -> None:
        with suppress(StorageError):
            self._run(self.driver.writing, _empty_wal, self.deadline())

    def shrink(self) -> None:
        self._execute("VACUUM")
        self.erase_log()

    def _execute(self, statement: str) -> None:
        def execute(connection: sqlite3.Connection) -> None:
            with transactions.outside_any(connection):
                connection.execute(statement).fetchall()

        self._require_ready()
        self._run(self.driver.writing, execute, self.deadline())

    def for_background(self) -> Store:
        if isinstance(self.driver, OwnConnections) or self.location == ":memory:":
            return self
        # A standing transaction can no longer write once another connection has.
        if self._run(self.driver.reading, transactions.always_in_transaction, self.deadline()):
            return self
        return SqliteStore(self.location, self.read_only, self.compact, self.timeout)

    def close(self) -> None:
        self.driver.close()


def _file_uri(name: str, read_only: bool) -> str:
    if name.startswith("file:"):
        raise SettingError(
            "SqliteSaver takes no file: URI. Pass sqlite3.connect(uri, uri=True, check_same_thread=False), "
            "or the absolute path of a file that has such a name."
        )
    if not name or "://" in name or name.startswith("sqlite:"):
        raise SettingError("SqliteSaver takes a file's path or a connection. For a URL, use open_saver.")
    path = Path(name).expanduser().absolute()
    if not read_only:
        path.parent.mkdir(parents=True, exist_ok=True)
    elif not path.exists():
        raise storage_error(f"SQLite database {path} does not exist", sqlite3.OperationalError)
    return f"{path.as_uri()}?mode={'ro' if read_only else 'rwc'}"


def _connect(uri: str) -> sqlite3.Connection:
    connection = sqlite3.connect(
        uri, timeout=_BUSY_MILLISECONDS / 1000, isolation_level=None, check_same_thread=False, uri=True
    )
    connection.execute("PRAGMA secure_delete = ON").fetchall()
    return connection


def _is_busy(error: sqlite3.OperationalError) -> bool:
    """A transaction whose snapshot is out of date reports that it is busy too, but waiting cannot help it."""
    code = getattr(error, "sqlite_errorcode", 0)
    return bool(code & 0xFF == sqlite3.SQLITE_BUSY and code != sqlite3.SQLITE_BUSY_SNAPSHOT)


def _empty_wal(connection: sqlite3.Connection) -> None:
    """It waits a moment for reads in progress, and gives up if they go on."""
    with (
        suppress(sqlite3.OperationalError),
        transactions.outside_any(connection),
        transactions.pragma(connection, "busy_timeout", _BUSY_MILLISECONDS),
    ):
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
