"""What each graph run in this process has seen and written on the checkpoint that it is building on.

A delta checkpoint's state is whatever writes its parent holds. They are the right ones only if they
are exactly those that the run loaded with the parent, and those that it made itself.
"""

import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

import xxhash
from cachetools import LRUCache
from langchain_core.runnables import RunnableConfig

from delta_cache.process import PerProcess
from delta_savers._upstream import NULL_TASK_ID
from delta_savers.stores.rows import Key, Write

MAX_RUNS = 8192

Digests = dict[tuple[str, str], list[int]]
"""By channel and task, a digest of each write."""


def digests(writes: Iterable[Write]) -> Digests:
    found: Digests = defaultdict(list)
    for write in writes:
        if write.idx >= 0:
            found[write.channel, write.task_id].append(xxhash.xxh3_64_intdigest(write.blob.data))
    return dict(found)


def is_graph_run(config: RunnableConfig) -> bool:
    """Whether LangGraph built this config for a run or an update, as against a direct call to the saver."""
    return "recursion_limit" in config and config.get("metadata") is not None


@dataclass(slots=True)
class Superstep:
    loaded: Digests = field(default_factory=dict)
    written: Digests = field(default_factory=dict)
    unstored: dict[str, Sequence[Write]] = field(default_factory=dict)
    """By task, writes of which the store may have kept some or none, because their places were taken."""
    claimed: set[str] = field(default_factory=set)

    def tasks(self) -> list[str]:
        return sorted({task_id for _, task_id in self.expected()})

    def wrote(self, writes: Sequence[Write]) -> None:
        for name, made in digests(writes).items():
            # LangGraph sends the null task's loaded writes again, and they need not encode the same twice.
            loaded = self.loaded.get(name, []) if name[1] == NULL_TASK_ID else []
            self.written[name] = loaded + made[len(loaded) :]

    def expected(self, channels: Sequence[str] | None = None) -> Digests:
        known = self.loaded | self.written
        return {name: made for name, made in known.items() if channels is None or name[0] in channels}


@dataclass(slots=True)
class Run:
    token: object
    steps: dict[Key, Superstep] = field(default_factory=dict)
    delta_channels: set[str] = field(default_factory=set)

    def at(self, key: Key) -> Superstep:
        return self.steps.setdefault(key, Superstep())

    def command_before(self, first: Key) -> Key | None:
        """Where a run that began a thread with a `Command` put its update: on a checkpoint that is never saved."""
        earlier = (key for key in list(self.steps) if key[:2] == first[:2] and key.id < first.id)
        return next((key for key in earlier if NULL_TASK_ID in self.at(key).tasks()), None)


class Runs:
    """Every call of one run carries the same `metadata` object in its config, and no other run's does."""

    def __init__(self) -> None:
        self._runs: PerProcess[LRUCache[int, Run]] = PerProcess(partial(LRUCache, MAX_RUNS))
        self._lock = PerProcess(threading.Lock)

    def find(self, config: RunnableConfig) -> Run | None:
        with self._lock():
            return self._runs().get(id(config.get("metadata")))

    def start(self, config: RunnableConfig) -> Run | None:
        """Call this for a run's read, which comes before all its writes."""
        if not is_graph_run(config):
            return None
        with self._lock():
            # Holding the object keeps its id from going to another.
            return self._runs().setdefault(id(config["metadata"]), Run(config["metadata"]))
