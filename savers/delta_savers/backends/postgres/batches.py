"""Any number of changes as two statements, which go in one round trip and one transaction.

The first tries their locks. The second sees everything that was committed before those were taken, checks each
change's conditions, and stores the changes that pass. Keys travel as JSON, and all values as one run of bytes.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from delta_savers.backends.commits import Change, Outcome
from delta_savers.backends.postgres.locks import USE_LZ4, lock_id
from delta_savers.backends.postgres.sessions import Statement
from delta_savers.backends.postgres.tx import BLOB_KEY, ROW_COLUMNS, SAME_NS, Tables, in_dialect
from delta_savers.backends.sql import IN_KEY_ORDER, REPLACE_WRITE, WRITE_KEY, json_list
from delta_savers.backends.transcripts import ENTRY_KEY
from delta_savers.model.marker import COUNTERS
from delta_savers.model.rows import Blob

# Planning the second statement takes longer than running it. A plan is kept, so it must not suit only small tables:
# with no scan and no sort, it has to use the primary keys, and not the indexes on thread_id alone.
_TRY_LOCKS = """SELECT
    set_config('delta_savers.locked', string_agg(
        (pg_try_advisory_xact_lock_shared(thread) AND pg_try_advisory_xact_lock(checkpoint)
        AND pg_try_advisory_xact_lock(transcripts) IS NOT FALSE)::int::text, '' ORDER BY n
    ), true),
    set_config('plan_cache_mode', 'force_generic_plan', true), set_config('enable_seqscan', 'off', true),
    set_config('enable_sort', 'off', true), set_config('jit', 'off', true), %s
    FROM unnest($1::bigint[], $2::bigint[], $3::bigint[]) WITH ORDINALITY locks(thread, checkpoint, transcripts, n)"""

_CHANGES = """SELECT * FROM jsonb_to_recordset($1::jsonb) c(
    n int, thread_id text, checkpoint_ns text, checkpoint_id text, needs text, channels text[], expected int,
    parent_id text, checkpoint text, metadata text, task_id text, task_path text,
    blobs jsonb, writes jsonb, pieces jsonb, needed_pieces jsonb, entries jsonb)"""
_EXISTS = f"(SELECT true FROM {{checkpoints}} WHERE {SAME_NS} AND checkpoint_id = %s) IS NOT NULL"

# The conditions of a `Change`, by what it holds. At a stricter isolation level, they would be checked on stale rows.
_ALWAYS = f"""substr(current_setting('delta_savers.locked'), n, 1) = '1'
    AND current_setting('transaction_isolation') = 'read committed' AND (needs IS NULL OR {_EXISTS % "c.needs"})"""
_CONDITIONS = {
    "checkpoint": f"""NOT {_EXISTS % "c.checkpoint_id"} AND (channels IS NULL OR expected = (
        SELECT count(*) FROM (
            SELECT channel FROM {{writes}} WHERE {SAME_NS} AND checkpoint_id = c.parent_id {IN_KEY_ORDER} OFFSET 0) w
        WHERE channel = ANY(channels)))""",
    "writes": f"""channels IS NULL OR (
        SELECT idx FROM {{writes}} WHERE {SAME_NS} AND checkpoint_id = c.checkpoint_id AND task_id = c.task_id
        AND idx >= 0 ORDER BY idx LIMIT 1) IS NULL AND (
        SELECT checkpoint_id FROM {{checkpoints}} WHERE {SAME_NS} AND checkpoint_id > c.checkpoint_id
        AND parent_checkpoint_id = c.checkpoint_id AND metadata -> '{COUNTERS}' ?| channels
        ORDER BY checkpoint_id LIMIT 1) IS NULL""",
    "needed_pieces": """jsonb_array_length(needed_pieces) = (
        SELECT count(*) FROM jsonb_array_elements(needed_pieces) ref, LATERAL (
            SELECT 1 FROM {pieces} WHERE thread_id = c.thread_id
            AND chain = (ref ->> 0)::bigint AND seq = (ref ->> 1)::bigint LIMIT 1) piece)""",
    "entries": f"""0 = (
        SELECT count(*) FROM jsonb_array_elements(entries) item, LATERAL (
            SELECT 1 FROM {{entries}} WHERE {SAME_NS}
            AND transcript_id = item ->> 0 AND seq = (item ->> 1)::bigint LIMIT 1) entry)""",
}

# Each item of `blobs`, `writes`, `pieces` and `entries` is two names, a type, and where its data is in $2.
_ITEM = "item ->> 2, substr($2, (item ->> 3)::int, (item ->> 4)::int) FROM passed, jsonb_array_elements(%s) item"
_INSERTS = {
    "checkpoint": f"""INSERT INTO {{checkpoints}} ({ROW_COLUMNS})
        SELECT thread_id, checkpoint_ns, checkpoint_id, parent_id, checkpoint::jsonb, metadata::jsonb
        FROM passed WHERE checkpoint IS NOT NULL""",
    "blobs": f"""INSERT INTO {{blobs}} ({BLOB_KEY}, type, blob)
        SELECT thread_id, checkpoint_ns, item ->> 0, item ->> 1, {_ITEM % "blobs"} ON CONFLICT DO NOTHING""",
    "writes": f"""INSERT INTO {{writes}} (task_path, {WRITE_KEY}, channel, type, blob)
        SELECT task_path, thread_id, checkpoint_ns, checkpoint_id, task_id, (item ->> 0)::int, item ->> 1,
        {_ITEM % "writes"} {REPLACE_WRITE}""",
    "pieces": f"""INSERT INTO {{pieces}} (thread_id, chain, seq, type, blob)
        SELECT thread_id, (item ->> 0)::bigint, (item ->> 1)::bigint, {_ITEM % "pieces"} ON CONFLICT DO NOTHING""",
    "entries": f"""INSERT INTO {{entries}} (stamp, {ENTRY_KEY}, type, blob)
        SELECT (item ->> 5)::bigint, thread_id, checkpoint_ns, item ->> 0, (item ->> 1)::bigint, {_ITEM % "entries"}""",
}


@lru_cache(64)
def _store_changes(fields: frozenset[str]) -> str:
    """The second statement, with only the parts that a batch with these fields needs."""
    conditions = [f"({field} IS NULL OR {check})" for field, check in _CONDITIONS.items() if field in fields]
    inserts = [f"new_{field} AS ({insert})" for field, insert in _INSERTS.items() if field in fields]
    return f"""WITH passed AS MATERIALIZED ({_CHANGES} WHERE {" AND ".join([_ALWAYS, *conditions])}),
        {", ".join(inserts)}
        SELECT 0, current_setting('delta_savers.locked') WHERE $2::bytea IS NOT NULL
        UNION ALL SELECT n, NULL FROM passed"""


class Batch:
    """The statements for some changes, and what their result means for each."""

    def __init__(self, changes: Sequence[Change]) -> None:
        self._count = len(changes)
        self._sent = _independent(changes)
        self._data: list[bytes] = []
        self._size = 0

    def statements(self, tables: Tables, lz4: bool) -> list[Statement]:
        entries = [self._entry(number, change) for number, change in enumerate(self._sent.values(), 1)]
        threads, checkpoints, transcripts = [], [], []
        for change in self._sent.values():
            thread_id, ns, id_ = change.key
            threads.append(str(lock_id(tables.schema, thread_id)))
            checkpoints.append(str(lock_id(tables.schema, thread_id, ns, (change.row and change.row.parent_id) or id_)))
            transcripts.append(str(lock_id(tables.schema, thread_id, ns)) if change.entries else "NULL")
        locks = [f"{{{','.join(ids)}}}" for ids in (threads, checkpoints, transcripts)]
        fields = frozenset(_CONDITIONS | _INSERTS).intersection(field for entry in entries for field in entry)
        return [
            (_TRY_LOCKS % (USE_LZ4 if lz4 else "NULL"), locks),
            (in_dialect(_store_changes(fields), tables), [json_list(entries), b"".join(self._data)]),
        ]

    def outcomes(self, result: Sequence[tuple[int, Any]]) -> list[Outcome]:
        passed = dict(result)
        outcomes = [Outcome.BUSY] * self._count
        for number, (place, locked) in enumerate(zip(self._sent, passed[0], strict=True), 1):
            if locked == "1":
                outcomes[place] = Outcome.STORED if number in passed else Outcome.REFUSED
        return outcomes

    def _entry(self, number: int, change: Change) -> dict[str, Any]:
        (thread_id, ns, id_), row, pieces = change.key, change.row, change.pieces
        entry: dict[str, Any] = {
            "n": number,
            "thread_id": thread_id,
            "checkpoint_ns": ns,
            "checkpoint_id": id_,
            "needs": change.needs,
            "channels": change.channels or None,
        }
        if row:
            entry.update(expected=change.expected, parent_id=row.parent_id, checkpoint=row.body, metadata=row.metadata)
            if row.blobs:
                entry["blobs"] = [self._item(channel, version, blob) for (channel, version), blob in row.blobs.items()]
        else:
            entry.update(task_id=change.writes[0].task_id, task_path=change.writes[0].task_path)
            entry["writes"] = [self._item(write.idx, write.channel, write.blob) for write in change.writes]
        if pieces.new:
            entry["pieces"] = [self._item(chain, seq, Blob(kind, data)) for chain, seq, kind, data in pieces.new]
        if pieces.needs:
            entry["needed_pieces"] = pieces.needs
        if change.entries:
            entry["entries"] = [(*self._item(e.key.id, e.seq, e.blob), e.stamp) for e in change.entries]
        return entry

    def _item(self, first: object, second: object, blob: Blob) -> tuple[Any, ...]:
        start = self._size + 1
        self._data.append(blob.data)
        self._size += len(blob.data)
        return first, second, blob.type, start, len(blob.data)


def _independent(changes: Sequence[Change]) -> dict[int, Change]:
    """By place, the changes whose conditions no other in the batch affects. A statement cannot see its own rows."""
    counted = {(*c.key[:2], c.row.parent_id, channel) for c in changes if c.row for channel in c.channels}
    first: dict[tuple[Any, ...], int] = {}
    appending: dict[tuple[str, str], int] = {}
    for place, change in enumerate(changes):
        if change.entries and appending.setdefault(change.key[:2], place) != place:
            continue
        if change.row or counted.isdisjoint((*change.key, channel) for channel in change.channels):
            first.setdefault((change.key, None if change.row else change.writes[0].task_id), place)
    return {place: changes[place] for place in first.values()}
