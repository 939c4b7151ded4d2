"""`Tx.try_writes` and `Tx.try_row`, each as one SQLite statement.

One statement needs no BEGIN or COMMIT, so it runs to the end of its fsync without asking for the GIL again.
If a check fails, it gives NULL for a thread id, which the table refuses. A WHERE would cost a temporary table.
"""

import sqlite3
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from delta_savers.stores.rows import Key, Rivals, Row, Write
from delta_savers.stores.sql import WRITE_KEY, on_write_conflict
from delta_savers.stores.sqlite_tx import DELTA_CHILDREN, PUT_ROW

Statement = tuple[str, Sequence[Any]]

_MAX_ROWS = 32
# An INSERT of several rows that reads its own table passes them through a temporary one.
_MAX_BYTES = 2**16

_WRITES_AT = "FROM writes WHERE thread_id = ?1 AND checkpoint_ns = ?2 AND checkpoint_id ="


def _marks(first: int, count: int) -> str:
    return ", ".join(f"?{number}" for number in range(first, first + count))


@lru_cache(128)
def _writes(count: int, overwrite: bool, contested: int, ours: int) -> str:
    firsts = range(4, after := 4 + 6 * count, 6)
    check = f"NOT EXISTS ({DELTA_CHILDREN % ', '.join(f'?{first + 3}' for first in firsts)})"
    if contested:
        check += f""" AND NOT EXISTS (SELECT 1 {_WRITES_AT} ?3
            AND channel IN ({_marks(after, contested)}) AND task_id NOT IN ({_marks(after + contested, ours)}))"""
    rows = "), (?1, ".join(f"?2, ?3, {_marks(first, 6)}" for first in firsts)
    return f"""INSERT INTO writes ({WRITE_KEY}, task_path, channel, type, value)
        VALUES (iif({check}, ?1, NULL), {rows}) {on_write_conflict(overwrite).format(value="value")}"""


@lru_cache(_MAX_ROWS)
def _row(channels: int) -> str:
    check = f"""(?4 IS NULL OR EXISTS (
            SELECT 1 FROM checkpoints WHERE thread_id = ?1 AND checkpoint_ns = ?2 AND checkpoint_id = ?4))
        AND ?8 = (SELECT count(*) {_WRITES_AT} ?4 AND channel IN ({_marks(9, channels)}))"""
    return f"{PUT_ROW} VALUES (iif({check}, ?1, NULL), {_marks(2, 6)})"


def writes(key: Key, rows: Sequence[Write], overwrite: bool, rivals: Rivals) -> Statement | None:
    """None if they are too many or too large."""
    values: list[Any] = [*key]
    size = 0
    for task_path, task_id, idx, channel, (kind, data) in rows:
        values += task_id, idx, task_path, channel, kind, data
        size += len(data)
    channels, ours = rivals
    if len(rows) + len(ours) > _MAX_ROWS or size > _MAX_BYTES:
        return None
    return _writes(len(rows), overwrite, len(channels), len(ours)), (*values, *channels, *ours)


def row(stored: Row, channels: Sequence[str], expected: int) -> Statement:
    values = *stored.key, stored.parent_id, *stored.body, stored.metadata.encode(), expected, *channels
    return _row(len(channels)), values


def run(connection: sqlite3.Connection, statement: Statement) -> int:
    """How many rows it stored."""
    try:
        return connection.execute(*statement).rowcount
    except sqlite3.IntegrityError as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_CONSTRAINT_NOTNULL:
            raise
        return 0
