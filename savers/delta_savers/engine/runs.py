"""What each graph run in this process has loaded and written at the checkpoint that it is building on.

A delta checkpoint's state is whatever writes its parent holds. They are the right ones only if they are exactly
those that its run loaded with the parent, and those that it made itself.
"""

import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from cachetools import FIFOCache, TTLCache
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple

from delta_cache.process import PerProcess, keep_swept
from delta_savers.model.keys import Key
from delta_savers.model.rows import Write
from delta_savers.model.upstream import run_identity

# An update reads, writes and stores its checkpoint in quick succession. This bounds what is kept of one that failed.
_UPDATE_SECONDS = 60.0
_MAX_UPDATES = 100_000
_RECENT_READS = 200


def is_from_graph(config: RunnableConfig) -> bool:
    """Whether this looks like the config of a run or an update, as against a direct call to the saver."""
    return "recursion_limit" in config and config.get("metadata") is not None


@dataclass(slots=True)
class Superstep:
    loaded: Sequence[Write] = ()
    written: dict[str, Sequence[Write]] = field(default_factory=dict)
    """By task."""
    unconfirmed: set[str] = field(default_factory=set)
    """Tasks of which the store may hold other writes than `written`."""
    follows_full: bool = False
    """Whether it builds on a full-mode checkpoint, whose ancestors may hold other branches' writes."""

    def writes_to(self, channels: Collection[str]) -> list[Write]:
        """The writes that the run applied to these channels, in order."""
        written = list(self.written.values())  # a task on another thread may add to it
        applied = [write for writes in written for write in writes if write.channel in channels]
        if self.loaded:
            again = {(write.task_id, write.channel) for write in applied}
            applied += [w for w in self.loaded if w.channel in channels and (w.task_id, w.channel) not in again]
        return sorted(applied)


@dataclass(slots=True)
class Run:
    """One run of a graph in one namespace. Checkpoints are named by id."""

    steps: dict[str, Superstep] = field(default_factory=dict)
    loaded: str = ""
    """The newest checkpoint that it read. Any later one that it names is its own."""
    saved: str = ""
    """The newest that it has read or stored. A task's writes often arrive before their own checkpoint does."""
    sent: str = ""
    """The newest that it has read, or handed to the store."""
    admitted: bool = False
    """Whether its read passed the gate."""
    just_read: tuple[Key, Callable[[], CheckpointTuple]] | None = None
    """The delta checkpoint that it starts from, until it writes. A walk over parents begins by reading that again."""

    def read(self, checkpoint_id: str, writes: Sequence[Write], is_full: bool) -> None:
        self.steps.setdefault(checkpoint_id, Superstep(writes, follows_full=is_full))
        self.loaded = max(self.loaded, checkpoint_id)
        self.saved = max(self.saved, checkpoint_id)
        self.sent = max(self.sent, checkpoint_id)

    def read_again(self, key: Key) -> CheckpointTuple | None:
        last, self.just_read = self.just_read, None
        return last[1]() if last and last[0] == key else None

    def at(self, checkpoint_id: str) -> Superstep:
        self.just_read = None
        return self.steps.get(checkpoint_id) or self.steps.setdefault(checkpoint_id, Superstep())


class _Updates:
    """`update_state` has no runtime. But it passes back the very string that its read gave as the checkpoint's id.

    No copy of a config, however deep, copies a string. Each entry's key holds its string, so that `id` is not reused.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.steps: TTLCache[tuple[int, Key], Superstep] = TTLCache(_MAX_UPDATES, _UPDATE_SECONDS)
        self.reads: FIFOCache[int, None] = FIFOCache(_RECENT_READS)
        keep_swept(self)

    def sweep(self) -> None:
        with self.lock:
            self.steps.expire()


class Runs:
    """What is kept of a run lives exactly as long as the run does, however many there are."""

    def __init__(self) -> None:
        self._runs: weakref.WeakKeyDictionary[Any, dict[tuple[Any, ...], Run]] = weakref.WeakKeyDictionary()
        self._updates = PerProcess(_Updates)

    def __reduce__(self) -> tuple[Any, ...]:
        return Runs, ()

    def start(self, config: RunnableConfig, key: Key) -> Run | None:
        """Call this for a read, which in a run comes before all writes. Returns None for any other caller."""
        if (identity := run_identity(config)) is None:
            return None
        return self._runs.setdefault(identity[0], {}).setdefault((identity[1], key.thread_id, key.ns), Run())

    def find(self, config: RunnableConfig, key: Key) -> Run | None:
        if (identity := run_identity(config)) is None or (runs := self._runs.get(identity[0])) is None:
            return None
        return runs.get((identity[1], key.thread_id, key.ns))

    def drop(self, config: RunnableConfig, key: Key) -> None:
        if identity := run_identity(config):
            self._runs.get(identity[0], {}).pop((identity[1], key.thread_id, key.ns), None)

    def positions(self) -> set[Key]:
        """The checkpoint that each live run is building on. Another thread may call this."""
        live = (self._runs.get(identity, {}) for ref in self._runs.keyrefs() if (identity := ref()))
        return {Key(thread_id, ns, run.saved) for runs in live for (_, thread_id, ns), run in runs.copy().items()}

    def start_update(self, config: RunnableConfig, key: Key, is_full: bool) -> Key:
        """Call this for a read that is not a run's. Returns the key to give to the caller."""
        # An update completes its config, and `get_state` does not.
        if not (is_from_graph(config) and "callbacks" in config):
            return key
        key, updates = key.at(key.id.encode().decode()), self._updates()  # a new string, which only this caller has
        with updates.lock:
            updates.steps[id(key.id), key] = Superstep(follows_full=is_full)
        return key

    def update_at(self, key: Key) -> Superstep | None:
        """Where to note the writes of an update. None if the caller is not known to be one."""
        updates = self._updates()
        with updates.lock:
            return updates.steps.get((id(key.id), key))

    def end_update(self, parent: Key) -> Superstep | None:
        updates = self._updates()
        with updates.lock:
            return updates.steps.pop((id(parent.id), parent), None)

    def put_back(self, run: Run | None, parent: Key, step: Superstep) -> None:
        """A checkpoint was refused, and its run or update is about to send it again."""
        if run:
            run.steps[parent.id] = step
        else:
            with (updates := self._updates()).lock:
                updates.steps[id(parent.id), parent] = step

    def note_read(self, config: RunnableConfig, key: Key) -> None:
        """The caller was given the checkpoint at `key`, or with an empty id, told that there is none."""
        if run := self.start(config, key):
            run.admitted = True
        elif key.id:
            updates = self._updates()
            with updates.lock:
                updates.reads[hash(key)] = None

    def has_read(self, config: RunnableConfig, key: Key) -> bool:
        """Whether the caller is a run that has read its namespace, or anyone has just read this checkpoint."""
        run = self.find(config, key)
        return run.admitted if run else hash(key) in self._updates().reads

    def forget(self, thread_id: str) -> None:
        updates = self._updates()
        with updates.lock:
            for name in [name for name in updates.steps if name[1].thread_id == thread_id]:
                del updates.steps[name]
