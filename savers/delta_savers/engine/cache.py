"""The history cache: steps as records that are encrypted like the database's rows, and checked against their place."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import xxhash
from ormsgpack import packb, unpackb

from delta_cache import Cache
from delta_cache.base import digest
from delta_savers.codec.values import Codec
from delta_savers.engine import history
from delta_savers.engine.history import Step, Trace
from delta_savers.model.keys import Key
from delta_savers.model.plans import Plan, Workers
from delta_savers.model.rows import Blob

_FORMAT = "steps-1"
# Older steps than these are folded into one, so a channel that is rarely written stays cheap to read.
_RECENT_STEPS = 96

Cached = dict[str, dict[str, Step]]
"""Each channel's steps, by checkpoint id."""


class Source(Protocol):
    """The database whose history is cached. Others may share the cache."""

    identity: str
    workers: Workers


class HistoryCache:
    def __init__(self, backend: Cache, source: Source) -> None:
        self.backend = backend
        self._source = source

    def steps(
        self,
        codec: Codec,
        key: Key,
        channels: Sequence[str],
        walk: Callable[[Sequence[str], Cached], Plan[dict[str, Trace]]],
        variant: str = "",
    ) -> Plan[dict[str, list[Step]]]:
        """Each channel's history at `key`. What the cache lacks comes from `walk`, and is then cached."""
        lease, cached = yield from self._read(codec, key, channels, variant)
        followed = {channel: history.follow(cached[channel], key.id) for channel in cached}
        found = {channel: steps for channel, steps in followed.items() if steps and not steps[0].stored}
        fill = {channel: steps for channel, steps in found.items() if len(steps) > 2 * _RECENT_STEPS}
        if missed := [channel for channel in cached if channel not in found]:
            traces = yield from walk(missed, cached)
            self.backend.count("misses", "compose_hits" if all(t.joined for t in traces.values()) else "full_walks")
            found |= {channel: trace.steps for channel, trace in traces.items()}
            fill |= {channel: trace.steps for channel, trace in traces.items() if trace.settled}
        else:
            self.backend.count("hits", *(["compose_hits"] if any(len(s) > 1 for s in found.values()) else []))
        if fill:
            lanes = {_lane(key, channel, variant): _shortened(steps) for channel, steps in fill.items()}
            yield from self._write(codec, key, lanes, lease, list(lanes))
        return found

    def open(self, key: Key) -> Plan[str]:
        """Make an entry for a new thread, which only a read can do. Returns its lease."""
        found = yield from self._call(self.backend.read, self._entry(key.thread_id), ())
        return str(found.lease)

    def add(self, codec: Codec, key: Key, steps: Mapping[str, Step], lease: str | None) -> Plan[None]:
        """One more step for each channel. One that has no parent makes the channel's earlier steps needless."""
        if lanes := {_lane(key, channel): [step] for channel, step in steps.items()}:
            yield from self._write(codec, key, lanes, lease, [n for n, (s,) in lanes.items() if s.parent_id is None])

    def invalidate(self, thread_id: str, after: str | None = None) -> Plan[None]:
        return self._call(self.backend.invalidate, self._entry(thread_id), after)

    def _read(self, codec: Codec, key: Key, channels: Sequence[str], variant: str) -> Plan[tuple[str, Cached]]:
        """The entry's lease and its steps. A damaged record is left out."""
        entry, lanes = self._entry(key.thread_id), {channel: _lane(key, channel, variant) for channel in channels}
        found = yield from self._call(self.backend.read, entry, list(lanes.values()))
        steps: Cached = {channel: {} for channel in channels}
        for channel, lane in lanes.items():
            for checkpoint_id, record in found.lanes.get(lane, {}).items():
                try:
                    steps[channel][checkpoint_id] = _decode(codec, entry + lane, checkpoint_id, record)
                except Exception:
                    self.backend.count("errors")
        return found.lease, steps

    def _write(
        self, codec: Codec, key: Key, lanes: Mapping[str, Sequence[Step]], lease: str | None, replace: Sequence[str]
    ) -> Plan[None]:
        if self.backend.keeps(entry := self._entry(key.thread_id)):
            records = {lane: {step.id: _encode(codec, entry + lane, step) for step in lanes[lane]} for lane in lanes}
            yield from self._call(self.backend.write, entry, records, lease, replace)

    def _entry(self, thread_id: str) -> str:
        return digest(self._source.identity, thread_id)

    def _call(self, function: Callable[..., Any], *args: Any) -> Plan[Any]:
        return self._source.workers.call_if(self.backend.blocking, function, *args)


def _lane(key: Key, channel: str, variant: str = "") -> str:
    return digest(_FORMAT, key.ns, channel, variant)


def _shortened(steps: list[Step]) -> list[Step]:
    return [*steps[:_RECENT_STEPS], history.fold(steps[_RECENT_STEPS:])] if len(steps) > _RECENT_STEPS + 1 else steps


def _encode(codec: Codec, place: str, step: Step) -> bytes:
    # A Blob is a named tuple, which msgpack takes only through `default`.
    kind, data = "step", packb((place, *step), default=tuple)
    if codec.cipher:
        kind, data = codec.encrypt(Blob(kind, data))
    return b"".join((xxhash.xxh3_64_digest(data), kind.encode(), b"\0", data))


def _decode(codec: Codec, place: str, checkpoint_id: str, record: bytes) -> Step:
    end = record.index(b"\0", 8)
    data: Any = memoryview(record)[end + 1 :]
    if xxhash.xxh3_64_digest(data) != record[:8]:
        raise ValueError("damaged record")
    if (kind := record[8:end]) != b"step":
        data = codec.decrypt(Blob(kind.decode(), bytes(data))).data
    *names, parent_id, seed, writes, stored = unpackb(data)
    if names != [place, checkpoint_id]:
        raise ValueError("another checkpoint's record")
    return Step(checkpoint_id, parent_id, seed and Blob(*seed), [(task, Blob(*w)) for task, w in writes], stored)
