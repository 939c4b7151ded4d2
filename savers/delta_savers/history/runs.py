"""What each graph run in this process has seen and written on the checkpoint that it is building on.

A delta checkpoint's state is whatever writes its parent holds. They are the right ones only if they
are exactly those that the run loaded with the parent, and those that it made itself.
"""

import sys
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from cachetools import Cache, LRUCache
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base.id import uuid6

from delta_cache.process import PerProcess, keep_swept
from delta_savers._upstream import NULL_TASK_ID
from delta_savers.stores.rows import Key, Write

MAX_RUNS = 8192
_MAX_READS = 8

Digests = dict[tuple[str, str], list[int]]
"""By channel and task, a digest of each write."""


def digests(writes: Iterable[Write]) -> Digests:
    found: Digests = {}
    for write in writes:
        if write.idx >= 0:
            found.setdefault((write.channel, write.task_id), []).append(hash(write.blob.data))
    return found


def is_graph_run(config: RunnableConfig) -> bool:
    """Whether LangGraph built this config for a run or an update, as against a direct call to the saver."""
    return "recursion_limit" in config and config.get("metadata") is not None


@dataclass(slots=True, eq=False)
class Superstep:
    loaded: Digests = field(default_factory=dict)
    written: Digests = field(default_factory=dict)
    unstored: dict[str, Sequence[Write]] = field(default_factory=dict)
    """By task, writes of which the store may have kept some or none, because their places were taken."""
    claimed: tuple[str, ...] = ()
    saved: bool = False
    """Whether the run has seen the checkpoint in the store."""
    inherited: bool = False
    """Whether it was there before the run."""

    def tasks(self) -> list[str]:
        return [task_id for _, task_id in self.loaded | self.written]

    def wrote(self, writes: Sequence[Write]) -> None:
        made = digests(writes)
        if writes[0].task_id == NULL_TASK_ID:
            # LangGraph sends the null task's loaded writes again, and they need not encode the same twice.
            for name in made.keys() & self.loaded.keys():
                made[name][: len(self.loaded[name])] = self.loaded[name]
        self.written.update(made)

    def expected(self, channels: Sequence[str]) -> Digests:
        return {name: made for name, made in (self.loaded | self.written).items() if name[0] in channels}

    def whole(self, stored: list[Write], channels: Sequence[str]) -> list[Write] | None:
        """Those of the writes that the run `stored` which went to `channels`, unless it expects others there."""
        if self.unstored:
            return None
        ours, expected = [], 0
        for write in stored:
            if write.channel in channels:
                ours.append(write)
        for (channel, _), made in (self.loaded | self.written).items():
            expected += len(made) if channel in channels else 0
        return sorted(ours) if not channels or 0 < len(ours) == expected else None


@dataclass
class _Token:
    """Our one reference to a run's metadata, however many layers know the run."""

    metadata: object


@dataclass(slots=True)
class Run:
    token: _Token
    steps: dict[Key, Superstep] = field(default_factory=dict)
    delta_channels: set[str] | None = None
    """None until the run has read or saved a checkpoint."""
    newest: str = ""
    """The last checkpoint that it read, or sent to the store."""
    deleted: Key | None = None
    """A checkpoint of its own that it found gone. It stores nothing after that."""

    def read(self, key: Key, writes: Iterable[Write] = ()) -> None:
        """A run reads a few checkpoints. A caller of `get_state` may read any number with one config."""
        self.newest, self.deleted = key.id, None
        self.steps.setdefault(key, Superstep(digests(writes), saved=True, inherited=True))
        for old, step in list(self.steps.items())[:-_MAX_READS]:
            if not step.written:
                self.steps.pop(old, None)

    def awaits(self, key: Key) -> bool:
        """LangGraph saves a run's checkpoints one by one, so a task's writes often come before theirs."""
        return key.id > self.newest

    def saw(self, channels: Iterable[str]) -> None:
        self.delta_channels = {*(self.delta_channels or ()), *channels}

    def at(self, key: Key) -> Superstep:
        return self.steps.get(key) or self.steps.setdefault(key, Superstep())

    def command_before(self, first: Key) -> Key | None:
        """Where a run that began a thread with a `Command` put its update: on a checkpoint that is never saved."""
        earlier = (key for key in list(self.steps) if key[:2] == first[:2] and key.id < first.id)
        return next((key for key in earlier if NULL_TASK_ID in self.at(key).tasks()), None)


def _references(run: Run) -> int:
    return sys.getrefcount(run.token.metadata)


_OURS_ALONE = _references(Run(_Token(object())))
_tokens: WeakValueDictionary[int, _Token] = WeakValueDictionary()


class Runs:
    """Every call of one run carries the same `metadata` object in its config, and no other run's does.

    Holding the object keeps its id from going to another. Once nothing else holds it, the run is over.
    """

    def __init__(self) -> None:
        self._runs: LRUCache[int, Run] = LRUCache(MAX_RUNS)
        self._cut: LRUCache[int, str] = LRUCache(MAX_RUNS)
        self._lock = PerProcess(self._begin)

    def _begin(self) -> threading.RLock:
        keep_swept(self)
        return threading.RLock()

    def find(self, config: RunnableConfig) -> Run | None:
        with self._lock():
            return self._runs.get(id(config.get("metadata")))

    def start(self, config: RunnableConfig) -> Run | None:
        """Call this for a run's read, which comes before all its writes."""
        if not is_graph_run(config):
            return None
        name = id(config["metadata"])
        with self._lock():
            return self._runs.setdefault(name, Run(_tokens.setdefault(name, _Token(config["metadata"]))))

    def sweep(self) -> None:
        with self._lock():
            # The base class's lookup does not count as a use.
            over = [name for name in self._runs if _references(Cache.__getitem__(self._runs, name)) == _OURS_ALONE]
            runs = [self._runs.pop(name) for name in over]
        runs.clear()  # outside the lock, since a caller's object may have a finalizer

    def cut(self, thread_id: str) -> None:
        """Note that checkpoints of this thread may have been deleted just now."""
        with self._lock():
            self._cut[hash(thread_id)] = str(uuid6())

    def precedes_cut(self, key: Key) -> bool:
        with self._lock():
            return key.id < self._cut.get(hash(key.thread_id), "")
