"""The Postgres store: set-up, locking, reconnecting, and writes in one round trip."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import psycopg
import xxhash
from langgraph.checkpoint.postgres.base import MIGRATIONS
from psycopg import Connection, sql
from psycopg.errors import AdminShutdown, CannotConnectNow, CrashShutdown, DeadlockDetected
from psycopg.pq import TransactionStatus
from psycopg_pool import PoolClosed

from delta_savers._plans import Plan, off_loop
from delta_savers.codec.pieces import Batch
from delta_savers.errors import StorageError
from delta_savers.stores import postgres_guarded as guarded
from delta_savers.stores import postgres_loop, postgres_pipeline, postgres_tx
from delta_savers.stores.postgres_connections import Connections
from delta_savers.stores.postgres_pipeline import Statement
from delta_savers.stores.postgres_tx import PostgresTx
from delta_savers.stores.postgres_urls import scrubbed
from delta_savers.stores.rows import Early, Key, Rivals, Row, Store, Tx, Write
from delta_savers.stores.sql import PIECES

T = TypeVar("T")

RETRY_SECONDS = 30.0
_LOCK = "SELECT pg_advisory_xact_lock_shared(?::bigint), pg_advisory_xact_lock(?::bigint)"


class PostgresStore(Store):
    """Lifecycle work locks a thread. A run shares that lock, and locks the checkpoint that it builds on."""

    backend = "postgres"

    def __init__(self, target: Any, schema: str | None, pool_size: int, read_only: bool) -> None:
        self._connections = Connections(target, pool_size)
        self._schema = schema
        self._has_task_path = True
        self.location = "server"
        with self._errors(), self._connections.first() as connection:
            info = connection.info
            self.location = f"{info.host}:{info.port}/{info.dbname}" + (f" (schema {schema})" if schema else "")
            self._schema = schema or self._default_schema(self._tx(connection))
            tx = self._tx(connection)
            if not read_only and _version(tx) < len(MIGRATIONS) - 1:
                self._migrate(tx)
            if (version := _version(tx)) < 0:
                raise StorageError(f"Postgres {self.location} has no checkpoint tables")
            self._has_task_path = any("task_path" in migration for migration in MIGRATIONS[: version + 1])
            self.identity, backend_pid, lz4 = tx.sql(
                """SELECT concat_ws(' ', current_database(), tableoid, xmin), pg_backend_pid(), EXISTS (
                    SELECT 1 FROM pg_settings WHERE name = 'default_toast_compression' AND 'lz4' = ANY(enumvals))
                FROM {migrations} ORDER BY v LIMIT 1"""
            )[0]
            # At a stricter level, a statement would not see what the one before it waited for.
            self._can_guard = tx.sees_commits()
            # A pooler such as PgBouncer makes up the process id, and may lose prepared statements.
            self._connections.prepare = backend_pid == info.backend_pid
        # The default, pglz, takes longer over a snapshot than all the rest of a turn.
        self._lock = _LOCK + (", set_config('default_toast_compression', 'lz4', true)" if lz4 else "")

    def _default_schema(self, tx: PostgresTx) -> str:
        """The official `setup()` makes its tables in the first schema. A role that cannot uses the first it finds."""
        ((schema,),) = tx.sql(
            """SELECT coalesce((
                SELECT nspname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
                WHERE c.oid = to_regclass('checkpoints') AND NOT has_schema_privilege(current_schema(), 'CREATE')
            ), current_schema())::text"""
        )
        if schema is None:
            raise StorageError(f"Postgres {self.location} has no schema that search_path names. Pass schema=.")
        return str(schema)

    def _tx(self, connection: Connection[Any]) -> PostgresTx:
        return PostgresTx(connection, self._schema, self._has_task_path, self._connections.prepare)

    def _migrate(self, tx: PostgresTx) -> None:
        with _transaction(tx):
            tx.sql("SELECT pg_advisory_xact_lock(?::bigint)", _lock_id("set-up"))
            execute = tx.connection.execute
            schema = sql.Identifier(str(self._schema))
            if not tx.sql("SELECT 1 FROM pg_namespace WHERE nspname = ?", self._schema):
                execute(sql.SQL("CREATE SCHEMA {}").format(schema), prepare=False)
            ((search_path,),) = tx.sql("SELECT current_setting('search_path')")
            execute(sql.SQL("SET LOCAL search_path TO {}").format(schema), prepare=False)
            execute(MIGRATIONS[0].encode(), prepare=False)
            for version in range(_version(tx) + 1, len(MIGRATIONS)):
                # CONCURRENTLY cannot run in a transaction, and deadlocks with a worker that waits for the lock.
                execute(MIGRATIONS[version].replace(" CONCURRENTLY", "").encode(), prepare=False)
                tx.sql("INSERT INTO {migrations} (v) VALUES (?)", version)
            # A local setting lasts until the outermost transaction ends, and that may be the caller's.
            tx.sql("SELECT set_config('search_path', ?, true)", search_path)

    def enable_pieces(self) -> None:
        def create(tx: PostgresTx) -> None:
            if not tx.has_table(PIECES):
                with _transaction(tx):
                    tx.sql("SELECT pg_advisory_xact_lock(?::bigint)", _lock_id("set-up"))
                    tx.sql(postgres_tx.CREATE_PIECES)

        self._run(create)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            raise StorageError(f"Postgres {self.location}: {scrubbed(error, self._connections.password)}") from None

    def _run(self, work: Callable[[PostgresTx], T]) -> T:
        """Every write can be repeated safely, so a lost connection means trying again, whatever it committed."""
        deadline = time.monotonic() + RETRY_SECONDS
        with self._errors():
            while True:
                try:
                    with self._connections.borrow() as connection:
                        return work(self._tx(connection))
                except psycopg.OperationalError as error:
                    if not (self._connections.reconnects and _passing(error) and time.monotonic() < deadline):
                        raise
                time.sleep(0.02)

    def read(self, work: Callable[[Tx], T]) -> T:
        return self._run(work)

    def snapshot(self, work: Callable[[Tx], T]) -> T:
        def repeatable(tx: PostgresTx) -> T:
            with _transaction(tx, "REPEATABLE READ"):
                return work(tx)

        return self._run(repeatable)

    def write(self, thread_ids: Sequence[str], work: Callable[[Tx], T]) -> T:
        def locked(tx: PostgresTx) -> T:
            callers = _in_transaction(tx)
            with _transaction(tx):
                for lock in sorted(_lock_id(self.identity, thread_id) for thread_id in thread_ids):
                    tx.sql(_LOCK if callers else self._lock, 0, lock)
                if callers and not tx.sees_commits():
                    tx.pin(thread_ids)
                return work(tx)

        return self._run(locked)

    def _guarded(self, at: Key, statement: str, *parameters: Any) -> Plan[int]:
        """One round trip and one transaction, but two statements: the second must see what the first waited for."""
        locks = _lock_id(self.identity, at.thread_id), _lock_id(self.identity, *at)
        statements = [
            (postgres_tx.filled(text, self._schema, self._has_task_path), values)
            for text, values in ((self._lock, locks), (statement, parameters))
        ]
        return int((yield self._send, (statements,), partial(self._asend, statements)) or 0)

    def _send(self, statements: Sequence[Statement]) -> bytes | None:
        def send(tx: PostgresTx) -> bytes | None:
            if not _in_transaction(tx):
                return postgres_pipeline.run(tx.connection, statements, self._connections.prepare)
            lock = postgres_tx.filled(_LOCK, None, True), statements[0][1]
            return postgres_pipeline.run(tx.connection, [lock, *statements[1:]], False) if tx.sees_commits() else None

        return self._run(send)

    async def _asend(self, statements: Sequence[Statement]) -> bytes | None:
        if self._connections.own_pool and postgres_loop.suits(statements):
            with self._errors():
                try:
                    return await postgres_loop.run(self._connections, statements)
                except psycopg.OperationalError as error:
                    if not _passing(error):
                        raise
        return await off_loop(self._send, statements)

    def try_writes(
        self, key: Key, writes: Sequence[Write], overwrite: bool, rivals: Rivals, batch: Batch, early: Early
    ) -> Plan[int]:
        if not self._can_guard or len(writes) + len(batch.new) > guarded.MAX_ROWS:
            return super().try_writes(key, writes, overwrite, rivals, batch, early)
        return self._guarded(key, *guarded.writes(key, writes, overwrite, rivals, batch))

    def try_row(self, row: Row, channels: Sequence[str], expected: int, batch: Batch) -> Plan[int]:
        if not self._can_guard or len(row.blobs) + len(batch.new) > guarded.MAX_ROWS:
            return super().try_row(row, channels, expected, batch)
        return self._guarded(row.key.at(row.parent_id or ""), *guarded.row(row, channels, expected, batch))

    def close(self) -> None:
        self._connections.close()


def _in_transaction(tx: PostgresTx) -> bool:
    return tx.connection.info.transaction_status != TransactionStatus.IDLE


@contextmanager
def _transaction(tx: PostgresTx, isolation: str = "READ COMMITTED") -> Iterator[None]:
    outermost = not _in_transaction(tx)
    with tx.connection.transaction():
        if outermost:
            tx.sql(f"SET TRANSACTION ISOLATION LEVEL {isolation}")
        yield


def _version(tx: PostgresTx) -> int:
    if not tx.has_table("checkpoint_migrations"):
        return -1
    return int(tx.sql("SELECT coalesce(max(v), -1) FROM {migrations}")[0][0])


def _lock_id(*names: str) -> int:
    return xxhash.xxh3_64_intdigest(ascii(("delta-savers", *names)).encode()) >> 1


def _passing(error: psycopg.OperationalError) -> bool:
    lost = error.sqlstate is None or error.sqlstate.startswith("08")
    passing = isinstance(error, AdminShutdown | CrashShutdown | CannotConnectNow | DeadlockDetected)
    return (lost or passing) and not isinstance(error, PoolClosed)
