"""Someone else's saver as a keeper. Its rows are out of reach, so history is read through its `get_tuple`."""

import copy
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Collection, Generator, Sequence
from typing import Any, Self, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)
from langgraph.checkpoint.serde.base import SerializerProtocol

from delta_cache import Cache
from delta_savers.codec.layout import Record
from delta_savers.codec.memo import Memos
from delta_savers.codec.values import Codec
from delta_savers.engine import history
from delta_savers.engine.cache import Cached, HistoryCache
from delta_savers.engine.engine import Histories, Keeper
from delta_savers.engine.history import Trace
from delta_savers.engine.runs import Runs
from delta_savers.model.keys import key_to_read
from delta_savers.model.plans import Plan, Workers, call_method
from delta_savers.model.rows import Write
from delta_savers.model.upstream import Transcript, TranscriptRef, allowlist_name, takes_task_path

Encode = Callable[[Any, str], Any]
"""Turns a channel's value into what a step holds."""


class Foreign(Keeper):
    """Its cache is filled by reads, and any write that could change a cached history drops the thread's entry."""

    # Which database is behind another saver is unknown, so each needs a key prefix of its own.
    identity = ""

    def __init__(
        self, inner: BaseCheckpointSaver[Any], cache: Cache | None, memos: Memos, use_cache: bool, walks: bool
    ) -> None:
        """Unless it `walks`, histories are the inner saver's own."""
        self.inner = inner
        self.runs = Runs()
        self.workers = Workers()
        # Memory is not put in front of Redis here, since another worker's write could not drop a copy in it.
        self.cache = HistoryCache(cache, self) if cache is not None else None
        self._codec = Codec(inner.serde, memos)
        self._use_cache = use_cache and walks
        self._walks = walks
        self._passes_task_path = takes_task_path(inner.put_writes) and takes_task_path(inner.aput_writes)

    @property
    def serde(self) -> SerializerProtocol:
        return self.inner.serde

    def with_serde(self, serde: SerializerProtocol) -> Self:
        inner = copy.copy(self.inner)
        inner.serde = serde
        return self._around(inner)

    def with_allowlist(self, extra_allowlist: Collection[tuple[str, ...]]) -> Self:
        inner = self.inner.with_allowlist(extra_allowlist)
        return self if inner is self.inner else self._around(inner)

    def _around(self, inner: BaseCheckpointSaver[Any]) -> Self:
        clone = copy.copy(self)
        clone.inner, clone._codec = inner, Codec(inner.serde, self._codec.memos)
        return clone

    def next_version(self, current: Any) -> Any:
        return self.inner.get_next_version(current, None)

    def get_tuple(self, config: RunnableConfig) -> Plan[CheckpointTuple | None]:
        return call_method(self.inner, "get_tuple", config)

    def list(self, config: RunnableConfig | None, **criteria: Any) -> Generator[CheckpointTuple]:
        yield from self.inner.list(config, **criteria)

    async def alist(self, config: RunnableConfig | None, **criteria: Any) -> AsyncGenerator[CheckpointTuple]:
        found = self.inner.alist(config, **criteria)
        try:
            async for item in found:
                yield item
        finally:
            # A saver may hold its lock until its generator is closed.
            if close := getattr(found, "aclose", None):
                await close()

    def put(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: CheckpointMetadata, versions: ChannelVersions
    ) -> Plan[RunnableConfig]:
        saved: RunnableConfig = yield from call_method(self.inner, "put", config, checkpoint, metadata, versions)
        if self.cache and self._use_cache:
            yield from self.cache.invalidate(key_to_read(config).thread_id, after=checkpoint["id"])
        return saved

    def put_writes(
        self, config: RunnableConfig, values: Sequence[tuple[str, Any]], task_id: str, task_path: str
    ) -> Plan[None]:
        yield from call_method(self.inner, "put_writes", config, values, task_id, *[task_path] * self._passes_task_path)
        if self.cache and self._use_cache:
            key = key_to_read(config)
            yield from self.cache.invalidate(key.thread_id, after=key.id)

    def get_transcript(self, config: RunnableConfig, ref: TranscriptRef) -> Plan[Transcript]:
        return call_method(self.inner, "get_transcript", config=config, ref=ref)

    def forget(self, thread_id: str) -> Plan[None]:
        self._codec.memos.forget(thread_id)
        if self.cache:
            yield from self.cache.invalidate(thread_id)

    def get_history(self, config: RunnableConfig, channels: Sequence[str]) -> Plan[Histories]:
        if not self._walks:
            found = yield from call_method(self.inner, "get_delta_channel_history", config=config, channels=channels)
            return cast(Histories, found)
        key, codec = key_to_read(config), self._codec
        if not (self.cache and self._use_cache and key.id and channels):
            traces = yield from self._walk(config, channels, {}, lambda value, _: [value])
            return {ch: history.to_history(ch, trace.steps, list.pop, list.pop) for ch, trace in traces.items()}

        def dump(value: Any, channel: str) -> Any:
            return codec.dump(value, f"channel {channel!r}", (key.thread_id, key.ns, channel))

        # Values reach us decoded, so what we keep of them depends on the allowlist.
        steps = yield from self.cache.steps(
            codec,
            key,
            channels,
            lambda missed, cached: self._walk(config, missed, cached, dump),
            allowlist_name(codec.plain),
        )
        return {channel: history.load(codec, key, channel, steps[channel]) for channel in channels}

    def _walk(
        self, config: RunnableConfig, channels: Sequence[str], cached: Cached, encode: Encode
    ) -> Plan[dict[str, Trace]]:
        """Read ancestors until each channel has a value or a cached history, and then apply the version rule."""
        records: dict[str, Record] = {}
        unfinished = set(channels)
        cursor: RunnableConfig | None = config
        while cursor and unfinished and (found := (yield from self.get_tuple(cursor))):
            record = _to_record(found, unfinished, encode)
            if record.key.id in records:
                break
            if records:
                unfinished -= {ch for ch in unfinished if record.holds(ch)}
                unfinished -= {ch for ch in unfinished if history.follow(cached.get(ch, {}), record.key.id)}
            records[record.key.id], cursor = record, found.parent_config
        if (target := next(iter(records.values()), None)) is None:
            return dict.fromkeys(channels, Trace([], False))

        def trace(channel: str) -> Trace:
            return history.trace(
                target, channel, records.get, lambda r: encode(r.inline[channel], channel), cached.get(channel)
            )

        return {channel: trace(channel) for channel in channels}


def _to_record(found: CheckpointTuple, channels: Collection[str], encode: Encode) -> Record:
    counts: Counter[str] = Counter()
    writes = []
    for task_id, channel, value in found.pending_writes or ():
        if channel in channels:
            writes.append(Write("", task_id, counts[task_id], channel, encode(value, channel)))
            counts[task_id] += 1
    parent_id = key_to_read(found.parent_config).id if found.parent_config else None
    return Record(key_to_read(found.config), parent_id, dict(found.metadata), dict(found.checkpoint), writes=writes)
