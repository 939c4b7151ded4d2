"""The cache layer. It keeps the steps of the one history algorithm, and follows them."""

from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
)

from delta_cache import Cache
from delta_savers._plans import Plan, awaitable, called, sync
from delta_savers._upstream import allowlist_name
from delta_savers.codec.memo import Memos
from delta_savers.codec.values import Codec
from delta_savers.history import chain
from delta_savers.history.chain import Step
from delta_savers.history.records import HistoryCache
from delta_savers.options import resolve_cache
from delta_savers.stores import addresses
from delta_savers.stores.rows import Key
from delta_savers.stores.saver import StoreSaver, load_history
from delta_savers.wrapper import Wrapper

Steps = dict[str, list[Step]]
Histories = Mapping[str, DeltaChannelHistory]

# Older steps than these are folded into one, so a channel that is rarely written stays cheap to read.
_RECENT_STEPS = 96
_MAX_CATCH_UP = 12


class CachedHistorySaver(Wrapper):
    """Serves `get_delta_channel_history` from a cache.

    Our own stores fill it as writes go by. Around another saver it is filled by reads, and any write
    that could change a cached history drops the thread's entry.
    """

    history_cache: HistoryCache

    def __init__(self, inner: BaseCheckpointSaver[Any], cache: Cache | str = "memory") -> None:
        super().__init__(inner, resolve_cache(cache, required=True))
        self._memos = Memos()

    def _codec(self) -> Codec:
        return self.inner.database.codec if isinstance(self.inner, StoreSaver) else Codec(self.serde, self._memos)

    def forget(self, thread_id: str) -> Plan[None]:
        self._memos.forget(thread_id)
        return super().forget(thread_id)

    def _history(self, *, config: RunnableConfig, channels: Sequence[str]) -> Plan[Histories]:
        if not channels or not config["configurable"].get("checkpoint_id"):
            return (yield from super()._history(config=config, channels=channels))
        inner, cache, codec, key = self.inner, self.history_cache, self._codec(), addresses.to_read(config)
        # Another saver's values reach us decoded, so what we keep of them depends on the allowlist.
        variant = "" if isinstance(inner, StoreSaver) else allowlist_name(codec.plain)
        lease, cached = yield from cache.read(codec, key, channels, variant)
        found = {ch: steps for ch in cached if (steps := chain.follow(cached[ch], key.id)) and not steps[0].stored}
        fill = {ch: steps for ch, steps in found.items() if len(steps) > 2 * _RECENT_STEPS}
        histories: dict[str, DeltaChannelHistory] = {}
        if not (missed := [channel for channel in cached if channel not in found]):
            cache.backend.count("hits", *(["compose_hits"] if any(len(s) > 1 for s in found.values()) else []))
        elif isinstance(inner, StoreSaver):
            cache.backend.count("misses", "full_walks")
            for channel, trace in (yield from inner.traces(key, missed)).items():
                found[channel] = trace.steps
                fill |= {channel: trace.steps} if trace.settled else {}
        elif caught_up := (yield from self._catch_up(codec, key, {ch: cached[ch] for ch in missed})):
            cache.backend.count("misses", "compose_hits")
            found, fill = found | caught_up, fill | caught_up
        else:
            cache.backend.count("misses", "full_walks")
            histories |= yield from super()._history(config=config, channels=missed)
            fill |= {ch: [_as_step(codec, key, ch, h)] for ch, h in histories.items() if h["writes"] or "seed" in h}
        if fill:
            yield from cache.replace(codec, key, {ch: _shortened(s) for ch, s in fill.items()}, lease, variant)
        return {ch: histories.get(ch) or load_history(codec, key, ch, found[ch]) for ch in cached}

    get_delta_channel_history, aget_delta_channel_history = sync(_history), awaitable(_history)

    def _catch_up(self, codec: Codec, key: Key, cached: dict[str, dict[str, Step]]) -> Plan[Steps | None]:
        """Read another saver's checkpoints from `key` back to a cached one. None if its own walk is needed."""
        if not all(steps and min(steps) < key.id for steps in cached.values()):
            return None
        walked: Steps = {channel: [] for channel in cached}
        done: Steps = {}
        child: CheckpointTuple | None = yield from called(self.inner, "get_tuple", key.config())
        for _ in range(_MAX_CATCH_UP):
            if not child or not child.parent_config:
                return None
            parent: CheckpointTuple | None = yield from called(self.inner, "get_tuple", child.parent_config)
            if not parent:
                return None
            parent_id = parent.checkpoint["id"]
            for channel in [channel for channel in walked if channel not in done]:
                writes = [(task_id, value) for task_id, ch, value in parent.pending_writes or () if ch == channel]
                versions = [found.checkpoint["channel_versions"].get(channel) for found in (child, parent)]
                if bool(writes) != (versions[0] != versions[1]):
                    return None  # savers disagree on whether these writes count
                step = Step(child.checkpoint["id"], parent_id, None, writes)
                walked[channel].append(step.map(lambda value: codec.dump(value, "a write")))
                if (seed := parent.checkpoint["channel_values"].get(channel)) is not None:
                    blob = codec.dump(seed, "a snapshot", (key.thread_id, key.ns, channel))
                    done[channel] = [*walked[channel], Step(parent_id, None, blob, stored=True)]
                elif older := chain.follow(cached[channel], parent_id):
                    done[channel] = walked[channel] + older
            if len(done) == len(walked):
                return done
            child = parent
        return None

    def _put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> Plan[RunnableConfig]:
        if not isinstance(inner := self.inner, StoreSaver):
            thread_id = addresses.to_read(config).thread_id
            saved = yield from super()._put(config, checkpoint, metadata, new_versions)
            yield from self.history_cache.invalidate(thread_id, after=checkpoint["id"])
            return saved
        codec, lease = inner.database.codec, None
        saving = inner.save(config, checkpoint, metadata, new_versions)
        if not config["configurable"].get("checkpoint_id") and not (parent := addresses.to_read(config)).ns:
            lease, _ = yield from self.history_cache.read(codec, parent, ())
        key, steps = yield from saving
        # A subgraph call's namespace is read again only if the call is interrupted.
        if steps and ":" not in key.ns:
            yield from self.history_cache.add(codec, key, steps, lease)
        return key.config()

    put, aput = sync(_put), awaitable(_put)

    def _put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> Plan[None]:
        if isinstance(self.inner, StoreSaver):
            return self.inner._put_writes(config, writes, task_id, task_path)
        return self._invalidating(config, super()._put_writes(config, writes, task_id, task_path))

    put_writes, aput_writes = sync(_put_writes), awaitable(_put_writes)

    def _invalidating(self, config: RunnableConfig, writing: Plan[None]) -> Plan[None]:
        yield from writing
        key = addresses.to_read(config)
        yield from self.history_cache.invalidate(key.thread_id, after=key.id)


def _as_step(codec: Codec, key: Key, channel: str, history: DeltaChannelHistory) -> Step:
    seed = codec.dump(history["seed"], "a snapshot", (key.thread_id, key.ns, channel)) if "seed" in history else None
    return Step(key.id, None, seed, [(task_id, codec.dump(v, "a write")) for task_id, _, v in history["writes"]])


def _shortened(steps: list[Step]) -> list[Step]:
    return [*steps[:_RECENT_STEPS], chain.fold(steps[_RECENT_STEPS:])] if len(steps) > _RECENT_STEPS + 1 else steps
