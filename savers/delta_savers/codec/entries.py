"""The stored form of a transcript's entries and of the pointers to them. docs/transcripts.md describes the format."""

from typing import Any

import ormsgpack

from delta_cache.process import unique
from delta_savers.codec import wire
from delta_savers.codec.compact import frames
from delta_savers.codec.layout import Value
from delta_savers.codec.values import Codec
from delta_savers.codec.wire import MSGPACK
from delta_savers.model.errors import StorageError
from delta_savers.model.rows import Blob, Entry
from delta_savers.model.upstream import EXT_TRANSCRIPT_REF

PLAIN = "delta-transcript-1"
COMPRESSED = f"{PLAIN}-zstd"


def pack(*fields: Any) -> Blob:
    """An entry's fields are the message's id, type and bytes. A header's one field is the transcript that it forked."""
    # A copy, since ormsgpack's own result keeps its whole buffer.
    return Blob(PLAIN, bytes(memoryview(ormsgpack.packb(fields))))


def unpack(blob: Blob) -> Any:
    return ormsgpack.unpackb(blob.data)


def to_stored(entry: Entry, codec: Codec, compact: bool) -> Entry:
    blob = Blob(COMPRESSED, frames.frame(unpack(entry.blob)).data) if compact and entry.seq else entry.blob
    return entry._replace(blob=codec.encrypt(blob), stamp=unique().getrandbits(63))


def fields(stored: Entry, codec: Codec) -> Any:
    blob = codec.decrypt(stored.blob)
    if blob.type == COMPRESSED:
        return frames.unframe(Blob(frames.TYPE, blob.data))
    if blob.type != PLAIN:
        raise StorageError(f"A transcript is in format {blob.type!r}; this release reads {PLAIN!r}. Upgrade it.")
    return unpack(blob)


def pointer_in(value: Value) -> tuple[str, int] | None:
    """The transcript and head, if LangGraph's serializer wrote a pointer here. A release without them can read it."""
    data = value.data if isinstance(value, Blob) else value.parts[0]
    if value.type != MSGPACK or type(data) is not bytes or wire.ext_code(data) != EXT_TRANSCRIPT_REF:
        return None
    transcript_id, head = ormsgpack.unpackb(data[wire.header(data)[1] :])
    return transcript_id, head
