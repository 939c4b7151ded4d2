"""The base of the gate and the cache layer: a saver that passes every call to another."""

import builtins
import copy
from collections.abc import AsyncIterator, Collection, Iterator, Mapping, Sequence
from typing import Any, Self, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
)
from langgraph.checkpoint.serde.base import SerializerProtocol

from delta_cache import COUNTERS, Cache
from delta_savers._plans import Plan, awaitable, called, sync
from delta_savers._upstream import Transcript, TranscriptRef, takes_task_path
from delta_savers.errors import SettingError
from delta_savers.history.records import HistoryCache
from delta_savers.lifecycle import foreign
from delta_savers.lifecycle.methods import Lifecycle
from delta_savers.stores.saver import StoreSaver


class Wrapper(Lifecycle):
    def __init__(self, inner: BaseCheckpointSaver[Any], cache: Cache | None, built_inner: bool = False) -> None:
        if not isinstance(inner, BaseCheckpointSaver):
            raise SettingError(f"{type(self).__name__} wraps a BaseCheckpointSaver, not {type(inner).__name__}")
        self._built_inner = built_inner or isinstance(inner, StoreSaver)
        self._wrap(inner)
        self._passes_task_path = takes_task_path(inner.put_writes) and takes_task_path(inner.aput_writes)
        base = self.base
        identity = base.database.store.identity if isinstance(base, StoreSaver) else ""
        self.history_cache = HistoryCache(cache, identity) if cache is not None else None
        if not isinstance(base, StoreSaver):
            self.__class__ = foreign.with_capabilities_of(base.__class__, self.__class__)  # type: ignore[arg-type]

    def _wrap(self, inner: BaseCheckpointSaver[Any]) -> None:
        self.inner = inner
        self.base = inner.base if isinstance(inner, Wrapper) else inner
        self.given = None if not isinstance(inner, Wrapper) else inner.given if self._built_inner else inner
        # No caller can have overridden the methods of a saver that we built, so its plans can run as part of ours.
        self._own: Wrapper | StoreSaver | None = cast(Any, inner) if self._built_inner else None

    @property
    def serde(self) -> SerializerProtocol:
        return self.inner.serde

    @serde.setter
    def serde(self, serde: SerializerProtocol) -> None:
        inner = copy.copy(self.inner)
        inner.serde = serde
        self._wrap(inner)

    @property
    def config_specs(self) -> builtins.list[Any]:
        return self.inner.config_specs

    def with_allowlist(self, extra_allowlist: Collection[tuple[str, ...]]) -> Self:
        if (inner := self.inner.with_allowlist(extra_allowlist)) is self.inner:
            return self
        clone = copy.copy(self)
        clone._wrap(inner)
        return clone

    def get_next_version(self, current: Any, channel: None) -> Any:
        return self.inner.get_next_version(current, channel)

    def stats(self) -> dict[str, int]:
        """The cache's counters; all zero if there is no cache."""
        if self.history_cache:
            return self.history_cache.backend.stats()
        return self.inner.stats() if isinstance(self.inner, Wrapper) else dict.fromkeys(COUNTERS, 0)

    def forget(self, thread_id: str) -> Plan[None]:
        if self.history_cache:
            yield from self.history_cache.invalidate(thread_id)
        if isinstance(self.inner, Wrapper):
            yield from self.inner.forget(thread_id)
        elif isinstance(self.inner, StoreSaver):
            self.inner.database.codec.memos.forget(thread_id)
            self.inner.database.runs.cut(thread_id)

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        items = self.inner.list(config, filter=filter, before=before, limit=limit)
        try:
            yield from map(self._admit, items)
        finally:
            # An official saver holds its lock until its generator is closed.
            if close := getattr(items, "close", None):
                close()

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        items = self.inner.alist(config, filter=filter, before=before, limit=limit)
        try:
            async for item in items:
                yield self._admit(item)
        finally:
            if close := getattr(items, "aclose", None):
                await close()

    def _admit(self, found: CheckpointTuple) -> CheckpointTuple:
        return found

    def _get_tuple(self, config: RunnableConfig) -> Plan[CheckpointTuple | None]:
        own = self._own
        found = yield from own._get_tuple(config) if own else called(self.inner, "get_tuple", config)
        return self._admit(found) if found else None

    get_tuple, aget_tuple = sync(_get_tuple), awaitable(_get_tuple)

    def _put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> Plan[RunnableConfig]:
        if own := self._own:
            return own._put(config, checkpoint, metadata, new_versions)
        return called(self.inner, "put", config, checkpoint, metadata, new_versions)

    def _put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> Plan[None]:
        if own := self._own:
            return own._put_writes(config, writes, task_id, task_path)
        return called(self.inner, "put_writes", config, writes, task_id, *[task_path] * self._passes_task_path)

    def _history(self, *, config: RunnableConfig, channels: Sequence[str]) -> Plan[Mapping[str, DeltaChannelHistory]]:
        if own := self._own:
            return own._history(config=config, channels=channels)
        return called(self.inner, "get_delta_channel_history", config=config, channels=channels)

    def _get_transcript(self, *, config: RunnableConfig, ref: TranscriptRef) -> Plan[Transcript]:
        return called(self.inner, "get_transcript", config=config, ref=ref)

    get_transcript, aget_transcript = sync(_get_transcript), awaitable(_get_transcript)
