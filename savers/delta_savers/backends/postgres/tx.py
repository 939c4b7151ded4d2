"""Postgres's statements, on the official tables."""

import json
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from psycopg import sql
from psycopg.errors import UndefinedTable

from delta_savers.backends.postgres.sessions import Statement
from delta_savers.backends.postgres.transcripts import PostgresTranscripts
from delta_savers.backends.sql import AT_KEY, IN_KEY_ORDER, PIECES, REPLACE_WRITE, SqlTx, json_list
from delta_savers.backends.store import Total
from delta_savers.backends.transcripts import ENTRIES, ENTRY_COLUMNS
from delta_savers.codec.compact.pieces import Piece, Ref, Span
from delta_savers.model.keys import Key, Query
from delta_savers.model.marker import COUNTERS, MARKER
from delta_savers.model.rows import Blob, Row, Write, to_write

ROW_COLUMNS = "thread_id, checkpoint_ns, checkpoint_id, parent_checkpoint_id, checkpoint, metadata"
BLOB_KEY = "thread_id, checkpoint_ns, channel, version"

_STATEMENTS_AT_ONCE = 1000
_REPLACE_ROW = """ON CONFLICT (thread_id, checkpoint_ns, checkpoint_id)
    DO UPDATE SET checkpoint = excluded.checkpoint, metadata = excluded.metadata"""
_REPLACE_BLOB = "UPDATE SET type = excluded.type, blob = excluded.blob"

# LATERAL with LIMIT or OFFSET makes each join a primary-key lookup, whatever the planner thinks of a thread.
SAME_NS = "thread_id = c.thread_id AND checkpoint_ns = c.checkpoint_ns"
_PICKED_ROWS = f"""
    SELECT 0, thread_id, checkpoint_ns, checkpoint_id, parent_checkpoint_id, metadata::text, checkpoint::text, 0,
        (SELECT metadata ->> '{COUNTERS}' FROM {{checkpoints}}
         WHERE {SAME_NS} AND checkpoint_id = c.parent_checkpoint_id), NULL::bytea
    FROM picked c
    UNION ALL
    SELECT 1, thread_id, checkpoint_ns, checkpoint_id, v.key, v.value, NULL, 0, b.type, b.blob
    FROM picked c, jsonb_each_text(checkpoint -> 'channel_versions') v, LATERAL (
        SELECT type, blob FROM {{blobs}} WHERE {SAME_NS} AND channel = v.key AND version = v.value LIMIT 1) b
    WHERE (wanted IS NULL OR v.key = ANY(wanted)) AND b.type <> 'empty'
    UNION ALL
    SELECT 2, thread_id, checkpoint_ns, checkpoint_id, path, task_id, channel, idx, w.type,
        CASE WHEN wanted IS NULL OR channel = ANY(wanted) THEN blob END
    FROM picked c, LATERAL (
        SELECT {{task_path}} AS path, task_id, channel, idx, type, blob FROM {{writes}}
        WHERE {SAME_NS} AND checkpoint_id = c.checkpoint_id {IN_KEY_ORDER} OFFSET 0) w"""
_SELECT = f"SELECT {ROW_COLUMNS}, NULL::text[] AS wanted FROM {{checkpoints}}"
_ONE = f"WITH picked AS ({_SELECT} WHERE {AT_KEY}) {_PICKED_ROWS}"
_LATEST = f"""WITH picked AS (
    {_SELECT} WHERE thread_id = $1 AND checkpoint_ns = $2 ORDER BY checkpoint_id DESC LIMIT 1) {_PICKED_ROWS}"""
_EACH_KEY = f"""jsonb_array_elements($1::jsonb) k, LATERAL (
    {_SELECT} WHERE thread_id = k ->> 0 AND checkpoint_ns = k ->> 1 AND checkpoint_id = k ->> 2 LIMIT 1) found"""
_MANY = f"WITH picked AS (SELECT found.* FROM {_EACH_KEY}) {_PICKED_ROWS}"
# `wanted` is what is asked of a row, and `open` is what it has no value for and asks of its parent.
_ANCESTORS = f"""WITH RECURSIVE picked AS (
        SELECT thread_id, checkpoint_ns, checkpoint_id, parent_checkpoint_id,
            checkpoint - 'versions_seen' AS checkpoint, metadata, asked AS wanted, asked AS open
        FROM {{checkpoints}}, (SELECT ARRAY(SELECT value FROM {{texts}}($4)) AS asked) channels WHERE {AT_KEY}
        UNION
        SELECT p.*, c.open, ARRAY(
            SELECT name FROM unnest(c.open) name
            WHERE (p.checkpoint -> 'channel_versions' -> name IS NOT NULL
                   OR c.checkpoint -> 'channel_versions' -> name IS NULL)
            AND p.checkpoint -> 'channel_values' -> name IS NULL
            AND (SELECT type FROM {{blobs}} WHERE {SAME_NS} AND channel = name
                 AND version = p.checkpoint -> 'channel_versions' ->> name AND type <> 'empty') IS NULL)
        FROM picked c, LATERAL (
            SELECT thread_id, checkpoint_ns, checkpoint_id, parent_checkpoint_id,
                checkpoint - 'versions_seen' AS checkpoint, metadata
            FROM {{checkpoints}} WHERE {SAME_NS} AND checkpoint_id = c.parent_checkpoint_id LIMIT 1) p
        WHERE cardinality(c.open) > 0
    ) {_PICKED_ROWS}"""
# Each row, blob and write is a JSON list. A blob or write ends with its type, and where its data is in $4.
_DATA = "c ->> -3, substr($4, (c ->> -2)::int, (c ->> -1)::int)"
_PUT_ALL = f"""WITH new_rows AS (
        INSERT INTO {{checkpoints}} ({ROW_COLUMNS})
        SELECT c ->> 0, c ->> 1, c ->> 2, c ->> 3, (c ->> 4)::jsonb, (c ->> 5)::jsonb
        FROM jsonb_array_elements($1::jsonb) c {_REPLACE_ROW}
    ), new_blobs AS (
        INSERT INTO {{blobs}} ({BLOB_KEY}, type, blob) SELECT c ->> 0, c ->> 1, c ->> 2, c ->> 3, {_DATA}
        FROM jsonb_array_elements($2::jsonb) c ON CONFLICT ({BLOB_KEY}) DO {_REPLACE_BLOB}
    ) INSERT INTO {{writes}} (thread_id, checkpoint_ns, checkpoint_id, task_path, task_id, idx, channel, type, blob)
    SELECT c ->> 0, c ->> 1, c ->> 2, c ->> 3, c ->> 4, (c ->> 5)::int, c ->> 6, {_DATA}
    FROM jsonb_array_elements($3::jsonb) c {REPLACE_WRITE}"""

# Under `IS TRUE` a subquery is hashed once. As a join it could be run again for each row of a long thread.
_AT_ANY = """WHERE thread_id = $1
    AND ((checkpoint_ns, checkpoint_id) IN (SELECT k ->> 0, k ->> 1 FROM jsonb_array_elements($2::jsonb) k)) IS TRUE"""
_DELETE_PIECES = """DELETE FROM {pieces} WHERE thread_id = $1
    AND ((chain, seq) IN (SELECT (r ->> 0)::int8, (r ->> 1)::int8 FROM jsonb_array_elements($2::jsonb) r)) IS TRUE"""
_DELETE_BLOBS = """DELETE FROM {blobs} WHERE thread_id = $1 AND (
    (checkpoint_ns, channel, version) IN (SELECT k ->> 0, k ->> 1, k ->> 2 FROM jsonb_array_elements($2::jsonb) k)
) IS TRUE"""
_UNNAMED_BLOBS = f"""SELECT {BLOB_KEY} FROM {{blobs}} WHERE thread_id = $1 EXCEPT
    SELECT thread_id, checkpoint_ns, v.key, v.value
    FROM {{checkpoints}}, jsonb_each_text(checkpoint -> 'channel_versions') v WHERE thread_id = $1"""


class Tables(NamedTuple):
    """Where a saver's tables are. Every statement names the schema, so no later `search_path` matters."""

    schema: str
    has_task_path: bool = True

    def name(self, table: str) -> str:
        return sql.Identifier(self.schema, table).as_string()


@lru_cache(1024)
def in_dialect(statement: str, tables: Tables) -> str:
    return statement.format(
        checkpoints=tables.name("checkpoints"),
        writes=tables.name("checkpoint_writes"),
        blobs=tables.name("checkpoint_blobs"),
        migrations=tables.name("checkpoint_migrations"),
        pieces=tables.name(PIECES),
        entries=tables.name(ENTRIES),
        value="blob",
        task_path="task_path" if tables.has_task_path else "''",
        texts="jsonb_array_elements_text",
    )


class PostgresTx(SqlTx):
    def __init__(self, run: Callable[[Sequence[Statement]], list[Any]], tables: Tables) -> None:
        self._run = run
        self._tables = tables

    def sql(self, statement: str, *parameters: Any) -> list[Any]:
        return self._run([(in_dialect(statement, self._tables), parameters)])

    def sql_many(self, statement: str, parameters: Iterable[Sequence[Any]]) -> None:
        """Not `executemany`, which always prepares, and so fails behind a pooler."""
        text, remaining = in_dialect(statement, self._tables), iter(parameters)
        while statements := [(text, each) for each in islice(remaining, _STATEMENTS_AT_ONCE)]:
            self._run(statements)

    def has_table(self, table: str) -> bool:
        return self.sql("SELECT to_regclass($1)::oid", self._tables.name(table))[0][0] is not None

    def find_tables(self) -> dict[str, str]:
        tables = {
            "{checkpoints}": "checkpoint_ns, checkpoint_id, parent_checkpoint_id, type, checkpoint, metadata",
            "{writes}": "checkpoint_ns, checkpoint_id, task_id, task_path, idx, channel, type, blob",
            "{blobs}": "checkpoint_ns, channel, version, type, blob",
        }
        ours = {"{pieces}": "chain, seq, type, blob", "{entries}": f"checkpoint_ns, {ENTRY_COLUMNS}"}
        names = map(self._tables.name, (PIECES, ENTRIES))
        (found,) = self.sql("SELECT to_regclass($1)::oid, to_regclass($2)::oid", *names)
        return tables | {table: ours[table] for table, oid in zip(ours, found, strict=True) if oid is not None}

    @property
    def transcripts(self) -> PostgresTranscripts:
        return PostgresTranscripts(self, self._tables.schema)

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

    def ancestors(self, key: Key, channels: Sequence[str]) -> list[Row]:
        # A loop of parent links can bring a row back twice, and its writes with it.
        rows = self._rows(_ANCESTORS, *key, json_list(channels))
        return [row._replace(writes=list({w[:3]: w for w in row.writes}.values())) for row in rows]

    def keys(self, query: Query, after: Key | None, limit: int) -> list[Key]:
        where, parameters = self.where(query, after)
        if query.filter:
            parameters.append(json.dumps(query.filter, ensure_ascii=False))
            where += f" AND metadata @> ${len(parameters)}::jsonb"
        found = self.sql(
            f"SELECT thread_id, checkpoint_ns, checkpoint_id FROM {{checkpoints}} WHERE {where} "
            f"ORDER BY checkpoint_id DESC, thread_id DESC, checkpoint_ns DESC LIMIT ${len(parameters) + 1}",
            *parameters,
            limit,
        )
        return [Key(*columns) for columns in found]

    def metadata_of(self, keys: Sequence[Key]) -> dict[Key, str]:
        select = f"SELECT thread_id, checkpoint_ns, checkpoint_id, metadata::text FROM {_EACH_KEY}"
        return {Key(*columns[:3]): columns[3] for columns in (self.sql(select, json_list(keys)) if keys else ())}

    def delta_children(self, key: Key, channels: Sequence[str]) -> list[str]:
        found = self.sql(
            f"""SELECT checkpoint_id FROM {{checkpoints}}
            WHERE thread_id = $1 AND checkpoint_ns = $2 AND checkpoint_id > $3 AND parent_checkpoint_id = $3
            AND metadata -> '{COUNTERS}' ?| ARRAY(SELECT value FROM {{texts}}($4)) ORDER BY checkpoint_id""",
            *key,
            json_list(channels),
        )
        return [child for (child,) in found]

    def put_row(self, row: Row, overwrite: bool = False) -> None:
        self.sql_many(
            f"INSERT INTO {{blobs}} ({BLOB_KEY}, type, blob) VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT ({BLOB_KEY}) "
            f"DO {_REPLACE_BLOB if overwrite else 'NOTHING'}",
            [(*row.key[:2], *name, *blob) for name, blob in row.blobs.items()],
        )
        self.sql(
            f"INSERT INTO {{checkpoints}} ({ROW_COLUMNS}) VALUES ($1, $2, $3, $4, $5::jsonb, $6::jsonb) {_REPLACE_ROW}",
            *row.key,
            row.parent_id,
            row.body,
            row.metadata,
        )

    def put_all(self, rows: Sequence[Row], writes: Sequence[tuple[Key, Sequence[Write]]]) -> None:
        data = bytearray()

        def placed(blob: Blob) -> tuple[str, int, int]:
            data.extend(blob.data)
            return blob.type, len(data) - len(blob.data) + 1, len(blob.data)

        heads = json_list((*row.key, row.parent_id, row.body, row.metadata) for row in rows)
        blobs = json_list((*row.key[:2], *name, *placed(blob)) for row in rows for name, blob in row.blobs.items())
        tasks = json_list((*key, *write[:4], *placed(write.blob)) for key, held in writes for write in held)
        self.sql(_PUT_ALL, heads, blobs, tasks, data)

    def delete(self, thread_id: str, keys: Sequence[Key]) -> None:
        for table in ("{checkpoints}", "{writes}") if keys else ():
            self.sql(f"DELETE FROM {table} {_AT_ANY}", thread_id, json_list(key[1:] for key in keys))
        if unnamed := self.sql(_UNNAMED_BLOBS, thread_id):
            self.sql(_DELETE_BLOBS, thread_id, json_list(name[1:] for name in unnamed))

    def delete_pieces(self, thread_id: str, refs: Iterable[Ref]) -> None:
        if refs := list(refs):
            self.sql(_DELETE_PIECES, thread_id, json_list(refs))

    def totals(self, thread_ids: Sequence[str]) -> dict[str, Total]:
        others = " + ".join(
            f"(SELECT coalesce(sum(pg_column_size(blob)), 0) FROM {table} WHERE thread_id = t.id)"
            for table in self.tables()
            if table != "{checkpoints}"
        )
        found = self.sql(
            f"""SELECT t.id, (size + {others})::bigint, flagged FROM {{texts}}($1) t(id), LATERAL (
                SELECT sum(pg_column_size(checkpoint) + pg_column_size(metadata)) AS size,
                    bool_or(metadata ->> '{MARKER}' = 'delta' OR metadata ->> '{COUNTERS}' <> '{{{{}}}}') AS flagged
                FROM {{checkpoints}} WHERE thread_id = t.id) c
            WHERE size IS NOT NULL""",
            json_list(thread_ids),
        )
        return {thread_id: Total(size, bool(flagged)) for thread_id, size, flagged in found}

    def disk_bytes(self) -> int:
        # A partitioned table holds nothing itself, and any other has no partition tree.
        found = self.sql(
            """SELECT sum(pg_total_relation_size(coalesce(part.relid, value::regclass)))::bigint
            FROM {texts}($1) LEFT JOIN LATERAL pg_partition_tree(value::regclass) part ON true""",
            json_list(in_dialect(table, self._tables) for table in self.tables()),
        )
        return int(found[0][0])

    def pieces(self, thread_id: str, spans: Sequence[Span]) -> list[Piece]:
        try:
            return self.sql(
                """SELECT piece.* FROM jsonb_array_elements($1::jsonb) span, LATERAL (
                    SELECT chain, seq, type, blob FROM {pieces} WHERE thread_id = $2 AND chain = (span ->> 0)::bigint
                    AND seq > (span ->> 1)::bigint AND seq <= (span ->> 2)::bigint OFFSET 0) piece""",
                json_list(spans),
                thread_id,
            )
        except UndefinedTable:
            return []

    def has_pieces(self, thread_id: str, refs: Collection[Ref]) -> bool:
        found = self.sql(
            """SELECT count(*) FROM jsonb_array_elements($1::jsonb) ref, LATERAL (
                SELECT 1 FROM {pieces}
                WHERE thread_id = $2 AND chain = (ref ->> 0)::bigint AND seq = (ref ->> 1)::bigint LIMIT 1) piece""",
            json_list(refs),
            thread_id,
        )
        return bool(found[0][0] == len(refs))
