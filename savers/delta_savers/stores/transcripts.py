"""`TranscriptChannel` on the memory store.

Its rules for appends and forks are LangGraph's, and in beta. So each thread's transcripts are kept by
an official memory saver, and the store holds only the pointers.
"""

import copy
from collections.abc import Mapping
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import ChannelVersions, Checkpoint, CheckpointMetadata
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.base import SerializerProtocol

from delta_savers._plans import Plan, awaitable, sync, work
from delta_savers._upstream import Transcript, TranscriptRef, TranscriptWrite
from delta_savers.stores import addresses
from delta_savers.stores.memory import MemoryStore
from delta_savers.stores.rows import Key
from delta_savers.stores.saver import StoreSaver
from delta_savers.stores.writer import Saved


class _Transcripts(InMemorySaver):
    def using(self, serde: SerializerProtocol) -> "_Transcripts":
        view = copy.copy(self)
        view.serde = serde
        return view

    def copy(self) -> "_Transcripts":
        return copy.deepcopy(self, {id(self.serde): self.serde})


class MemorySaverCore(StoreSaver):
    def __init__(self, serde: SerializerProtocol | None, compact: bool, read_only: bool) -> None:
        self._store = MemoryStore(compact)
        super().__init__(self._store, serde, compact, read_only)

    def save(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> Plan[Saved]:
        values = checkpoint["channel_values"]
        if written := {ch: v for ch, v in values.items() if isinstance(v, TranscriptWrite | TranscriptRef)}:
            self.database.require_writable()
            self._append(addresses.to_write(config), {**checkpoint, "channel_values": written}, new_versions)
            pointers = {ch: TranscriptRef(v.transcript_id, v.head) for ch, v in written.items()}
            checkpoint = {**checkpoint, "channel_values": values | pointers}
        return super().save(config, checkpoint, metadata, new_versions)

    def _append(self, parent: Key, checkpoint: Checkpoint, new_versions: Mapping[str, Any]) -> None:
        moved = {ch: version for ch, version in new_versions.items() if ch in checkpoint["channel_values"]}
        with self._store.lock():
            thread = self._store.tx.thread(parent.thread_id)
            thread.transcripts = thread.transcripts or _Transcripts()
            thread.transcripts.using(self.serde).put(_local(parent), checkpoint, {}, moved)

    def _get_transcript(self, *, config: RunnableConfig, ref: TranscriptRef) -> Plan[Transcript]:
        key = addresses.to_read(config)

        def read() -> Transcript:
            with self._store.lock():
                thread = self._store.threads.get(key.thread_id)
                transcripts: _Transcripts = (thread and thread.transcripts) or _Transcripts()
                return transcripts.using(self.serde).get_transcript(config=_local(key), ref=ref)

        return work(False, read)

    get_transcript, aget_transcript = sync(_get_transcript), awaitable(_get_transcript)


def _local(key: Key) -> RunnableConfig:
    """The thread's id is left out, so that a copy of the thread can use a copy of its transcripts."""
    return key._replace(thread_id="").config()
