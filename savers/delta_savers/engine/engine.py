"""What a saver asks of whatever keeps its checkpoints, and the implementation for our own stores."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Collection, Generator, Mapping, Sequence
from copy import copy
from typing import Any, Self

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

from delta_savers.codec import layout
from delta_savers.engine import reads, transcripts, writes
from delta_savers.engine.database import Database
from delta_savers.engine.runs import Runs
from delta_savers.model.plans import Plan, Workers, arun, run
from delta_savers.model.upstream import Transcript, TranscriptRef

Histories = Mapping[str, DeltaChannelHistory]


class Keeper(ABC):
    """The calls of `BaseCheckpointSaver` as plans, before the marker and the gate."""

    runs: Runs
    workers: Workers

    @property
    @abstractmethod
    def serde(self) -> SerializerProtocol: ...

    @abstractmethod
    def with_serde(self, serde: SerializerProtocol) -> Self: ...

    def with_allowlist(self, extra_allowlist: Collection[tuple[str, ...]]) -> Self:
        serde = BaseCheckpointSaver(serde=self.serde).with_allowlist(extra_allowlist).serde
        return self if serde is self.serde else self.with_serde(serde)

    @abstractmethod
    def next_version(self, current: Any) -> Any: ...

    @abstractmethod
    def get_tuple(self, config: RunnableConfig) -> Plan[CheckpointTuple | None]: ...

    @abstractmethod
    def list(self, config: RunnableConfig | None, **criteria: Any) -> Generator[CheckpointTuple]: ...

    @abstractmethod
    def alist(self, config: RunnableConfig | None, **criteria: Any) -> AsyncGenerator[CheckpointTuple]: ...

    @abstractmethod
    def put(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: CheckpointMetadata, versions: ChannelVersions
    ) -> Plan[RunnableConfig]: ...

    @abstractmethod
    def put_writes(
        self, config: RunnableConfig, values: Sequence[tuple[str, Any]], task_id: str, task_path: str
    ) -> Plan[None]: ...

    @abstractmethod
    def get_history(self, config: RunnableConfig, channels: Sequence[str]) -> Plan[Histories]: ...

    @abstractmethod
    def get_transcript(self, config: RunnableConfig, ref: TranscriptRef) -> Plan[Transcript]: ...


class Engine(Keeper):
    def __init__(self, database: Database, use_cache: bool) -> None:
        """Without `use_cache`, the database's cache is only purged."""
        self.database = database
        self.runs = database.runs
        self.workers = database.store.workers
        self._use_cache = use_cache

    @property
    def serde(self) -> SerializerProtocol:
        return self.database.codec.serde

    def with_serde(self, serde: SerializerProtocol) -> Self:
        clone = copy(self)
        clone.database = self.database.with_serde(serde)
        return clone

    def next_version(self, current: Any) -> str:
        return layout.new_version(1 if current is None else int(str(current).partition(".")[0]) + 1)

    def get_tuple(self, config: RunnableConfig) -> Plan[CheckpointTuple | None]:
        return reads.get_tuple(self.database, config)

    def list(self, config: RunnableConfig | None, **criteria: Any) -> Generator[CheckpointTuple]:
        for page in reads.pages(self.database, config, **criteria):
            for record in run(page):
                yield reads.to_tuple(self.database.codec, record)

    async def alist(self, config: RunnableConfig | None, **criteria: Any) -> AsyncGenerator[CheckpointTuple]:
        for page in reads.pages(self.database, config, **criteria):
            for record in await arun(page):
                yield reads.to_tuple(self.database.codec, record)

    def put(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: CheckpointMetadata, versions: ChannelVersions
    ) -> Plan[RunnableConfig]:
        return writes.put(self.database, config, checkpoint, metadata, versions, self._use_cache)

    def put_writes(
        self, config: RunnableConfig, values: Sequence[tuple[str, Any]], task_id: str, task_path: str
    ) -> Plan[None]:
        return writes.put_writes(self.database, config, values, task_id, task_path)

    def get_history(self, config: RunnableConfig, channels: Sequence[str]) -> Plan[Histories]:
        return reads.get_history(self.database, config, channels, self._use_cache)

    def get_transcript(self, config: RunnableConfig, ref: TranscriptRef) -> Plan[Transcript]:
        return transcripts.get(self.database, config, ref)
