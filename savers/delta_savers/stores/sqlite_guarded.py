"""`Tx.try_writes` and `Tx.try_row`, each as one SQLite statement that changes no row unless its checks pass.

One statement needs no BEGIN or COMMIT, so it runs to the end of its fsync without asking for the GIL again.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from delta_savers.stores.rows import Key, Rivals, Row, Write
from delta_savers.stores.sql import WRITE_KEY, json_list, on_write_conflict
from delta_savers.stores.sqlite_tx import DELTA_CHILDREN, PUT_ROW

Statement = tuple[str, Sequence[Any]]

_MAX_ROWS = 32
# An INSERT that reads its own table passes its rows through a temporary one.
_MAX_BYTES = 2**16

_WRITES_AT = "FROM writes WHERE thread_id = ?1 AND checkpoint_ns = ?2 AND checkpoint_id ="
_NO_RIVALS = f"""AND NOT EXISTS (SELECT 1 {_WRITES_AT} ?3
    AND channel IN (SELECT value FROM json_each(?)) AND task_id NOT IN (SELECT value FROM json_each(?)))"""


@lru_cache(4 * _MAX_ROWS)
def _writes(count: int, overwrite: bool, contested: bool) -> str:
    firsts = range(4, 4 + 6 * count, 6)
    rows = (f"({', '.join(f'?{first + column}' for column in range(6))})" for first in firsts)
    return f"""INSERT INTO writes ({WRITE_KEY}, task_path, channel, type, value)
        SELECT ?1, ?2, ?3, * FROM (VALUES {", ".join(rows)})
        WHERE NOT EXISTS ({DELTA_CHILDREN % ", ".join(f"?{first + 3}" for first in firsts)})
        {_NO_RIVALS if contested else ""} {on_write_conflict(overwrite).format(value="value")}"""


@lru_cache(_MAX_ROWS)
def _row(channels: int) -> str:
    return f"""{PUT_ROW} SELECT ?1, ?2, ?3, ?4, ?5, ?6, ?7
        WHERE (?4 IS NULL OR EXISTS (
            SELECT 1 FROM checkpoints WHERE thread_id = ?1 AND checkpoint_ns = ?2 AND checkpoint_id = ?4))
        AND ?8 = (SELECT count(*) {_WRITES_AT} ?4 AND channel IN ({", ".join("?" * channels)}))"""


def writes(key: Key, rows: Sequence[Write], overwrite: bool, rivals: Rivals) -> Statement | None:
    """None if they are too many or too large."""
    values: list[Any] = [*key]
    size = 0
    for task_path, task_id, idx, channel, (kind, data) in rows:
        values += task_id, idx, task_path, channel, kind, data
        size += len(data)
    if len(rows) > _MAX_ROWS or size > _MAX_BYTES:
        return None
    if rivals.channels:
        values += json_list(rivals.channels), json_list(rivals.ours)
    return _writes(len(rows), overwrite, bool(rivals.channels)), values


def row(stored: Row, channels: Sequence[str], expected: int) -> Statement | None:
    if len(stored.body[1]) > _MAX_BYTES:
        return None
    values = *stored.key, stored.parent_id, *stored.body, stored.metadata.encode(), expected, *channels
    return _row(len(channels)), values
