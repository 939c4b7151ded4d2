"""`Tx.try_writes` and `Tx.try_row`, each as one Postgres statement that writes nothing unless `guard.ok`."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from delta_savers.codec.pieces import Batch
from delta_savers.stores.postgres_tx import BLOB_KEY, DELTA_CHILDREN, ON_ROW_CONFLICT, PIECES_PRESENT, ROW_COLUMNS
from delta_savers.stores.rows import Key, Rivals, Row, Write
from delta_savers.stores.sql import AT_KEY, IN_KEY_ORDER, WRITE_KEY, json_list, on_write_conflict

# Rows go in as VALUES, and each count of them is a statement to prepare.
MAX_ROWS = 32

_NO_CHILDREN = f"NOT EXISTS ({DELTA_CHILDREN})"
_WRITES_TO = f"""FROM (SELECT task_id, channel FROM {{writes}} WHERE {AT_KEY} {IN_KEY_ORDER} OFFSET 0) w
    WHERE channel = ANY(ARRAY({{texts}}))"""
_NO_RIVALS = f"NOT EXISTS (SELECT 1 {_WRITES_TO} AND task_id <> ALL(ARRAY({{texts}})))"
_WRITE_COUNT = f"(SELECT count(*) {_WRITES_TO}) = ?::int"
_EXISTS = f"EXISTS (SELECT 1 FROM {{checkpoints}} WHERE {AT_KEY})"
_HAS_PIECES = f"({PIECES_PRESENT}) = ?::int"

Clause = tuple[Any, ...]
"""SQL, and then its parameters."""


@lru_cache(512)
def _insert(table: str, shared: int, types: str, count: int, on_conflict: str = "ON CONFLICT DO NOTHING") -> str:
    one = f"({', '.join(f'?::{name}' for name in types.split())})"
    source = f"{'?::text, ' * shared}new.* FROM guard, (VALUES {', '.join([one] * count)}) new WHERE ok"
    return f"INSERT INTO {table} SELECT {source} {on_conflict} RETURNING 1"


@lru_cache(512)
def _text(conditions: tuple[str, ...], inserts: tuple[str, ...]) -> str:
    steps = ", ".join(f"insert_{place} AS ({insert})" for place, insert in enumerate(inserts))
    guard = f"guard AS MATERIALIZED (SELECT {' AND '.join(conditions) or 'true'} AS ok)"
    return f"WITH {guard}, {steps} SELECT CASE WHEN ok THEN (SELECT count(*) FROM insert_0) END FROM guard"


def _statement(thread_id: str, conditions: list[Clause], inserts: list[Clause], batch: Batch) -> Clause:
    """It gives how many rows the first insert stored, or NULL if the guard failed."""
    if batch.needs:
        conditions.append((_HAS_PIECES, json_list(batch.needs), thread_id, len(batch.needs)))
    if batch.new:
        insert = _insert("{pieces} (thread_id, chain, seq, type, blob)", 1, "bigint bigint text bytea", len(batch.new))
        inserts.append((insert, thread_id, *[value for piece in batch.new for value in piece]))
    text = _text(tuple([clause[0] for clause in conditions]), tuple([clause[0] for clause in inserts]))
    return text, *[value for clause in conditions + inserts for value in clause[1:]]


def writes(key: Key, rows: Sequence[Write], overwrite: bool, rivals: Rivals, batch: Batch) -> Clause:
    conditions: list[Clause] = [(_NO_CHILDREN, *key, key.id, json_list([w.channel for w in rows]))]
    if rivals.saved:
        conditions.append((_EXISTS, *key))
    if rivals.channels:
        conditions.append((_NO_RIVALS, *key, json_list(rivals.channels), json_list(rivals.ours)))
    table = f"{{writes}} ({WRITE_KEY}, task_path, channel, type, blob)"
    insert = _insert(table, 3, "text int text text text bytea", len(rows), on_write_conflict(overwrite))
    values = [value for w in rows for value in (w.task_id, w.idx, w.task_path, w.channel, *w.blob)]
    return _statement(key.thread_id, conditions, [(insert, *key, *values)], batch)


def row(stored: Row, channels: Sequence[str], expected: int, batch: Batch) -> Clause:
    parent = stored.key.at(stored.parent_id or "")
    conditions: list[Clause] = [(_EXISTS, *parent)] if stored.parent_id else []
    if channels:
        conditions.append((_WRITE_COUNT, *parent, json_list(channels), expected))
    insert = _insert(f"{{checkpoints}} ({ROW_COLUMNS})", 3, "text jsonb jsonb", 1, ON_ROW_CONFLICT)
    inserts: list[Clause] = [(insert, *stored.key, stored.parent_id, stored.body, stored.metadata)]
    if stored.blobs:
        insert = _insert(f"{{blobs}} ({BLOB_KEY}, type, blob)", 2, "text text text bytea", len(stored.blobs))
        values = [value for name, blob in stored.blobs.items() for value in (*name, *blob)]
        inserts.append((insert, *stored.key[:2], *values))
    return _statement(parent.thread_id, conditions, inserts, batch)
