"""The table of transcript entries. Here a key's `id` is a transcript's, and entry 0 is the transcript's header."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from delta_savers.model.keys import Key
from delta_savers.model.rows import Blob, Entry

if TYPE_CHECKING:
    from delta_savers.backends.sql import SqlTx

ENTRIES = "delta_transcripts"
ENTRY_KEY = "thread_id, checkpoint_ns, transcript_id, seq"
ENTRY_COLUMNS = "transcript_id, seq, type, blob, stamp, parent_id, fork_seq"
IN_NAMESPACE = "thread_id = $1 AND checkpoint_ns = $2"
CREATE_ENTRIES = f"""CREATE TABLE IF NOT EXISTS {{entries}} (
    seq BIGINT NOT NULL, stamp BIGINT NOT NULL, fork_seq BIGINT NOT NULL DEFAULT 0, parent_id TEXT,
    thread_id TEXT NOT NULL, checkpoint_ns TEXT NOT NULL, transcript_id TEXT NOT NULL,
    type TEXT NOT NULL, blob %s NOT NULL, PRIMARY KEY ({ENTRY_KEY}))"""

_IN_TRANSCRIPT = f"{IN_NAMESPACE} AND transcript_id = $3"
_HEADER = f"FROM {{entries}} WHERE {IN_NAMESPACE} AND transcript_id = id AND seq = 0"
# Each transcript that holds some of entries $4 to $5, and the last that it gives. Subqueries are always key lookups.
_RESOLVED = f"""WITH RECURSIVE walk(id, upto) AS (
        SELECT CAST($3 AS TEXT), CAST($5 AS BIGINT)
        UNION
        SELECT (SELECT parent_id {_HEADER}), (SELECT CASE WHEN fork_seq < upto THEN fork_seq ELSE upto END {_HEADER})
        FROM walk WHERE upto >= $4
    ) SELECT {ENTRY_COLUMNS} FROM %s
    UNION ALL SELECT {ENTRY_COLUMNS} FROM {{entries}}
    WHERE {_IN_TRANSCRIPT} AND seq = (SELECT min(seq) FROM {{entries}} WHERE {_IN_TRANSCRIPT} AND seq > $5)"""
WALKED = f"{IN_NAMESPACE} AND transcript_id = id AND seq >= $4 AND seq <= upto"


class Extent(NamedTuple):
    """A transcript in outline. `last` is its greatest stored `seq`."""

    parent_id: str | None
    fork_seq: int
    last: int
    bytes: int


class Transcripts(ABC):
    """Only `exist`, `create` and `extents` may be called while there is no table."""

    @abstractmethod
    def exist(self) -> bool: ...

    @abstractmethod
    def create(self) -> None:
        """Make the table, as part of this transaction, if it is missing. May raise `ThreadLocked`."""

    @abstractmethod
    def extents(self, thread_id: str) -> dict[Key, Extent]: ...

    @abstractmethod
    def last(self, key: Key) -> int: ...

    @abstractmethod
    def own(self, key: Key, first: int, last: int) -> list[Entry]:
        """Those that the transcript itself holds, in order."""

    @abstractmethod
    def resolved(self, key: Key, first: int, head: int) -> list[Entry]:
        """From `first` to `head`, its ancestors' included, and one later entry of its own if any. In any order."""

    @abstractmethod
    def put(self, entries: Sequence[Entry]) -> None:
        """Store them, over any that exist."""

    def can_take(self, entries: Sequence[Entry]) -> bool:
        """Whether each of their transcripts ends before them."""
        firsts = {entry.key: entry.seq for entry in reversed(entries)}
        return all(self.last(key) < seq for key, seq in firsts.items())

    @abstractmethod
    def cut(self, lasts: Mapping[Key, int]) -> None:
        """Delete what each transcript holds above the given `seq`."""


class SqlTranscripts(Transcripts):
    each_walked: str
    """The entries that satisfy `WALKED` for each row of `walk`, found by key whatever the planner thinks."""

    def __init__(self, tx: "SqlTx") -> None:
        self._tx = tx

    def exist(self) -> bool:
        return "{entries}" in self._tx.tables()

    def extents(self, thread_id: str) -> dict[Key, Extent]:
        select = """SELECT checkpoint_ns, transcript_id, max(parent_id), max(fork_seq), max(seq), sum(length(blob))
            FROM {entries} WHERE thread_id = $1 GROUP BY checkpoint_ns, transcript_id"""
        found = self._tx.sql(select, thread_id) if self.exist() else []
        return {Key(thread_id, ns, id_): Extent(*columns) for ns, id_, *columns in found}

    def last(self, key: Key) -> int:
        return int(self._tx.sql(f"SELECT coalesce(max(seq), 0) FROM {{entries}} WHERE {_IN_TRANSCRIPT}", *key)[0][0])

    def own(self, key: Key, first: int, last: int) -> list[Entry]:
        select = f"SELECT {ENTRY_COLUMNS} FROM {{entries}} WHERE {_IN_TRANSCRIPT} AND seq >= $4 AND seq <= $5"
        return self._entries(f"{select} ORDER BY seq", key, first, last)

    def resolved(self, key: Key, first: int, head: int) -> list[Entry]:
        return self._entries(_RESOLVED % self.each_walked, key, first, head)

    def _entries(self, select: str, key: Key, first: int, last: int) -> list[Entry]:
        found = self._tx.sql(select, *key, first, last)
        return [Entry(key.at(id_), seq, Blob(kind, data), *rest) for id_, seq, kind, data, *rest in found]

    def put(self, entries: Sequence[Entry]) -> None:
        self._tx.sql_many(
            f"""INSERT INTO {{entries}} (thread_id, checkpoint_ns, {ENTRY_COLUMNS})
            VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9)
            ON CONFLICT ({ENTRY_KEY}) DO UPDATE SET type = excluded.type, blob = excluded.blob""",
            [(*e.key, e.seq, *e.blob, e.stamp, e.parent_id, e.fork_seq) for e in entries],
        )

    def cut(self, lasts: Mapping[Key, int]) -> None:
        delete = f"DELETE FROM {{entries}} WHERE {_IN_TRANSCRIPT} AND seq > $4"
        self._tx.sql_many(delete, [(*key, last) for key, last in lasts.items()])
