"""SQLite's statements, on the official tables."""

import json
import sqlite3
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any

from delta_savers.codec.pieces import Piece, Ref, Span
from delta_savers.codec.wire import Blob
from delta_savers.mode.marker import COUNTERS, MARKER, STUB
from delta_savers.stores.rows import Key, Query, Row, Summary, matches, to_write
from delta_savers.stores.sql import PIECES, SqlTx, json_list

CREATE_PIECES = f"""CREATE TABLE IF NOT EXISTS {PIECES} (
    thread_id TEXT NOT NULL, chain INTEGER NOT NULL, seq INTEGER NOT NULL, type TEXT NOT NULL, blob BLOB NOT NULL,
    PRIMARY KEY (thread_id, chain, seq))"""

# The official saver lets NaN into metadata, which SQLite's JSON functions refuse.
_METADATA = "CASE WHEN json_valid(CAST(c.metadata AS TEXT)) THEN CAST(c.metadata AS TEXT) END"
_COUNTERS = f"json_each({_METADATA}, '$.{COUNTERS}')"
PUT_ROW = """INSERT OR REPLACE INTO checkpoints
    (thread_id, checkpoint_ns, checkpoint_id, parent_checkpoint_id, type, checkpoint, metadata)"""

_ROW_COLUMNS = "thread_id, checkpoint_ns, checkpoint_id, NULL, parent_checkpoint_id, metadata, NULL, type, checkpoint"
_WRITE_COLUMNS = "thread_id, checkpoint_ns, checkpoint_id, idx, {task_path}, task_id, channel, type"


def delta_children(thread_id: str, ns: str, id_: str, channels: str) -> str:
    return f"""SELECT checkpoint_id FROM checkpoints c
        WHERE thread_id = {thread_id} AND checkpoint_ns = {ns} AND checkpoint_id > {id_}
        AND parent_checkpoint_id = {id_} AND EXISTS (SELECT 1 FROM {_COUNTERS} WHERE key IN ({channels}))"""


def _rows_at(where: str, value: str = "value") -> str:
    """Checkpoints and then their writes. `where` names the table as `%s`."""
    return f"""SELECT {_ROW_COLUMNS} FROM {where % "checkpoints"}
        UNION ALL SELECT {_WRITE_COLUMNS}, {value} FROM {where % "writes"}"""


# Parameters that repeat are named: early releases of Python 3.12 warn about numbered ones.
_CHILDREN = delta_children(":thread_id", ":ns", ":id", "SELECT value FROM json_each(:channels)")
_IN_NAMESPACE = "WHERE thread_id = :thread_id AND checkpoint_ns = :ns"
_ONE = _rows_at(f"%s {_IN_NAMESPACE} AND checkpoint_id = :id")
_LATEST = _rows_at(
    f"%s {_IN_NAMESPACE} AND checkpoint_id = (SELECT max(checkpoint_id) FROM checkpoints {_IN_NAMESPACE})"
)
_PICKED = "picked(thread_id, checkpoint_ns, checkpoint_id) AS"
# CROSS JOIN keeps `picked` as the outer loop, so that each row is one primary-key lookup.
_EACH_PICKED = "picked CROSS JOIN %s USING (thread_id, checkpoint_ns, checkpoint_id)"
_MANY = f"""WITH {_PICKED} (
    SELECT json_extract(value, '$[0]'), json_extract(value, '$[1]'), json_extract(value, '$[2]')
    FROM json_each(:keys)) {_rows_at(_EACH_PICKED)}"""
# The walk for a channel goes on while the counters name it, which they do until its snapshot.
_CHAIN = f"""WITH RECURSIVE walk(channel, id) AS (
        SELECT value, :id FROM json_each(:channels)
        UNION
        SELECT walk.channel, c.parent_checkpoint_id FROM walk CROSS JOIN checkpoints c
        WHERE c.thread_id = :thread_id AND c.checkpoint_ns = :ns AND c.checkpoint_id = walk.id
        AND (walk.id = :id OR EXISTS (SELECT 1 FROM {_COUNTERS} WHERE key = walk.channel))
    ), {_PICKED} (SELECT DISTINCT :thread_id, :ns, id FROM walk)
    {_rows_at(_EACH_PICKED, "CASE WHEN channel IN (SELECT value FROM json_each(:channels)) THEN value END")}"""


@lru_cache(256)
def _filled(statement: str, has_task_path: bool) -> str:
    return statement.format(
        checkpoints="checkpoints",
        writes="writes",
        pieces=PIECES,
        value="value",
        task_path="task_path" if has_task_path else "''",
        texts="SELECT value FROM json_each(?)",
    )


def _text(stored: bytes | str | None) -> str:
    return stored.decode(errors="replace") if isinstance(stored, bytes) else stored or "{}"


class SqliteTx(SqlTx):
    def __init__(self, connection: sqlite3.Connection, has_task_path: bool) -> None:
        self._cursor = connection.cursor()
        self._cursor.row_factory = None
        self._has_task_path = has_task_path

    def sql(self, statement: str, *parameters: Any) -> list[Any]:
        """A statement with named parameters takes them as one dict."""
        bound = parameters[0] if parameters and isinstance(parameters[0], dict) else parameters
        return self._cursor.execute(_filled(statement, self._has_task_path), bound).fetchall()

    def sql_many(self, statement: str, parameters: Iterable[Sequence[Any]]) -> int:
        return self._cursor.executemany(_filled(statement, self._has_task_path), parameters).rowcount

    def tables(self) -> dict[str, str]:
        tables = {
            "{checkpoints}": "checkpoint_ns, checkpoint_id, parent_checkpoint_id, type, checkpoint, metadata",
            "{writes}": "checkpoint_ns, checkpoint_id, task_id, task_path, idx, channel, type, value",
        }
        if self.sql("SELECT 1 FROM sqlite_master WHERE name = ?", PIECES):
            tables["{pieces}"] = "chain, seq, type, blob"
        return tables

    def _rows(self, statement: str, **parameters: Any) -> list[Row]:
        rows: dict[tuple[str, ...], Row] = {}
        for columns in self.sql(statement, parameters):
            idx, first, second, channel, kind, data = columns[3:]
            if idx is None:
                rows[columns[:3]] = Row(Key(*columns[:3]), first, _text(second), Blob(kind, data), {}, [])
            elif row := rows.get(columns[:3]):
                row.writes.append(to_write(first, second, idx, channel, kind, data))
        return list(rows.values())

    def get(self, key: Key) -> Row | None:
        return next(iter(self._rows(_ONE if key.id else _LATEST, **key._asdict())), None)

    def rows(self, keys: Sequence[Key]) -> list[Row]:
        return self._rows(_MANY, keys=json_list(keys))

    def chain(self, key: Key, channels: Sequence[str]) -> list[Row]:
        return self._rows(_CHAIN, **key._asdict(), channels=json_list(channels))

    def keys(self, query: Query, after: Key | None, limit: int) -> list[Key]:
        where, parameters = self.where(query, after)
        found = self._cursor.connection.cursor()
        found.row_factory = None
        try:
            found.execute(
                f"SELECT thread_id, checkpoint_ns, checkpoint_id, {'metadata' if query.filter else 'NULL'} "
                f"FROM checkpoints WHERE {where} "
                "ORDER BY checkpoint_id DESC, thread_id DESC, checkpoint_ns DESC LIMIT ?",
                (*parameters, -1 if query.filter else limit),
            )
            wanted = (c for c in found if not query.filter or matches(json.loads(_text(c[3])), query.filter))
            return [Key(*columns[:3]) for columns in islice(wanted, limit)]
        finally:
            found.close()

    def delta_children(self, key: Key, channels: Sequence[str]) -> list[str]:
        found = self.sql(_CHILDREN, {**key._asdict(), "channels": json_list(channels)})
        return [checkpoint_id for (checkpoint_id,) in found]

    def put_row(self, row: Row, overwrite: bool = False) -> None:
        self.sql(f"{PUT_ROW} VALUES (?, ?, ?, ?, ?, ?, ?)", *row.key, row.parent_id, *row.body, row.metadata.encode())

    def summaries(self, thread_ids: Sequence[str]) -> list[Summary]:
        pieces = "(SELECT total(length(blob)) FROM {pieces} WHERE thread_id = c.thread_id)"
        # With one max(), SQLite takes a bare column from the row that has the maximum.
        found = self.sql(
            f"""SELECT thread_id, sum(json_extract({_METADATA}, '$.{STUB}') IS NULL),
                total(length(checkpoint) + length(metadata))
                + (SELECT total(length(value)) FROM writes WHERE thread_id = c.thread_id)
                + {pieces if "{pieces}" in self.tables() else 0},
                total(json_extract({_METADATA}, '$.{MARKER}') IS 'delta' OR EXISTS (SELECT 1 FROM {_COUNTERS})),
                checkpoint_ns, max(checkpoint_id)
            FROM checkpoints c WHERE thread_id IN ({{texts}}) GROUP BY thread_id ORDER BY thread_id""",
            json_list(thread_ids),
        )
        return [Summary(t, n, int(size), bool(flagged), Key(t, ns, id_)) for t, n, size, flagged, ns, id_ in found]

    def pieces(self, thread_id: str, spans: Sequence[Span]) -> list[Piece]:
        try:
            return self.sql(
                """SELECT chain, seq, p.type, blob FROM json_each(?) span CROSS JOIN {pieces} p
                WHERE thread_id = ? AND chain = json_extract(span.value, '$[0]')
                AND seq > json_extract(span.value, '$[1]') AND seq <= json_extract(span.value, '$[2]')""",
                json_list(spans),
                thread_id,
            )
        except sqlite3.OperationalError:
            if "{pieces}" in self.tables():
                raise
            return []

    def has_pieces(self, thread_id: str, refs: Collection[Ref]) -> bool:
        found = self.sql(
            """SELECT count(*) FROM json_each(?) ref CROSS JOIN {pieces} WHERE thread_id = ?
            AND chain = json_extract(ref.value, '$[0]') AND seq = json_extract(ref.value, '$[1]')""",
            json_list(refs),
            thread_id,
        )
        return bool(found[0][0] == len(refs))
