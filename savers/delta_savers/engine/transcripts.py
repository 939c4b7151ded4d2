"""`TranscriptChannel` on the memory store.

Its rules for appends and forks are LangGraph's, and in beta. So each thread's transcripts are kept by
an official memory saver, and the store holds only the pointers.
"""

import copy
from collections.abc import Mapping
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import ChannelVersions, Checkpoint, CheckpointMetadata
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.base import SerializerProtocol

from delta_savers.backends.memory import MemoryStore
from delta_savers.engine.engine import Engine
from delta_savers.model.keys import Key, key_to_read, key_to_write
from delta_savers.model.plans import Plan
from delta_savers.model.upstream import Transcript, TranscriptRef, TranscriptWrite


class _Transcripts(InMemorySaver):
    def using(self, serde: SerializerProtocol) -> "_Transcripts":
        view = copy.copy(self)
        view.serde = serde
        return view

    def copy(self) -> "_Transcripts":
        return copy.deepcopy(self, {id(self.serde): self.serde})


class MemoryEngine(Engine):
    def put(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: CheckpointMetadata, versions: ChannelVersions
    ) -> Plan[RunnableConfig]:
        values = checkpoint["channel_values"]
        if written := {ch: v for ch, v in values.items() if isinstance(v, TranscriptWrite | TranscriptRef)}:
            self.database.require_writable()
            self._append(key_to_write(config), {**checkpoint, "channel_values": written}, versions)
            pointers = {ch: TranscriptRef(v.transcript_id, v.head) for ch, v in written.items()}
            checkpoint = {**checkpoint, "channel_values": values | pointers}
        return super().put(config, checkpoint, metadata, versions)

    def _append(self, parent: Key, checkpoint: Checkpoint, new_versions: Mapping[str, Any]) -> None:
        store = cast(MemoryStore, self.database.store)
        moved = {ch: version for ch, version in new_versions.items() if ch in checkpoint["channel_values"]}
        with store.lock():
            thread = store.tx.thread(parent.thread_id)
            thread.transcripts = thread.transcripts or _Transcripts()
            thread.transcripts.using(self.serde).put(_local(parent), checkpoint, {}, moved)

    def get_transcript(self, config: RunnableConfig, ref: TranscriptRef) -> Plan[Transcript]:
        key, store = key_to_read(config), cast(MemoryStore, self.database.store)

        def read() -> Transcript:
            with store.lock():
                thread = store.threads.get(key.thread_id)
                transcripts: _Transcripts = (thread and thread.transcripts) or _Transcripts()
                return transcripts.using(self.serde).get_transcript(config=_local(key), ref=ref)

        return store.call(read)


def _local(key: Key) -> RunnableConfig:
    """The thread's id is left out, so that a copy of the thread can use a copy of its transcripts."""
    return key._replace(thread_id="").config()
