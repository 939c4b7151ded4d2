"""SQLite's statements, on the official tables."""

import json
import re
import sqlite3
from collections.abc import Collection, Iterable, Sequence
from contextlib import closing
from functools import lru_cache
from itertools import islice
from typing import Any

from delta_savers.backends.commits import Change
from delta_savers.backends.sql import AT_KEY, PIECES, WRITE_KEY, SqlTx, json_list
from delta_savers.backends.sqlite.transcripts import SqliteTranscripts
from delta_savers.backends.store import Total
from delta_savers.backends.transcripts import ENTRIES, ENTRY_COLUMNS
from delta_savers.codec.compact.pieces import Piece, Ref, Span
from delta_savers.model.keys import Key, Query, matches
from delta_savers.model.marker import COUNTERS, MARKER
from delta_savers.model.rows import Blob, Row, to_write

CREATE_PIECES = f"""CREATE TABLE IF NOT EXISTS {PIECES} (
    thread_id TEXT NOT NULL, chain INTEGER NOT NULL, seq INTEGER NOT NULL, type TEXT NOT NULL, blob BLOB NOT NULL,
    PRIMARY KEY (thread_id, chain, seq))"""

# SQLite before 3.32 takes 999 parameters, and each write is four.
_MAX_WRITES_IN_A_STATEMENT = 200

# The official saver lets NaN into metadata, which SQLite's JSON functions refuse.
_METADATA = "CASE WHEN json_valid(CAST(c.metadata AS TEXT)) THEN CAST(c.metadata AS TEXT) END"
_COUNTERS = f"json_each({_METADATA}, '$.{COUNTERS}')"
_IN_NAMESPACE = "WHERE thread_id = $1 AND checkpoint_ns = $2"
_CHANNELS = "(SELECT value FROM json_each($4))"
_CHILDREN = f"""SELECT checkpoint_id FROM checkpoints c {_IN_NAMESPACE} AND checkpoint_id > $3
    AND parent_checkpoint_id = $3 AND EXISTS (SELECT 1 FROM {_COUNTERS} WHERE key IN {_CHANNELS})"""
_INTO_CHECKPOINTS = """INTO checkpoints
    (thread_id, checkpoint_ns, checkpoint_id, parent_checkpoint_id, type, checkpoint, metadata)"""

# The conditions of a `Change`. $4 is its channels, and $5 the checkpoint that it needs.
_NEEDED_EXISTS = f"($5 IS NULL OR EXISTS (SELECT 1 FROM checkpoints {_IN_NAMESPACE} AND checkpoint_id = $5))"
# A row that fails gets a NULL key, and so is ignored. INSERT ... SELECT would copy it through a temporary table.
_TRY_ROW = f"""INSERT OR IGNORE {_INTO_CHECKPOINTS} VALUES (
    CASE WHEN {_NEEDED_EXISTS} AND ($4 IS NULL OR $6 = (
        SELECT count(*) FROM writes {_IN_NAMESPACE} AND checkpoint_id = $7 AND channel IN {_CHANNELS})) THEN $1 END,
    $2, $3, $7, $8, $9, $10)"""


@lru_cache(_MAX_WRITES_IN_A_STATEMENT)
def _try_writes(count: int) -> str:
    values = ", ".join(f"(${n}, ${n + 1}, ${n + 2}, ${n + 3})" for n in range(8, 8 + 4 * count, 4))
    return f"""INSERT OR REPLACE INTO writes (task_path, {WRITE_KEY}, channel, type, value)
        SELECT $7, $1, $2, $3, $6, * FROM (VALUES {values})
        WHERE {_NEEDED_EXISTS} AND ($4 IS NULL OR NOT EXISTS ({_CHILDREN})
            AND NOT EXISTS (SELECT 1 FROM writes WHERE {AT_KEY} AND task_id = $6 AND idx >= 0))"""


def _rows_at(where: str, value: str = "value") -> str:
    """Checkpoints and then their writes. `where` names the table as `%s`."""
    return f"""
        SELECT thread_id, checkpoint_ns, checkpoint_id, NULL, parent_checkpoint_id, metadata, NULL, type, checkpoint
        FROM {where % "checkpoints"}
        UNION ALL SELECT thread_id, checkpoint_ns, checkpoint_id, idx, {{task_path}}, task_id, channel, type, {value}
        FROM {where % "writes"}"""


_ONE = _rows_at(f"%s WHERE {AT_KEY}")
_LATEST = _rows_at(
    f"%s {_IN_NAMESPACE} AND checkpoint_id = (SELECT max(checkpoint_id) FROM checkpoints {_IN_NAMESPACE})"
)
_PICKED = "picked(thread_id, checkpoint_ns, checkpoint_id) AS"
# CROSS JOIN keeps `picked` as the outer loop, so that each row is one primary-key lookup.
_EACH_PICKED = "picked CROSS JOIN %s USING (thread_id, checkpoint_ns, checkpoint_id)"
_MANY = f"""WITH {_PICKED} (
    SELECT json_extract(value, '$[0]'), json_extract(value, '$[1]'), json_extract(value, '$[2]')
    FROM json_each($1)) {_rows_at(_EACH_PICKED)}"""
# The walk for a channel goes on while the counters name it, which they do until its snapshot.
_ANCESTORS = f"""WITH RECURSIVE walk(channel, id) AS (
        SELECT value, $3 FROM json_each($4)
        UNION
        SELECT walk.channel, c.parent_checkpoint_id FROM walk CROSS JOIN checkpoints c
        WHERE c.thread_id = $1 AND c.checkpoint_ns = $2 AND c.checkpoint_id = walk.id
        AND (walk.id = $3 OR EXISTS (SELECT 1 FROM {_COUNTERS} WHERE key = walk.channel))
    ), {_PICKED} (SELECT DISTINCT $1, $2, id FROM walk)
    {_rows_at(_EACH_PICKED, f"CASE WHEN channel IN {_CHANNELS} THEN value END")}"""


@lru_cache(512)
def _in_dialect(statement: str, has_task_path: bool) -> tuple[str, tuple[int, ...]]:
    """The statement with a `?` for each parameter, and which parameter each stands for.

    Python 3.12.1 takes `?1` for a name, and warns when it is given a sequence.
    """
    text = statement.format(
        checkpoints="checkpoints",
        writes="writes",
        pieces=PIECES,
        entries=ENTRIES,
        value="value",
        task_path="task_path" if has_task_path else "''",
        texts="json_each",
    )
    return re.sub(r"\$\d+", "?", text), tuple(int(number) - 1 for number in re.findall(r"\$(\d+)", text))


def _text(stored: bytes | str | None) -> str:
    return stored.decode(errors="replace") if isinstance(stored, bytes) else stored or "{}"


class SqliteTx(SqlTx):
    def __init__(self, connection: sqlite3.Connection, has_task_path: bool) -> None:
        self._connection = connection
        self._has_task_path = has_task_path

    def _execute(self, statement: str, parameters: Sequence[Any]) -> sqlite3.Cursor:
        text, places = _in_dialect(statement, self._has_task_path)
        cursor = self._connection.cursor()
        cursor.row_factory = None
        return cursor.execute(text, [parameters[place] for place in places])

    def sql(self, statement: str, *parameters: Any) -> list[Any]:
        return self._execute(statement, parameters).fetchall()

    def sql_many(self, statement: str, parameters: Iterable[Sequence[Any]]) -> None:
        text, places = _in_dialect(statement, self._has_task_path)
        if rows := [[row[place] for place in places] for row in parameters]:
            self._connection.executemany(text, rows)

    def try_change(self, change: Change) -> bool:
        """Store the change if its conditions hold. That is one statement, unless it has pieces or entries."""
        key, row, writes = change.key, change.row, change.writes
        if len(writes) > _MAX_WRITES_IN_A_STATEMENT or not self.can_take(key.thread_id, change.pieces):
            return False
        if change.entries and not self.transcripts.can_take(change.entries):
            return False
        parameters: list[Any] = [*key, json_list(change.channels) if change.channels else None, change.needs]
        if row:
            parameters += change.expected, row.parent_id, *row.body, row.metadata.encode()
        else:
            parameters += writes[0].task_id, writes[0].task_path
            for write in writes:
                parameters += write.idx, write.channel, *write.blob
        stored = self._execute(_TRY_ROW if row else _try_writes(len(writes)), parameters).rowcount > 0
        if stored and change.pieces.new:
            self.put_pieces(key.thread_id, change.pieces.new)
        if stored and change.entries:
            self.transcripts.put(change.entries)
        return stored

    @property
    def transcripts(self) -> SqliteTranscripts:
        return SqliteTranscripts(self)

    def find_tables(self) -> dict[str, str]:
        tables = {
            "{checkpoints}": "checkpoint_ns, checkpoint_id, parent_checkpoint_id, type, checkpoint, metadata",
            "{writes}": "checkpoint_ns, checkpoint_id, task_id, task_path, idx, channel, type, value",
        }
        ours = self.sql("SELECT name FROM sqlite_master WHERE name IN ($1, $2)", PIECES, ENTRIES)
        if (PIECES,) in ours:
            tables["{pieces}"] = "chain, seq, type, blob"
        if (ENTRIES,) in ours:
            tables["{entries}"] = f"checkpoint_ns, {ENTRY_COLUMNS}"
        return tables

    def _rows(self, statement: str, *parameters: Any) -> list[Row]:
        rows: dict[tuple[str, ...], Row] = {}
        for columns in self.sql(statement, *parameters):
            idx, first, second, channel, kind, data = columns[3:]
            if idx is None:
                rows[columns[:3]] = Row(Key(*columns[:3]), first, _text(second), Blob(kind, data), {}, [])
            elif row := rows.get(columns[:3]):
                row.writes.append(to_write(first, second, idx, channel, kind, data))
        return list(rows.values())

    def get(self, key: Key) -> Row | None:
        return next(iter(self._rows(_ONE if key.id else _LATEST, *key)), None)

    def rows(self, keys: Sequence[Key]) -> list[Row]:
        return self._rows(_MANY, json_list(keys))

    def ancestors(self, key: Key, channels: Sequence[str]) -> list[Row]:
        return self._rows(_ANCESTORS, *key, json_list(channels))

    def keys(self, query: Query, after: Key | None, limit: int) -> list[Key]:
        where, parameters = self.where(query, after)
        select = f"""SELECT thread_id, checkpoint_ns, checkpoint_id, {"metadata" if query.filter else "NULL"}
            FROM checkpoints WHERE {where}
            ORDER BY checkpoint_id DESC, thread_id DESC, checkpoint_ns DESC LIMIT ${len(parameters) + 1}"""
        with closing(self._execute(select, [*parameters, -1 if query.filter else limit])) as found:
            wanted = (c for c in found if not query.filter or matches(json.loads(_text(c[3])), query.filter))
            return [Key(*columns[:3]) for columns in islice(wanted, limit)]

    def delta_children(self, key: Key, channels: Sequence[str]) -> list[str]:
        return [checkpoint_id for (checkpoint_id,) in self.sql(_CHILDREN, *key, json_list(channels))]

    def put_row(self, row: Row, overwrite: bool = False) -> None:
        self.sql(
            f"INSERT OR REPLACE {_INTO_CHECKPOINTS} VALUES ($1, $2, $3, $4, $5, $6, $7)",
            *row.key,
            row.parent_id,
            *row.body,
            row.metadata.encode(),
        )

    def totals(self, thread_ids: Sequence[str]) -> dict[str, Total]:
        ours = "".join(
            f"+ (SELECT total(length(blob)) FROM {table} WHERE thread_id = c.thread_id)"
            for table in ("{pieces}", "{entries}")
            if table in self.tables()
        )
        found = self.sql(
            f"""SELECT thread_id, total(length(checkpoint) + length(metadata))
                + (SELECT total(length(value)) FROM writes WHERE thread_id = c.thread_id) {ours},
                total(json_extract({_METADATA}, '$.{MARKER}') IS 'delta' OR EXISTS (SELECT 1 FROM {_COUNTERS}))
            FROM checkpoints c WHERE thread_id IN (SELECT value FROM json_each($1)) GROUP BY thread_id""",
            json_list(thread_ids),
        )
        return {thread_id: Total(int(size), bool(flagged)) for thread_id, size, flagged in found}

    def disk_bytes(self) -> int:
        return int(self.sql("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")[0][0])

    def pieces(self, thread_id: str, spans: Sequence[Span]) -> list[Piece]:
        try:
            return self.sql(
                """SELECT chain, seq, p.type, blob FROM json_each($1) span CROSS JOIN {pieces} p
                WHERE thread_id = $2 AND chain = json_extract(span.value, '$[0]')
                AND seq > json_extract(span.value, '$[1]') AND seq <= json_extract(span.value, '$[2]')""",
                json_list(spans),
                thread_id,
            )
        except sqlite3.OperationalError:
            if "{pieces}" in self.find_tables():
                raise
            return []

    def has_pieces(self, thread_id: str, refs: Collection[Ref]) -> bool:
        found = self.sql(
            """SELECT count(*) FROM json_each($1) ref CROSS JOIN {pieces} WHERE thread_id = $2
            AND chain = json_extract(ref.value, '$[0]') AND seq = json_extract(ref.value, '$[1]')""",
            json_list(refs),
            thread_id,
        )
        return bool(found[0][0] == len(refs))
