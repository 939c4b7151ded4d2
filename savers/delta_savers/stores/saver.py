"""A store as a LangGraph saver: objects and configs at the edge, bytes within."""

import builtins
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
)
from langgraph.checkpoint.serde.base import SerializerProtocol

from delta_savers._plans import Plan, arun, awaitable, run, sync
from delta_savers.codec.values import Codec
from delta_savers.codec.wire import Blob
from delta_savers.errors import InputError
from delta_savers.history import chain
from delta_savers.history.chain import Step, Trace
from delta_savers.limits import checked_channel, checked_text
from delta_savers.mode.marker import delta_channels
from delta_savers.stores import addresses, layout
from delta_savers.stores.addresses import MAX_SHORT_ID_BYTES, SCALARS
from delta_savers.stores.database import Database
from delta_savers.stores.layout import Record, reading
from delta_savers.stores.reader import PAGE
from delta_savers.stores.rows import Key, Query, Store, Write
from delta_savers.stores.writer import PutCheckpoint, PutWrites, Saved

T = TypeVar("T")

# Keys are cheap to hold and, across threads, cost a scan of the table to find.
_KEY_PAGE = 20_000
_LOOP_BYTES = 2**16


class StoreSaver(BaseCheckpointSaver[str]):
    def __init__(self, store: Store, serde: SerializerProtocol | None, compact: bool, read_only: bool) -> None:
        self.database = Database(store, Codec(BaseCheckpointSaver(serde=serde).serde), compact, read_only)

    @property
    def serde(self) -> SerializerProtocol:
        return self.database.codec.serde

    @serde.setter
    def serde(self, serde: SerializerProtocol) -> None:
        self.database = self.database.with_codec(Codec(serde, self.database.codec.memos))

    def get_next_version(self, current: str | None, channel: None) -> str:
        return layout.new_version(1 if current is None else int(str(current).partition(".")[0]) + 1)

    def _writing(self, plan: Plan[T], size: int) -> Plan[T]:
        """Compressing or encrypting much would stall an event loop, so such a plan runs whole on the executor."""
        return plan if size <= _LOOP_BYTES else self.database.do(run, plan)

    def _tuple(self, record: Record) -> CheckpointTuple:
        codec, key = self.database.codec, record.key
        with reading(key):
            values = {ch: codec.load(cast(Blob, v), (key.thread_id, key.ns, ch)) for ch, v in record.values.items()}
            writes = [(write.task_id, write.channel, codec.load(write.blob)) for write in record.writes]
        return CheckpointTuple(
            key.config(),
            cast(Checkpoint, {**record.head, "channel_values": record.inline | values}),
            cast(CheckpointMetadata, record.metadata),
            key.at(record.parent_id).config() if record.parent_id else None,
            writes,
        )

    def _get_tuple(self, config: RunnableConfig) -> Plan[CheckpointTuple | None]:
        key = addresses.to_read(config)
        run = self.database.runs.start(config)
        if run:
            addresses.check_run(config)
        record = yield from self.database.do(self.database.get, key)
        if record is None:
            return None
        found = self._tuple(record)
        if run:
            run.read(record.key, record.writes)
            run.saw(delta_channels(found.metadata, found.checkpoint["channel_values"]))
        return found

    get_tuple, aget_tuple = sync(_get_tuple), awaitable(_get_tuple)

    def _pages(self, query: Query, limit: int | None) -> Iterator[Plan[builtins.list[Record]]]:
        """A plan for each page. No lock, cursor or connection is held between them."""
        keys: builtins.list[Key] = []
        after: Key | None = None
        more = True

        def page() -> Plan[builtins.list[Record]]:
            nonlocal after, limit, more
            if not keys:
                size = min(limit or _KEY_PAGE, _KEY_PAGE if after or query.ns is None else 8 * PAGE)
                keys.extend((yield from self.database.do(self.database.keys, query, after, size)))
                more, after = len(keys) == size, keys[-1] if keys else None
            wanted, keys[:PAGE] = keys[:PAGE], []
            records = (yield from self.database.do(self.database.page, wanted)) if wanted else []
            limit = None if limit is None else limit - len(records)
            return records

        while (keys or more) and (limit is None or limit > 0):
            yield page()

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        for page in self._pages(addresses.to_list(config, filter, before), limit):
            yield from map(self._tuple, run(page))

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        for page in self._pages(addresses.to_list(config, filter, before), limit):
            for record in await arun(page):
                yield self._tuple(record)

    def traces(self, key: Key, channels: Sequence[str]) -> Plan[dict[str, Trace]]:
        return self.database.do(self.database.traces, key, builtins.list(channels))

    def _history(self, *, config: RunnableConfig, channels: Sequence[str]) -> Plan[Mapping[str, DeltaChannelHistory]]:
        key = addresses.to_read(config)
        traces = (yield from self.traces(key, channels)) if channels else {}
        return {ch: load_history(self.database.codec, key, ch, trace.steps) for ch, trace in traces.items()}

    get_delta_channel_history, aget_delta_channel_history = sync(_history), awaitable(_history)

    def save(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> Plan[Saved]:
        """Values are live objects that a node may change, so they are encoded now, before the plan runs."""
        database, parent = self.database, addresses.to_write(config)
        thread_id, ns, parent_id = parent
        key = Key(thread_id, ns, checked_text("checkpoint_id", checkpoint["id"], MAX_SHORT_ID_BYTES))
        run, whole = database.runs.find(config), database.store.whole_rows
        versions, size = checkpoint["channel_versions"], 0
        inline: dict[str, Any] = {}
        record = Record(
            key, parent_id or None, addresses.metadata(config, metadata), {**checkpoint, "channel_values": inline}
        )
        for channel, value in checkpoint["channel_values"].items():
            checked_channel(channel)
            if value is None or self._inline(value) or (channel not in versions and not whole):
                if whole or _is_scalar(value):
                    inline[channel] = value
            elif not run or whole or channel in new_versions or _is_scalar(value):
                blob = database.codec.dump(value, f"channel {channel!r}", (thread_id, ns, channel))
                record.values[channel], size = blob, size + len(blob.data)
            else:
                record.carried.add(channel)
        if run:
            run.saw(delta_channels(metadata, checkpoint["channel_values"]))
        continues = not versions.keys() <= new_versions.keys() or (not run and database.runs.precedes_cut(parent))
        return self._writing(PutCheckpoint(database, record, continues, run).plan(parent, new_versions, size), size)

    def _inline(self, value: Any) -> bool:
        database = self.database
        serializes_whole = database.codec.opaque and database.store.whole_rows and not database.compact
        return serializes_whole or layout.stays_inline(value, database.codec)

    def _put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> Plan[RunnableConfig]:
        key, _ = yield from self.save(config, checkpoint, metadata, new_versions)
        return key.config()

    put, aput = sync(_put), awaitable(_put)

    def _put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> Plan[None]:
        key = addresses.to_write(config)
        if not key.id:
            raise InputError("checkpoint_id is missing")
        task = checked_text("task_path", task_path), checked_text("task_id", task_id, MAX_SHORT_ID_BYTES)
        database, encoded, size = self.database, {}, 0
        for place, (channel, value) in enumerate(writes):
            idx, name = WRITES_IDX_MAP.get(channel, place), checked_channel(channel)
            blob = database.codec.dump(value, f"a write to channel {channel!r}", (key.thread_id, key.ns, channel))
            encoded[idx], size = Write(*task, idx, name, blob), size + len(blob.data)
        return self._writing(PutWrites(database, key, [*encoded.values()], database.runs.find(config)).plan(size), size)

    put_writes, aput_writes = sync(_put_writes), awaitable(_put_writes)


def _is_scalar(value: Any) -> bool:
    """Whether the official Postgres saver keeps `value` inline, so that no blob may exist for its version."""
    return value is None or isinstance(value, SCALARS)


def load_history(codec: Codec, key: Key, channel: str, steps: Sequence[Step]) -> DeltaChannelHistory:
    with reading(key):
        return chain.to_history(
            channel, steps, lambda seed: codec.load(seed, (key.thread_id, key.ns, channel)), codec.load
        )
