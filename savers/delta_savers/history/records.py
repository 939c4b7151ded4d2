"""Steps as cache records: sealed like the database's rows, and bound to their place by a checksum."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import xxhash
from ormsgpack import packb, unpackb

from delta_cache import Cache
from delta_cache.base import digest
from delta_savers._plans import Plan, work
from delta_savers.codec.values import Codec
from delta_savers.codec.wire import Blob
from delta_savers.history.chain import Step
from delta_savers.stores.rows import Key

_FORMAT = "steps-1"


class HistoryCache:
    """One database's view of a cache, which other databases may share."""

    def __init__(self, backend: Cache, identity: str) -> None:
        self.backend = backend
        self._entry = partial(digest, identity)

    def read(
        self, codec: Codec, key: Key, channels: Sequence[str], variant: str = ""
    ) -> Plan[tuple[str, dict[str, dict[str, Step]]]]:
        """The entry's lease, and each channel's steps by checkpoint id. A damaged record is left out."""
        entry = self._entry(key.thread_id)
        lanes = {channel: digest(_FORMAT, key.ns, channel, variant) for channel in channels}
        found = yield from work(self.backend.blocking, self.backend.read, entry, list(lanes.values()))
        steps: dict[str, dict[str, Step]] = {channel: {} for channel in channels}
        for channel, lane in lanes.items():
            for checkpoint_id, record in found.lanes.get(lane, {}).items():
                try:
                    steps[channel][checkpoint_id] = _decode(codec, entry + lane, checkpoint_id, record)
                except Exception:
                    self.backend.count("errors")
        return found.lease, steps

    def add(self, codec: Codec, key: Key, steps: Mapping[str, Step], lease: str | None) -> Plan[None]:
        """One more step for each channel. One that has no parent makes the channel's earlier steps needless."""
        if not self.backend.keeps(entry := self._entry(key.thread_id)):
            return
        records, restarted = {}, []
        for channel, step in steps.items():
            lane = digest(_FORMAT, key.ns, channel, "")
            records[lane] = {step.id: _encode(codec, entry + lane, step)}
            if step.parent_id is None:
                restarted.append(lane)
        yield from work(self.backend.blocking, self.backend.write, entry, records, lease, restarted)

    def replace(
        self, codec: Codec, key: Key, steps: Mapping[str, Sequence[Step]], lease: str, variant: str
    ) -> Plan[None]:
        if not self.backend.keeps(entry := self._entry(key.thread_id)):
            return
        lanes = {digest(_FORMAT, key.ns, channel, variant): found for channel, found in steps.items()}
        records = {lane: {step.id: _encode(codec, entry + lane, step) for step in lanes[lane]} for lane in lanes}
        yield from work(self.backend.blocking, self.backend.write, entry, records, lease, list(lanes))

    def invalidate(self, thread_id: str, after: str | None = None) -> Plan[None]:
        return work(self.backend.blocking, self.backend.invalidate, self._entry(thread_id), after)


def _encode(codec: Codec, place: str, step: Step) -> bytes:
    # A Blob is a named tuple, which msgpack takes only through `default`.
    kind, data = "step", packb((place, *step), default=tuple)
    if codec.cipher:
        kind, data = codec.seal(Blob(kind, data))
    return b"".join((xxhash.xxh3_64_digest(data), kind.encode(), b"\0", data))


def _decode(codec: Codec, place: str, checkpoint_id: str, record: bytes) -> Step:
    end = record.index(b"\0", 8)
    data: Any = memoryview(record)[end + 1 :]
    if xxhash.xxh3_64_digest(data) != record[:8]:
        raise ValueError("damaged record")
    if (kind := record[8:end]) != b"step":
        data = codec.unseal(Blob(kind.decode(), bytes(data))).data
    *names, parent_id, seed, writes, stored = unpackb(data)
    if names != [place, checkpoint_id]:
        raise ValueError("another checkpoint's record")
    return Step(checkpoint_id, parent_id, seed and Blob(*seed), [(task, Blob(*w)) for task, w in writes], stored)
