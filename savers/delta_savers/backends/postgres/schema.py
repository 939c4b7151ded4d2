"""Finding a saver's tables, and creating those that are missing."""

from collections.abc import Callable, Sequence
from typing import Any

from langgraph.checkpoint.postgres.base import MIGRATIONS
from psycopg import sql
from psycopg.errors import InvalidSchemaName

from delta_savers.backends.postgres.locks import lock_id
from delta_savers.backends.postgres.sessions import Statement
from delta_savers.backends.postgres.tx import PostgresTx, Tables
from delta_savers.backends.sql import PIECES

Run = Callable[[Sequence[Statement]], list[Any]]

_CREATE_PIECES = """CREATE TABLE IF NOT EXISTS {pieces} (
    chain BIGINT NOT NULL, seq BIGINT NOT NULL, thread_id TEXT NOT NULL, type TEXT NOT NULL, blob BYTEA NOT NULL,
    PRIMARY KEY (thread_id, chain, seq))"""
_OFFICIAL_TABLES = ("checkpoints", "checkpoint_blobs", "checkpoint_writes")


def find_schema(run: Run) -> str:
    """The schema that the official saver would use: its `setup` makes tables in the first on the search path."""
    ((first, may_create, found),) = run(
        [
            (
                """SELECT current_schema()::text, has_schema_privilege(current_schema(), 'CREATE'), (
                    SELECT nspname::text FROM pg_namespace n JOIN pg_class c ON c.relnamespace = n.oid
                    WHERE c.oid = to_regclass('checkpoints'))""",
                (),
            )
        ]
    )
    if first is None:
        raise InvalidSchemaName("no schema on the search_path exists. Pass schema=")
    return str(found if found and not may_create else first)


def version(tx: PostgresTx) -> int:
    """The last official migration that has been applied, or -1 if a table is missing."""
    if not all(map(tx.has_table, ("checkpoint_migrations", *_OFFICIAL_TABLES))):
        return -1
    return int(tx.sql("SELECT coalesce(max(v), -1) FROM {migrations}")[0][0])


def has_task_path(applied: int) -> bool:
    return any("task_path" in migration for migration in MIGRATIONS[: applied + 1])


def is_complete(tx: PostgresTx, with_pieces: bool) -> bool:
    return version(tx) >= len(MIGRATIONS) - 1 and (not with_pieces or tx.has_table(PIECES))


def complete(run: Run, schema: str, with_pieces: bool) -> None:
    """Apply the official migrations that are missing. Call it in a transaction."""
    tx, quoted = PostgresTx(run, Tables(schema)), sql.Identifier(schema).as_string()
    tx.sql("SELECT pg_advisory_xact_lock($1::bigint)::text", lock_id("set-up"))
    if not tx.sql("SELECT 1 FROM pg_namespace WHERE nspname = $1", schema):
        run([(f"CREATE SCHEMA {quoted}", ())])
    ((search_path,),) = tx.sql("SELECT current_setting('search_path')")
    tx.sql("SELECT set_config('search_path', $1, true)", quoted)
    for number in range(version(tx) + 1, len(MIGRATIONS)):
        # CONCURRENTLY cannot run in a transaction, and deadlocks with a worker that waits for the lock.
        run([(MIGRATIONS[number].replace(" CONCURRENTLY", ""), ())])
        tx.sql("INSERT INTO {migrations} (v) VALUES ($1) ON CONFLICT DO NOTHING", number)
    # The transaction may be the caller's, and go on.
    tx.sql("SELECT set_config('search_path', $1, true)", search_path)
    if with_pieces:
        tx.sql(_CREATE_PIECES)
