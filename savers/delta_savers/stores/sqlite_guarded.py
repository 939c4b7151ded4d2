"""`Tx.try_writes` and `Tx.try_row` for any number of callers, as one SQLite statement.

One statement needs no BEGIN or COMMIT, so it runs to the end of its fsync without asking for the GIL again.
It reaches several tables through the triggers of a temporary view, which no other connection sees.
It is not for a caller's connection, where the triggers would follow a table that the caller renames.
"""

import sqlite3
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from delta_savers.codec.pieces import NO_PIECES, Batch
from delta_savers.codec.wire import Blob
from delta_savers.stores.rows import Key, Rivals, Row, Write
from delta_savers.stores.sql import PIECES, WRITE_KEY, json_list
from delta_savers.stores.sqlite_tx import PUT_ROW, delta_children

# Several entries pass through a temporary table, and each count of them is a statement to prepare.
_MAX_ENTRIES = 32
_MAX_BYTES = 2**16

_VIEW = "delta_savers_inbox"
_COLUMNS = ("kind", "thread_id", "ns", "id", "owner", "number", "text", "channel", "names", "type", "data")
_WRITE, _ROW, _PIECE, _NEED, _WRITE_AT_SAVED = range(5)

_REFUSE = "SELECT RAISE(ABORT, 'refused') WHERE"
_AT = "thread_id = new.thread_id AND checkpoint_ns = new.ns AND checkpoint_id ="
_NAMED = "EXISTS (SELECT 1 FROM json_each(new.names) name WHERE name.value = {})"
_TRIGGERS = {
    _WRITE: f"""{_REFUSE} EXISTS ({delta_children("new.thread_id", "new.ns", "new.id", "new.channel")})
            OR new.names <> '' AND EXISTS (
                SELECT 1 FROM writes WHERE {_AT} new.id AND channel = new.channel AND NOT {_NAMED.format("task_id")});
        INSERT INTO writes ({WRITE_KEY}, task_path, channel, type, value)
        VALUES (new.thread_id, new.ns, new.id, new.owner, new.number, new.text, new.channel, new.type, new.data)""",
    _ROW: f"""{_REFUSE} new.owner IS NOT NULL AND NOT EXISTS (SELECT 1 FROM checkpoints WHERE {_AT} new.owner)
            OR new.names <> '' AND new.number <> (
                SELECT count(*) FROM writes WHERE {_AT} new.owner AND {_NAMED.format("channel")});
        {PUT_ROW} VALUES (new.thread_id, new.ns, new.id, new.owner, new.type, new.data, new.text)""",
}
_TRIGGERS[_WRITE_AT_SAVED] = f"{_REFUSE} NOT EXISTS (SELECT 1 FROM checkpoints WHERE {_AT} new.id); {_TRIGGERS[_WRITE]}"
_PIECE_TRIGGERS = {
    _PIECE: f"""INSERT OR IGNORE INTO {PIECES} (thread_id, chain, seq, type, blob)
        VALUES (new.thread_id, new.id, new.number, new.type, new.data)""",
    _NEED: f"""{_REFUSE} NOT EXISTS (
        SELECT 1 FROM {PIECES} WHERE thread_id = new.thread_id AND chain = new.id AND seq = new.number)""",
}


class Entries:
    """Rows for the view, as one flat list. A column that an entry's kind does not use is empty."""

    __slots__ = ("has_pieces", "size", "values")

    def __init__(self, thread_id: str = "", batch: Batch = NO_PIECES) -> None:
        self.values: list[Any] = []
        self.size = 0
        self.has_pieces = batch is not NO_PIECES
        if self.has_pieces:
            for chain, seq in batch.needs:
                self.values += _NEED, thread_id, "", chain, "", seq, "", "", "", "", ""
            for chain, seq, kind, data in batch.new:
                self.values += _PIECE, thread_id, "", chain, "", seq, "", "", "", kind, data
                self.size += len(data)

    def extend(self, other: "Entries") -> None:
        self.values += other.values
        self.size += other.size
        self.has_pieces |= other.has_pieces

    def fit(self) -> bool:
        """Whether one statement should take them."""
        count = len(self.values) // len(_COLUMNS)
        return count == 1 or (count <= _MAX_ENTRIES and self.size <= _MAX_BYTES)

    def __call__(self, connection: sqlite3.Connection) -> bool:
        """Store them all. If a check fails or a write's place is taken, raise `IntegrityError` and store none."""
        statement = _insert(len(self.values), self.has_pieces)
        try:
            connection.execute(statement, self.values)
        except sqlite3.OperationalError as error:
            if _VIEW not in str(error):
                raise
            _create_view(connection, self.has_pieces)
            connection.execute(statement, self.values)
        return True


def writes(key: Key, rows: Sequence[Write], rivals: Rivals, batch: Batch) -> Entries:
    thread_id, ns, id_ = key
    entries, entry = Entries(thread_id, batch), _WRITE_AT_SAVED if rivals.saved else _WRITE
    for task_path, task_id, idx, channel, (kind, data) in rows:
        ours = json_list(rivals.ours) if channel in rivals.channels else ""
        entries.values += entry, thread_id, ns, id_, task_id, idx, task_path, channel, ours, kind, data
        entries.size += len(data)
    return entries


def row(stored: Row, channels: Sequence[str], expected: int, batch: Batch) -> Entries:
    assert type(stored.body) is Blob
    (thread_id, ns, id_), metadata, (kind, data) = stored.key, stored.metadata.encode(), stored.body
    entries, names = Entries(thread_id, batch), _names(*channels) if channels else ""
    entries.values += _ROW, thread_id, ns, id_, stored.parent_id, expected, metadata, "", names, kind, data
    entries.size += len(data) + len(metadata)
    return entries


@lru_cache(256)
def _names(*channels: str) -> str:
    return json_list(channels)


def _view(has_pieces: bool) -> str:
    """There are two, because only a compact saver creates the table of pieces."""
    return f"{_VIEW}_compact" if has_pieces else _VIEW


@lru_cache(2 * _MAX_ENTRIES)
def _insert(values: int, has_pieces: bool) -> str:
    entry = f"({', '.join('?' for _ in _COLUMNS)})"
    return f"INSERT INTO temp.{_view(has_pieces)} VALUES {', '.join([entry] * (values // len(_COLUMNS)))}"


def _create_view(connection: sqlite3.Connection, has_pieces: bool) -> None:
    """In a transaction that a failure leaves open, to be rolled back: a view without a trigger would drop entries."""
    view = _view(has_pieces)
    connection.execute(f"SAVEPOINT {view}")
    connection.execute(f"CREATE TEMP VIEW {view} AS SELECT {', '.join(f'NULL AS {name}' for name in _COLUMNS)}")
    for kind, body in (_TRIGGERS | _PIECE_TRIGGERS if has_pieces else _TRIGGERS).items():
        connection.execute(
            f"CREATE TEMP TRIGGER {view}_{kind} INSTEAD OF INSERT ON {view} WHEN new.kind = {kind} BEGIN {body}; END"
        )
    connection.execute(f"RELEASE {view}")
