"""Checkpoints to rows and back, in the official layouts and the compact one."""

import base64
import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import ormsgpack
import zstandard
from msgpack import UnpackException

from delta_cache.process import unique
from delta_savers.codec import wire
from delta_savers.codec.compact import frames, packer
from delta_savers.codec.compact.pieces import Packed
from delta_savers.codec.values import Codec
from delta_savers.codec.wire import MSGPACK
from delta_savers.model.errors import DeltaSaverError, StorageError, broken
from delta_savers.model.keys import Key
from delta_savers.model.limits import checked_json
from delta_savers.model.marker import counted, without
from delta_savers.model.rows import Blob, Row, Write
from delta_savers.model.upstream import MSGPACK_OPTIONS

Value = Blob | Packed
Pack = Callable[[Blob], Packed] | None

_MAX_INLINE_TEXT = 256
_WORTH_A_FRAME = 128
_PACKED = "delta_compact"
_DAMAGE = (ValueError, TypeError, LookupError, AttributeError, UnpackException, zstandard.ZstdError)


@dataclass(slots=True)
class Record:
    """A checkpoint whose values are not decoded. Its `writes` are as stored, in the order they apply."""

    key: Key
    parent_id: str | None
    metadata: dict[str, Any]
    head: dict[str, Any]
    """The checkpoint, holding only the values that the layout keeps inline."""
    values: dict[str, Value] = field(default_factory=dict)
    writes: list[Write] = field(default_factory=list)
    carried: set[str] = field(default_factory=set)
    """Channels left out of `values` because the store has their blobs already."""
    inline: dict[str, Any] = field(init=False)
    versions: dict[str, Any] = field(init=False)

    def __post_init__(self) -> None:
        self.inline, self.versions = self.head["channel_values"], self.head["channel_versions"]

    def holds(self, channel: str) -> bool:
        return channel in self.values or channel in self.inline

    def replayed(self) -> list[str]:
        """The delta channels whose value comes from this checkpoint's ancestors."""
        return [channel for channel in counted(self.metadata) if not self.holds(channel)]

    def plain_values(self) -> list[Blob]:
        return [value for value in self.values.values() if isinstance(value, Blob)]

    def snapshots(self) -> list[str]:
        return [channel for channel, value in self.values.items() if is_snapshot(value)]


def is_snapshot(value: Value) -> bool:
    start = value.data if isinstance(value, Blob) else value.parts[0]
    return value.type == MSGPACK and type(start) is bytes and wire.is_snapshot(start)


class reading:
    """Turn a failure to make sense of stored bytes into an error that names the checkpoint."""

    def __init__(self, key: Key) -> None:
        self._key = key

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or isinstance(error, DeltaSaverError):
            return
        thread_id, _, checkpoint_id = self._key
        if isinstance(error, _DAMAGE):
            raise broken(thread_id, checkpoint_id, f"its data is damaged, or the key is wrong ({error})") from error
        if isinstance(error, NotImplementedError):
            raise StorageError(f"Thread {thread_id}: this serializer cannot read the data. {error}") from error


def new_version(number: int) -> str:
    """Two branches must never give a channel the same version, even if the program seeds `random`."""
    return f"{number:032}.{unique().getrandbits(39):012}"


def stays_inline(value: Any, codec: Codec) -> bool:
    """Whether JSON keeps `value` exactly. What should be encrypted, and long text, go to a blob."""
    if codec.cipher or codec.opaque:
        return value is None
    if type(value) is str:
        return len(value) <= _MAX_INLINE_TEXT and value.isprintable()
    return value is None or type(value) is bool or (type(value) is int and abs(value) < 2**63)


def store_value(value: Value, codec: Codec, pack: Pack) -> Blob:
    if isinstance(value, Blob) and pack and len(value.data) >= _WORTH_A_FRAME:
        value = pack(value)
    return codec.encrypt(value if isinstance(value, Blob) else frames.frame(tuple(value)))


def store_writes(writes: Sequence[Write], codec: Codec, pack: Pack) -> Sequence[Write]:
    if not (pack or codec.cipher):
        return writes
    return [Write(*write[:4], store_value(write.blob, codec, pack)) for write in writes]


def open_value(stored: Blob, codec: Codec) -> Value:
    blob = codec.decrypt(stored)
    return Packed(*frames.unframe(blob)) if frames.is_compact(blob) else blob


def to_row(record: Record, codec: Codec, single_blob: bool, pack: Pack, stored: Collection[str] = ()) -> Row:
    """In the compact format if `pack` is given, or a value is packed already. Blobs that are `stored` are left out."""
    metadata = checked_json("metadata", record.metadata)
    values: dict[str, Any] = record.values
    if single_blob:
        pack = pack or (packer.unshared if Packed in map(type, values.values()) else None)
        body = _compact_body(record.head, values, codec, pack) if pack else _body(record.head, values, codec)
        return Row(record.key, record.parent_id, metadata, codec.encrypt(body), {}, [])
    # The official Postgres saver finds snapshots by this inline `true`.
    head = {**record.head, "channel_values": record.inline | dict.fromkeys(record.snapshots(), True)}
    head = _compact_head(head, record) if pack else head
    blobs = {
        (ch, str(record.versions[ch])): store_value(blob, codec, pack)
        for ch, blob in values.items()
        if ch not in stored
    }
    return Row(record.key, record.parent_id, metadata, checked_json("checkpoint", head), blobs, [])


def _compact_head(head: dict[str, Any], record: Record) -> dict[str, Any]:
    """Leave as JSON only what SQL looks at, ours and that of the official `prune`."""
    deltas = counted(record.metadata)
    if not deltas and record.metadata.get("source") != "loop":
        deltas = record.versions  # it may have delta channels that it does not name
    looked_at = {*record.values, *record.carried, *deltas}
    versions = {ch: version for ch, version in record.versions.items() if ch in looked_at}
    rest = {**without(head, "v", "channel_values"), "channel_versions": without(record.versions, *versions)}
    kind, data = frames.frame(rest)
    clear = without(head, *rest)
    # With `versions_seen` there, an official saver gets as far as the error that names the format.
    return {
        **clear,
        "channel_versions": versions,
        "versions_seen": {},
        _PACKED: [kind, base64.b64encode(data).decode()],
    }


def _expand_head(head: dict[str, Any]) -> dict[str, Any]:
    if _PACKED not in head:
        return head
    kind, text = head.pop(_PACKED)
    rest = frames.unframe(Blob(kind, base64.b64decode(text)))
    return {**head, **rest, "channel_versions": rest["channel_versions"] | head["channel_versions"]}


def _compact_body(head: dict[str, Any], values: dict[str, Value], codec: Codec, pack: Callable[[Blob], Packed]) -> Blob:
    packed = {channel: tuple(pack(value) if isinstance(value, Blob) else value) for channel, value in values.items()}
    return frames.frame((tuple(codec.dump(head, "the checkpoint")), packed))


def _body(head: dict[str, Any], values: dict[str, Blob], codec: Codec) -> Blob:
    if values and not codec.opaque and all(blob.type in (MSGPACK, "bytes") for blob in values.values()):
        places = {ch: wire.HOLE if blob.type == MSGPACK else blob.data for ch, blob in values.items()}
        try:
            rest = ormsgpack.packb({**head, "channel_values": head["channel_values"] | places}, option=MSGPACK_OPTIONS)
        except TypeError:
            pass  # the head itself holds objects, as it does in checkpoints before version 4
        else:
            return Blob(MSGPACK, wire.filled(rest, [blob.data for blob in values.values() if blob.type == MSGPACK]))
    if values:
        head = {**head, "channel_values": head["channel_values"] | {ch: codec.load(v) for ch, v in values.items()}}
    return codec.dump(head, "the checkpoint")


def to_record(row: Row, codec: Codec) -> Record:
    with reading(row.key):
        if isinstance(row.body, str):
            head = _expand_head(json.loads(row.body))
            values = {channel: open_value(blob, codec) for (channel, _), blob in row.blobs.items()}
            inline = head.get("channel_values") or {}
            head["channel_values"] = {ch: value for ch, value in inline.items() if ch not in values}
        else:
            head, values = _split(codec.decrypt(row.body), codec)
        record = Record(row.key, row.parent_id or None, json.loads(row.metadata), head, values, sorted(row.writes))
        if not (isinstance(record.versions, dict) and isinstance(record.metadata, dict)):
            raise ValueError("not a checkpoint")
        return record


def _split(body: Blob, codec: Codec) -> tuple[dict[str, Any], dict[str, Value]]:
    if frames.is_compact(body):
        head, packed = frames.unframe(body)
        return codec.load(Blob(*head)), {channel: Packed(*value) for channel, value in packed.items()}
    if codec.opaque or body.type != MSGPACK:
        return codec.load(body), {}
    rest, values = wire.lift_map(body.data, "channel_values")
    return codec.load(Blob(MSGPACK, rest)), {channel: Blob(MSGPACK, data) for channel, data in values.items()}


def lost_snapshots(row: Row, record: Record) -> list[str]:
    """Delta channels that have a snapshot's inline marker and no blob behind it."""
    if not row.parent_counters:
        return []
    return [
        ch for ch, value in record.inline.items() if value is True and ch in (json.loads(row.parent_counters) or ())
    ]
