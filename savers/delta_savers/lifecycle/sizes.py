"""Where a thread's bytes are, and what the compact format would make of them."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import NamedTuple

from delta_savers.codec import entries, layout
from delta_savers.codec.compact import packer
from delta_savers.codec.compact.pieces import Packed, PieceIndex, Ref, refs_in
from delta_savers.codec.compact.unpacker import refs_of_piece
from delta_savers.codec.layout import Pack, Record, reading
from delta_savers.engine import rewrite, transcripts
from delta_savers.engine.reader import Reader
from delta_savers.model.keys import Key
from delta_savers.model.rows import Blob, Row

_PIECES_AT_ONCE = 256
# Versions, metadata, and the channels by which LangGraph starts nodes.
OVERHEAD = "(checkpoints)"


class ThreadSize(NamedTuple):
    thread_id: str
    bytes: int
    repacked: int
    """An estimate of `bytes` after `repack`."""
    channels: dict[str, int]
    """Each channel's share of `bytes`, greatest first."""


class _Scales:
    """Adds up rows by channel. A blob that several rows name counts once."""

    def __init__(self) -> None:
        self.channels: Counter[str] = Counter()
        self.blobs: set[tuple[str, ...]] = set()

    def add(self, row: Row, in_body: Counter[str]) -> None:
        """`in_body` has the sizes of what the row's body holds, before that was compressed."""
        body = len(row.body if isinstance(row.body, str) else row.body.data)
        self.channels.update(_shares(in_body, body) or {OVERHEAD: body})
        self.channels[OVERHEAD] += len(row.metadata)
        for name, blob in row.blobs.items():
            if (row.key.ns, *name) not in self.blobs:
                self.blobs.add((row.key.ns, *name))
                self.channels[name[0]] += len(blob.data)
        for write in row.writes:
            self.channels[write.channel] += len(write.blob.data)


def size(reader: Reader) -> ThreadSize | None:
    if (total := reader.tx.totals([reader.thread_id]).get(reader.thread_id)) is None:
        return None
    stored, repacked, index = _Scales(), _Scales(), PieceIndex()
    refs: dict[str, set[Ref]] = defaultdict(set)
    heads: dict[str, set[transcripts.Pointer]] = defaultdict(set)
    for row in reader.pages(rewrite.oldest_first(reader), rewrite.ROWS_AT_ONCE):
        record = reader.open(row)
        stored.add(row, _in_body(reader, record) if reader.single_blob else Counter())
        written = zip(
            (w.channel for w in row.writes), reader.opened(row.key, (w.blob for w in row.writes)), strict=True
        )
        for channel, value in (*record.values.items(), *written):
            refs[channel].update(refs_in(value.parts) if isinstance(value, Packed) else ())
        for channel, pointer in transcripts.pointers(reader, record).items():
            heads[channel].add(pointer)
        _add_repacked(reader, record, index, repacked)
    _add_transcripts(reader, heads, stored, repacked)
    _add_pieces(reader, refs, stored.channels)
    for channel in [channel for channel in stored.channels if channel.startswith(("branch:", "join:"))]:
        stored.channels[OVERHEAD] += stored.channels.pop(channel)
    # The store may compress, or add to, what it is given. So the parts are scaled to the size that it reports.
    estimate = repacked.channels.total()
    if reader.tx.piece_refs(reader.thread_id):
        estimate = estimate * total.bytes // stored.channels.total()
    return ThreadSize(reader.thread_id, total.bytes, estimate, _shares(stored.channels, total.bytes))


def _in_body(reader: Reader, record: Record) -> Counter[str]:
    sizes = Counter({OVERHEAD: len(reader.codec.dump(record.head, "the checkpoint").data)})
    for channel, value in record.values.items():
        parts = value.parts if isinstance(value, Packed) else [value.data]
        sizes[channel] = sum(len(part) for part in parts if isinstance(part, bytes))
    return sizes


def _shares(weights: Counter[str], total: int) -> dict[str, int]:
    whole = weights.total()
    return {name: weight * total // whole for name, weight in weights.most_common() if weight}


def _add_repacked(reader: Reader, record: Record, index: PieceIndex, scales: _Scales) -> None:
    def encode(pack: Pack) -> Row:
        done = [ch for ch in plain.values if (plain.key.ns, ch, str(plain.versions.get(ch))) in scales.blobs]
        row = layout.to_row(plain, reader.codec, reader.single_blob, pack, done)
        return row._replace(writes=list(layout.store_writes(plain.writes, reader.codec, pack)))

    reader.make_plain([plain := replace(record)])
    row, batch = packer.packed(index, reader.codec.encrypt, encode)
    index.committed(batch)
    scales.add(row, Counter())
    scales.channels[OVERHEAD] += sum(len(data) for *_, data in batch.new)


def _add_transcripts(
    reader: Reader, heads: dict[str, set[transcripts.Pointer]], stored: _Scales, repacked: _Scales
) -> None:
    extents = reader.tx.transcripts.extents(reader.thread_id)
    channels = {key: channel for channel, held in heads.items() for key in transcripts.reached(held, extents)}
    for key, extent in extents.items():
        stored.channels[channels.get(key, OVERHEAD)] += extent.bytes
        for entry in transcripts.stored(reader, key, extent):
            repacked.channels[OVERHEAD] += len(entries.to_stored(entry, reader.codec, compact=True).blob.data)


def _add_pieces(reader: Reader, refs: dict[str, set[Ref]], channels: Counter[str]) -> None:
    """A piece that channels share goes to one of them, and to LangGraph's own last."""
    seen: set[Ref] = set()
    for channel in sorted(refs, key=lambda name: name.startswith("__")):
        wanted = refs[channel]
        while page := sorted(wanted := wanted - seen)[:_PIECES_AT_ONCE]:
            seen.update(page)
            for chain, seq, kind, data in reader.tx.pieces(reader.thread_id, [(c, s - 1, s) for c, s in page]):
                channels[channel] += len(data)
                with reading(Key(reader.thread_id, "", f"data in piece {chain}.{seq}")):
                    wanted |= refs_of_piece(chain, reader.codec.decrypt(Blob(kind, data)))
