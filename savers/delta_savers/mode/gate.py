"""The marker and the gate."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, Self, TypeVar, cast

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

from delta_cache import Cache
from delta_savers._plans import Plan, awaitable, sync, work
from delta_savers._upstream import DeltaSnapshot
from delta_savers.errors import CheckpointModeMismatchError, SettingError
from delta_savers.history.cached import CachedHistorySaver
from delta_savers.history.runs import Runs, is_graph_run
from delta_savers.mode import attach, freeze
from delta_savers.mode.marker import MARKER, Mode, delta_channels, is_delta, without
from delta_savers.options import check_mode, made_for_saver, resolve_cache
from delta_savers.stores import addresses
from delta_savers.stores.saver import StoreSaver
from delta_savers.wrapper import Wrapper

T = TypeVar("T")

logger = logging.getLogger("delta_savers")

REQUIRES_DELTA = "Thread requires delta mode; materialize and convert its checkpoints before using full mode."


def _use_delta_mode(channels: Sequence[str]) -> str:
    return f'The graph has DeltaChannel {", ".join(map(repr, channels))}: pass mode="delta" to the saver.'


class GatedSaver(Wrapper):
    """Marks delta checkpoints, refuses them in full mode, and caches history, around any saver."""

    _owns_store = False

    def __init__(
        self,
        inner: BaseCheckpointSaver[Any],
        *,
        mode: Mode = "full",
        snapshot_frequency: int | None = None,
        cache: Cache | str | None = "memory",
        serde: SerializerProtocol | None = None,
    ) -> None:
        self._mode = check_mode(mode)
        self._snapshot_frequency = freeze.frequency_or_default(snapshot_frequency)
        freeze.check(self._mode, self._snapshot_frequency)
        self._cache = resolve_cache(cache)
        self._owns_cache = made_for_saver(self._cache, cache)
        # Shared with the clones that `with_allowlist` makes.
        self._seen: Counter[str] = Counter()
        self._admitted = Runs()
        if self._cache is not None and self._mode == "delta":
            super().__init__(CachedHistorySaver(inner, self._cache), None, built_inner=True)
        else:
            super().__init__(inner, self._cache)
        if serde is not None:
            self.serde = BaseCheckpointSaver(serde=serde).serde
        logger.info("Checkpoint saver: %s", " ".join(f"{name}={value}" for name, value in self._settings().items()))

    @property
    def mode(self) -> Mode:
        return self._mode

    @property
    def snapshot_frequency(self) -> int:
        return self._snapshot_frequency

    def _settings(self) -> dict[str, Any]:
        database = base.database if isinstance(base := self.base, StoreSaver) else None
        return {
            "backend": database.store.backend if database else type(base).__name__,
            "mode": self._mode,
            "snapshot_frequency": self._snapshot_frequency,
            "cache": self._cache.name if self._cache is not None else None,
            "compact": bool(database and database.compact),
            "read_only": bool(database and database.read_only),
            "location": database and database.store.location,
        }

    def status(self) -> dict[str, Any]:
        """The saver's settings, with no secret in them, and how many calls the gate has refused."""
        return self._settings() | {"gate_refusals": self._seen["refusals"]}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self._settings().items())})"

    def attach(self, graph: attach.G, channels: Collection[str] = ("messages",)) -> attach.G:
        """A copy of a compiled graph that uses this saver, with `channels` in the saver's mode and cadence."""
        names = {channels} if isinstance(channels, str) else set(channels)
        deltas = attach.declared_deltas(graph)
        if unknown := names - {"messages"} - {name for g in attach.graphs(graph) for name in g.channels}:
            raise SettingError(f"The graph has no channel {', '.join(map(repr, sorted(unknown)))}")
        if deltas and self._mode == "full":
            raise CheckpointModeMismatchError(None, _use_delta_mode(deltas))
        attached = attach.switched(graph, names if self._mode == "delta" else (), self._snapshot_frequency)
        attached.checkpointer = self
        return attached

    def _refuse(self, config: RunnableConfig, advice: str = "") -> CheckpointModeMismatchError:
        self._seen["refusals"] += 1
        thread_id = str(config["configurable"]["thread_id"])
        return CheckpointModeMismatchError(thread_id, f"{REQUIRES_DELTA} {advice}".strip())

    def _admit(self, found: CheckpointTuple) -> CheckpointTuple:
        if self._mode == "full" and is_delta(found.metadata, found.checkpoint["channel_values"]):
            raise self._refuse(found.config)
        return found

    def _get_tuple(self, config: RunnableConfig) -> Plan[CheckpointTuple | None]:
        found = yield from super()._get_tuple(config)
        if self._mode == "full" and (run := self._admitted.start(config)):
            run.read(addresses.to_read(found.config if found else config))
        return found

    get_tuple, aget_tuple = sync(_get_tuple), awaitable(_get_tuple)

    def _checking(self, config: RunnableConfig, write: Callable[[], Plan[T]]) -> Plan[T]:
        """A run has passed the gate when it read its checkpoint. Any other caller has not, whatever its config."""
        yield from self._get_tuple({"configurable": config.get("configurable") or {}})
        return (yield from write())

    def _put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> Plan[RunnableConfig]:
        if self._mode == "delta":
            if not self._seen["deltas"]:
                self._notice_savings(config, metadata, bool(delta_channels(metadata, checkpoint["channel_values"])))
            marked: Any = {**metadata, MARKER: "delta"}
            return super()._put(config, checkpoint, marked, new_versions)
        if deltas := delta_channels(metadata, checkpoint["channel_values"]):
            raise self._refuse(config, _use_delta_mode(deltas))
        passed = False
        if run := self._admitted.find(config):
            parent = addresses.to_read(config)
            if passed := parent in run.steps:
                run.at(parent.at(checkpoint["id"]))
                run.steps.pop(parent, None)
        # Savers copy a config's scalars into the metadata.
        for section in ("metadata", "configurable"):
            if MARKER in (values := cast(Any, config.get(section)) or {}):
                config = cast(RunnableConfig, {**config, section: without(values, MARKER)})
        put = partial(super()._put, config, checkpoint, without(metadata, MARKER), new_versions)
        return put() if passed else self._checking(config, put)

    put, aput = sync(_put), awaitable(_put)

    def _notice_savings(self, config: RunnableConfig, metadata: CheckpointMetadata, has_deltas: bool) -> None:
        if has_deltas:
            self._seen["deltas"] = 1
        # By step 1, a subgraph that the first node ran has shown whether it has delta channels.
        elif metadata.get("step", 0) >= 1 and is_graph_run(config):
            self._seen["deltas"] = 1
            logger.warning(
                "This saver is in delta mode, but the graph has no DeltaChannel, so no space is saved. "
                "Use saver.attach(graph), or declare the channel with delta_messages()."
            )

    def _put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> Plan[None]:
        if self._mode == "full" and not self._has_read(config):
            return self._checking(config, partial(super()._put_writes, config, writes, task_id, task_path))
        return super()._put_writes(config, writes, task_id, task_path)

    put_writes, aput_writes = sync(_put_writes), awaitable(_put_writes)

    def _has_read(self, config: RunnableConfig) -> bool:
        """Whether a run has passed the gate in this namespace. Its writes can come before their checkpoint."""
        run, key = self._admitted.find(config), addresses.to_read(config)
        return run is not None and any(known[:2] == key[:2] for known in list(run.steps))

    def _history(self, *, config: RunnableConfig, channels: Sequence[str]) -> Plan[Mapping[str, DeltaChannelHistory]]:
        if self._mode == "delta":
            return (yield from super()._history(config=config, channels=channels))
        found = yield from self._get_tuple(config)
        histories = yield from super()._history(config=config, channels=channels)
        # Some heads that langgraph 1.2 wrote show no sign of delta but this: a value has to be replayed.
        for channel, history in histories.items():
            replays = history["writes"] or type(history.get("seed")) is DeltaSnapshot
            if found and replays and channel not in found.checkpoint["channel_values"]:
                raise self._refuse(config)
        return histories

    get_delta_channel_history, aget_delta_channel_history = sync(_history), awaitable(_history)

    def setup(self) -> Any:
        """Our stores are ready without it. Another saver's own `setup` is called, and its result returned."""
        return setup() if (setup := getattr(self.base, "setup", None)) else None

    def close(self) -> None:
        """Close the connections that this saver opened. Those that it was given stay open."""
        if self._owns_cache and self._cache is not None:
            self._cache.close()
        if self._owns_store and isinstance(self.base, StoreSaver):
            self.base.database.store.close()

    def _close(self) -> Plan[None]:
        return work(True, self.close)

    aclose = awaitable(_close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()
