"""The history cache: steps as records that are encrypted like the database's rows, and checked against their place."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import xxhash
from ormsgpack import packb, unpackb

from delta_cache import Cache, RedisCache
from delta_cache.base import Found, Groups, digest
from delta_cache.memory import is_own
from delta_cache.redis import NO_ANSWER
from delta_savers.codec.memo import Memos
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
    """History in one backend."""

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
        groups = {channel: _group(key, channel, variant) for channel in channels}
        lease, cached = yield from self._read(codec, key, groups)
        found = _complete(cached, key.id)
        fill = {channel: steps for channel, steps in found.items() if len(steps) > 2 * _RECENT_STEPS}
        if missed := [channel for channel in cached if channel not in found]:
            traces = yield from walk(missed, cached)
            self.backend.count("misses", "compose_hits" if all(t.joined for t in traces.values()) else "full_walks")
            found |= {channel: trace.steps for channel, trace in traces.items()}
            fill |= {channel: trace.steps for channel, trace in traces.items() if trace.settled}
        else:
            self.backend.count("hits", *(["compose_hits"] if any(len(s) > 1 for s in found.values()) else []))
        if fill:
            records = self._encode(codec, key, {groups[channel]: _shortened(fill[channel]) for channel in fill})
            is_newest = all(key.id >= max(cached[channel], default="") for channel in fill)
            self._write(key, records, lease, list(records), is_newest)
        return found

    def lease(self, key: Key) -> Plan[str]:
        """Call this before a checkpoint is stored. If the thread is deleted after that, `add` stores nothing."""
        found = yield from self._call(self.backend.read, self._entry(key.thread_id), ())
        return str(found.lease)

    def add(self, codec: Codec, key: Key, steps: Mapping[str, Step], lease: str) -> None:
        """One more step for each channel. One that has no parent makes the channel's earlier steps needless."""
        if groups := {_group(key, channel): [step] for channel, step in steps.items()}:
            replace = [group for group, (step,) in groups.items() if step.parent_id is None]
            self._write(key, self._encode(codec, key, groups), lease, replace, is_newest=True)

    def invalidate(self, thread_id: str, after: str | None = None) -> Plan[None]:
        return self._call(self.backend.invalidate, self._entry(thread_id), after)

    def _read(self, codec: Codec, key: Key, groups: Mapping[str, str]) -> Plan[tuple[str, Cached]]:
        found = yield from self._call(self.backend.read, self._entry(key.thread_id), list(groups.values()))
        return found.lease, self._decode(codec, key, groups, found.groups)

    def _write(self, key: Key, records: Groups, lease: str, replace: Sequence[str], is_newest: bool) -> None:
        self.backend.write(self._entry(key.thread_id), records, lease, replace)

    def _encode(self, codec: Codec, key: Key, groups: Mapping[str, Sequence[Step]]) -> Groups:
        entry = self._entry(key.thread_id)
        return {group: {step.id: _to_record(codec, entry + group, step) for step in groups[group]} for group in groups}

    def _decode(self, codec: Codec, key: Key, groups: Mapping[str, str], records: Groups) -> Cached:
        """`groups` names each channel's group. A damaged record is left out."""
        entry = self._entry(key.thread_id)
        steps: Cached = {channel: {} for channel in groups}
        for channel, group in groups.items():
            for checkpoint_id, record in records.get(group, {}).items():
                try:
                    steps[channel][checkpoint_id] = _to_step(codec, entry + group, checkpoint_id, record)
                except Exception:
                    self.backend.count("errors")
        return steps

    def _entry(self, thread_id: str) -> str:
        """A saver's own memory holds one database's threads. Any other backend may be shared."""
        return thread_id if isinstance(self.backend, Memos) else digest(self._source.identity, thread_id)

    def _call(self, function: Callable[..., Any], *args: Any) -> Plan[Any]:
        return self._source.workers.call_if(self.backend.blocking, function, *args)


class TieredHistoryCache(HistoryCache):
    """The saver's memory in front of Redis, which is asked only for the steps that memory lacks.

    Memory takes over the lease of the entry in Redis, and drops its records when that lease ends. So nothing is
    written to Redis unless the database had it after the lease began.
    """

    backend: RedisCache

    def __init__(self, backend: RedisCache, source: Source, memos: Memos) -> None:
        super().__init__(backend, source)
        self._memos = memos

    def lease(self, key: Key) -> Plan[str]:
        held = self._memos.read(key.thread_id, ())
        return (yield from self._fetch(key, (), held)).lease if is_own(held.lease) else held.lease

    def _read(self, codec: Codec, key: Key, groups: Mapping[str, str]) -> Plan[tuple[str, Cached]]:
        held = self._memos.read(key.thread_id, groups.values())
        cached = self._decode(codec, key, groups, held.groups)
        if len(_complete(cached, key.id)) == len(groups):
            return held.lease, cached
        lease, fetched = yield from self._fetch(key, list(groups.values()), held)
        if lease != held.lease:
            held, cached = Found(lease, {}), {channel: {} for channel in groups}
        for channel, steps in self._decode(codec, key, groups, fetched).items():
            cached[channel] |= steps
        needed = {}
        for channel, history_steps in _complete(cached, key.id).items():
            records = {**held.groups.get(groups[channel], {}), **fetched.get(groups[channel], {})}
            needed[groups[channel]] = {step.id: records[step.id] for step in history_steps}
        self._memos.write(key.thread_id, needed, lease, needed)
        return lease, cached

    def _fetch(self, key: Key, groups: Sequence[str], held: Found) -> Plan[Found]:
        """The records that Redis has beyond those `held`. While it does not answer, memory serves alone."""
        found: Found = NO_ANSWER
        if not self.backend.paused:
            found = yield from self._call(self.backend.read, self._entry(key.thread_id), groups, held)
        if found is NO_ANSWER:
            return Found(held.lease, {})
        self._memos.replace_lease(key.thread_id, held.lease, found.lease)
        return found

    def _write(self, key: Key, records: Groups, lease: str, replace: Sequence[str], is_newest: bool) -> None:
        self._memos.write(key.thread_id, records, lease, replace)
        # One caller who pages through old states must not take the newest from every other worker.
        if is_newest:
            refused = partial(self._memos.replace_lease, key.thread_id, lease)
            self.backend.write(self._entry(key.thread_id), records, lease, replace, refused)


def history_cache(backend: Cache, source: Source, memos: Memos) -> HistoryCache:
    if isinstance(backend, RedisCache):
        return TieredHistoryCache(backend, source, memos)
    return HistoryCache(backend, source)


def _complete(cached: Cached, checkpoint_id: str) -> dict[str, list[Step]]:
    """The histories at the checkpoint of which every step is there."""
    followed = {channel: history.follow(steps, checkpoint_id) for channel, steps in cached.items()}
    return {channel: steps for channel, steps in followed.items() if steps and not steps[0].stored}


def _group(key: Key, channel: str, variant: str = "") -> str:
    return digest(_FORMAT, key.ns, channel, variant)


def _shortened(steps: list[Step]) -> list[Step]:
    return [*steps[:_RECENT_STEPS], history.fold(steps[_RECENT_STEPS:])] if len(steps) > _RECENT_STEPS + 1 else steps


def _to_record(codec: Codec, place: str, step: Step) -> bytes:
    # A Blob is a named tuple, which msgpack takes only through `default`.
    kind, data = "step", packb((place, *step), default=tuple)
    if codec.cipher:
        kind, data = codec.encrypt(Blob(kind, data))
    return b"".join((xxhash.xxh3_64_digest(data), kind.encode(), b"\0", data))


def _to_step(codec: Codec, place: str, checkpoint_id: str, record: bytes) -> Step:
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
