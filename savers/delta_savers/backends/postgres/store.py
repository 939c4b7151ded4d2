"""The Postgres store: set-up, transactions, and trying again after a lost connection."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

import psycopg
from psycopg import AsyncConnection, Connection
from psycopg.conninfo import make_conninfo
from psycopg.errors import ConnectionTimeout, DeadlockDetected, SerializationFailure
from psycopg_pool import AsyncConnectionPool, ConnectionPool, PoolTimeout

from delta_cache.process import PerProcess
from delta_savers.backends.commits import Change, Outcome
from delta_savers.backends.postgres import drivers, locks, schema, urls
from delta_savers.backends.postgres.batches import Batch
from delta_savers.backends.postgres.drivers import Driver, Session
from delta_savers.backends.postgres.outages import Outages
from delta_savers.backends.postgres.sessions import ConnectionLost, Statement, in_transaction, read_committed
from delta_savers.backends.postgres.tx import PostgresTx, Tables
from delta_savers.backends.sql import PIECES
from delta_savers.backends.store import Store, ThreadLocked, Tx
from delta_savers.model.errors import SettingError, StorageError, ThreadConflictError, storage_error
from delta_savers.model.plans import Plan, pauses

T = TypeVar("T")

# Building the official indexes on a large old database can take far longer than any call should.
_MIGRATION_SECONDS = 3600.0

_ABOUT_THE_SERVER = """SELECT
    (SELECT system_identifier::text FROM pg_control_system()), current_database()::text, pg_backend_pid(),
    current_setting('default_transaction_isolation') = 'read committed',
    EXISTS (SELECT 1 FROM pg_settings WHERE name = 'default_toast_compression' AND 'lz4' = ANY(enumvals))"""


class _Unconfirmed(NamedTuple):
    """A transaction whose COMMIT was sent, and what it returns if that went through."""

    transaction_id: int
    server_started: str
    result: Any
    deadline: float


class PostgresStore(Store):
    backend = "postgres"
    driver_error = psycopg.OperationalError

    def __init__(
        self,
        target: Any,
        schema_name: str | None,
        pool_size: int,
        read_only: bool,
        compact: bool,
        timeout: float,
        lock: Any = None,
    ) -> None:
        super().__init__(read_only, compact, timeout)
        self.location = "server"
        self.parameters = urls.parse(target, read_only, timeout) if isinstance(target, str) else {}
        self._driver = self._driver_for(target, pool_size, lock)
        self._tables = Tables(schema_name or "")
        self._schema_given = bool(schema_name)
        self._setting_up = PerProcess(threading.Lock)
        self._prepare = self._lz4 = self._reads_committed = self._made_tables = False
        self._outages = PerProcess(Outages)
        if isinstance(target, str | Connection) or (isinstance(target, ConnectionPool) and not target.closed):
            self.setup()

    def _driver_for(self, target: Any, pool_size: int, lock: Any) -> Driver:
        if isinstance(target, str):
            return drivers.OwnPool(self.parameters, pool_size)
        if isinstance(target, ConnectionPool):
            return drivers.SyncPool(lambda: target)
        if isinstance(target, Connection):
            return drivers.SyncConnection(target, lock)
        if isinstance(target, AsyncConnectionPool | AsyncConnection):
            return drivers.AsyncDriver(target, self.workers, lock)
        raise SettingError(f"PostgresSaver takes a URL, or a psycopg pool or connection, not {type(target).__name__}")

    def setup(self) -> None:
        self._set_up(self.compact)

    def enable_pieces(self) -> None:
        if not self.read(lambda tx: cast(PostgresTx, tx).has_table(PIECES), self.deadline()):
            self._set_up(with_pieces=True)

    def _require_ready(self) -> None:
        if not self.ready:
            self._driver.require_may_block()
            with self._setting_up():
                if not self.ready:
                    self.setup()

    def _set_up(self, with_pieces: bool) -> None:
        def attempt() -> bool:
            with self._driver.borrow_for_setup(deadline) as session:
                self._set_up_on(session, with_pieces)
                # The caller may yet roll back the tables, so until their transaction ends, each call looks for them.
                return not (self._made_tables and in_transaction(session.connection))

        deadline = self.deadline()
        with self._errors():
            self.ready = self._retrying(attempt, deadline) or self.ready

    def _set_up_on(self, session: Session, with_pieces: bool) -> None:
        def run(statements: Sequence[Statement], seconds: float = self.timeout) -> list[Any]:
            return session.run(statements, False, time.monotonic() + seconds)

        info = session.connection.info
        name = self._tables.schema or schema.find_schema(run)
        self.location = f"{info.host}:{info.port}/{info.dbname}" + (f" (schema {name})" if self._schema_given else "")
        tx = PostgresTx(run, Tables(name))
        if not self.read_only and not schema.is_complete(tx, with_pieces):
            with self._transaction(session, "READ COMMITTED"):
                schema.complete(partial(run, seconds=_MIGRATION_SECONDS), name, with_pieces)
            self._made_tables = True
        if (version := schema.version(tx)) < 0:
            raise storage_error(f"Postgres {self.location} has no checkpoint tables", psycopg.ProgrammingError)
        self._tables = Tables(name, schema.has_task_path(version))
        ((cluster, database, backend_pid, self._reads_committed, self._lz4),) = tx.sql(_ABOUT_THE_SERVER)
        self.identity = f"{cluster} {database} {name}"
        # A pooler such as PgBouncer makes up the process id, and may lose prepared statements.
        self._prepare = backend_pid == info.backend_pid

    def commit(self, change: Change, deadline: float) -> Plan[Outcome]:
        if isinstance(self._driver, drivers.AsyncDriver):
            # A sync caller on the loop's thread must find out now: once in the queue, it would block the commit.
            yield self._driver.require_may_block, _nothing, ()
        return (yield from super().commit(change, deadline))

    def commit_all(self, changes: Sequence[Change], deadline: float) -> list[Outcome]:
        def attempt() -> list[Outcome]:
            if self._driver.pooled:
                return batch.outcomes(self._driver.run(next(first_try, explicit), self._prepare, deadline))
            with self._driver.borrow(deadline) as session:
                if in_transaction(session.connection):
                    return [Outcome.REFUSED] * len(changes)
                return batch.outcomes(session.run(explicit, self._prepare, deadline))

        self._require_ready()
        batch = Batch(changes)
        statements = batch.statements(self._tables, self._lz4)
        explicit = read_committed(statements)
        # The pipeline's own transaction is quicker. If that fails as it commits, psycopg loses the connection.
        first_try = iter([statements] if self._reads_committed else [])
        with self._errors():
            return self._retrying(attempt, deadline)

    def read(self, work: Callable[[Tx], T], deadline: float) -> T:
        def run(statements: Sequence[Statement]) -> list[Any]:
            nonlocal deadline
            rows = self._retrying(partial(self._driver.run, statements, self._prepare, deadline), deadline)
            deadline = self.deadline()
            return rows

        self._require_ready()
        with self._errors():
            return work(PostgresTx(run, self._tables))

    def snapshot(self, work: Callable[[Tx], T], deadline: float) -> T:
        def attempt() -> T:
            with self._driver.borrow(deadline) as session, self._transaction(session, "REPEATABLE READ") as tx:
                return work(tx)

        self._require_ready()
        with self._errors():
            return self._retrying(attempt, deadline)

    def write(self, thread_ids: Sequence[str], work: Callable[[Tx], T], deadline: float) -> T:
        unconfirmed: _Unconfirmed | None = None

        def attempt() -> T:
            nonlocal unconfirmed
            with self._driver.borrow(deadline) as session:
                if in_transaction(session.connection):
                    return self._write_in_callers_transaction(session, thread_ids, work)
                with self._transaction(session, "READ COMMITTED") as tx:
                    if unconfirmed and _went_through(tx, unconfirmed):
                        return unconfirmed.result  # type: ignore[no-any-return]
                    lock = f"{locks.TRY_THREAD}, {locks.USE_LZ4}" if self._lz4 else locks.TRY_THREAD
                    answers = [tx.sql(lock, locks.lock_id(self._tables.schema, name))[0] for name in thread_ids]
                    # Leaving by an exception would roll back, at which psycopg drops its prepared statements.
                    if locked := all(answer[0] for answer in answers):
                        result = work(tx)
                        unconfirmed = _Unconfirmed(answers[0][1], answers[0][2], result, self.deadline())
            if not locked:
                raise ThreadLocked
            return result

        self._require_ready()
        with self._errors():
            try:
                return self._retrying(attempt, deadline)
            except StorageError:
                if not unconfirmed or time.monotonic() > unconfirmed.deadline:
                    raise
            # The work itself used up the time. Finding out what became of its COMMIT has a timeout of its own.
            deadline = unconfirmed.deadline
            return self._retrying(attempt, deadline)

    def _write_in_callers_transaction(self, session: Session, thread_ids: Sequence[str], work: Callable[[Tx], T]) -> T:
        try:
            with self._transaction(session, "READ COMMITTED") as tx:
                for name in thread_ids:
                    lock_id = locks.lock_id(self._tables.schema, name)
                    ((locked, tx.sees_commits),) = tx.sql(locks.TRY_THREAD_IN_CALLERS_TRANSACTION, lock_id, name)
                    if not locked:
                        raise ThreadLocked
                    if not tx.sees_commits:
                        tx.sql(locks.LOCK_ROWS, name)
                return work(tx)
        except SerializationFailure:
            raise ThreadConflictError(
                thread_ids[0], "it was deleted or rewritten after your transaction began. Roll back and retry."
            ) from None

    @contextmanager
    def _transaction(self, session: Session, isolation: str) -> Iterator[PostgresTx]:
        """A transaction, or a savepoint in one that the caller has open. Each statement has the whole timeout."""
        tx = PostgresTx(lambda statements: session.run(statements, self._prepare, self.deadline()), self._tables)
        begin, commit, undo = f"BEGIN ISOLATION LEVEL {isolation}", "COMMIT", ["ROLLBACK"]
        if in_transaction(session.connection):
            begin, commit = "SAVEPOINT delta_savers", "RELEASE delta_savers"
            undo = ["ROLLBACK TO delta_savers", commit]
        session.run([(begin, ())], False, self.deadline())
        try:
            yield tx
        except BaseException:
            with suppress(ConnectionLost):
                for statement in undo:
                    session.run([(statement, ())], False, self.deadline())
            raise
        session.run([(commit, ())], False, self.deadline())

    def _retrying(self, attempt: Callable[[], T], deadline: float) -> T:
        """Every write can be repeated safely, so a lost connection means trying again, whatever it committed."""
        outages, answered, cause = self._outages(), False, ""
        try:
            for pause in pauses(deadline):
                try:
                    result, answered = attempt(), True
                    return result
                except ConnectionLost as lost:
                    if not self._driver.pooled and time.monotonic() < deadline:
                        raise lost.error from None
                    # Past the deadline it was we who ended the connection, and libpq would blame the server.
                    cause = self._scrubbed(lost.error) if time.monotonic() < deadline else cause or "no reply"
                    outages.failed(self.location, cause)
                except (PoolTimeout, ConnectionTimeout) as error:
                    outages.failed(self.location, cause := cause or self._scrubbed(error))
                except DeadlockDetected as error:
                    cause = self._scrubbed(error)
                self.retries += 1
                time.sleep(pause)
        finally:
            outages.finished(self.location, answered)
        raise self.timed_out(f"the server ({cause})" if cause else "the server")

    def _scrubbed(self, error: BaseException) -> str:
        return urls.scrubbed(error, self.parameters.get("password"))

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except StorageError:
            raise
        except psycopg.Error as error:
            raise storage_error(f"Postgres {self.location}: {self._scrubbed(error)}", type(error)) from None

    def for_background(self) -> Store:
        if self._driver.pooled:
            return self
        with self._errors(), self._driver.borrow(self.deadline()) as session:
            url = make_conninfo(session.connection.info.dsn, password=session.connection.info.password or None)
        return PostgresStore(url, self._tables.schema, 2, self.read_only, self.compact, self.timeout)

    def pool_stats(self) -> dict[str, int] | None:
        return self._driver.pool_stats()

    def close(self) -> None:
        self._driver.close()


async def _nothing() -> None:
    pass


def _went_through(tx: PostgresTx, sent: _Unconfirmed) -> bool:
    """After a restart or a failover the id may be another transaction's, and the work is simply done again."""
    ((status,),) = tx.sql(
        "SELECT CASE WHEN pg_postmaster_start_time()::text = $2 THEN txid_status($1::bigint) END",
        sent.transaction_id,
        sent.server_started,
    )
    if status == "in progress":
        raise ConnectionLost(psycopg.OperationalError("an earlier attempt is still committing"))
    return bool(status == "committed")
