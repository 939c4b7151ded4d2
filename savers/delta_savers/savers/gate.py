"""The marker and the gate: delta mode marks what it stores, and full mode refuses it."""

import logging
from collections.abc import Sequence
from typing import Any, TypeVar, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import ChannelVersions, Checkpoint, CheckpointMetadata, CheckpointTuple

from delta_savers.engine.engine import Histories, Keeper
from delta_savers.engine.runs import is_from_graph
from delta_savers.model.errors import CheckpointModeMismatchError
from delta_savers.model.keys import key_to_read
from delta_savers.model.marker import MARKER, Mode, delta_channels, is_delta, without
from delta_savers.model.plans import Plan
from delta_savers.model.upstream import DeltaSnapshot, TranscriptWrite, run_identity, send_task_paths, sent_task_path

T = TypeVar("T")

logger = logging.getLogger("delta_savers")

REQUIRES_DELTA = "Thread requires delta mode; materialize and convert its checkpoints before using full mode."


def use_delta_mode(channels: Sequence[str]) -> str:
    return f'The graph has DeltaChannel {", ".join(map(repr, channels))}: pass mode="delta" to the saver.'


class Gate:
    """With no mode, it marks and refuses nothing. A saver shares it with the clones that `with_allowlist` makes."""

    def __init__(self, mode: Mode | None) -> None:
        self.mode = mode
        self.refusals = 0
        self._looking_for_deltas = True

    def admit(self, found: CheckpointTuple) -> CheckpointTuple:
        if self.mode == "full" and is_delta(found.metadata, found.checkpoint["channel_values"]):
            raise self._refusal(found.config)
        return found

    def get_tuple(self, keeper: Keeper, config: RunnableConfig) -> Plan[CheckpointTuple | None]:
        if self.mode == "delta" and run_identity(config):
            send_task_paths()
        found = yield from keeper.get_tuple(config)
        if found:
            self.admit(found)
        keeper.runs.note_read(config, key_to_read(found.config) if found else key_to_read(config).at(""))
        return found

    def put(
        self,
        keeper: Keeper,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> Plan[RunnableConfig]:
        if self.mode == "delta":
            if self._looking_for_deltas:
                self._look_for_deltas(config, checkpoint, metadata)
            metadata = cast(CheckpointMetadata, {**metadata, MARKER: "delta"})
        elif self.mode == "full":
            if deltas := delta_channels(metadata, checkpoint["channel_values"]):
                raise self._refusal(config, use_delta_mode(deltas))
            config, metadata = _without_marker(config), without(metadata, MARKER)
        return self._guarded(keeper, config, keeper.put(config, checkpoint, metadata, new_versions))

    def put_writes(
        self, keeper: Keeper, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str
    ) -> Plan[None]:
        task_path = task_path or sent_task_path(config)
        return self._guarded(keeper, config, keeper.put_writes(config, writes, task_id, task_path))

    def _guarded(self, keeper: Keeper, config: RunnableConfig, write: Plan[T]) -> Plan[T]:
        """A run passed the gate when it read its checkpoint. For any other caller, that read is made now."""
        if self.mode != "full" or keeper.runs.has_read(config, key_to_read(config)):
            return write
        return self._after_reading(keeper, config, write)

    def _after_reading(self, keeper: Keeper, config: RunnableConfig, write: Plan[T]) -> Plan[T]:
        yield from self.get_tuple(keeper, key_to_read(config).config())
        return (yield from write)

    def get_history(self, keeper: Keeper, config: RunnableConfig, channels: Sequence[str]) -> Plan[Histories]:
        found = (yield from self.get_tuple(keeper, key_to_read(config).config())) if self.mode == "full" else None
        histories = yield from keeper.get_history(config, channels)
        # Some heads that langgraph 1.2 wrote show no sign of delta but this: a value has to be replayed.
        for channel, history in histories.items() if found else ():
            replays = history["writes"] or type(history.get("seed")) is DeltaSnapshot
            if found and replays and channel not in found.checkpoint["channel_values"]:
                raise self._refusal(config)
        return histories

    def _refusal(self, config: RunnableConfig, advice: str = "") -> CheckpointModeMismatchError:
        self.refusals += 1
        thread_id = str(config["configurable"]["thread_id"])
        return CheckpointModeMismatchError(thread_id, f"{REQUIRES_DELTA} {advice}".strip())

    def _look_for_deltas(self, config: RunnableConfig, checkpoint: Checkpoint, metadata: CheckpointMetadata) -> None:
        values = checkpoint["channel_values"]
        if delta_channels(metadata, values) or TranscriptWrite in map(type, values.values()):
            self._looking_for_deltas = False
        # By step 1, a subgraph that the first node ran has shown whether it has delta channels.
        elif is_from_graph(config) and metadata.get("step", 0) >= 1:
            self._looking_for_deltas = False
            logger.warning(
                "This saver is in delta mode, but the graph has no DeltaChannel, so no space is saved. "
                "Use saver.attach(graph), or declare the channel with delta_messages()."
            )


def _without_marker(config: RunnableConfig) -> RunnableConfig:
    """Savers copy a config's scalars into the metadata."""
    for section in ("metadata", "configurable"):
        if MARKER in (values := cast(Any, config.get(section)) or {}):
            config = cast(RunnableConfig, {**config, section: without(values, MARKER)})
    return config
