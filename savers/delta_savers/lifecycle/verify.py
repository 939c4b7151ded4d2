"""Finding damage, and data that nothing uses."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple

import ormsgpack
from cachetools import LRUCache

from delta_savers.codec import entries, layout
from delta_savers.codec.compact.pieces import Packed
from delta_savers.codec.layout import Record, reading
from delta_savers.codec.wire import MSGPACK
from delta_savers.engine import history, overlaps, rewrite, transcripts
from delta_savers.engine.reader import Reader
from delta_savers.lifecycle.threads import made_at
from delta_savers.model.errors import BrokenHistoryError
from delta_savers.model.keys import Key
from delta_savers.model.marker import counted
from delta_savers.model.rows import Blob, Row

# A live run's writes can commit before their checkpoint does.
_GRACE = timedelta(minutes=10)
_ROWS_AT_ONCE = 16
_STRAY_WRITES = "its parent holds another run's writes, which the official savers would replay. repack mends it."


class Problem(NamedTuple):
    thread_id: str
    kind: Literal[
        "broken_chain", "damaged_row", "stray_writes", "orphaned_entries", "orphaned_pieces", "orphaned_writes"
    ]
    detail: str
    checkpoint_ns: str | None = None
    checkpoint_id: str | None = None


def _parse(data: bytes) -> None:
    """Check that the bytes are msgpack throughout, without importing any class that they name."""
    ormsgpack.unpackb(data, ext_hook=lambda _, payload: _parse(payload), option=ormsgpack.OPT_NON_STR_KEYS)


def _check_row(reader: Reader, row: Row) -> Record:
    record = reader.open(row)
    values = [*record.values.values(), *reader.opened(row.key, (write.blob for write in row.writes))]
    reader.expand(row.key, [value for value in values if isinstance(value, Packed)])
    with reading(row.key):
        for blob in (value for value in values if isinstance(value, Blob)):
            _check_value(reader, blob)
    return record


def _check_value(reader: Reader, blob: Blob) -> None:
    if blob.type == MSGPACK and not reader.codec.opaque:
        _parse(blob.data)
    elif blob.type != "pickle":
        reader.codec.load(blob)


def _damaged_transcripts(reader: Reader, heads: set[transcripts.Pointer]) -> Iterator[Problem]:
    """The first entry of each transcript that some checkpoint needs, and that is missing or cannot be read."""
    extents = reader.tx.transcripts.extents(reader.thread_id) if heads else {}
    for key, last in sorted(transcripts.reached(heads, extents).items()):
        extent, wanted = extents.get(key), 0
        try:
            for entry in transcripts.stored(reader, key, extent._replace(last=last)) if extent else ():
                if entry.seq != wanted or wanted > last:
                    break
                with reading(transcripts.place(key)):
                    if entry.seq:
                        _check_value(reader, Blob(*entries.unpack(entry.blob)[1:]))
                wanted = max(entry.seq, entry.fork_seq) + 1
        except BrokenHistoryError as error:
            yield Problem(reader.thread_id, "damaged_row", error.reason, key.ns)
        else:
            if wanted <= last:
                yield Problem(reader.thread_id, "broken_chain", transcripts.missing(key, wanted).reason, key.ns)


def _outline(record: Record) -> Record:
    """The record without its data, which is all that the history rules look at."""
    nothing = Blob("", b"")
    writes = [write._replace(blob=nothing) for write in record.writes]
    head = {"channel_versions": record.versions, "channel_values": dict.fromkeys(record.inline)}
    return Record(record.key, record.parent_id, record.metadata, head, dict.fromkeys(record.values, nothing), writes)


def _stale_writes(reader: Reader, keys: list[Key]) -> list[Key]:
    recent = datetime.now(UTC) - _GRACE
    unattached = set(reader.tx.written(reader.thread_id)).difference(keys)
    return sorted(key for key in unattached if (made_at(key.id) or recent) <= recent)


def damage(reader: Reader, keys: Sequence[Key]) -> Iterator[Problem]:
    """Each break is reported where it is, not at every later checkpoint that it makes unreadable."""
    recent: LRUCache[Key, Record] = LRUCache(64)
    damaged: set[Key] = set()
    heads: set[transcripts.Pointer] = set()
    for row in reader.pages(keys, _ROWS_AT_ONCE):
        try:
            heads.update(transcripts.pointers(reader, whole := _check_row(reader, row)).values())
            record = recent[row.key] = _outline(whole)
        except BrokenHistoryError as error:
            damaged.add(row.key)
            yield Problem(reader.thread_id, "damaged_row", error.reason, *row.key[1:])
            continue
        channels = [channel for channel in counted(record.metadata) if history.depends(record, channel)]
        if not record.replayed() or (parent_key := row.key.at(record.parent_id or "")) in damaged:
            continue
        try:
            parent = recent.get(parent_key)
            if parent is None and record.parent_id and (parent_row := reader.tx.get(parent_key)):
                parent = layout.to_record(parent_row, reader.codec)
            for channel in channels:
                history.taken(record, parent, channel)
            if parent and overlaps.has_stray_writes(record, parent):
                yield Problem(reader.thread_id, "stray_writes", _STRAY_WRITES, *row.key[1:])
            # Every loop of links has one that points to a later checkpoint.
            if parent_key.id >= row.key.id:
                reader.traces(row.key, channels)
        except BrokenHistoryError as error:
            yield Problem(reader.thread_id, "broken_chain", error.reason, *row.key[1:])
    yield from _damaged_transcripts(reader, heads)


def repack_and_mend(reader: Reader, keys: Sequence[Key], compact: bool) -> None:
    """Repack the thread, and give a twin to each checkpoint that only the version rule reads right."""
    recent: LRUCache[Key, Record] = LRUCache(64)
    strays: list[Key] = []

    def noted(item: rewrite.Item) -> rewrite.Item:
        if isinstance(item, Record):
            recent[item.key] = _outline(item)
            key = item.key.at(item.parent_id or "")
            parent = (recent.get(key) or reader.get(key)) if key.id and item.replayed() else None
            if parent and overlaps.has_stray_writes(item, parent):
                strays.append(item.key)
        return item

    rewrite.repack(reader, compact, map(noted, rewrite.items(reader, keys)))
    for record in map(reader.open, reader.pages(strays, 1)):
        if parent := reader.get(record.key.at(record.parent_id or "")):
            overlaps.move_to_twin(reader, record, parent)
    if strays:  # a twin is written in the saver's format
        rewrite.repack(reader, compact)


def orphans(reader: Reader, keys: list[Key] | None = None) -> list[Problem]:
    stale = _stale_writes(reader, keys or rewrite.oldest_first(reader))
    found = [Problem(key.thread_id, "orphaned_writes", "writes with no checkpoint", *key[1:]) for key in stale]
    try:
        if pieces := rewrite.orphaned_pieces(reader):
            found.append(Problem(reader.thread_id, "orphaned_pieces", f"{len(pieces):,} pieces that nothing uses"))
        if cut := rewrite.orphaned_entries(reader):
            detail = f"{len(cut):,} transcripts with entries that no checkpoint reaches"
            found.append(Problem(reader.thread_id, "orphaned_entries", detail))
    except BrokenHistoryError:
        return []  # what a damaged row refers to is unknown, so nothing can be called an orphan
    return found


def verify(reader: Reader) -> list[Problem]:
    keys = rewrite.oldest_first(reader)
    return [*damage(reader, keys), *orphans(reader, keys)]


def drop_orphans(reader: Reader) -> list[Problem]:
    if found := orphans(reader):
        rewrite.delete(reader, _stale_writes(reader, rewrite.oldest_first(reader)))
    return found
