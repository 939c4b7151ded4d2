"""The history cache: each thread's last snapshot and the steps since, so that a read need not walk its ancestors."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, Literal, Protocol

from delta_cache import Cache, RedisCache
from delta_cache.base import Found, Groups, digest
from delta_cache.memory import is_own
from delta_cache.redis import NO_ANSWER
from delta_cache.write_queue import KEEP
from delta_savers.codec.memo import Memos
from delta_savers.codec.values import Codec
from delta_savers.engine import history
from delta_savers.engine.cache_records import RecordCodec
from delta_savers.engine.history import Step, Trace
from delta_savers.model.keys import Key
from delta_savers.model.plans import Plan, Workers

_FORMAT = "steps-2"
# Older steps than these are folded into one, so a channel that is rarely written stays cheap to read.
_RECENT_STEPS = 96

Cached = dict[str, dict[str, Step]]
"""Each channel's steps, by checkpoint id."""

_Sharing = Literal["now", "later", "never"]
"""When a write to memory is passed on to Redis."""


class Source(Protocol):
    """The database whose history is cached. Others may share the cache."""

    identity: str
    workers: Workers


class HistoryCache:
    """History in one backend. A thread is an entry, and each of its channels a group of records."""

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
        held, cached = yield from self._read(codec, key, groups)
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
            records = self._encode(codec, key, {groups[ch]: _shortened(fill[ch]) for ch in fill}, held.groups)
            # One caller who pages through old states must not take the newest from every other worker.
            is_newest = all(key.id >= max(cached[channel], default="") for channel in fill)
            self._write(key, records, held, list(records), "now" if is_newest else "never")
        return found

    def before_put(self, key: Key, channels: Collection[str]) -> Plan[Found]:
        """The lease, and the records of the channels that the checkpoint has snapshots of, for `add`.

        If the thread is deleted after this call, `add` stores nothing.
        """
        return self._call(self.backend.read, self._entry(key.thread_id), [_group(key, ch) for ch in channels])

    def add(self, codec: Codec, key: Key, steps: Mapping[str, Step], held: Found, more_follow: bool) -> None:
        """One more step for each channel. One that has no parent makes the channel's earlier steps needless."""
        if groups := {_group(key, channel): [step] for channel, step in steps.items()}:
            replace = [group for group, (step,) in groups.items() if step.parent_id is None]
            records = self._encode(codec, key, groups, held.groups)
            self._write(key, records, held, replace, "later" if more_follow else "now")

    def invalidate(self, thread_id: str, after: str | None = None) -> Plan[None]:
        return self._call(self.backend.invalidate, self._entry(thread_id), after)

    def _read(self, codec: Codec, key: Key, groups: Mapping[str, str]) -> Plan[tuple[Found, Cached]]:
        """`groups` names each channel's group."""
        held = yield from self._call(self.backend.read, self._entry(key.thread_id), list(groups.values()))
        return held, self._decode(codec, key, groups, held.groups)

    def _write(self, key: Key, records: Groups, held: Found, replace: Sequence[str], sharing: _Sharing) -> None:
        self.backend.write(self._entry(key.thread_id), records, held.lease, replace)

    def _encode(self, codec: Codec, key: Key, steps: Mapping[str, Sequence[Step]], held: Groups) -> Groups:
        entry = self._entry(key.thread_id)
        return {group: RecordCodec(codec, entry + group).encode(steps[group], held.get(group, {})) for group in steps}

    def _decode(self, codec: Codec, key: Key, groups: Mapping[str, str], held: Groups) -> Cached:
        entry, damaged = self._entry(key.thread_id), partial(self.backend.count, "errors")
        return {ch: RecordCodec(codec, entry + name).decode(held.get(name, {}), damaged) for ch, name in groups.items()}

    def _entry(self, thread_id: str) -> str:
        """A saver's own memory holds one database's threads. Any other backend may be shared."""
        return thread_id if isinstance(self.backend, Memos) else digest(self._source.identity, thread_id)

    def _call(self, function: Callable[..., Any], *args: Any) -> Plan[Any]:
        return self._source.workers.call_if(self.backend.blocking, function, *args)


class TieredHistoryCache(HistoryCache):
    """The saver's memory in front of Redis, which sends only the records that memory lacks.

    Memory takes over the lease of the entry in Redis, and drops its records when that lease ends. So nothing is
    written to Redis unless the database had it after the lease began.
    """

    backend: RedisCache

    def __init__(self, backend: RedisCache, source: Source, memos: Memos) -> None:
        super().__init__(backend, source)
        self._memos = memos

    def before_put(self, key: Key, channels: Collection[str]) -> Plan[Found]:
        held = self._memos.read(key.thread_id, [_group(key, channel) for channel in channels])
        return (yield from self._refresh(key, (), held)) if is_own(held.lease) else held

    def _read(self, codec: Codec, key: Key, groups: Mapping[str, str]) -> Plan[tuple[Found, Cached]]:
        held = self._memos.read(key.thread_id, groups.values())
        if all(key.id in held.groups.get(group, ()) for group in groups.values()):
            cached = self._decode(codec, key, groups, held.groups)
            if len(_complete(cached, key.id)) == len(groups):
                return held, cached
        held = yield from self._refresh(key, list(groups.values()), held)
        return held, self._decode(codec, key, groups, held.groups)

    def _refresh(self, key: Key, groups: Sequence[str], held: Found) -> Plan[Found]:
        """Make memory's copy of `groups` the same as Redis's. While Redis does not answer, memory serves alone."""
        if self.backend.paused:
            return held
        found: Found = yield from self._call(self.backend.read, self._entry(key.thread_id), groups, held)
        if found is NO_ANSWER:
            return held
        self._memos.replace_lease(key.thread_id, held.lease, found.lease)
        self._memos.write(key.thread_id, found.groups, found.lease, groups)
        return found

    def _write(self, key: Key, records: Groups, held: Found, replace: Sequence[str], sharing: _Sharing) -> None:
        self._memos.write(key.thread_id, records, held.lease, replace)
        if sharing != "never":
            changes = {group: _changes(records[group], held.groups.get(group, {})) for group in records}
            refused = partial(self._memos.replace_lease, key.thread_id, held.lease)
            self.backend.write(self._entry(key.thread_id), changes, held.lease, replace, refused, sharing == "later")


def history_cache(backend: Cache, source: Source, memos: Memos) -> HistoryCache:
    if isinstance(backend, RedisCache):
        return TieredHistoryCache(backend, source, memos)
    return HistoryCache(backend, source)


def _changes(records: Mapping[str, bytes], held: Mapping[str, bytes]) -> dict[str, bytes]:
    return {name: KEEP if record is held.get(name) else record for name, record in records.items()}


def _complete(cached: Cached, checkpoint_id: str) -> dict[str, list[Step]]:
    """The histories at the checkpoint of which every step is there."""
    followed = {channel: history.follow(steps, checkpoint_id) for channel, steps in cached.items()}
    return {channel: steps for channel, steps in followed.items() if steps and not steps[0].stored}


def _group(key: Key, channel: str, variant: str = "") -> str:
    return digest(_FORMAT, key.ns, channel, variant)


def _shortened(steps: list[Step]) -> list[Step]:
    return [*steps[:_RECENT_STEPS], history.fold(steps[_RECENT_STEPS:])] if len(steps) > _RECENT_STEPS + 1 else steps
