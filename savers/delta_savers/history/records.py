"""Steps as cache records: sealed like the database's rows, and bound to their place by a checksum."""

from collections.abc import Collection, Mapping, Sequence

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
        self._identity = identity

    def _entry(self, thread_id: str) -> str:
        return digest(self._identity, thread_id)

    def read(
        self, codec: Codec, key: Key, channels: Sequence[str], variant: str = ""
    ) -> Plan[tuple[str, dict[str, dict[str, Step]]]]:
        """The entry's lease, and each channel's steps by checkpoint id. A damaged record is left out."""
        entry = self._entry(key.thread_id)
        lanes = {channel: digest(_FORMAT, key.ns, channel, variant) for channel in channels}
        found = yield work(self.backend.blocking, self.backend.read, entry, list(lanes.values()))
        steps: dict[str, dict[str, Step]] = {channel: {} for channel in channels}
        for channel, lane in lanes.items():
            for checkpoint_id, record in found.lanes.get(lane, {}).items():
                try:
                    steps[channel][checkpoint_id] = _decode(codec, entry + lane, checkpoint_id, record)
                except Exception:
                    self.backend.count("errors")
        return found.lease, steps

    def write(
        self,
        codec: Codec,
        key: Key,
        steps: Mapping[str, Sequence[Step]],
        lease: str | None,
        replace: Collection[str],
        variant: str = "",
    ) -> Plan[None]:
        if steps:
            entry = self._entry(key.thread_id)
            lanes = {channel: digest(_FORMAT, key.ns, channel, variant) for channel in steps}
            records = {
                lane: {step.id: _encode(codec, entry + lane, step) for step in steps[channel]}
                for channel, lane in lanes.items()
            }
            yield work(self.backend.blocking, self.backend.write, entry, records, lease, [lanes[c] for c in replace])

    def invalidate(self, thread_id: str, after: str | None = None) -> Plan[None]:
        yield work(self.backend.blocking, self.backend.invalidate, self._entry(thread_id), after)


def _encode(codec: Codec, place: str, step: Step) -> bytes:
    kind, data = codec.seal(Blob("step", packb((place, *step.map(tuple)))))
    return b"".join((xxhash.xxh3_64_digest(data), kind.encode(), b"\0", data))


def _decode(codec: Codec, place: str, checkpoint_id: str, record: bytes) -> Step:
    end = record.index(b"\0", 8)
    data = record[end + 1 :]
    if xxhash.xxh3_64_digest(data) != record[:8]:
        raise ValueError("damaged record")
    written_for, *fields = unpackb(codec.unseal(Blob(record[8:end].decode(), data)).data)
    step = Step(*fields)
    if (written_for, step.id) != (place, checkpoint_id):
        raise ValueError("another checkpoint's record")
    return step.map(Blob._make)
