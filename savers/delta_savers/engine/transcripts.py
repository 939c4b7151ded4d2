"""Reading the transcripts of `TranscriptChannel`, and finding which of their entries a thread's checkpoints reach."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import DeltaChannelHistory

from delta_savers.backends.transcripts import Extent
from delta_savers.codec import entries, wire
from delta_savers.codec.layout import Record, reading
from delta_savers.codec.memo import Memo
from delta_savers.codec.values import Codec
from delta_savers.codec.wire import MSGPACK
from delta_savers.engine import history
from delta_savers.engine.database import Database
from delta_savers.engine.reader import Reader
from delta_savers.model.errors import BrokenHistoryError
from delta_savers.model.keys import Key, key_to_read
from delta_savers.model.limits import checked_text
from delta_savers.model.plans import Plan
from delta_savers.model.rows import Blob, Entry
from delta_savers.model.upstream import Transcript, TranscriptEntry, TranscriptRef

Pointer = tuple[Key, int]
"""A transcript and a head."""

_REMEMBERED_TRANSCRIPTS = 4
_MESSAGE_OVERHEAD = 300
_ENTRIES_AT_ONCE = 256
_MAX_SEQ = 2**63 - 1


class _Message(NamedTuple):
    stamp: int
    id: str
    blob: Blob


class MissingEntry(BrokenHistoryError, ValueError):
    """LangGraph asks for a `ValueError` when a head is past the stored entries."""


def missing(key: Key, seq: int) -> MissingEntry:
    what = f"entry {seq}" if seq else "the header"
    advice = "Restore the thread from a backup, or continue from an earlier checkpoint."
    return MissingEntry(key.thread_id, f"{what} of transcript {key.id} is missing. {advice}")


def place(key: Key) -> Key:
    """What to name in an error, where there is no one checkpoint."""
    return key.at(f"data in transcript {key.id}")


def get(database: Database, config: RunnableConfig, ref: TranscriptRef) -> Plan[Transcript]:
    key = key_to_read(config).at(checked_text("transcript_id", ref.transcript_id))
    messages, has_later = yield from database.read(key.thread_id, lambda reader: _read(reader, key, ref.head))
    values = _decode(database.codec, key, messages)
    found = [TranscriptEntry(seq, m.id, value) for seq, (m, value) in enumerate(zip(messages, values, strict=True), 1)]
    return Transcript(ref.transcript_id, found, has_later)


def _read(reader: Reader, key: Key, head: int) -> tuple[list[_Message], bool]:
    """The messages up to `head`, and whether the transcript has later ones.

    Only those that this worker has not read before are fetched, and the last that it has. Entries are deleted only from
    the end, and a new one has a new stamp. So if that one's stamp is the same, so is all that comes before it.
    """
    memo, table = reader.memo(), reader.tx.transcripts
    if not 0 <= head <= _MAX_SEQ:
        raise missing(key, head)
    known: list[_Message] = memo.transcripts.get(key, [])[:head]
    found = table.resolved(key, max(len(known), 1), head) if known or table.exist() else []
    if known and not any(entry.seq == len(known) and entry.stamp == known[-1].stamp for entry in found):
        known, found = [], table.resolved(key, 1, head)
    new = sorted((entry for entry in found if len(known) < entry.seq <= head), key=attrgetter("seq"))
    with reading(place(key)):
        for entry in new:
            if entry.seq != len(known) + 1:
                break
            message_id, kind, data = entries.fields(entry, reader.codec)
            known.append(_Message(entry.stamp, message_id, Blob(kind, data)))
    if len(known) < head:
        raise missing(key, len(known) + 1)
    if new:
        _remember(reader.codec, memo, key, known)
    return known, any(entry.seq > head for entry in found)


def _remember(codec: Codec, memo: Memo, key: Key, messages: list[_Message], instead_of: Key | None = None) -> None:
    """The dict is replaced and its lists never change, so readers need no lock."""
    others = [item for item in memo.transcripts.items() if item[0] not in (key, instead_of)]
    memo.transcripts = kept = dict([*others, (key, messages)][-_REMEMBERED_TRANSCRIPTS:])
    size = sum(len(message.blob.data) + _MESSAGE_OVERHEAD for held in kept.values() for message in held)
    codec.memos.weigh(memo, "transcripts", size)


def follow_fork(codec: Codec, key: Key, forked_id: str, fork_seq: int) -> None:
    """Have the next read of a new fork begin with what is remembered of the entries that it shares."""
    memo = codec.memos.of(key.thread_id)
    if known := memo.transcripts.get(key.at(forked_id)):
        _remember(codec, memo, key, known[:fork_seq], instead_of=key.at(forked_id))


def _decode(codec: Codec, key: Key, messages: list[_Message]) -> list[Any]:
    with reading(place(key)):
        if codec.opaque or any(message.blob.type != MSGPACK for message in messages):
            return [codec.load(message.blob) for message in messages]
        as_list = b"".join([wire.array_header(len(messages)), *(message.blob.data for message in messages)])
        values: list[Any] = codec.load(Blob(MSGPACK, as_list), (key.thread_id, key.ns, "(transcript)"))
        return values


def value(reader: Reader, record: Record, channel: str) -> Any:
    """As `Reader.value`, but for a pointer, the messages that it stands for."""
    return _dereferenced(reader, record.key, reader.value(record, channel))


def _dereferenced(reader: Reader, key: Key, value: Any) -> Any:
    if type(value) is not TranscriptRef:
        return value
    key = key.at(value.transcript_id)
    return _decode(reader.codec, key, _read(reader, key, value.head)[0])


def load_history(reader: Reader, key: Key, channel: str, steps: Sequence[history.Step]) -> DeltaChannelHistory:
    """A delta channel's history, ready to replay. If it was a transcript before, its stored seed is a pointer."""
    found = history.load(reader.codec, key, channel, steps)
    return {**found, "seed": _dereferenced(reader, key, found["seed"])} if "seed" in found else found


def pointers(reader: Reader, record: Record) -> dict[str, Pointer]:
    """By channel."""
    held = dict(record.inline)
    if reader.codec.opaque:
        held |= {channel: reader.value(record, channel) for channel in record.values}
    found: dict[str, Any] = {channel: value for channel, value in held.items() if type(value) is TranscriptRef}
    with reading(record.key):
        found |= {ch: entries.pointer_in(value) for ch, value in record.values.items() if ch not in held}
    return {channel: (record.key.at(ref[0]), ref[1]) for channel, ref in found.items() if ref}


def reached(heads: Iterable[Pointer], extents: Mapping[Key, Extent]) -> dict[Key, int]:
    """The last entry that the pointers reach in each transcript, directly or through its forks."""
    lasts: dict[Key, int] = {}
    for key, head in heads:
        while head > lasts.get(key, -1):
            lasts[key] = head
            if (extent := extents.get(key)) and extent.parent_id is not None:
                key, head = key.at(extent.parent_id), extent.fork_seq
    return lasts


def stored(reader: Reader, key: Key, extent: Extent) -> Iterator[Entry]:
    """A transcript's header and its own entries, in plain bytes, with one page in memory."""
    for first in range(extent.fork_seq, max(extent.last, extent.fork_seq) + 1, _ENTRIES_AT_ONCE):
        last = first + _ENTRIES_AT_ONCE - 1
        for entry in reader.tx.transcripts.own(key, first if first > extent.fork_seq else 0, last):
            with reading(place(key)):
                blob = entries.pack(*entries.fields(entry, reader.codec))
            yield entry._replace(blob=blob, stamp=0)
