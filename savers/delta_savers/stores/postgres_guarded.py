"""`Tx.try_writes` and `Tx.try_row`, each as one Postgres statement that writes nothing unless `guard.ok`."""

from collections.abc import Sequence
from typing import Any

from delta_savers.codec.pieces import Batch
from delta_savers.stores.postgres_tx import BLOB_KEY, DELTA_CHILDREN, ON_ROW_CONFLICT, PIECES_PRESENT, ROW_COLUMNS
from delta_savers.stores.rows import Key, Rivals, Row, Write
from delta_savers.stores.sql import AT_KEY, WRITE_KEY, json_list, on_write_conflict

# Rows go in as VALUES, which psycopg sends much faster than arrays. Each count is a statement to prepare.
MAX_ROWS = 32

Clause = tuple[Any, ...]
"""SQL, and then its parameters."""


def _joined(separator: str, clauses: Sequence[Clause]) -> Clause:
    return separator.join(clause[0] for clause in clauses), *(value for clause in clauses for value in clause[1:])


def _insert(
    table: str, shared: Sequence[str], types: Sequence[str], rows: Sequence[Sequence[Any]], rest: str
) -> Clause:
    one = f"({', '.join(f'?::{name}' for name in types)})"
    source = f"{'?, ' * len(shared)}new.* FROM guard, (VALUES {', '.join([one] * len(rows))}) new WHERE ok"
    return f"INSERT INTO {table} SELECT {source} {rest}", *shared, *(value for row in rows for value in row)


def _statement(thread_id: str, conditions: list[Clause], batch: Batch, inserts: list[Clause], result: str) -> Clause:
    if batch.needs:
        conditions.append((f"({PIECES_PRESENT}) = ?::int", json_list(batch.needs), thread_id, len(batch.needs)))
    if batch.new:
        table, types = "{pieces} (thread_id, chain, seq, type, blob)", ("bigint", "bigint", "text", "bytea")
        pieces = [(piece.chain, piece.seq, *piece.blob) for piece in batch.new]
        inserts.append(_insert(table, [thread_id], types, pieces, "ON CONFLICT DO NOTHING"))
    condition, *parameters = _joined(" AND ", conditions)
    steps = [(f"insert_{place} AS ({sql})", *values) for place, (sql, *values) in enumerate(inserts)]
    sql, *values = _joined(", ", [(f"guard AS MATERIALIZED (SELECT {condition} AS ok)", *parameters), *steps])
    return f"{sql} SELECT {result}", *values


def writes(key: Key, rows: Sequence[Write], overwrite: bool, rivals: Rivals, batch: Batch) -> Clause:
    """Gives one row: whether the guard passed, and how many writes were stored."""
    conditions: list[Clause] = [(f"NOT EXISTS ({DELTA_CHILDREN})", *key, key.id, json_list(w.channel for w in rows))]
    if rivals.channels:
        others = f"{AT_KEY} AND channel = ANY(ARRAY({{texts}})) AND task_id <> ALL(ARRAY({{texts}}))"
        conditions.append((f"NOT EXISTS (SELECT 1 FROM {{writes}} WHERE {others})", *key, *map(json_list, rivals)))
    insert = _insert(
        f"{{writes}} ({WRITE_KEY}, task_path, channel, type, blob)",
        key,
        ("text", "int", "text", "text", "text", "bytea"),
        [(w.task_id, w.idx, w.task_path, w.channel, *w.blob) for w in rows],
        f"{on_write_conflict(overwrite)} RETURNING 1",
    )
    sql, *values = _statement(
        key.thread_id, conditions, batch, [insert], "ok, (SELECT count(*) FROM insert_0) FROM guard"
    )
    return f"WITH {sql}", *values


def row(stored: Row, channels: Sequence[str], expected: int, batch: Batch) -> Clause:
    """Gives whether the guard passed, beside each of the parent's writes to `channels`."""
    parent = stored.key.at(stored.parent_id or "")
    conditions: list[Clause] = [("(SELECT count(*) FROM taken) = ?::int", expected)]
    if stored.parent_id:
        conditions.append((f"EXISTS (SELECT 1 FROM {{checkpoints}} WHERE {AT_KEY})", *parent))
    columns = [(stored.parent_id, stored.body, stored.metadata)]
    inserts = [
        _insert(f"{{checkpoints}} ({ROW_COLUMNS})", stored.key, ("text", "jsonb", "jsonb"), columns, ON_ROW_CONFLICT)
    ]
    if blobs := [(*name, *blob) for name, blob in stored.blobs.items()]:
        table, types = f"{{blobs}} ({BLOB_KEY}, type, blob)", ("text", "text", "text", "bytea")
        inserts.append(_insert(table, stored.key[:2], types, blobs, "ON CONFLICT DO NOTHING"))
    sql, *values = _statement(
        parent.thread_id, conditions, batch, inserts, "ok, taken.* FROM guard LEFT JOIN taken ON ok"
    )
    taken = f"SELECT task_path, task_id, idx, channel, type, blob FROM {{writes}} WHERE {AT_KEY}"
    return f"WITH taken AS ({taken} AND channel = ANY(ARRAY({{texts}}))), {sql}", *parent, json_list(channels), *values
