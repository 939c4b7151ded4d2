"""A thread between two stores: its items as plain lists, which an export file holds as they are.

docs/moving.md describes each kind of entry.
"""

import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from delta_savers.codec.compact import packer
from delta_savers.codec.compact.pieces import Packed, Piece, PieceIndex, Span
from delta_savers.codec.compact.unpacker import Unpacker
from delta_savers.codec.layout import Record
from delta_savers.codec.values import Codec
from delta_savers.engine import rewrite
from delta_savers.engine.reader import Reader
from delta_savers.engine.rewrite import Item, LooseWrites
from delta_savers.model.errors import InputError
from delta_savers.model.keys import Key
from delta_savers.model.rows import Blob, Entry, Write

# Past this, values share their parts. A full-mode thread's plain size grows with the square of its length.
_PLAIN_BYTES = 2 * 2**20


class Parcel(NamedTuple):
    thread_id: str
    entries: list[Any]

    @classmethod
    def read(cls, reader: Reader) -> "Parcel":
        packing = _Packing(reader)
        for item in rewrite.items(reader):
            packing.add(item)
        return cls(reader.thread_id, packing.entries)

    def keys(self) -> list[Key]:
        return [Key(self.thread_id, *entry[1:3]) for entry in self.entries if entry[0] == "checkpoint"]

    def items(self, codec: Codec) -> Iterator[Item]:
        unpacking = _Unpacking()
        for kind, *fields in self.entries:
            if kind == "piece":
                unpacking.add_piece(*fields)
            elif kind == "checkpoint":
                ns, id_, parent_id, metadata, head, values, writes = fields
                record = Record(Key(self.thread_id, ns, id_), parent_id, json.loads(metadata), codec.load(Blob(*head)))
                record.values.update(zip(values, unpacking.blobs(values.values()), strict=True))
                record.writes = unpacking.writes(writes)
                yield record
            elif kind == "writes":
                ns, id_, writes = fields
                yield LooseWrites(Key(self.thread_id, ns, id_), unpacking.writes(writes))
            elif kind == "transcript":
                ns, id_, seq, parent_id, fork_seq, blob = fields
                yield Entry(Key(self.thread_id, ns, id_), seq, Blob(*blob), 0, parent_id, fork_seq)
            else:
                raise InputError(f"it holds a {kind!r} entry, which this release does not know. Upgrade it.")


class _Packing:
    def __init__(self, reader: Reader) -> None:
        self.entries: list[Any] = []
        self._reader = reader
        self._index = PieceIndex()
        self._size = 0

    def add(self, item: Item) -> None:
        _, ns, id_ = item.key
        if isinstance(item, Entry):
            self.entries.append(("transcript", ns, id_, item.seq, item.parent_id, item.fork_seq, tuple(item.blob)))
            return
        writes = [(*write[:4], self._value(write.blob)) for write in item.writes]
        if isinstance(item, LooseWrites):
            self.entries.append(("writes", ns, id_, writes))
            return
        codec, head, plain = self._reader.codec, item.head, dict(item.values)
        # Another serializer leaves the whole state in a SQLite row's head.
        if codec.opaque and self._reader.single_blob:
            plain |= {ch: codec.dump(value, f"channel {ch!r}") for ch, value in item.inline.items()}
            head = {**head, "channel_values": {}}
        values = {channel: self._value(blob) for channel, blob in plain.items()}
        stored_head = tuple(codec.dump(head, "the checkpoint"))
        self.entries.append(
            ("checkpoint", ns, id_, item.parent_id, json.dumps(item.metadata), stored_head, values, writes)
        )

    def _value(self, blob: Blob | Packed) -> tuple[Any, ...]:
        assert isinstance(blob, Blob)
        self._size += len(blob.data)
        if self._size < _PLAIN_BYTES:
            return tuple(packer.unshared(blob))
        packed, batch = packer.packed(self._index, _as_it_is, lambda pack: pack(blob))
        self.entries += [("piece", *piece) for piece in batch.new]
        self._index.committed(batch)
        return tuple(packed)


class _Unpacking:
    def __init__(self) -> None:
        self._index = PieceIndex()
        self._chains: dict[int, list[Piece]] = {}

    def add_piece(self, chain: int, seq: int, kind: str, data: bytes) -> None:
        self._chains.setdefault(chain, []).append((chain, seq, kind, data))

    def blobs(self, values: Iterable[Any]) -> list[Blob]:
        if not self._chains:
            return [Blob(kind, b"".join(parts)) for kind, parts, _ in values]
        return Unpacker(self._index, _as_it_is, self._fetch).expand([Packed(*value) for value in values])

    def writes(self, writes: list[Any]) -> list[Write]:
        blobs = self.blobs(write[4] for write in writes)
        return [Write._make((*write[:4], blob)) for write, blob in zip(writes, blobs, strict=True)]

    def _fetch(self, spans: list[Span]) -> list[Piece]:
        return [p for chain, after, last in spans for p in self._chains.get(chain, ()) if after < p[1] <= last]


def _as_it_is(blob: Blob) -> Blob:
    """A parcel's pieces are not encrypted one by one: a file encrypts the whole parcel."""
    return blob
