"""`DeltaSaver`: LangGraph's saver interface, with the marker and the gate."""

import copy
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Generator, Iterator, Mapping, Sequence
from contextlib import aclosing, closing
from functools import partial
from typing import Any, Self, TypeVar

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
)
from langgraph.checkpoint.serde.base import SerializerProtocol, maybe_add_typed_methods

from delta_cache import COUNTERS
from delta_savers.engine.engine import Engine, Histories, Keeper
from delta_savers.graph import attach
from delta_savers.lifecycle.retention import Retainer
from delta_savers.model.errors import CheckpointModeMismatchError, SettingError
from delta_savers.model.marker import Mode
from delta_savers.model.options import describe_retention
from delta_savers.model.plans import Plan, arun, run
from delta_savers.model.upstream import Transcript, TranscriptRef, with_signature
from delta_savers.savers import health, shortcut
from delta_savers.savers.gate import Gate, use_delta_mode
from delta_savers.savers.inspection import Inspection
from delta_savers.savers.moving import Moving
from delta_savers.savers.settings import Settings
from delta_savers.telemetry import Monitor

T = TypeVar("T")

logger = logging.getLogger("delta_savers")


class DeltaSaver(Inspection, Moving):
    """The base of every saver here. One object serves sync and async calls, from any thread and event loop.

    The savers for SQLite, Postgres and memory take these options:

    mode: "full" (the default), or "delta" for graphs that have delta channels. Full mode refuses delta threads.
    snapshot_frequency: The cadence that `attach` gives to the channels that it switches. 10 by default.
    cache: Where delta mode caches history: "memory" (the default), a Redis URL, a `Cache`, or None.
    serde: Any LangGraph serializer, such as `EncryptedSerializer`.
    compact: Write the compact format, which the official savers cannot read.
    read_only: Never create, migrate or write.
    memory_limit: Bytes that the saver may keep between calls, or a size such as "1GB". 128 MiB by default.
    timeout: Seconds for which a call waits or retries before it raises `StorageError`. 30 by default.
    retention: A `Retention`, to prune and expire threads in the background. Off by default.
    """

    def __init__(self, keeper: Keeper, settings: Settings, gated: bool = True) -> None:
        self._keeper = keeper
        self._settings = settings
        self._owns_cache = settings.made_cache
        self._gate = Gate(settings.mode if gated else None)
        self._retainer: Retainer | None = None
        if settings.retention and not settings.read_only:
            if not isinstance(keeper, Engine):
                raise SettingError("retention needs the database itself: give it to a saver from open_saver")
            self._retainer = Retainer(keeper.database, settings.retention)
        described = self._described()
        self._monitor = Monitor({f"checkpoint.{name}": described[name] for name in ("backend", "mode")})
        logger.info("Checkpoint saver: %s", " ".join(f"{name}={value}" for name, value in described.items()))

    @property
    def mode(self) -> Mode:
        """`"full"` or `"delta"`. It is fixed for the saver's life."""
        return self._settings.mode

    @property
    def snapshot_frequency(self) -> int:
        """How many updates of a channel that `attach` switches come between two snapshots."""
        return self._settings.snapshot_frequency

    @property
    def serde(self) -> SerializerProtocol:
        """The serializer. It can be replaced, as on the official savers."""
        return self._keeper.serde

    @serde.setter
    def serde(self, serde: SerializerProtocol) -> None:
        self._keeper = self._keeper.with_serde(maybe_add_typed_methods(serde))
        if self._retainer:
            self._retainer.use(self._database("retention"))

    def with_allowlist(self, extra_allowlist: Collection[tuple[str, ...]]) -> Self:
        """A saver on the same data whose serializer may also build these classes."""
        if (keeper := self._keeper.with_allowlist(extra_allowlist)) is self._keeper:
            return self
        clone = copy.copy(self)
        clone._keeper = keeper
        return clone

    def attach(self, graph: attach.G, channels: Collection[str] = ("messages",)) -> attach.G:
        """A copy of a compiled graph that uses this saver, with `channels` in the saver's mode and cadence."""
        deltas, names = attach.declared_deltas(graph), attach.channel_names(graph, channels)
        if deltas and self.mode == "full":
            raise CheckpointModeMismatchError(None, use_delta_mode(deltas))
        attached = attach.switched(graph, names if self.mode == "delta" else (), self.snapshot_frequency)
        attached.checkpointer = self
        return attached

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        """The checkpoint that `config` names, or its thread's latest if it has no `checkpoint_id`, or None."""
        return run(self._get_tuple(config))

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        """The async twin of `get_tuple`."""
        return await arun(self._get_tuple(config))

    def _get_tuple(self, config: RunnableConfig) -> Plan[CheckpointTuple | None]:
        read = partial(shortcut.get_tuple, self._gate, self._keeper, config)
        return self._monitor.call("get_tuple", self._retainer.read(config, read) if self._retainer else read())

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        """The checkpoints of a thread, or with None of all threads, newest first. `filter` matches metadata."""
        return self._monitor.listing("list", self._list(config, filter=filter, before=before, limit=limit))

    def _list(self, config: RunnableConfig | None, **criteria: Any) -> Generator[CheckpointTuple]:
        with closing(self._keeper.list(config, **criteria)) as found:
            yield from map(self._gate.admit, found)

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        """The async twin of `list`."""
        admitted = self._alist(config, filter=filter, before=before, limit=limit)
        async with aclosing(self._monitor.alisting("list", admitted)) as found:
            async for item in found:
                yield item

    async def _alist(self, config: RunnableConfig | None, **criteria: Any) -> AsyncGenerator[CheckpointTuple]:
        async with aclosing(self._keeper.alist(config, **criteria)) as found:
            async for item in found:
                yield self._gate.admit(item)

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        """Store `checkpoint` as a child of the one that `config` names. Returns its config, once it is durable."""
        return run(self._put(config, checkpoint, metadata, new_versions))

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        """The async twin of `put`."""
        return await arun(self._put(config, checkpoint, metadata, new_versions))

    def _put(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: CheckpointMetadata, versions: ChannelVersions
    ) -> Plan[RunnableConfig]:
        plan = self._monitor.call("put", self._gate.put(self._keeper, config, checkpoint, metadata, versions))
        return self._retainer.write(plan) if self._retainer else plan

    @with_signature
    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        """Store what one task wrote at the checkpoint that `config` names. Returns once that is durable."""
        run(self._monitor.call("put_writes", self._gate.put_writes(self._keeper, config, writes, task_id, task_path)))

    @with_signature
    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        """The async twin of `put_writes`."""
        await arun(
            self._monitor.call("put_writes", self._gate.put_writes(self._keeper, config, writes, task_id, task_path))
        )

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        """For each channel, the nearest snapshot before the checkpoint, and the writes that led from there to it."""
        return run(self._get_history(config, channels))

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        """The async twin of `get_delta_channel_history`."""
        return await arun(self._get_history(config, channels))

    def _get_history(self, config: RunnableConfig, channels: Sequence[str]) -> Plan[Histories]:
        return self._monitor.call("get_delta_channel_history", self._gate.get_history(self._keeper, config, channels))

    def get_transcript(self, *, config: RunnableConfig, ref: TranscriptRef) -> Transcript:
        """The entries of a `TranscriptChannel`, up to the head that a checkpoint points at."""
        return run(self._monitor.call("get_transcript", self._keeper.get_transcript(config, ref)))

    async def aget_transcript(self, *, config: RunnableConfig, ref: TranscriptRef) -> Transcript:
        """The async twin of `get_transcript`."""
        return await arun(self._monitor.call("get_transcript", self._keeper.get_transcript(config, ref)))

    def get_next_version(self, current: Any, channel: None) -> Any:
        """A channel version above `current`, which no other branch of the thread has."""
        return self._keeper.next_version(current)

    def _operate(self, operation: Callable[..., T], /, *args: Any, **options: Any) -> Plan[T]:
        return self._monitor.call(operation.__name__, super()._operate(operation, *args, **options))

    def _thread_pages(self, *args: Any) -> Iterator[Plan[Any]]:
        return (self._monitor.call("threads", page) for page in super()._thread_pages(*args))

    def health(self) -> dict[str, Any]:
        """Ask the database and the cache now. Gives `{"ok": ..., "seconds": ...}` under `"database"` and `"cache"`.

        Raises `StorageError` if the database does not answer in three seconds. A cache that is down stops no run, so
        it only reports `"ok": False`.
        """
        return run(self._health())

    async def ahealth(self) -> dict[str, Any]:
        """The async twin of `health`."""
        return await arun(self._health())

    def _health(self) -> Plan[dict[str, Any]]:
        if isinstance(inner := getattr(self, "inner", None), DeltaSaver):
            return inner._health()
        return self._monitor.call("health", health.check(self._keeper, self._settings.cache))

    def stats(self) -> dict[str, int]:
        """The cache's counters; all zero if there is no cache."""
        cache = self._settings.cache
        if cache is None:
            return dict.fromkeys(COUNTERS, 0)
        # In front of Redis, the saver's own memory counts entries, bytes and evictions.
        counts, own = cache.stats(), self._settings.memos
        return counts if cache is own else {name: counts[name] + count for name, count in own.stats().items()}

    def status(self) -> dict[str, Any]:
        """The saver's settings, with no secret in them, and how many calls the gate has refused."""
        retention = describe_retention(self._settings.retention if self._retainer else None)
        return self._described() | {"retention": retention, "gate_refusals": self._gate.refusals}

    def _described(self) -> dict[str, Any]:
        database, cache = self._find_database(), self._settings.cache
        return {
            "backend": database.store.backend if database else type(getattr(self, "inner", self)).__name__,
            "mode": self.mode,
            "snapshot_frequency": self.snapshot_frequency,
            "cache": None if cache is None else cache.name,
            "compact": bool(database and database.store.compact),
            "read_only": bool(database and database.store.read_only),
            "location": database and database.store.location,
        }

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self._described().items())})"

    def setup(self) -> Any:
        """Create any tables that are missing. The saver does this by itself before its first call."""
        self._database("setup").store.setup()

    def close(self) -> None:
        """Stop retention, and close the connections that this saver opened. Those that it was given stay open."""
        if self._retainer:
            self._retainer.close()
        self._settings.memos.forget_all()
        if self._owns_cache and self._settings.cache is not None:
            self._settings.cache.close()
        if isinstance(self._keeper, Engine):
            self._keeper.database.store.close()

    async def aclose(self) -> None:
        """The async twin of `close`."""
        await self._keeper.workers.offload(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()


class AwaitableSetup(DeltaSaver):
    """The official async savers' `setup` is a coroutine."""

    async def setup(self) -> None:
        """Create any tables that are missing. The saver does this by itself before its first call."""
        await self._keeper.workers.offload(super().setup)
