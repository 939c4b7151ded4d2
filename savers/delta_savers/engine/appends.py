"""What a checkpoint adds to its transcripts, by the rules of LangGraph's `_TranscriptWrite`."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from langgraph.checkpoint.base import Checkpoint

from delta_savers.codec import entries
from delta_savers.codec.layout import Record, reading
from delta_savers.codec.values import Codec
from delta_savers.engine import transcripts
from delta_savers.engine.reader import Reader
from delta_savers.model.errors import InputError
from delta_savers.model.keys import Key
from delta_savers.model.limits import MAX_SHORT_ID_BYTES, checked_size, checked_text
from delta_savers.model.rows import Entry
from delta_savers.model.upstream import TranscriptConflictError, TranscriptRef, TranscriptWrite


class Append(NamedTuple):
    channel: str
    key: Key
    """The transcript's."""
    base: int
    head: int
    fork: tuple[str, int] | None
    versioned: bool
    """Whether the checkpoint gives the channel a new version. If not, it carries a stored pointer forward."""
    entries: list[Entry]

    def continues(self) -> bool:
        """Whether a writer who keeps the rules means a transcript that is stored already."""
        return self.base > 0 and self.fork is None

    def refusal(self, reason: str) -> InputError:
        return InputError(f"Thread {self.key.thread_id}: transcript {self.key.id} of {self.channel!r} {reason}")

    def conflict(self, reason: str) -> Exception:
        return TranscriptConflictError(*self.refusal(reason).args)


def split(codec: Codec, key: Key, checkpoint: Checkpoint, moved: Collection[str]) -> tuple[Checkpoint, list[Append]]:
    """The checkpoint with a pointer for each transcript, and what it adds to them, serialized."""
    values, pointers, appends, size = checkpoint["channel_values"], {}, [], 0
    for channel, value in values.items():
        if type(value) is TranscriptRef:
            value = TranscriptWrite(value.transcript_id, value.head, value.head)
        if type(value) is TranscriptWrite:
            appends.append(append := _to_append(codec, key, channel, value, channel in moved))
            size = checked_size("the transcripts' entries", size + sum(len(e.blob.data) for e in append.entries))
            pointers[channel] = TranscriptRef(append.key.id, append.head)
    return {**checkpoint, "channel_values": values | pointers} if pointers else checkpoint, appends


def _to_append(codec: Codec, key: Key, channel: str, write: TranscriptWrite, versioned: bool) -> Append:
    key = key.at(checked_text("transcript_id", write.transcript_id, MAX_SHORT_ID_BYTES))
    parent_id, fork_seq = write.parent_transcript_id, write.fork_seq
    fork = None if parent_id is None or fork_seq is None else (checked_text("transcript_id", parent_id), fork_seq)
    append = Append(channel, key, write.base, write.head, fork, versioned, [])
    if (parent_id is None) != (fork_seq is None):
        raise append.refusal("needs both parent_transcript_id and fork_seq, or neither")
    numbered = all(entry.seq == seq for seq, entry in enumerate(write.entries, write.base + 1))
    if not numbered or write.base < 0 or write.head != write.base + len(write.entries):
        raise append.refusal(f"needs exactly the entries {write.base + 1} to {write.head}, in order")
    for seq, message_id, value, _ in write.entries:
        if not (isinstance(message_id, str) and message_id):
            raise append.refusal(f"needs a message_id for entry {seq}")
        append.entries.append(Entry(key, seq, entries.pack(message_id, *codec.dump(value, f"channel {channel!r}"))))
    return append


def store(reader: Reader, parent: Key, appends: Collection[Append], encoded: Sequence[Entry]) -> None:
    """Store the entries of a new child of `parent`, and the headers of the transcripts that it begins."""
    if not appends:
        return
    record = reader.get(parent) if parent.id else None
    held = transcripts.pointers(reader, record) if record else {}
    heads = dict(held[append.channel] for append in appends if append.channel in held)
    reader.tx.transcripts.create()
    headers, seen = [], set()
    for append in appends:
        if append.key in seen:
            raise append.refusal("is written twice in one checkpoint")
        seen.add(append.key)
        if append.entries and not append.versioned:
            raise append.refusal("has new entries, but the channel has no new version")
        if header := _header(reader, append.key):
            _check_stored(reader, append, header, heads)
        else:
            headers.append(entries.to_stored(_new_header(reader, append, heads), reader.codec, reader.compact))
    reader.tx.transcripts.put([*headers, *encoded])


def _header(reader: Reader, key: Key) -> Entry | None:
    return next(iter(reader.tx.transcripts.own(key, 0, 0)), None)


def _check_stored(reader: Reader, append: Append, header: Entry, heads: dict[Key, int]) -> None:
    with reading(transcripts.place(append.key)):
        if append.fork and append.fork != (*entries.fields(header, reader.codec), header.fork_seq):
            raise append.refusal("was forked at another point")
    last = max(header.fork_seq, reader.tx.transcripts.last(append.key))
    if append.versioned and heads.get(append.key) != append.base:
        raise append.refusal(f"is added to after entry {append.base}, where the parent checkpoint does not point")
    if last < append.base:
        raise transcripts.missing(append.key, last + 1)
    if append.entries and last > append.base:
        raise append.conflict(f"already holds entry {append.base + 1}")


def _new_header(reader: Reader, append: Append, heads: dict[Key, int]) -> Entry:
    forked_id, fork_seq = append.fork or (None, 0)
    if append.key in heads:
        raise transcripts.missing(append.key, 0)
    if not append.versioned:
        raise append.refusal("is not stored, and the channel has no new version")
    if append.base != fork_seq:
        raise append.refusal(f"is new, so it begins after entry {fork_seq}, not {append.base}")
    if forked_id is not None and heads.get(append.key.at(forked_id), -1) < fork_seq:
        raise append.refusal(f"shares {fork_seq} entries of {forked_id}, which the parent checkpoint does not hold")
    owner = _owner(reader, append.key.at(forked_id), fork_seq) if forked_id is not None and fork_seq else None
    return Entry(append.key, 0, entries.pack(forked_id), 0, owner, fork_seq)


def _owner(reader: Reader, key: Key, seq: int) -> str:
    """A fork links to the transcript that holds its last shared entry. No read visits those between, nor keeps them."""
    for entry in reader.tx.transcripts.resolved(key, seq, seq):
        if entry.seq == seq:
            return entry.key.id
    raise transcripts.missing(key, seq)


def check_replay(reader: Reader, old: Record, appends: Collection[Append]) -> None:
    """A checkpoint that is put again must name the same entries. Their values are not compared."""
    for append in appends:
        if transcripts.pointers(reader, old).get(append.channel) != (append.key, append.head):
            raise append.refusal(f"is not what checkpoint {old.key.id} was stored with")
        stored = reader.tx.transcripts.own(append.key, append.base + 1, append.head) if append.entries else []
        with reading(old.key):
            stored_ids = [entries.fields(entry, reader.codec)[0] for entry in stored]
        if stored_ids != [entries.unpack(entry.blob)[0] for entry in append.entries]:
            raise append.conflict(f"has other entries in checkpoint {old.key.id}, which is stored already")
