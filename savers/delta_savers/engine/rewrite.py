"""Storing a thread's rows again, in either format, and dropping the pieces that nothing names."""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from delta_savers.codec import layout
from delta_savers.codec.compact import packer
from delta_savers.codec.compact.pieces import Packed, PieceIndex, Ref, refs_in
from delta_savers.codec.compact.unpacker import refs_of_piece
from delta_savers.codec.layout import Pack, Record, Value, reading
from delta_savers.engine.reader import Reader
from delta_savers.model.keys import Key, Query
from delta_savers.model.rows import Blob, Row, Write

T = TypeVar("T")

# Few rows at a time, since each may hold the thread's whole state.
ROWS_AT_ONCE = 4
_PIECES_AT_ONCE = 256


def oldest_first(reader: Reader) -> list[Key]:
    return reader.tx.keys(Query(reader.thread_id), None, sys.maxsize)[::-1]


class Rewriter:
    """Writes with new pieces only, so that the old ones can all go."""

    def __init__(self, reader: Reader, compact: bool) -> None:
        self._reader = reader
        self._index = PieceIndex() if compact else None
        self._blobs_done: set[tuple[str, str, str]] = set()

    def row(self, record: Record) -> None:
        """`record.values` must be plain."""
        reader, ns = self._reader, record.key.ns
        done = [ch for ch in record.values if (ns, ch, str(record.versions.get(ch))) in self._blobs_done]
        row = self._encoded(lambda pack: layout.to_row(record, reader.codec, reader.single_blob, pack, done))
        self._blobs_done.update((ns, *name) for name in row.blobs)
        reader.tx.put_row(row, overwrite=True)

    def writes(self, key: Key, writes: Sequence[Write]) -> None:
        if writes:
            stored = self._encoded(partial(layout.store_writes, writes, self._reader.codec))
            self._reader.tx.put_writes(key, stored, overwrite=True)

    def _encoded(self, encode: Callable[[Pack], T]) -> T:
        if not self._index:
            return encode(None)
        encoded, batch = packer.packed(self._index, self._reader.codec.encrypt, encode)
        if batch.new:
            self._reader.tx.put_pieces(self._reader.thread_id, batch.new)
            self._index.committed(batch)
        return encoded


def repack(reader: Reader, compact: bool) -> None:
    old_pieces = reader.tx.piece_refs(reader.thread_id)
    rewriter = Rewriter(reader, compact)
    keys = oldest_first(reader)
    for row in reader.pages(keys, ROWS_AT_ONCE):
        record = reader.open(row)
        reader.make_plain([record])
        rewriter.row(record)
        rewriter.writes(record.key, record.writes)
    for key in set(reader.tx.written(reader.thread_id)).difference(keys):
        rewriter.writes(key, reader.plain_writes(key, reader.tx.writes(key)))
    reader.tx.delete_pieces(reader.thread_id, old_pieces)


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


def delete(reader: Reader, keys: Sequence[Key]) -> None:
    """Delete checkpoints, and whatever only they used."""
    reader.tx.delete(reader.thread_id, keys)
    reader.tx.delete_pieces(reader.thread_id, orphaned_pieces(reader))
