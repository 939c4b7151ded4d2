"""The saver that keeps checkpoints in this process."""

import inspect
from collections.abc import AsyncIterator, Callable, Mapping, MutableMapping, Sequence
from functools import partial
from typing import Any, Self, TypeVar, Unpack

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
)
from langgraph.checkpoint.serde.base import SerializerProtocol

from delta_savers.backends.memory import MemoryStore
from delta_savers.model.options import Options
from delta_savers.model.upstream import Transcript, TranscriptRef, with_signature
from delta_savers.savers.base import DeltaSaver
from delta_savers.savers.memory_views import Blobs, Storage, Writes
from delta_savers.savers.settings import checked

T = TypeVar("T")


class InMemorySaver(DeltaSaver):
    """Keeps checkpoints in this process. `DeltaSaver` lists the options.

    As in the official class, the async methods call the sync ones, so a subclass need override only those.
    """

    def __init__(self, *, serde: SerializerProtocol | None = None, **options: Unpack[Options]) -> None:
        settings = checked(options)
        store = MemoryStore(settings.read_only, settings.compact, settings.timeout)
        super().__init__(settings.engine(store, serde), settings)

    @classmethod
    def from_conn_string(
        cls, conn_string: str = "memory://", *, serde: SerializerProtocol | None = None, **options: Unpack[Options]
    ) -> Self:
        """A new, empty saver."""
        return cls(serde=serde, **options)

    @property
    def storage(self) -> MutableMapping[Any, Any]:
        """A live view of the checkpoints, by thread id, namespace and id. Deleting a key deletes the whole thread."""
        return Storage(self._database("storage"))

    @property
    def writes(self) -> MutableMapping[Any, Any]:
        """A live view of the tasks' writes, by `(thread_id, checkpoint_ns, checkpoint_id)`. Keys can be deleted."""
        return Writes(self._database("writes"))

    @property
    def blobs(self) -> MutableMapping[Any, Any]:
        """A live view of stored values, by `(thread_id, checkpoint_ns, channel, version)`. Keys can be deleted."""
        return Blobs(self._database("blobs"))

    async def _call(self, method: Callable[..., T], *args: Any) -> T:
        """Only a cache on another machine can make a sync method wait."""
        cache = self._settings.cache
        return await self._keeper.workers.offload(method, *args) if cache and cache.blocking else method(*args)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        """The async twin of `get_tuple`."""
        return await self._call(self.get_tuple, config)

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        """The async twin of `list`."""
        for found in self.list(config, filter=filter, before=before, limit=limit):
            yield found

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        """The async twin of `put`."""
        return await self._call(self.put, config, checkpoint, metadata, new_versions)

    @with_signature
    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        """The async twin of `put_writes`."""
        args: tuple[Any, ...] = config, writes, task_id, task_path
        try:
            inspect.signature(self.put_writes).bind(*args)
        except TypeError:  # an override from before `task_path`, which LangGraph still allows
            args = args[:3]
        await self._call(self.put_writes, *args)

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        """The async twin of `get_delta_channel_history`."""
        return await self._call(partial(self.get_delta_channel_history, config=config, channels=channels))

    async def aget_transcript(self, *, config: RunnableConfig, ref: TranscriptRef) -> Transcript:
        """The async twin of `get_transcript`."""
        return await self._call(partial(self.get_transcript, config=config, ref=ref))

    async def adelete_thread(self, thread_id: str) -> None:
        """The async twin of `delete_thread`."""
        await self._call(self.delete_thread, thread_id)


MemorySaver = InMemorySaver
