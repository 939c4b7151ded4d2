"""Postgres's statements, on the official tables."""

import json
from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any

from psycopg import Connection, sql
from psycopg.abc import Buffer
from psycopg.adapt import Loader
from psycopg.errors import SerializationFailure, UndefinedTable
from psycopg.pq import Format
from psycopg.rows import tuple_row

from delta_savers.codec.pieces import Piece, Ref, Span
from delta_savers.codec.wire import Blob
from delta_savers.errors import StorageError, ThreadConflictError
from delta_savers.mode.marker import COUNTERS, MARKER, STUB
from delta_savers.stores.rows import Key, Query, Row, Summary, to_write
from delta_savers.stores.sql import AT_KEY, IN_KEY_ORDER, PIECES, SqlTx, json_list

CREATE_PIECES = """CREATE TABLE IF NOT EXISTS {pieces} (
    chain BIGINT NOT NULL, seq BIGINT NOT NULL, thread_id TEXT NOT NULL, type TEXT NOT NULL, blob BYTEA NOT NULL,
    PRIMARY KEY (thread_id, chain, seq))"""

ROW_COLUMNS = "thread_id, checkpoint_ns, checkpoint_id, parent_checkpoint_id, checkpoint, metadata"
ON_ROW_CONFLICT = """ON CONFLICT (thread_id, checkpoint_ns, checkpoint_id)
    DO UPDATE SET checkpoint = excluded.checkpoint, metadata = excluded.metadata"""
BLOB_KEY = "thread_id, checkpoint_ns, channel, version"
DELTA_CHILDREN = f"""SELECT checkpoint_id FROM {{checkpoints}}
    WHERE thread_id = ? AND checkpoint_ns = ? AND checkpoint_id > ? AND parent_checkpoint_id = ?
    AND jsonb_exists_any(metadata -> '{COUNTERS}', ARRAY({{texts}})) ORDER BY checkpoint_id OFFSET 0"""
PIECES_PRESENT = """SELECT count(*) FROM jsonb_array_elements(?::jsonb) ref, LATERAL (
    SELECT 1 FROM {pieces} WHERE thread_id = ? AND chain = (ref ->> 0)::bigint AND seq = (ref ->> 1)::bigint
    LIMIT 1) piece"""

# LATERAL with LIMIT or OFFSET makes each join a primary-key lookup, whatever the planner thinks of a thread.
_SAME_NS = "thread_id = c.thread_id AND checkpoint_ns = c.checkpoint_ns"
_PICKED_ROWS = f"""
    SELECT 0, thread_id, checkpoint_ns, checkpoint_id, parent_checkpoint_id, metadata::text, checkpoint::text, 0,
        (SELECT metadata ->> '{COUNTERS}' FROM {{checkpoints}}
         WHERE {_SAME_NS} AND checkpoint_id = c.parent_checkpoint_id), NULL::bytea
    FROM picked c
    UNION ALL
    SELECT 1, thread_id, checkpoint_ns, checkpoint_id, v.key, v.value, NULL, 0, b.type, b.blob
    FROM picked c, jsonb_each_text(checkpoint -> 'channel_versions') v, LATERAL (
        SELECT type, blob FROM {{blobs}} WHERE {_SAME_NS} AND channel = v.key AND version = v.value LIMIT 1) b
    WHERE (wanted IS NULL OR v.key = ANY(wanted)) AND b.type <> 'empty'
    UNION ALL
    SELECT 2, thread_id, checkpoint_ns, checkpoint_id, path, task_id, channel, idx, w.type,
        CASE WHEN wanted IS NULL OR channel = ANY(wanted) THEN blob END
    FROM picked c, LATERAL (
        SELECT {{task_path}} AS path, task_id, channel, idx, type, blob FROM {{writes}}
        WHERE {_SAME_NS} AND checkpoint_id = c.checkpoint_id {IN_KEY_ORDER} OFFSET 0) w"""
_SELECT = f"SELECT {ROW_COLUMNS}, NULL::text[] AS wanted FROM {{checkpoints}}"
_ONE = f"WITH picked AS ({_SELECT} WHERE {AT_KEY}) {_PICKED_ROWS}"
_LATEST = f"""WITH picked AS (
    {_SELECT} WHERE thread_id = ? AND checkpoint_ns = ? ORDER BY checkpoint_id DESC LIMIT 1) {_PICKED_ROWS}"""
_MANY = f"""WITH picked AS (SELECT found.* FROM jsonb_array_elements(?::jsonb) k, LATERAL (
    {_SELECT} WHERE thread_id = k ->> 0 AND checkpoint_ns = k ->> 1 AND checkpoint_id = k ->> 2 LIMIT 1) found)
    {_PICKED_ROWS}"""
# `wanted` is what is asked of a row, and `open` is what it has no value for and asks of its parent.
_CHAIN = f"""WITH RECURSIVE picked AS (
        SELECT thread_id, checkpoint_ns, checkpoint_id, parent_checkpoint_id,
            checkpoint - 'versions_seen' AS checkpoint, metadata, asked AS wanted, asked AS open
        FROM {{checkpoints}}, (SELECT ARRAY({{texts}}) AS asked) channels WHERE {AT_KEY}
        UNION
        SELECT p.*, c.open, ARRAY(
            SELECT name FROM unnest(c.open) name
            WHERE (p.checkpoint -> 'channel_versions' -> name IS NOT NULL
                   OR c.checkpoint -> 'channel_versions' -> name IS NULL)
            AND p.checkpoint -> 'channel_values' -> name IS NULL
            AND (SELECT type FROM {{blobs}} WHERE {_SAME_NS} AND channel = name
                 AND version = p.checkpoint -> 'channel_versions' ->> name AND type <> 'empty') IS NULL)
        FROM picked c, LATERAL (
            SELECT thread_id, checkpoint_ns, checkpoint_id, parent_checkpoint_id,
                checkpoint - 'versions_seen' AS checkpoint, metadata
            FROM {{checkpoints}} WHERE {_SAME_NS} AND checkpoint_id = c.parent_checkpoint_id LIMIT 1) p
        WHERE cardinality(c.open) > 0
    ) {_PICKED_ROWS}"""


def table_name(schema: str | None, table: str) -> str:
    return sql.Identifier(*filter(None, (schema, table))).as_string()


@lru_cache(512)
def filled(statement: str, schema: str | None, has_task_path: bool) -> str:
    def name(table: str) -> str:
        return table_name(schema, table).replace("%", "%%")

    return (
        statement.replace("{texts}", "SELECT jsonb_array_elements_text(?::jsonb)")
        .replace("?", "%s")
        .format(
            checkpoints=name("checkpoints"),
            writes=name("checkpoint_writes"),
            blobs=name("checkpoint_blobs"),
            migrations=name("checkpoint_migrations"),
            pieces=name(PIECES),
            value="blob",
            task_path="task_path" if has_task_path else "''",
        )
    )


class _Utf8(Loader):
    """SQL_ASCII is no encoding at all. There psycopg writes text as UTF-8, but reads it as bytes."""

    format = Format.BINARY

    def load(self, data: Buffer) -> str:
        return str(data, "utf-8")


class PostgresTx(SqlTx):
    def __init__(self, connection: Connection[Any], schema: str | None, has_task_path: bool, prepare: bool) -> None:
        self.connection = connection
        self._schema = schema
        self._has_task_path = has_task_path
        self._prepare = prepare
        self._pinned = False

    def _answered(self) -> AbstractContextManager[Any]:
        """In a pipeline that the caller has open, results arrive only when a nested one ends."""
        return self.connection.pipeline() if self.connection.pgconn.pipeline_status else nullcontext()

    def sql(self, statement: str, *parameters: Any) -> list[Any]:
        cursor = self.connection.cursor(binary=True, row_factory=tuple_row)
        if self.connection.pgconn.parameter_status(b"client_encoding") == b"SQL_ASCII":
            cursor.adapters.register_loader("text", _Utf8)
        with self._answered():
            cursor.execute(filled(statement, self._schema, self._has_task_path), parameters, prepare=self._prepare)
        return list(cursor.fetchall()) if cursor.rownumber is not None else []

    def sql_many(self, statement: str, parameters: Iterable[Sequence[Any]]) -> int:
        cursor = self.connection.cursor()
        with self._answered():
            cursor.executemany(filled(statement, self._schema, self._has_task_path), parameters)
        return cursor.rowcount

    def sees_commits(self) -> bool:
        """Whether each statement sees what was committed before it, and not an earlier snapshot."""
        return self.sql("SELECT current_setting('transaction_isolation')")[0][0] in (
            "read committed",
            "read uncommitted",
        )

    def pin(self, thread_ids: Sequence[str]) -> None:
        """A snapshot still shows rows that were deleted after it was taken, but cannot lock them."""
        self._pinned = True
        for thread_id in thread_ids:
            try:
                self.sql("SELECT 1 FROM {checkpoints} WHERE thread_id = ? FOR SHARE", thread_id)
            except SerializationFailure:
                raise ThreadConflictError(
                    thread_id, "it was deleted or rewritten after your transaction began. Roll back and retry."
                ) from None

    def require_current(self) -> None:
        if self._pinned:
            raise StorageError(
                "This call must see what other workers have written, and a REPEATABLE READ or SERIALIZABLE "
                "transaction hides that. Make it in READ COMMITTED, or outside your transaction."
            )

    def has_table(self, table: str) -> bool:
        return self.sql("SELECT to_regclass(?)::oid", table_name(self._schema, table))[0][0] is not None

    def tables(self) -> dict[str, str]:
        tables = {
            "{checkpoints}": "checkpoint_ns, checkpoint_id, parent_checkpoint_id, type, checkpoint, metadata",
            "{writes}": "checkpoint_ns, checkpoint_id, task_id, task_path, idx, channel, type, blob",
            "{blobs}": "checkpoint_ns, channel, version, type, blob",
        }
        return tables | ({"{pieces}": "chain, seq, type, blob"} if self.has_table(PIECES) else {})

    def _rows(self, statement: str, *parameters: Any) -> list[Row]:
        found = self.sql(statement, *parameters)
        rows = {c[1:4]: Row(Key(*c[1:4]), c[4], c[5], c[6], {}, [], c[8]) for c in found if c[0] == 0}
        for table, thread_id, ns, id_, first, second, channel, idx, kind, data in found:
            if table == 1:
                rows[thread_id, ns, id_].blobs[first, second] = Blob(kind, data or b"")
            elif table == 2:
                rows[thread_id, ns, id_].writes.append(to_write(first, second, idx, channel, kind, data))
        return list(rows.values())

    def get(self, key: Key) -> Row | None:
        return next(iter(self._rows(_ONE, *key) if key.id else self._rows(_LATEST, *key[:2])), None)

    def rows(self, keys: Sequence[Key]) -> list[Row]:
        return self._rows(_MANY, json_list(keys))

    def chain(self, key: Key, channels: Sequence[str]) -> list[Row]:
        # A loop of parent links can bring a row back twice, and its writes with it.
        rows = self._rows(_CHAIN, json_list(channels), *key)
        return [row._replace(writes=list({w[:3]: w for w in row.writes}.values())) for row in rows]

    def keys(self, query: Query, after: Key | None, limit: int) -> list[Key]:
        where, parameters = self.where(query, after)
        if query.filter:
            where += " AND metadata @> ?::jsonb"
            parameters.append(json.dumps(query.filter, ensure_ascii=False))
        found = self.sql(
            f"SELECT thread_id, checkpoint_ns, checkpoint_id FROM {{checkpoints}} WHERE {where} "
            "ORDER BY checkpoint_id DESC, thread_id DESC, checkpoint_ns DESC LIMIT ?",
            *parameters,
            limit,
        )
        return [Key(*columns) for columns in found]

    def delta_children(self, key: Key, channels: Sequence[str]) -> list[str]:
        return [child for (child,) in self.sql(DELTA_CHILDREN, *key, key.id, json_list(channels))]

    def put_row(self, row: Row, overwrite: bool = False) -> None:
        if row.blobs:
            self.sql_many(
                f"INSERT INTO {{blobs}} ({BLOB_KEY}, type, blob) VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT ({BLOB_KEY}) "
                f"DO {'UPDATE SET type = excluded.type, blob = excluded.blob' if overwrite else 'NOTHING'}",
                [(*row.key[:2], *name, *blob) for name, blob in row.blobs.items()],
            )
        self.sql(
            f"INSERT INTO {{checkpoints}} ({ROW_COLUMNS}) VALUES (?, ?, ?, ?, ?::jsonb, ?::jsonb) {ON_ROW_CONFLICT}",
            *row.key,
            row.parent_id,
            row.body,
            row.metadata,
        )

    def delete(self, thread_id: str, keys: Sequence[Key]) -> None:
        super().delete(thread_id, keys)
        unnamed = self.sql(
            f"""SELECT {BLOB_KEY} FROM {{blobs}} WHERE thread_id = ? EXCEPT
            SELECT thread_id, checkpoint_ns, v.key, v.value
            FROM {{checkpoints}}, jsonb_each_text(checkpoint -> 'channel_versions') v WHERE thread_id = ?""",
            thread_id,
            thread_id,
        )
        self.sql_many(f"DELETE FROM {{blobs}} WHERE ({BLOB_KEY}) = (?, ?, ?, ?)", unnamed)

    def summaries(self, thread_ids: Sequence[str]) -> list[Summary]:
        others = " + ".join(
            f"(SELECT coalesce(sum(pg_column_size(blob)), 0) FROM {table} WHERE thread_id = t.id)"
            for table in self.tables()
            if table != "{checkpoints}"
        )
        found = self.sql(
            f"""SELECT t.id, n, (size + {others})::bigint, flagged, newest[2], newest[1]
            FROM unnest(ARRAY({{texts}})) WITH ORDINALITY t(id, place), LATERAL (
                SELECT count(*) FILTER (WHERE metadata -> '{STUB}' IS NULL) AS n,
                    sum(pg_column_size(checkpoint) + pg_column_size(metadata)) AS size,
                    bool_or(metadata ->> '{MARKER}' = 'delta' OR metadata ->> '{COUNTERS}' <> '{{{{}}}}') AS flagged,
                    max(ARRAY[checkpoint_id, checkpoint_ns]) AS newest
                FROM {{checkpoints}} WHERE thread_id = t.id) c
            WHERE newest IS NOT NULL ORDER BY place""",
            json_list(thread_ids),
        )
        return [Summary(t, n, size, bool(flagged), Key(t, ns, id_)) for t, n, size, flagged, ns, id_ in found]

    def pieces(self, thread_id: str, spans: Sequence[Span]) -> list[Piece]:
        try:
            return self.sql(
                """SELECT piece.* FROM jsonb_array_elements(?::jsonb) span, LATERAL (
                    SELECT chain, seq, type, blob FROM {pieces} WHERE thread_id = ? AND chain = (span ->> 0)::bigint
                    AND seq > (span ->> 1)::bigint AND seq <= (span ->> 2)::bigint OFFSET 0) piece""",
                json_list(spans),
                thread_id,
            )
        except UndefinedTable:
            return []

    def has_pieces(self, thread_id: str, refs: Collection[Ref]) -> bool:
        return bool(self.sql(PIECES_PRESENT, json_list(refs), thread_id)[0][0] == len(refs))
