"""Reading a thread as a stream of items, storing such a stream in either format, and dropping what nothing uses."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

from delta_savers.codec import entries, layout
from delta_savers.codec.compact import packer
from delta_savers.codec.compact.pieces import Packed, Piece, PieceIndex, Ref, refs_in
from delta_savers.codec.compact.unpacker import refs_of_piece
from delta_savers.codec.layout import Pack, Record, Value, reading
from delta_savers.engine import transcripts
from delta_savers.engine.reader import Reader
from delta_savers.model.keys import Key, Query
from delta_savers.model.rows import Blob, Entry, Row, Write

T = TypeVar("T")

# Few rows at a time, since each may hold the thread's whole state.
ROWS_AT_ONCE = 4
_FIRST_PAGE, _LARGEST_PAGE = 16, 64
_BYTES_AT_ONCE = 2**20
_PIECES_AT_ONCE = 256


def oldest_first(reader: Reader) -> list[Key]:
    return reader.tx.keys(Query(reader.thread_id), None, sys.maxsize)[::-1]


class LooseWrites(NamedTuple):
    """Writes whose checkpoint is not stored, or not yet."""

    key: Key
    writes: list[Write]


Item = Record | LooseWrites | Entry
"""Every kind of thing that a thread holds, in plain bytes that suit any store."""


def _pages(reader: Reader, keys: Sequence[Key]) -> Iterator[Row]:
    """Small rows come many at a time, and large ones few."""
    start, count = 0, _FIRST_PAGE
    while page := keys[start : start + count]:
        largest = 1
        for row in reader.pages(page, count):
            largest = max(largest, _size(row))
            yield row
        start, count = start + count, max(1, min(2 * count, _LARGEST_PAGE, _BYTES_AT_ONCE // largest))


def _size(row: Row) -> int:
    blobs = [*row.blobs.values(), *(write.blob for write in row.writes)]
    return len(row.body if isinstance(row.body, str) else row.body.data) + sum(len(blob.data) for blob in blobs)


def items(reader: Reader, keys: Sequence[Key] | None = None) -> Iterator[Item]:
    """The whole thread, hidden parents included. Checkpoints come with their writes, oldest first or as in `keys`."""
    yield from _checkpoints(reader, keys)
    for key, extent in sorted(reader.tx.transcripts.extents(reader.thread_id).items()):
        yield from transcripts.stored(reader, key, extent)


def _checkpoints(reader: Reader, keys: Sequence[Key] | None = None) -> Iterator[Record | LooseWrites]:
    keys = oldest_first(reader) if keys is None else keys
    for record in map(reader.open, _pages(reader, keys)):
        reader.make_plain([record])
        yield record
    for key in sorted(set(reader.tx.written(reader.thread_id)).difference(keys)):
        yield LooseWrites(key, reader.plain_writes(key, reader.tx.writes(key)))


class Rewriter:
    """Writes with new pieces only, so that the old ones can all go."""

    def __init__(self, reader: Reader, compact: bool) -> None:
        self._reader = reader
        self._index = PieceIndex() if compact else None
        self._blobs_done: set[tuple[str, str, str]] = set()
        self._rows: list[Row] = []
        self._writes: list[tuple[Key, Sequence[Write]]] = []
        self._pieces: list[Piece] = []
        self._entries: list[Entry] = []
        self._waiting_bytes = 0

    def store(self, stream: Iterable[Item]) -> None:
        """Store the items, many to a statement."""
        for item in stream:
            if isinstance(item, Record):
                self._add_row(item)
            if isinstance(item, Entry):
                self._entries.append(entries.to_stored(item, self._reader.codec, self._index is not None))
                self._waiting_bytes += len(item.blob.data)
            else:
                self._add_writes(item.key, item.writes)
            if self._waiting_bytes > _BYTES_AT_ONCE:
                self._flush()
        self._flush()

    def row(self, record: Record) -> None:
        """Store a record whose values are plain, but not its writes."""
        self._add_row(record)
        self._flush()

    def writes(self, key: Key, writes: list[Write]) -> None:
        self.store([LooseWrites(key, writes)])

    def _add_row(self, record: Record) -> None:
        reader, ns = self._reader, record.key.ns
        done = [ch for ch in record.values if (ns, ch, str(record.versions.get(ch))) in self._blobs_done]
        row = self._encoded(lambda pack: layout.to_row(record, reader.codec, reader.single_blob, pack, done))
        self._blobs_done.update((ns, *name) for name in row.blobs)
        self._rows.append(row)
        self._waiting_bytes += _size(row)

    def _add_writes(self, key: Key, writes: Sequence[Write]) -> None:
        if writes:
            stored = self._encoded(partial(layout.store_writes, writes, self._reader.codec))
            self._writes.append((key, stored))
            self._waiting_bytes += sum(len(write.blob.data) for write in stored)

    def _encoded(self, encode: Callable[[Pack], T]) -> T:
        if not self._index:
            return encode(None)
        encoded, batch = packer.packed(self._index, self._reader.codec.encrypt, encode, gather=True)
        if batch.new:
            self._pieces += batch.new
            self._waiting_bytes += sum(len(piece[3]) for piece in batch.new)
            self._index.committed(batch)
        return encoded

    def _flush(self) -> None:
        if self._pieces:
            self._reader.tx.put_pieces(self._reader.thread_id, self._pieces)
        if self._rows or self._writes:
            self._reader.tx.put_all(self._rows, self._writes)
        if self._entries:
            self._reader.tx.transcripts.create()
            self._reader.tx.transcripts.put(self._entries)
        self._rows, self._writes, self._pieces, self._entries, self._waiting_bytes = [], [], [], [], 0


def repack(reader: Reader, compact: bool, stream: Iterator[Item] | None = None) -> None:
    """`stream` is the thread's `items`. Without it, transcripts stay as they are, since they use no pieces."""
    old_pieces = reader.tx.piece_refs(reader.thread_id)
    Rewriter(reader, compact).store(stream or _checkpoints(reader))
    reader.tx.delete_pieces(reader.thread_id, old_pieces)


def copy(source: Reader, target: Reader) -> None:
    """Both are in one transaction. The copy is compact if the saver is, or if the source has pieces."""

    def renamed(item: Item) -> Item:
        key = item.key._replace(thread_id=target.thread_id)
        return replace(item, key=key) if isinstance(item, Record) else item._replace(key=key)

    compact = target.compact or bool(source.tx.piece_refs(source.thread_id))
    Rewriter(target, compact).store(map(renamed, items(source)))


def _stored_values(reader: Reader) -> Iterator[Value]:
    def of(row: Row) -> list[Value]:
        values = layout.to_record(row, reader.codec).values.values()
        return [*values, *reader.opened(row.key, (write.blob for write in row.writes))]

    keys = oldest_first(reader)
    for row in reader.pages(keys, 4 * ROWS_AT_ONCE):
        yield from of(row)
    for key in set(reader.tx.written(reader.thread_id)).difference(keys):
        yield from reader.opened(key, (write.blob for write in reader.tx.writes(key)))


def orphaned_pieces(reader: Reader) -> set[Ref]:
    if not (orphans := reader.tx.piece_refs(reader.thread_id)):
        return orphans
    reached = [ref for value in _stored_values(reader) if isinstance(value, Packed) for ref in refs_in(value.parts)]
    names: dict[Ref, set[Ref]] = {}
    spans = [(chain, seq - 1, seq) for chain, seq in orphans] if reached else []
    for start in range(0, len(spans), _PIECES_AT_ONCE):
        for chain, seq, kind, data in reader.tx.pieces(reader.thread_id, spans[start : start + _PIECES_AT_ONCE]):
            with reading(Key(reader.thread_id, "", f"data in piece {chain}.{seq}")):
                names[chain, seq] = refs_of_piece(chain, reader.codec.decrypt(Blob(kind, data)))
    while reached:
        if (ref := reached.pop()) in orphans:
            orphans.remove(ref)
            reached += names[ref]
    return orphans


def orphaned_entries(reader: Reader) -> dict[Key, int]:
    """Each transcript that goes on past what any checkpoint reaches, with the last entry to keep, or -1."""
    if not (extents := reader.tx.transcripts.extents(reader.thread_id)):
        return {}
    records = (layout.to_record(row, reader.codec) for row in _pages(reader, oldest_first(reader)))
    heads = (pointer for record in records for pointer in transcripts.pointers(reader, record).values())
    lasts = transcripts.reached(heads, extents)
    return {key: last for key, extent in extents.items() if (last := lasts.get(key, -1)) < extent.last}


def drop_orphaned_entries(reader: Reader) -> None:
    reader.tx.transcripts.cut(orphaned_entries(reader))


def delete(reader: Reader, keys: Sequence[Key]) -> None:
    """Delete checkpoints, and whatever only they used."""
    reader.tx.delete(reader.thread_id, keys)
    reader.tx.delete_pieces(reader.thread_id, orphaned_pieces(reader))
    drop_orphaned_entries(reader)
