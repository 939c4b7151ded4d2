"""Fitting a thread from any store to the layout of another.

A SQLite row holds its own values. Postgres and memory keep scalars in the row, and one blob for each version of a
channel, which every checkpoint that has the version reads.
"""

from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

import ormsgpack
import xxhash
from langgraph.checkpoint.serde.types import TASKS

from delta_savers.codec import layout, wire
from delta_savers.codec.layout import Record
from delta_savers.codec.values import Codec
from delta_savers.codec.wire import MSGPACK, Kind
from delta_savers.engine.reader import Reader
from delta_savers.engine.rewrite import Item
from delta_savers.model.keys import Key
from delta_savers.model.marker import counted
from delta_savers.model.rows import Blob

_FIRST_VERSION = f"{0:032}.0"
_LONGEST_SCALAR = 1024


def fitted(items: Iterable[Item], target: Reader) -> Iterator[Item]:
    """It changes the records that it is given."""
    versions = _Versions()
    for item in items:
        if isinstance(item, Record) and target.single_blob:
            _to_msgpack(item, target.codec)
        elif isinstance(item, Record):
            _place_values(item, target.codec)
            versions.separate(item)
        yield item


def may_inherit(record: Record, channel: str) -> bool:
    """Whether a channel with no value may be a delta channel. langgraph 1.2's updates do not name theirs."""
    return not record.holds(channel) and (
        channel in counted(record.metadata) or record.metadata.get("source") != "loop"
    )


def _to_msgpack(record: Record, codec: Codec) -> None:
    """One value of an older type, such as `json`, would have all the row's values decoded and encoded again."""
    for channel, blob in record.values.items():
        if isinstance(blob, Blob) and blob.type not in (MSGPACK, "bytes", "pickle") and not codec.opaque:
            value = codec.load(blob)
            plain = value is None or isinstance(value, bytearray)
            record.values[channel] = Blob(MSGPACK, ormsgpack.packb(value)) if plain else codec.dump(value, channel)


def _place_values(record: Record, codec: Codec) -> None:
    """Put each value where the saver would have put it."""
    # Before version 4 they were no channel. JSON cannot hold them, and LangGraph makes this same change on a read.
    if sends := record.head.pop("pending_sends", None):
        record.inline[TASKS] = sends
    for channel, value in list(record.inline.items()):
        if not layout.stays_inline(value, codec):
            record.values[channel] = codec.dump(record.inline.pop(channel), f"channel {channel!r}")
    for channel, blob in list(record.values.items()):
        if isinstance(blob, Blob) and _is_scalar(blob, codec) and layout.stays_inline(value := codec.load(blob), codec):
            record.inline[channel] = value
            del record.values[channel]
        elif channel not in record.versions:
            numbered = any(isinstance(version, int | float) for version in record.versions.values())
            record.versions[channel] = 0 if numbered else _FIRST_VERSION


def _is_scalar(blob: Blob, codec: Codec) -> bool:
    small = blob.type == MSGPACK and len(blob.data) <= _LONGEST_SCALAR and not codec.opaque
    return blob.type == "null" or (small and wire.header(blob.data)[0] is Kind.OTHER)


class _Versions:
    """Where two checkpoints have different values under one version, the later gets a version just above it."""

    def __init__(self) -> None:
        self._digests: dict[tuple[str, str, Any], int | None] = {}
        self._given: dict[Key, dict[str, tuple[Any, Any]]] = {}
        """For each checkpoint and channel, the version that it came with and the one that it has now."""

    def separate(self, record: Record) -> None:
        of_parent = self._given.get(record.key.at(record.parent_id or ""), {})
        given = self._given[record.key] = {}
        for channel, original in record.versions.items():
            # A delta channel took its parent's writes only if their versions differ, so that must not change.
            before = of_parent.get(channel)
            if before and before[0] == original:
                version = before[1] if may_inherit(record, channel) else self._free(record, channel, before[1])
            else:
                before, version = None, self._free(record, channel, original)
            given[channel] = before if before and before[1] == version else (original, version)
            if version != original:
                record.versions[channel] = version
                for seen in record.head.get("versions_seen", {}).values():
                    if seen.get(channel) == original:
                        seen[channel] = version

    def _free(self, record: Record, channel: str, version: Any) -> Any:
        """The first version from this one on that is unused, or already stands for the record's value."""
        blob = record.values.get(channel)
        digest = xxhash.xxh3_128_intdigest(blob.type.encode() + blob.data) if isinstance(blob, Blob) else None
        name, numbers = version, count(1)
        while self._digests.setdefault((record.key.ns, channel, name), digest) != digest:
            number = next(numbers)
            name = f"{version}{number:06}" if isinstance(version, str) else version + number / 2**12
        return name
